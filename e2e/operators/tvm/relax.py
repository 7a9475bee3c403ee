"""Relax's operators. Most are Relay's under the same name or another, with shapes as operands."""

from cdmpp.e2e.operators.attention import attend
from cdmpp.e2e.operators.composite import positions
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.e2e.operators.tvm import elementwise, qnn, relay, tensors
from cdmpp.e2e.operators.tvm.layouts import permute

_RENAMED = {
    "astype": "cast",
    "concat": "concatenate",
    "dynamic_strided_slice": "strided_slice",
    "flip": "reverse",
    "gather_elements": "gather",
    "index_tensor": "adv_index",
    "nn.leakyrelu": "nn.leaky_relu",
    "permute_dims": "transpose",
    "wrap_param": "cast",
}
_MARKERS = [
    *("builtin.stop_lift_params", "grad.end_checkpoint", "grad.no_grad", "grad.start_checkpoint", "hint_on_device"),
    *("memory.ensure_zero_offset", "shape_to_tensor", "tensor_to_shape", "to_vdevice"),
]
_TIR_PADS = {"circular_pad": "wrap", "mirror_pad": "reflect", "pad": "constant", "replicate_pad": "edge"}


def _call_tir(s: Site) -> str:
    """TVM's ONNX importer lowers Clip, Pad and Tile at once, to functions named after TOPI's. Shapes tell the rest."""
    name = s.attr("function", "").rstrip("0123456789")
    if name in ("maximum", "minimum") and len(s.inputs) == 2:
        return elementwise.arithmetic(s, name[:3].title(), *s.inputs)
    if name not in (*_TIR_PADS, "tile") or len(s.inputs) != 1 or len(s.out) != s.rank():
        raise UnsupportedError
    sizes = list(zip(s.shape(), s.out, strict=True))
    if name == "tile":
        return s.op("Tile", s.inputs[0], [new // old for old, new in sizes])
    before, after = [(new - old) // 2 for old, new in sizes], [(new - old + 1) // 2 for old, new in sizes]
    return s.op("Pad", s.inputs[0], before + after, mode=_TIR_PADS[name])


def _attention(s: Site) -> str:
    """Its tensors have the tokens ahead of the heads."""
    query, key, value = (permute(s, x, (0, 2, 1, 3)) for x in s.inputs[:3])
    high = {None: None, "TopLeft": 0, "BottomRight": s.shape(1)[1] - s.shape()[1]}[s.attr("causal_mask")]
    low = None if high is None or not s.attr("window_size") else high - s.attr("window_size") + 1
    result = attend(s, query, key, value, scale=s.attr("scale"), masks=[s.input(3)], low=low, high=high)
    return permute(s, result.output, (0, 2, 1, 3))


def _strided_slice(s: Site) -> str:
    x, axes, starts, stops = s.inputs[:4]
    return s.op("Slice", x, starts, stops, axes, s.input(4))


def _slice_scatter(s: Site) -> str:
    x, part, start, _, step = s.inputs
    axis = s.axis(0)
    index = s.op("Add", s.op("Mul", positions(s, s.shape(part)[axis], axis, s.rank()), step), start)
    return s.op("ScatterElements", x, s.op("Expand", index, s.shape(part)), part, axis=axis)


def _index_put(s: Site) -> str:
    index = tensors.stacked_indices(s, s.inputs[1:-1])
    *lead, depth = s.shape(index)
    return tensors.scatter_nd(s, index, s.op("Expand", s.inputs[-1], [*lead, *s.shape()[depth:]]))


def _pixel_shuffle(s: Site) -> str:
    images = s.reshape(s.inputs[0], -1, *s.shape()[-3:])
    result = s.op("DepthToSpace", images, blocksize=s.attr("upscale_factor"), mode="CRD")
    return s.reshape(result, *s.shape()[:-3], *s.shape(result)[1:])


def _eye(s: Site) -> str:
    like = s.op_type == "eye_like"
    rows, columns = s.shape() if like else (s.operand(i)[0] for i in (0, 1))
    hit = s.op("Equal", s.op("Add", positions(s, rows, 0, 2), s.inputs[-1]), positions(s, columns, 1, 2))
    return s.cast(hit, tensors.dtype_or(s, s.dtype() if like else "float32"))


RULES: dict[str, Rule] = {
    **{name: rule for name, rule in relay.RULES.items() if name != "layout_transform"},  # Relax's takes an index map
    **{name: relay.RULES[original] for name, original in _RENAMED.items()},
    **dict.fromkeys(_MARKERS, lambda s: s.inputs),
    **dict.fromkeys(["argmax", "argmin"], lambda s: elementwise.arg_reduce(s, "int64")),
    **dict.fromkeys(["eye", "eye_like"], _eye),
    **dict.fromkeys(["nn.attention", "nn.attention_bias"], _attention),
    "call_tir": _call_tir,
    "dequantize": qnn.dequantize,
    "expand_dims": lambda s: s.op("Unsqueeze", s.inputs[0], s.attr("axis")),
    "flatten": lambda s: s.reshape(s.inputs[0], s.size()),
    "full": lambda s: tensors.full(s, s.inputs[1], s.operand(0), s.dtype(1)),
    "gather_nd": lambda s: tensors.gather_nd(s, s.inputs[1]),
    "index_put": _index_put,
    "nn.pixel_shuffle": _pixel_shuffle,
    "nonzero": lambda s: s.op("NonZero", s.inputs[0]),
    "outer": lambda s: s.op("Mul", s.along(s.inputs[0], 0, 2), s.inputs[1]),
    "quantize": qnn.quantize,
    "scatter_nd": lambda s: tensors.scatter_nd(s, *s.inputs[1:]),
    "shape_of": lambda s: s.const(s.shape()),
    "size": lambda s: s.const(s.size()),
    "slice_scatter": _slice_scatter,
    "strided_slice": _strided_slice,
    "tril": lambda s: tensors.triangle(s, upper=False),
    "triu": lambda s: tensors.triangle(s, upper=True),
}
