"""Resize as TIR, one axis at a time. TOPI's own works the scale out from the sizes, which were rounded down."""

from collections.abc import Callable
from typing import Any

from tvm import te, tirx

from cdmpp.e2e.ir.graph import Node, Tensor

Expr = Any

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "ceil": te.ceil,
    "floor": te.floor,
    "round_prefer_ceil": lambda at: te.floor(at + 0.5),
    "round_prefer_floor": lambda at: te.ceil(at - 0.5),
}


def lower_resize(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x,) = inputs
    for axis, *line in node.attrs["lines"]:
        x = _along(node, x, axis, out.shape[axis], line)
    return x


def _along(node: Node, x: te.Tensor, axis: int, size: int, line: list[float]) -> te.Tensor:
    (before, scale, after), last = map(float, line), int(x.shape[axis]) - 1
    mode, (steepness, excludes) = node.attrs["mode"], node.attrs["cubic"]

    def weight(distance: Expr) -> Expr:
        if mode == "linear":
            return 1 - distance
        near = ((steepness + 2) * distance - (steepness + 3)) * distance * distance + 1
        return tirx.Select(distance <= 1, near, (((distance - 5) * distance + 8) * distance - 4) * steepness)

    def point(*index: Expr) -> Expr:
        def read(at: Expr) -> Expr:
            return x(*index[:axis], tirx.max(tirx.min(at.astype("int32"), last), 0), *index[axis + 1 :])

        at = (index[axis].astype("float32") + before) / scale + after
        if mode == "nearest":
            return read(_ROUNDINGS[node.attrs["rounding"]](at))
        taps = [te.floor(at) + i for i in ((0, 1) if mode == "linear" else (-1, 0, 1, 2))]
        weights = [weight(te.abs(at - tap)) for tap in taps]
        if excludes:
            inside = (te.all(tap >= 0, tap <= last).astype("float32") for tap in taps)
            weights = [w * kept for w, kept in zip(weights, inside, strict=True)]
        total: Expr = sum(w * read(tap).astype("float32") for w, tap in zip(weights, taps, strict=True))
        return (total / sum(weights)).astype(x.dtype)

    return te.compute([size if i == axis else n for i, n in enumerate(x.shape)], point, "resize")
