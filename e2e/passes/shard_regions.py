"""Find what tensor parallelism divides: from a product that sums over a divided axis, back to those that make it."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from math import prod
from typing import NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node

Shares = dict[int, Fraction]  # for each divided axis of a tensor, the part of it that one GPU has
_WEIGHT_VIEWS = ops.names("Cast Dequantize Reshape Slice Transpose")
_KEEP_AXES = ops.names("CumProd CumSum Pad Tile")


class _Axis(NamedTuple):
    operand: int  # among a node's inputs and then its outputs
    axis: int


class _IndivisibleError(Exception):
    """A node needs the whole of an axis that would be divided."""


@dataclass
class Region:
    """What is divided between one row-parallel product and the column-parallel products before it."""

    row: Node
    nodes: set[Node] = field(default_factory=set)
    activations: dict[str, Shares] = field(default_factory=dict)
    constants: dict[tuple[Node, str], Shares] = field(default_factory=dict)  # as each reader has them
    is_even: bool = True  # each GPU gets a whole number of heads and channels


def is_weight(graph: Graph, name: str) -> bool:
    """A constant, or a part of one that the data picks, as a router does among experts."""
    while not graph.tensors[name].constant and (node := graph.producer.get(name)) and node.op in _WEIGHT_VIEWS:
        name = node.inputs[0]
    return graph.tensors[name].constant


def has_weight(graph: Graph, node: Node) -> bool:
    return node.op in ops.PRODUCTS and is_weight(graph, node.inputs[1])


def find_regions(graph: Graph, gpus: int) -> list[Region]:
    """The deepest product is tried first, so that it takes in any with a weight for each head that come before it."""
    regions: list[Region] = []
    taken: set[Node] = set()
    for node in reversed(graph.nodes):
        if node not in taken and has_weight(graph, node):
            try:
                regions.append(_Search(graph, node, taken).region(gpus))
            except _IndivisibleError:
                continue
            taken |= regions[-1].nodes
    return regions


class _Search:
    """Spreads a division from each tensor to its writer and its readers."""

    def __init__(self, graph: Graph, row: Node, taken: Collection[Node]) -> None:
        self._graph, self._taken, self._region = graph, taken, Region(row)
        self._waiting: list[Node] = [row]
        self._fused: dict[tuple[str, int], None] = {}  # the axes that are sliced into parts, such as Q, K and V

    def region(self, gpus: int) -> Region:
        graph, region = self._graph, self._region
        for axis in _summed_axes(graph, region.row):
            self._divide(region.row, axis, Fraction(1, gpus))
        while self._waiting or self._fused:
            if self._waiting:
                self._visit(self._waiting.pop())
            else:
                self._divide_fused(*self._fused.popitem()[0])
        inputs = (name for name in region.activations if name in graph.inputs)
        has_column = any(has_weight(graph, node) for node in region.nodes - {region.row})
        # A cache is divided with its heads, but an input that is only a product's operand is the caller's to give.
        if not has_column or any(region.row in graph.consumers[name] for name in inputs):
            raise _IndivisibleError
        return region

    def _shape(self, node: Node, operand: int) -> tuple[int, ...]:
        return self._graph.tensors[(*node.inputs, *node.outputs)[operand]].shape

    def _shares(self, node: Node, operand: int) -> Shares:
        name = (*node.inputs, *node.outputs)[operand]
        return self._region.constants.get((node, name)) or self._region.activations.get(name, {})

    def _divide(self, node: Node, place: _Axis, share: Fraction) -> None:
        name = (*node.inputs, *node.outputs)[place.operand]
        if self._graph.tensors[name].constant:
            self._region.constants.setdefault((node, name), {})[place.axis] = share
            self._note_size(name, place.axis, share)
        else:
            self._divide_activation(name, place.axis, share)

    def _divide_activation(self, name: str, axis: int, share: Fraction) -> None:
        graph, shares = self._graph, self._region.activations.setdefault(name, {})
        if axis not in shares:
            shares[axis] = share
            self._note_size(name, axis, share)
            self._waiting += filter(None, (graph.producer.get(name), *graph.consumers.get(name, ())))
        elif shares[axis] != share:
            raise _IndivisibleError

    def _note_size(self, name: str, axis: int, share: Fraction) -> None:
        if (self._graph.tensors[name].shape[axis] * share).denominator > 1:
            self._region.is_even = False

    def _visit(self, node: Node) -> None:
        if node in self._taken:
            raise _IndivisibleError
        self._region.nodes.add(node)
        if node.op == "Reshape":
            self._reshape(node)
            return
        linked = [*_linked_axes(self._graph, node)]
        if node is self._region.row:
            linked.append(_summed_axes(self._graph, node))
        for operand in range(len(node.inputs) + len(node.outputs)):
            for axis, share in list(self._shares(node, operand).items()):
                places = next((places for places in linked if (operand, axis) in places), None)
                if places is not None:
                    for place in places:
                        self._divide(node, place, share)
                elif node.op != "Slice":
                    raise _IndivisibleError
                elif operand and self._graph.tensors[node.inputs[0]].constant:
                    self._divide(node, _Axis(0, axis), share)
                elif operand and axis not in self._shares(node, 0):
                    self._fused[node.inputs[0], axis] = None
                elif not operand and axis not in self._shares(node, len(node.inputs)):
                    self._check_part(node, axis)

    def _check_part(self, node: Node, axis: int) -> None:
        """A part of a divided axis may stay whole, as one key head does, only if the other parts gave the share."""
        slices = (x for x in self._graph.consumers[node.inputs[0]] if x.op == "Slice")
        if not any(axis in self._region.activations.get(x.output, {}) for x in slices):
            self._divide_activation(node.output, axis, self._shares(node, 0)[axis])

    def _divide_fused(self, name: str, axis: int) -> None:
        """Each part shrinks by its own share. Parts that nothing divides stay whole."""
        graph, size = self._graph, self._graph.tensors[name].shape[axis]
        lost = {}
        for node in (node for node in graph.consumers[name] if node.op == "Slice"):
            share = self._region.activations.get(node.output, {}).get(axis, Fraction(1))
            lost[node.attrs["starts"][axis]] = graph.tensors[node.output].shape[axis] * (1 - share)
        if (share := 1 - Fraction(sum(lost.values())) / size) <= 0:
            raise _IndivisibleError
        self._divide_activation(name, axis, share)

    def _reshape(self, node: Node) -> None:
        sides = 0, len(node.inputs)
        for groups in _matching_axes(self._shape(node, sides[0]), self._shape(node, sides[1])):
            known = [prod(self._shares(node, x).get(i, 1) for i in axes) for x, axes in zip(sides, groups, strict=True)]
            if known[0] == known[1]:
                continue
            if 1 not in known:
                raise _IndivisibleError
            side = known.index(1)
            self._spread(node, sides[side], groups[side], Fraction(known[1 - side]))

    def _spread(self, node: Node, operand: int, axes: Sequence[int], share: Fraction) -> None:
        """Divide the outermost of these axes, which has the heads.

        With fewer key heads than GPUs, each GPU has one, and the query heads that share it are divided further.
        """
        shape = self._shape(node, operand)
        axes = [axis for axis in axes if shape[axis] > 1]
        if not axes:
            raise _IndivisibleError
        outer, *inner = axes[1:] if axes[0] == 0 and len(axes) > 1 and len(shape) > 3 else axes  # 0 is then the batch
        rest = share * shape[outer]
        if rest < 1 and rest.numerator == 1 and inner and inner[0] < len(shape) - 1:
            self._divide(node, _Axis(operand, inner[0]), rest)
            share /= rest
        self._divide(node, _Axis(operand, outer), share)


def _matching_axes(first: Sequence[int], second: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of axes that hold the same elements before and after a reshape."""
    if 0 in first:
        raise _IndivisibleError
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (first, second))
    while left:
        before, after = [left.pop(0)], [right.pop(0)]
        while excess := prod(first[axis] for axis in before) - prod(second[axis] for axis in after):
            if excess > 0:
                after.append(right.pop(0))
            else:
                before.append(left.pop(0))
        yield before, after


def column_axis(graph: Graph, node: Node) -> int:
    """The axis of a product's second operand that its output keeps."""
    return 0 if node.attrs.get("transB") else len(graph.tensors[node.inputs[1]].shape) - 1


def _summed_axes(graph: Graph, node: Node) -> list[_Axis]:
    left, right = (len(graph.tensors[name].shape) for name in node.inputs[:2])
    if right < 2:
        raise _IndivisibleError
    return [
        _Axis(0, 0 if node.attrs.get("transA") else left - 1),
        _Axis(1, 1 if node.attrs.get("transB") else right - 2),
    ]


def _linked_axes(graph: Graph, node: Node) -> Iterator[list[_Axis]]:
    """The sets of axes that a node works along independently, so that all of a set can be divided together."""
    shapes = [graph.tensors[name].shape for name in (*node.inputs, *node.outputs)]
    out, rank = len(node.inputs), len(shapes[-1])

    def broadcast(axis: int, operands: Sequence[int]) -> list[_Axis]:
        places = (_Axis(x, axis - rank + len(shapes[x])) for x in operands)
        return [x for x in places if x.axis >= 0 and shapes[x.operand][x.axis] == shapes[out][axis]]

    every = range(len(shapes))
    if node.op in ops.POINTWISE - {"BatchNormalization"} or node.op in (
        "Expand",
        "LayerNormalization",
        "RMSNormalization",
    ):
        # A norm across heads also exchanges one number for each token, which is left out.
        yield from (broadcast(axis, every) for axis in range(rank))
    elif node.op in ("Softmax", "LogSoftmax"):
        yield from (broadcast(axis, every) for axis in range(rank) if axis not in node.attrs["axes"])
    elif node.op in ops.REDUCTIONS and len(node.outputs) == 1:
        kept = [axis for axis in range(len(shapes[0])) if axis not in node.attrs["axes"]]
        yield from ([_Axis(0, x), _Axis(out, x if rank == len(shapes[0]) else i)] for i, x in enumerate(kept))
    elif node.op == "Transpose":
        yield from ([_Axis(0, source), _Axis(out, axis)] for axis, source in enumerate(node.attrs["perm"]))
    elif node.op == "Concat":
        yield from ([_Axis(x, axis) for x in every] for axis in range(rank))
    elif node.op == "Slice" or node.op in _KEEP_AXES:
        kept = [axis for axis in range(rank) if shapes[0][axis] == shapes[out][axis] and axis != node.attrs.get("axis")]
        yield from ([_Axis(0, axis), _Axis(out, axis)] for axis in kept)
    elif node.op == "Gather" and not graph.tensors[node.inputs[0]].constant:
        picked, added = node.attrs["axis"], len(shapes[1]) - 1
        kept = [axis for axis in range(len(shapes[0])) if axis != picked]
        yield from ([_Axis(0, axis), _Axis(out, axis if axis < picked else axis + added)] for axis in kept)
    elif node.op == "Conv" and node.attrs["groups"] == shapes[0][1] == shapes[out][1]:  # each channel on its own
        yield [_Axis(0, 1), *(_Axis(x, 0) for x in range(1, out)), _Axis(out, 1)]
    elif node.op in ops.PRODUCTS and min(len(shapes[0]), len(shapes[1])) >= 2:
        yield from (broadcast(axis, (0, 1, out)) for axis in range(rank - 2))
        if has_weight(graph, node):
            yield [_Axis(1, column_axis(graph, node)), *broadcast(rank - 1, every[2:])]
