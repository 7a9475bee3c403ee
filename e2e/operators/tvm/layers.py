"""TVM's layers: convolutions, products, pools, normalisations and resizing."""

from collections.abc import Callable, Sequence
from math import prod

from cdmpp.e2e.ir.graph import is_narrow
from cdmpp.e2e.operators.composite import group_norm
from cdmpp.e2e.operators.quantised import dequantise
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.e2e.operators.tvm.elementwise import cast, floating, is_float
from cdmpp.e2e.operators.tvm.layouts import move_axis, on_image, permute, relayout, source, spatial_axes
from cdmpp.e2e.operators.tvm.tensors import given

# Makes floats of operand 0 or 1 of a convolution or a product, given the axis of its channels.
Prepare = Callable[[Site, int, str, int], str]

_RESIZE_MODES = {"nearest_neighbor": "nearest", "bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}


def _as_floats(s: Site, _: int, x: str, __: int) -> str:
    return dequantise(s, x, s.const(1, "float32")) if is_narrow(s.dtype(x)) else floating(s, x)


def _plain(layer: Callable[[Site, Prepare], str]) -> Rule:
    return lambda s: cast(s, layer(s, _as_floats), s.attr("out_dtype", s.dtype()).replace("void", s.dtype()))


def _each(s: Site, name: str, default: int) -> list[int]:
    """An attribute with a number for each spatial axis, or one for all."""
    value, count = s.attr(name) or default, len(spatial_axes(s))
    values = value if isinstance(value, list) else [value]
    return values * count if len(values) == 1 else values


def _pads(s: Site) -> list[int]:
    pads = _each(s, "padding", 0)
    return pads * 2 if len(pads) == len(spatial_axes(s)) else pads


def _kernel(s: Site, channels: int) -> str:
    axes, transposed, groups = spatial_axes(s), "transpose" in s.op_type, s.attr("groups", 1)
    standard = ("IO" if transposed else "OI") + axes
    w = relayout(s, s.inputs[1], s.attr("kernel_layout", standard), standard)
    first, second, *window = s.shape(w)
    if transposed and first != channels:  # Before TVM 0.9 the layout's O and I were the wrong way round.
        return move_axis(s, w, 0, 1)
    if not transposed and 1 < groups == channels == first:  # A depthwise kernel has its multiplier as I.
        return s.reshape(w, first * second, 1, *window)
    return w


def convolution(s: Site, prepare: Prepare) -> str:
    def build(x: str) -> str:
        transposed = "transpose" in s.op_type
        w = prepare(s, 1, _kernel(s, s.shape(x)[1]), int(transposed))
        x = prepare(s, 0, x, 1)
        return s.op(
            "ConvTranspose" if transposed else "Conv",
            x,
            s.cast(w, s.dtype(x)),
            strides=_each(s, "strides", 1),
            dilations=_each(s, "dilation", 1),
            pads=_pads(s),
            group=s.attr("groups", 1),
            output_padding=_each(s, "output_padding", 0) if transposed else None,
        )

    return on_image(s, build, "data_layout")


def _swapped(s: Site, x: str, swap: bool) -> str:
    return move_axis(s, x, -1, -2) if swap else x


def _product(s: Site, prepare: Prepare, left: str, right: str) -> str:
    """Front ends flatten an activation anew for each product. Undoing that lets Q, K and V share their operand."""
    rows, whole, copies = s.shape(left)[:-1], left, s.shape(right)[:-2]
    if len(copies) < len(rows) and (prod(copies) == 1 or copies == rows[:-1]):
        right = _shared_matrix(s, right) or right
    while s.rank(right) == 2 and (node := source(s, whole, "Reshape")):
        if s.shape(node.inputs[0])[-1:] != s.shape(left)[-1:]:
            break
        whole = node.inputs[0]
    x = prepare(s, 0, whole, -1)
    result = s.op("MatMul", x, s.cast(prepare(s, 1, right, -1), s.dtype(x)))
    return result if whole == left else s.reshape(result, *rows, s.shape(right)[-1])


def dense(s: Site, prepare: Prepare) -> str:
    w = relayout(s, s.inputs[1], s.attr("weight_layout", "NC"), "NC")
    return _product(s, prepare, s.inputs[0], _swapped(s, w, swap=True))


def _matmul(s: Site, prepare: Prepare) -> str:
    left, right = (_swapped(s, x, s.attr(f"transpose_{name}")) for x, name in zip(s.inputs, "ab", strict=True))
    return _product(s, prepare, left, right)


def _shared_matrix(s: Site, x: str) -> str:
    """The matrix that every item of a batch is a copy of, if there is one. Front ends pass a weight so."""
    node = s.draft.producer.get(x)
    if node is None or s.rank(x) <= 2:
        return x if s.rank(x) == 2 else ""
    inner = node.inputs[0]
    if node.op == "Transpose" and set(node.attrs["perm"][-2:]) == {s.rank(x) - 1, s.rank(x) - 2}:
        matrix = _shared_matrix(s, inner)
        return matrix and _swapped(s, matrix, node.attrs["perm"][-1] != s.rank(x) - 1)
    if node.op in ("Expand", "Reshape") and s.shape(inner)[-2:] == s.shape(x)[-2:]:
        return _shared_matrix(s, inner)
    return ""


def batch_matmul(s: Site, prepare: Prepare) -> str:
    left, right = _swapped(s, s.inputs[0], s.attr("transpose_a")), s.inputs[1]
    right = _swapped(s, right, s.attr("transpose_b", s.shape(right)[-1] == s.shape(left)[-1]))
    return _product(s, prepare, left, right)


def _pooled(s: Site, x: str, **window: Sequence[int] | int | None) -> str:
    """With no window, the pool is global."""
    largest = "max" in s.op_type
    op = ("" if window else "Global") + ("MaxPool" if largest else "AveragePool")
    native = is_float(s, x) or (op == "MaxPool" and s.dtype(x) in ("int8", "uint8"))
    return s.cast(s.op(op, x if native else floating(s, x), **window), s.dtype(x))


def pool(s: Site, x: str) -> str:
    return _pooled(
        s,
        x,
        kernel_shape=_each(s, "pool_size", 1),
        strides=_each(s, "strides", 1),
        dilations=_each(s, "dilation", 1),
        pads=_pads(s),
        ceil_mode=s.attr("ceil_mode", 0),
        count_include_pad=None if "max" in s.op_type else s.attr("count_include_pad", 0),
    )


def _adaptive_pool(s: Site, x: str) -> str:
    """Where the sizes do not divide, windows of one size stand for the uneven ones."""
    sizes = s.shape(x)[2:]
    wanted = _each(s, "output_size", 1) if s.attr("output_size") or "global" in s.op_type else list(sizes)
    if set(wanted) == {1}:
        return _pooled(s, x)
    strides = [size // count for size, count in zip(sizes, wanted, strict=True)]
    if not all(strides):
        return s.op("Resize", x, "", "", [*s.shape(x)[:2], *wanted])
    kernel = [size - (count - 1) * stride for size, count, stride in zip(sizes, wanted, strides, strict=True)]
    return x if prod(kernel) == 1 else _pooled(s, x, kernel_shape=kernel, strides=strides)


def _resized(s: Site, x: str, sizes: Sequence[int], method: str, coordinates: str) -> str:
    mode = _RESIZE_MODES.get(method.lower(), method.lower())
    coordinates = "align_corners" if s.attr("align_corners") else coordinates
    shape = [*s.shape(x)[:2], *sizes]
    resized = s.op("Resize", x, "", "", shape, mode=mode, coordinate_transformation_mode=coordinates)
    return s.cast(resized, s.attr("out_dtype", "void").replace("void", s.dtype(x)))


def _resize(s: Site, x: str) -> str:
    coordinates = s.attr("coordinate_transformation_mode", "half_pixel")
    return _resized(s, x, given(s, 1, "size"), s.attr("method", "linear"), coordinates)


def _upsample(s: Site, x: str) -> str:
    names = [f"scale_{axis.lower()}" for axis in spatial_axes(s)]
    scales = [s.operand(i)[0] if s.input(i) else s.attr(name, s.attr("scale", 1)) for i, name in enumerate(names, 1)]
    sizes = [round(size * scale) for size, scale in zip(s.shape(x)[2:], scales, strict=True)]
    return _resized(s, x, sizes, s.attr("method", "nearest"), "asymmetric")


def _grid_sample(s: Site, x: str) -> str:
    mode = s.attr("method", "bilinear").removeprefix("bi")
    grid = s.inputs[1] if s.shape(1)[1] != s.rank() - 2 else move_axis(s, s.inputs[1], 1, -1)
    options = {"padding_mode": s.attr("padding_mode", "zeros"), "align_corners": s.attr("align_corners", 1)}
    return s.op("GridSample", x, grid, mode=mode, **options)


def _roi_align(s: Site, x: str) -> str:
    images = s.cast(s.reshape(s.slice(s.inputs[1], 1, 0, 1), -1), "int64")
    height, width = _each(s, "pooled_size", 1)
    options = {"sampling_ratio": max(s.attr("sample_ratio", 0), 0), "spatial_scale": float(s.attr("spatial_scale"))}
    boxes = s.slice(s.inputs[1], 1, 1, 5)
    return s.op("RoiAlign", x, boxes, images, output_height=height, output_width=width, **options)


def _epsilon(s: Site) -> float:
    return float(s.attr("epsilon", 1e-5))


def _on_channels(s: Site, build: Callable[[str], str]) -> str:
    axis = s.attr("channel_axis", s.attr("axis", 1))
    return move_axis(s, build(move_axis(s, s.inputs[0], axis, 1)), 1, axis)


def _batch_norm(s: Site) -> list[str]:
    """TVM's importers leave Relax's `training` at its default, which is on, so it says nothing."""
    result = _on_channels(s, lambda x: s.op("BatchNormalization", x, *s.inputs[1:], epsilon=_epsilon(s)))
    return [result, *s.inputs[3:]]


def _instance_norm(s: Site) -> str:
    return _on_channels(s, lambda x: s.op("InstanceNormalization", x, *s.inputs[1:], epsilon=_epsilon(s)))


def _group_norm(s: Site) -> str:
    return _on_channels(s, lambda x: group_norm(s, x, s.inputs[1], s.inputs[2], s.attr("num_groups"), _epsilon(s)))


def _local_response_norm(s: Site) -> str:
    attrs = {name: float(s.attr(name, default)) for name, default in (("alpha", 1e-4), ("beta", 0.75), ("bias", 2))}
    return _on_channels(s, lambda x: s.op("LRN", x, size=s.attr("size", 5), **attrs))


def _row_norm(s: Site) -> str:
    every = range(s.rank())
    axes = [every[axis] for axis in s.attr("axes", [s.attr("axis", -1)])]
    order = [*(axis for axis in every if axis not in axes), *axes]
    op = "RMSNormalization" if "rms" in s.op_type else "LayerNormalization"
    x = s.transpose(s.inputs[0], *order)
    result = s.op(op, x, *(s.cast(w, s.dtype()) for w in s.inputs[1:]), axis=-len(axes), epsilon=_epsilon(s))
    return s.transpose(result, *map(order.index, every))


def _l2_normalise(s: Site) -> str:
    x = s.inputs[0]
    squares = s.op("ReduceSumSquare", x, s.attr("axis", range(s.rank())))
    return s.op("Div", x, s.op("Sqrt", s.op("Max", squares, s.attr("eps", 0.0))))


def _depth_to_space(s: Site, x: str) -> str:
    return s.op("DepthToSpace", x, blocksize=s.attr("block_size", 1), mode=s.attr("mode", "DCR"))


def _space_to_batch(s: Site) -> str:
    blocks, pads = s.attr("block_shape"), s.attr("paddings")
    count = len(blocks)
    x = s.op("Pad", s.inputs[0], [*pads[::2], *pads[1::2]], "", range(1, count + 1))
    batch, *sizes = s.shape(x)
    outer, rest = [size // block for size, block in zip(sizes, blocks, strict=False)], sizes[count:]
    x = s.reshape(x, batch, *(n for pair in zip(outer, blocks, strict=True) for n in pair), prod(rest))
    x = permute(s, x, [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count + 2, 2)])
    return s.reshape(x, batch * prod(blocks), *outer, *rest)


def _batch_to_space(s: Site) -> str:
    (batch, *sizes), blocks, crops = s.shape(), s.attr("block_shape"), s.attr("crops")
    count = len(blocks)
    x = s.reshape(s.inputs[0], *blocks, batch // prod(blocks), *sizes[:count], prod(sizes[count:]))
    x = permute(s, x, [count, *(axis for i in range(count) for axis in (count + 1 + i, i)), 2 * count + 1])
    whole = [size * block for size, block in zip(sizes, blocks, strict=False)]
    stops = [size - crop for size, crop in zip(whole, crops[1::2], strict=True)]
    return s.op("Slice", s.reshape(x, -1, *whole, *sizes[count:]), crops[::2], stops, range(1, count + 1))


def _einsum(s: Site) -> str:
    if not (equation := s.attr("equation", s.attr("subscripts"))):
        raise UnsupportedError
    return s.op("Einsum", *s.inputs, equation=equation)


def imaging(build: Callable[[Site, str], str]) -> Rule:
    return lambda s: on_image(s, lambda x: build(s, x))


_POOLS = [f"{kind}_pool{count}d" for kind in ("avg", "max") for count in (1, 2, 3)]
_CONVOLUTIONS = [f"nn.conv{count}d{kind}" for count in (1, 2, 3) for kind in ("", "_transpose")]
_CONVOLUTIONS += ["nn.contrib_conv2d_NCHWc", "nn.contrib_depthwise_conv2d_NCHWc"]
_ADAPTIVE_POOLS = [f"{kind}_{name}" for kind in ("nn.global", "nn.adaptive", "contrib.adaptive") for name in _POOLS]
RULES: dict[str, Rule] = {
    **dict.fromkeys(_CONVOLUTIONS, _plain(convolution)),
    **dict.fromkeys(["nn.dense", "nn.contrib_dense_pack"], _plain(dense)),
    **dict.fromkeys(["matmul", "nn.matmul"], _plain(_matmul)),
    **{f"nn.{name}": imaging(pool) for name in _POOLS},
    **dict.fromkeys(_ADAPTIVE_POOLS, imaging(_adaptive_pool)),
    **{f"image.resize{kind}": imaging(_resize) for kind in ("", "1d", "2d", "3d")},
    **dict.fromkeys(["nn.upsampling", "nn.upsampling3d"], imaging(_upsample)),
    **dict.fromkeys(["nn.layer_norm", "nn.rms_norm"], _row_norm),
    **dict.fromkeys(["nn.fast_softmax", "nn.softmax"], lambda s: s.op("Softmax", s.inputs[0], axis=s.axis(-1))),
    "einsum": _einsum,
    "image.grid_sample": imaging(_grid_sample),
    "nn.batch_matmul": _plain(batch_matmul),
    "nn.batch_norm": _batch_norm,
    "nn.batch_to_space_nd": _batch_to_space,
    "nn.depth_to_space": imaging(_depth_to_space),
    "nn.dropout": lambda s: [s.inputs[0], s.filled(s.shape(), 1, s.dtype()) if s.wants(1) else ""],
    "nn.group_norm": _group_norm,
    "nn.instance_norm": _instance_norm,
    "nn.l2_normalize": _l2_normalise,
    "nn.log_softmax": lambda s: s.op("LogSoftmax", s.inputs[0], axis=s.axis(-1)),
    "nn.lrn": _local_response_norm,
    "nn.space_to_batch_nd": _space_to_batch,
    "nn.space_to_depth": imaging(lambda s, x: s.op("SpaceToDepth", x, blocksize=s.attr("block_size", 1))),
    "vision.roi_align": imaging(_roi_align),
}
