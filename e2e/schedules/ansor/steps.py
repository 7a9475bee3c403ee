"""Follow Ansor's steps straight to the loop tree that they make.

`tir.py` replays them into TIR, and a test holds the two to the same tree. This way is over twenty times
quicker, which is what lets two cores learn from every record, and an estimate choose among many candidates.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from cdmpp.e2e.schedules.computation import Term, computation
from cdmpp.errors import DataError
from cdmpp.predictor.ast.loops import Access, Buffer, Digit, Index, Leaf, Loop, divided, is_shared_out, scaled, span
from cdmpp.predictor.workload import ceil_div

# Ansor's annotations, by number.
KINDS = (
    *("serial", "unrolled", "vector", "parallel", "vthread"),
    *(f"{unit}Idx.{axis}" for axis in "xyz" for unit in ("block", "thread")),
)
_OPERATIONS = {"input": 0, "pad": 0, "product": 2}

_Part = tuple[int, float, float]  # axis, stride, extent


@dataclass(eq=False, slots=True)
class _Cut:
    """One of a stage's loops, and the parts of the stage's axes that it runs through, innermost first."""

    loop: Loop
    parts: list[_Part]
    asked: int = 0  # the extent that a split gave it, before the stage's region cut it short


@dataclass(eq=False, slots=True)
class _Node:
    buffer: Buffer
    reduction: Sequence[int]
    reads: Sequence[tuple["_Node", Sequence[Sequence[Term]]]]
    operations: int = 0
    selects: bool = False
    unroll: int = 0
    inlined: bool = False
    target: "_Node | None" = None  # the stage that it is computed at
    # A stage's extents are known only once its readers are scheduled, so the steps on its loops wait here.
    steps: list[Sequence[Any]] = field(default_factory=list)
    outer: list[Loop] = field(default_factory=list)
    loops: list[Loop] = field(default_factory=list)
    uses: list[Sequence[Index]] = field(default_factory=list)  # the indices at which readers read it


def loop_tree(key: str, steps: str) -> list[Leaf]:
    try:
        nodes = _stages(key)
        listed = json.loads(steps)
        for step in listed:
            _apply(step, listed, nodes)
        live = [node for node in nodes if node.reads and not node.inlined]
        leaves = {node: _resolve(node) for node in reversed(live)}
    except (IndexError, ValueError, TypeError, KeyError, ZeroDivisionError):
        raise DataError("the steps do not fit the workload") from None
    tree = [leaves[node] for node in _in_order(live, None)]
    for node in nodes:
        node.target = None  # An estimate pauses the garbage collector, so cycles would pile up.
    return tree


def _stages(key: str) -> list[_Node]:
    dtype, stages = computation(key)
    width = np.dtype(dtype).itemsize
    nodes: dict[str, _Node] = {}
    for stage in stages:
        reads = [(nodes[read.stage], read.indices) for read in stage.reads]
        operations = _OPERATIONS.get(stage.operation, 1)
        nodes[stage.name] = _Node(Buffer(stage.name, "global", stage.shape, width), stage.reduction, reads, operations)
        nodes[stage.name].selects = stage.operation == "pad" and stage.shape != nodes[stage.reads[0].stage].buffer.shape
    return list(nodes.values())


def _apply(step: Sequence[Any], steps: Sequence[Sequence[Any]], nodes: list[_Node]) -> None:
    name, place = step[:2]
    node = nodes[place]
    if name == "SP":
        node.steps.append(("split", step[2], step[4], step[5]))
    elif name == "FSP":
        lengths = steps[step[3]][4]
        node.steps.append(("split", step[2], [*lengths[: step[4] - 1], prod(lengths[step[4] - 1 :])], True))
    elif name == "FFSP":
        node.steps.append(("split", step[2], [prod(steps[i][4][step[4]] for i in step[3])], step[5]))
    elif name in ("RE", "FU", "AN"):
        node.steps.append((name, *step[2:]))
    elif name == "PR":
        pragma, _, value = step[3].partition("$")
        node.unroll = int(value) if pragma == "auto_unroll_max_step" else node.unroll
    elif name == "CA":
        node.target, node.inlined = nodes[step[2]], False
        nodes[step[2]].steps.append(("CA", step[3], node))
    elif name in ("CI", "CR"):
        node.target, node.inlined = None, name == "CI"
    elif name == "CHW":
        cache = _Node(_like(node, step[2]), node.reduction, node.reads, node.operations, node.selects)
        node.reduction, node.reads, node.operations, node.selects = (), [_whole(cache)], 0, False
        nodes.insert(place, cache)
    elif name == "CHR":
        cache = _Node(_like(node, step[2]), (), [_whole(node)])
        for reader in (nodes[i] for i in step[3]):
            reader.reads = [(cache if source is node else source, index) for source, index in reader.reads]
        nodes.insert(place + 1, cache)
    elif name != "SA":
        raise DataError(f"the step {name} is not supported")


def _like(node: _Node, scope: str) -> Buffer:
    return Buffer(f"{node.buffer.name}_{scope}", scope, node.buffer.shape, node.buffer.width)


def _whole(node: _Node) -> tuple[_Node, Sequence[Sequence[Term]]]:
    return node, [(Term(axis),) for axis in range(len(node.buffer.shape))]


def _resolve(node: _Node) -> Leaf:
    offsets, extents = _region(node)
    cuts = [_Cut(Loop(extent), [(axis, 1, extent)]) for axis, extent in enumerate([*extents, *node.reduction])]
    attached = _schedule(cuts, node)
    node.loops = [*node.outer, *(cut.loop for cut in cuts)]
    for child, cut in attached.items():
        child.outer = node.loops[: len(node.outer) + cuts.index(cut) + 1]
        child.unroll = child.unroll or node.unroll

    axes: list[list[Digit]] = [*offsets, *([] for _ in node.reduction)]
    for cut in cuts:
        period = 1.0
        for axis, stride, extent in cut.parts:
            if extent > 1:
                axes[axis].append(Digit(stride, extent, cut.loop, period))
                period *= extent
    reads: list[Access] = []
    parts = [node, *_read(node, axes, reads)]
    return Leaf(
        node.loops,
        Access(node.buffer, axes[: len(offsets)]),
        reads,
        sum(part.operations for part in parts),
        any(part.selects for part in parts),
        node.unroll,
    )


def _region(node: _Node) -> tuple[list[list[Digit]], Sequence[int]]:
    """Where the part that the stage computes each time starts, and its size."""
    shape = node.buffer.shape
    if node.target is None:
        return [[] for _ in shape], shape
    shared = node.buffer.scope == "shared"
    fixed = {loop for loop in node.outer if not (shared and is_shared_out(loop))}
    extents = [
        min(size, round(max(span(d for d in use[i] if d.loop not in fixed) for use in node.uses)))
        for i, size in enumerate(shape)
    ]
    return [[digit for digit in index if digit.loop in fixed] for index in node.uses[0]], extents


def _schedule(cuts: list[_Cut], node: _Node) -> dict[_Node, _Cut]:
    """Apply the stage's steps to its loops, and return the stages that are computed at each."""
    attached: dict[_Node, _Cut] = {}
    for name, where, *rest in node.steps:
        if name == "split":
            old = [cuts[where]]
            cuts[where : where + 1] = new = _split(old[0], *rest)
        elif name == "FU":
            old = [cuts[i] for i in where]
            loop = Loop(prod([cut.loop.extent for cut in old]))
            cuts[where[0] : where[-1] + 1] = new = [_Cut(loop, [part for cut in old[::-1] for part in cut.parts])]
        else:
            if name == "RE":
                if sorted(where) != list(range(len(cuts))):
                    raise ValueError
                cuts[:] = [cuts[i] for i in where]
            elif name == "AN":
                loop = cuts[where].loop
                loop.kind = KINDS[rest[0]]
                if loop.kind.startswith("threadIdx"):  # All threads are launched, even where some are idle.
                    loop.extent = max(loop.extent, cuts[where].asked)
            elif rest[0].target is node:
                attached[rest[0]] = cuts[where]
            continue
        attached.update({child: new[-1] for child, cut in attached.items() if cut in old})
    return attached


def _split(cut: _Cut, lengths: Sequence[int], inner: bool) -> list[_Cut]:
    left, parts, pieces = cut.loop.extent, cut.parts, []
    if not inner:  # the lengths are the outer extents
        lengths = [*lengths[1:], ceil_div(left, prod(lengths))]
    for length in reversed(lengths):
        if length < 1:
            raise ValueError
        taken, parts = _deal(parts, length)
        pieces.append(_Cut(Loop(min(length, left)), taken, length))
        left = ceil_div(left, length)
    return [_Cut(Loop(left), parts), *reversed(pieces)]


def _deal(parts: list[_Part], trips: float) -> tuple[list[_Part], list[_Part]]:
    """The parts that the first `trips` run through, and the others."""
    if trips > 1:
        for i, (axis, stride, extent) in enumerate(parts):
            if extent > trips:
                return [*parts[:i], (axis, stride, trips)], [(axis, stride * trips, extent / trips), *parts[i + 1 :]]
            trips /= extent
        return parts, []
    return [], parts


def _read(node: _Node, axes: Sequence[Index], found: list[Access]) -> Iterator[_Node]:
    """Add the stage's reads to `found`, through any inlined stages, and yield those."""
    for source, terms in node.reads:
        indices = [[digit for term in dimension for digit in _term(term, axes)] for dimension in terms]
        if source.inlined:
            yield source
            yield from _read(source, indices, found)
        else:
            source.uses.append(indices)
            found.append(Access(source.buffer, indices))


def _term(term: Term, axes: Sequence[Index]) -> Index:
    index = axes[term.axis]
    return scaled(index if term.divisor == 1 else divided(index, term.divisor)[0], term.scale)


def _in_order(nodes: Sequence[_Node], target: _Node | None) -> Iterator[_Node]:
    """Stages at outer loops run before those at inner ones, and all before the stage that they are computed at."""
    for node in sorted((node for node in nodes if node.target is target), key=lambda node: len(node.outer)):
        yield from _in_order(nodes, node)
        yield node
