"""TVM's layouts, such as NHWC. The graph has channels first, as an exporter to ONNX would leave it.

A rule for channels-last data transposes its result back. The next rule looks through that transpose, so in a
network that is channels-last throughout, all but the first and the last end up with no reader.
"""

import re
from collections.abc import Callable, Sequence
from math import prod

from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.operators.site import Site

_EXPLICIT = ("transpose", "permute_dims", "swapaxes")


def source(s: Site, x: str, op: str) -> Node | None:
    """The node that writes `x`, if it is such an operator."""
    node = s.draft.producer.get(x)
    return node if node and node.op == op else None


def permute(s: Site, x: str, perm: Sequence[int]) -> str:
    """Two transposes in a row become one, or none."""
    if sorted(perm) != list(range(s.rank(x))):
        raise s.mismatch(f"{list(perm)} is no order of {s.rank(x)} axes")
    if earlier := source(s, x, "Transpose"):
        x, perm = earlier.inputs[0], [earlier.attrs["perm"][axis] for axis in perm]
    return s.transpose(x, *perm)


def move_axis(s: Site, x: str, axis: int, to: int) -> str:
    axes = list(range(s.rank(x)))
    moved = axes.pop(axis)
    axes.insert(to % s.rank(x), moved)
    return x if axes == sorted(axes) else permute(s, x, axes)


def is_put_back(s: Site, x: str) -> bool:
    """Whether `x` is a channels-first result that a rule has transposed to channels last."""
    node = source(s, x, "Transpose")
    return bool(node and node.source_op not in _EXPLICIT and node.attrs["perm"] == (0, *range(2, s.rank(x)), 1))


def first_axis(axis: int, rank: int) -> int:
    """Where an axis of a channels-last tensor is once the channels are first."""
    return [0, *range(2, rank), 1][axis]


def elementwise(s: Site, build: Callable[..., str], *operands: str) -> str:
    """Apply `build` to operands that broadcast against each other, in the layout that they were computed in."""
    rank = max(map(s.rank, operands))
    if not any(s.rank(x) == rank and is_put_back(s, x) for x in operands):
        return build(*operands)

    def moved(x: str) -> str:
        shape = (1,) * (rank - s.rank(x)) + s.shape(x)
        if s.size(x) == 1 and not is_put_back(s, x):
            return x
        if s.size(x) == shape[-1] and not is_put_back(s, x):
            return s.along(x, 1, rank)
        return move_axis(s, s.reshape(x, *shape), -1, 1)

    return move_axis(s, build(*map(moved, operands)), 1, -1)


def relayout(s: Site, x: str, old: str, new: str) -> str:
    """A layout may split an axis, as NCHW4c does."""
    if old == new:
        return x
    before, after = (re.findall(r"[A-Z]|\d+[a-z]", layout) for layout in (old, new))
    if len(before) != s.rank(x):
        raise s.mismatch(f"the layout {old} has {len(before)} axes")
    axes = [part for part in after if part.isupper()]
    x = permute(s, x, [before.index(part) for axis in axes for part in _parts(before, axis)])
    if len(before) == len(after) == len(axes):
        return x
    sizes = dict(zip((part for axis in axes for part in _parts(before, axis)), s.shape(x), strict=True))
    split, shape = [part for axis in axes for part in _parts(after, axis)], []
    for axis in axes:
        whole = prod(sizes[part] for part in _parts(before, axis))
        factors = [int(part[:-1]) for part in _parts(after, axis)[1:]]
        shape += [whole // prod(factors), *factors]
    return permute(s, s.reshape(x, *shape), [split.index(part) for part in after])


def _parts(layout: Sequence[str], axis: str) -> list[str]:
    return [axis, *(part for part in layout if part[-1] == axis.lower())]


def spatial_axes(s: Site) -> str:
    """The letters W, HW or DHW, by the 1d, 2d or 3d in the operator's name. HW if it has none."""
    found = re.search(r"([123])d", s.op_type)
    return "DHW"[-int(found[1]) if found else -2 :]


def on_image(s: Site, build: Callable[[str], str], key: str = "layout") -> str:
    """Apply `build` to the first input with its channels first."""
    standard = "NC" + spatial_axes(s)
    layout = s.attr(key, standard)
    result = build(relayout(s, s.inputs[0], layout, standard))
    return relayout(s, result, standard, s.attr("out_layout", layout))
