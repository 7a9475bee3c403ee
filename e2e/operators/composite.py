"""ONNX operators that are a few of the graph's own, which fusion then joins into one kernel."""

from collections.abc import Sequence
from math import prod

from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError


def group_norm(s: Site, x: str, scale: str, shift: str, groups: int, epsilon: float) -> str:
    """Channels come first. The scale and the shift have a value for each channel, or for each group."""
    shape, dtype = s.shape(x), s.dtype(x)
    rows = s.reshape(x, shape[0], groups, -1)
    rows = s.op("InstanceNormalization", rows, *(s.filled([groups], n, dtype) for n in (1, 0)), epsilon=epsilon)
    y = s.reshape(rows, shape[0], s.size(scale), -1)
    scale, shift = (s.along(s.cast(weight, dtype), 1, 3) for weight in (scale, shift))
    return s.reshape(s.op("Add", s.op("Mul", y, scale), shift), *shape)


def _group_normalisation(s: Site) -> str:
    x, scale, shift = s.inputs
    return group_norm(s, x, scale, shift, s.attr("num_groups"), s.attr("epsilon", 1e-5))


def band(s: Site, x: str, low: int | None, high: int | None, fill: float) -> str:
    return s.primitive("Band", [x], s.shape(x), s.dtype(x), low=low, high=high, fill=fill)


def _trilu(s: Site) -> str:
    if s.input(1) and s.value(1) is None:
        distance = s.op("Sub", positions(s, s.shape()[-1], 1, 2), positions(s, s.shape()[-2], 0, 2))
        kept = s.op("GreaterOrEqual" if s.attr("upper", 1) else "LessOrEqual", distance, s.inputs[1])
        return s.op("Where", kept, s.inputs[0], s.const(0, s.dtype()))
    (k,) = s.operand(1, default=[0])
    return band(s, s.inputs[0], k, None, 0) if s.attr("upper", 1) else band(s, s.inputs[0], None, k, 0)


def _local_response_norm(s: Site) -> str:
    (batch, channels, *_), x, size = s.shape(), s.inputs[0], s.attr("size")
    squares = s.reshape(s.op("Mul", x, x), batch, 1, channels, -1)
    pads = [(size - 1) // 2, 0, size // 2, 0]
    mean = s.op("AveragePool", squares, kernel_shape=[size, 1], pads=pads, count_include_pad=1)
    base = s.op("Add", s.op("Mul", s.reshape(mean, *s.shape()), s.attr("alpha", 1e-4)), s.attr("bias", 1.0))
    return s.op("Div", x, s.op("Pow", base, s.attr("beta", 0.75)))


def _lp_normalisation(s: Site) -> str:
    norm = s.op("ReduceL1" if s.attr("p", 2) == 1 else "ReduceL2", s.inputs[0], [s.axis(-1)])
    return s.op("Div", s.inputs[0], s.op("Max", norm, 1e-12))


def _lp_pool(s: Site) -> str:
    p = s.attr("p", 2)
    powers = s.op("Pow", s.op("Abs", s.inputs[0]), p)
    if s.op_type == "GlobalLpPool":
        return s.op("Pow", s.op("ReduceSum", powers, range(2, s.rank())), 1 / p)
    window = {name: s.attr(name) for name in ("auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides")}
    mean = s.op("AveragePool", powers, count_include_pad=1, **window)
    return s.op("Pow", s.op("Mul", mean, prod(window["kernel_shape"])), 1 / p)


def positions(s: Site, count: int, axis: int, rank: int) -> str:
    """0 to count - 1 along one axis."""
    return s.along(s.op("Range", s.const(0), count, 1), axis, rank)


def _one_hot(s: Site) -> str:
    rank = len(s.out)
    axis = s.attr("axis", -1) % rank
    index, depth = s.op("Unsqueeze", s.cast(s.inputs[0], "int64"), [axis]), s.out[axis]
    index = s.op("Where", s.op("Less", index, 0), s.op("Add", index, depth), index)
    off, on = (s.slice(s.inputs[2], 0, i, i + 1) for i in (0, 1))
    return s.op("Where", s.op("Equal", index, positions(s, depth, axis, rank)), on, off)


def _hardmax(s: Site) -> str:
    axis = s.axis(-1 if s.opset >= 13 else 1)
    x = s.inputs[0] if s.opset >= 13 else s.reshape(s.inputs[0], *s.shape()[:axis], -1)
    hit = s.op("Equal", s.op("ArgMax", x, axis=axis), positions(s, s.shape(x)[axis], axis, s.rank(x)))
    return s.reshape(s.cast(hit, s.dtype()), *s.shape())


def _gather_nd(s: Site) -> str:
    """The indexed axes are merged into one, with the batch's."""
    shape, lead, depth = s.shape(), s.attr("batch_dims", 0), s.shape(1)[-1]
    indexed, flat = shape[lead : lead + depth], ""
    index = s.reshape(s.cast(s.inputs[1], "int64"), prod(shape[:lead]), -1, depth)
    for i, size in enumerate(indexed):
        earlier = flat or positions(s, prod(shape[:lead]), 0, 3)
        flat = s.op("Add", s.op("Mod", s.slice(index, 2, i, i + 1), size), s.op("Mul", earlier, size))
    rows = s.reshape(s.inputs[0], prod(shape[: lead + depth]), *shape[lead + depth :])
    # Even a single known index stays a Gather, so that re-batching can give each item an index of its own.
    out = *s.shape(1)[:-1], *shape[lead + depth :]
    return s.primitive("Gather", [rows, s.reshape(flat, *s.shape(1)[:-1])], out, s.dtype(), axis=0)


def _reverse_sequence(s: Site) -> str:
    time, rank = s.attr("time_axis", 0), s.rank()
    step, lengths = positions(s, s.shape()[time], time, rank), s.along(s.inputs[1], s.attr("batch_axis", 1), rank)
    source = s.op("Where", s.op("Less", step, lengths), s.op("Sub", s.op("Sub", lengths, 1), step), step)
    return s.op("GatherElements", s.inputs[0], s.op("Expand", source, s.shape()), axis=time)


def _max_unpool(s: Site) -> str:
    flat = (s.reshape(x, -1) for x in s.inputs[1::-1])
    return s.reshape(s.op("ScatterElements", s.filled([prod(s.out)], 0, s.dtype()), *flat), *s.out)


def deformable_conv(
    s: Site,
    operands: Sequence[str],
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    pads: Sequence[int],
    groups: int,
) -> str:
    """Each tap is sampled at its offset, and a 1x1 convolution then takes the taps as channels.

    The operands are those of DeformConv, and `pads` those at the start of each axis.
    """
    x, weight, offsets, bias, mask = operands
    if s.rank(x) != 4:
        raise UnsupportedError
    (batch, _, *image), (filters, _, *kernel), (_, channels, *pixels) = s.shape(x), s.shape(weight), s.shape(offsets)
    taps = prod(kernel)
    if channels % (2 * taps):
        raise s.mismatch("the offsets do not suit the weight")
    images = batch * channels // (2 * taps)
    offsets, places = s.reshape(offsets, images, *kernel, 2, *pixels), []
    for i in (1, 0):
        tap = s.op("Mul", positions(s, kernel[i], 1 + i, 6), dilations[i])
        start = s.op("Mul", positions(s, pixels[i], 4 + i, 6), strides[i])
        fixed = s.cast(s.op("Sub", s.add(tap, start), pads[i]), s.dtype(x))
        place = s.op("Add", s.op("Mul", s.add(s.slice(offsets, 3, i, i + 1), fixed), 2 / image[i]), 1 / image[i] - 1)
        places.append(s.reshape(place, images, taps, prod(pixels), 1))
    samples = s.op("GridSample", s.reshape(x, images, -1, *image), s.op("Concat", *places, axis=3))
    samples = s.op("Mul", samples, s.reshape(mask, images, 1, taps, -1)) if mask else samples
    return s.op(
        "Conv", s.reshape(samples, batch, -1, *pixels), s.reshape(weight, filters, -1, 1, 1), bias, group=groups
    )


def _deform_conv(s: Site) -> str:
    window = {name: s.attr(name, [default] * 2) for name, default in (("strides", 1), ("dilations", 1), ("pads", 0))}
    return deformable_conv(s, [s.input(i) for i in range(5)], groups=s.attr("group", 1), **window)


RULES: dict[str, Rule] = {
    "DeformConv": _deform_conv,
    "Expm1": lambda s: s.op("Sub", s.op("Exp", s.inputs[0]), 1),
    "GatherND": _gather_nd,
    "GlobalLpPool": _lp_pool,
    "GroupNormalization": _group_normalisation,
    "Hardmax": _hardmax,
    "Log1p": lambda s: s.op("Log", s.op("Add", s.inputs[0], 1)),
    "LpNormalization": _lp_normalisation,
    "LpPool": _lp_pool,
    "LRN": _local_response_norm,
    "MaxUnpool": _max_unpool,
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "Trilu": _trilu,
}
