"""Sorting, selecting, scattering and sampling: operators that a library runs as a routine of its own."""

from cdmpp.e2e.ir import ops
from cdmpp.e2e.operators.composite import positions
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError


def _top_k(s: Site) -> list[str]:
    typed = [(s.outputs[0], s.out, s.dtype()), (s.outputs[1], s.out, "int64")]
    return s.write("TopK", s.inputs[:1], typed, {"axis": s.axis(-1), "largest": s.attr("largest", 1)})


def _non_zero(s: Site) -> str:
    count = s.tracer.guesses.count(s, 1, s.size())
    flat = s.inputs[0] if s.rank() else s.reshape(s.inputs[0], 1)
    return s.write("NonZero", [flat], [(s.outputs[0], (s.rank(), count), "int64")], {})[0]


def _compress(s: Site) -> str:
    x, axis = (s.inputs[0], s.axis(0)) if "axis" in s.attributes else (s.reshape(s.inputs[0], -1), 0)
    count = s.tracer.guesses.count(s, axis, min(s.size(1), s.shape(x)[axis]))
    kept = s.primitive("NonZero", s.inputs[1:], (1, count), "int64")
    return s.op("Gather", x, s.reshape(kept, count), axis=axis)


def _unique(s: Site) -> list[str]:
    """It has no lowering, but its sizes have a bound."""
    shape, axis = (s.shape(), s.axis(0)) if "axis" in s.attributes else ((s.size(),), 0)
    count = s.tracer.guesses.count(s, axis, shape[axis])
    shapes = [(*shape[:axis], count, *shape[axis + 1 :]), (count,), (shape[axis],), (count,)]
    typed = list(zip(s.outputs, shapes, [s.dtype(), *["int64"] * 3], strict=False))
    return s.write(ops.OPAQUE, s.inputs, typed, {"op": s.op_type})


def _non_max_suppression(s: Site) -> str:
    batch, classes, boxes = s.shape(1)
    most = s.tracer.guesses.value(s, s.inputs[2], boxes, bounded=True).item() if s.input(2) else 0
    most = max(0, min(most, boxes))
    count = s.tracer.guesses.count(s, 0, batch * classes * most)
    thresholds = s.input(3) or s.const(0, "float32"), s.input(4) or s.const(-3e38, "float32")
    inputs = [*s.inputs[:2], *map(s.reshape, thresholds)]
    attrs = {"most": most, "centred": s.attr("center_point_box", 0)}
    return s.write("NonMaxSuppression", inputs, [(s.outputs[0], (count, 3), "int64")], attrs)[0]


def _cumulate(s: Site) -> str:
    (axis,) = s.operand(1)

    def oriented(x: str) -> str:
        return s.op("Slice", x, [-1], [-s.size() - 1], [axis], [-1]) if s.attr("reverse") else x

    attrs = {"axis": range(s.rank())[axis], "exclusive": s.attr("exclusive", 0)}
    return oriented(s.primitive(s.op_type, [oriented(s.inputs[0])], s.shape(), s.dtype(), **attrs))


def _scatter(s: Site) -> str:
    if s.attr("reduction", "none") not in ("none", "add", "mul", "min", "max"):
        raise UnsupportedError
    op, attrs = ("ScatterND", {}) if s.op_type == "ScatterND" else ("ScatterElements", {"axis": s.axis(0)})
    return s.primitive(op, s.inputs, s.shape(), s.dtype(), reduction=s.attr("reduction", "none"), **attrs)


def _update_cache(s: Site) -> str:
    axis, rank = s.axis(-2), s.rank()
    index = s.add(positions(s, s.shape(1)[axis], axis, rank), s.input(2) and s.along(s.inputs[2], 0, rank))
    if s.attr("mode") == "circular":
        index = s.op("Mod", index, s.shape()[axis])
    inputs = [s.inputs[0], s.op("Expand", index, s.shape(1)), s.inputs[1]]
    return s.node("ScatterElements", inputs, axis=axis, reduction="none", in_place=True)


def _grid_sample(s: Site) -> str:
    mode = s.attr("mode", "linear").removeprefix("bi")
    if s.rank() != 4 and (s.rank() != 5 or mode == "cubic"):
        raise UnsupportedError
    attrs = {"mode": mode, "padding": s.attr("padding_mode", "zeros"), "corners": s.attr("align_corners", 0)}
    return s.primitive("GridSample", s.inputs, (*s.shape()[:2], *s.shape(1)[1:-1]), s.dtype(), **attrs)


def _roi_align(s: Site) -> str:
    if s.attr("mode", "avg") != "avg":
        raise UnsupportedError
    coordinates = s.attr("coordinate_transformation_mode", "half_pixel" if s.opset >= 16 else "")
    return s.node(
        samples=s.attr("sampling_ratio", 0),
        scale=s.attr("spatial_scale", 1.0),
        aligned=coordinates == "half_pixel",
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys(["CumProd", "CumSum"], _cumulate),
    **dict.fromkeys(["Scatter", "ScatterElements", "ScatterND"], _scatter),
    "Compress": _compress,
    "GridSample": _grid_sample,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "RoiAlign": _roi_align,
    "TensorScatter": _update_cache,
    "TopK": _top_k,
    "Unique": _unique,
}
