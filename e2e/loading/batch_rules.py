"""Where each of the graph's operators puts the batch that an operand holds, and which operands were sized for it."""

from collections.abc import Callable, Collection, Iterable
from math import prod
from typing import NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node

# Operators without a lowering that are known to work across the leading axis.
_MIXING = ops.names("BatchNormalization CumProd CumSum EyeLike Range Unique")


class BatchPlace(NamedTuple):
    """Where a tensor holds the batch."""

    axis: int
    outer: int = 1  # the size of whatever a reshape has merged into that axis, ahead of the batch


class BatchRules:
    def __init__(self, graph: Graph, batch: int, places: Callable[[str], Collection[BatchPlace]]) -> None:
        """`places` tells where a tensor can hold the batch, as far as that is known."""
        self._tensors, self._batch, self._places = graph.tensors, batch, places

    def follow(self, node: Node, index: int, place: BatchPlace) -> set[BatchPlace]:
        """Where the output can hold the batch of one input: nowhere, if the node mixes its items."""
        shape, out = self._shape(node.inputs[index]), self._shape(node.output)
        if node.op == "Reshape":
            return self._through_reshape(prod(shape[: place.axis]) * place.outer, out)
        if node.op == "Tile":
            return {BatchPlace(place.axis, place.outer * out[place.axis] // shape[place.axis])}
        if node.op == "NonZero":
            return {BatchPlace(1)} if out[1] % self._batch == 0 else set()
        if node.op == "NonMaxSuppression":
            return {BatchPlace(0, place.outer)} if index < 2 and not place.axis and out[0] % self._batch == 0 else set()
        if node.op == "ScatterND":
            return self._through_scatter(node, index, place)
        if node.op == ops.OPAQUE:
            return self._through_opaque(node, index, place)
        if node.op == "DeformableAttention" and index in (1, 2):  # The levels' sizes only happen to have the batch's.
            return set(self._places(node.inputs[0]))
        if place.axis == _indexed_axis(node, index):
            return self._picked(node)
        if node.op == "ScatterElements" and place.axis == node.attrs["axis"]:
            return {place} if index == 0 else self._anywhere(out, [place.axis], node.inputs[0])
        axis = self._aligned(node, index, place.axis)
        return set() if axis is None or out[axis] != shape[place.axis] else {BatchPlace(axis, place.outer)}

    def baked_axis(self, node: Node, index: int, place: BatchPlace) -> int | None:
        """The axis along which an operand without a batch was nevertheless sized for one, such as a class token.

        `place` is that of the node's output.
        """
        shape, op = self._shape(node.inputs[index]), node.op
        axis = place.axis - len(self._shape(node.output)) + len(shape)
        if op == "Reshape":  # a loop's first state
            return axis
        if op == "Recurrence":
            return 1 if index < 3 else None
        if op == "ScatterND":
            return self._baked_in_scatter(node, index, place)
        if op == "Gather":
            axis = place.axis - node.attrs["axis"]
            return axis if index == 1 and 0 <= axis < len(shape) else None
        if op == "GatherElements":
            return axis if index == 1 or axis != node.attrs["axis"] else None
        if op == "NonMaxSuppression":
            return 0 if index < 2 else None
        if op == "RoiAlign":
            return 0 if index in (1, 2) else None
        if op == "DeformableAttention":
            return None if index in (1, 2) else 0
        if op in ("Concat", "GridSample", "ScatterElements"):
            return axis
        broadcasts = (
            op in ops.POINTWISE - {"BatchNormalization"}
            or (op == "MatMul" and axis < len(shape) - 2)
            or (op == "Gemm" and index == 2)
        )
        return axis if broadcasts and axis >= 0 and shape[axis] > 1 else None

    def _shape(self, name: str) -> tuple[int, ...]:
        return self._tensors[name].shape

    def _aligned(self, node: Node, index: int, axis: int) -> int | None:
        """The output's axis that an axis of an input becomes, if the node keeps its positions apart."""
        rank, out_rank = len(self._shape(node.inputs[index])), len(self._shape(node.output))
        op, attrs, broadcast = node.op, node.attrs, axis + out_rank - rank
        if op == "Transpose":
            return int(attrs["perm"].index(axis))
        if op in ops.ROWWISE:
            dropped = sum(a < axis for a in attrs["axes"]) if out_rank < rank else 0
            return None if index or axis in attrs["axes"] else axis - dropped
        if op == "MatMul":
            other = len(self._shape(node.inputs[1 - index]))
            if rank == 1 or axis == rank - 1 - index:
                return None
            return broadcast if other > 1 else min(axis, out_rank - 1)
        if op == "Gemm":
            if index == 2:
                return broadcast
            kept = 1 - attrs["transB"] if index else attrs["transA"]
            return index if axis == kept else None
        if op == "Gather":
            return int(attrs["axis"] + axis) if index else axis if axis < attrs["axis"] else broadcast
        if op == "Recurrence":
            return 1 if axis == 1 and index < 3 else None
        if op in ("Concat", "CumProd", "CumSum", "DFT", "TopK"):
            return None if axis == attrs["axis"] else axis
        if op in ("DeformableAttention", "GridSample", "RoiAlign", "STFT"):
            return None if axis or (index and op == "STFT") else 0
        if op in ops.CONVOLUTIONS | ops.POOLS:
            return None if axis or (index and op != "MaxPoolIndices") else 0
        return broadcast

    def _through_reshape(self, ahead: int, out: tuple[int, ...]) -> set[BatchPlace]:
        """A reshape keeps the order of elements, so the batch still has `ahead` positions before it."""
        return {
            BatchPlace(axis, ahead // before)
            for axis, size in enumerate(out)
            if ahead % (before := prod(out[:axis])) == 0 and size % (ahead // before * self._batch) == 0
        }

    def _anywhere(self, shape: tuple[int, ...], axes: Iterable[int], like: str) -> set[BatchPlace]:
        """Those of these axes where the tensor `like` has the batch. If it has none, all that have room for it."""
        if places := self._places(like):
            return {place for place in places if place.axis in axes}
        return {BatchPlace(axis) for axis in axes if shape[axis] % self._batch == 0}

    def _picked(self, node: Node) -> set[BatchPlace]:
        """Indices into the batch's own axis, as in `x[arange(batch), last]`. Each item has its share of them."""
        indices = node.inputs[1]
        if not self._places(indices) and not self._tensors[indices].constant:
            return set()
        shape, first = self._shape(indices), node.attrs["axis"] if node.op == "Gather" else 0
        axes = range(1 if node.op == "RoiAlign" else len(shape))
        return {BatchPlace(first + axis, outer) for axis, outer in self._anywhere(shape, axes, indices)}

    def _through_scatter(self, node: Node, index: int, place: BatchPlace) -> set[BatchPlace]:
        """The updates have the leading axes of the indices, and then the data's axes that are not indexed."""
        *leading, depth = self._shape(node.inputs[1])
        if index == 0:
            return {place}
        if place.axis < len(leading):
            return self._anywhere(self._shape(node.output), range(depth), node.inputs[0])
        return {BatchPlace(place.axis - len(leading) + depth, place.outer)} if index == 2 else set()

    def _baked_in_scatter(self, node: Node, index: int, place: BatchPlace) -> int | None:
        *leading, depth = self._shape(node.inputs[1])
        if index == 0:
            return place.axis
        if place.axis >= depth:
            return place.axis - depth + len(leading) if index == 2 else None
        known = [other.axis for name in node.inputs[1:] for other in self._places(name)]
        # A slice's indices have an axis for each of the data's, as long as that one where it is taken whole.
        size = self._shape(node.output)[place.axis]
        fitting = [axis for axis, n in enumerate(leading) if n % self._batch == 0]
        fitting.sort(key=lambda axis: (leading[axis] != size, axis != place.axis))
        return next(iter(known or fitting), None)

    def _through_opaque(self, node: Node, index: int, place: BatchPlace) -> set[BatchPlace]:
        """An operator with no rule is taken to keep the items apart if all its outputs keep the batch's axis."""

        def kept(name: str, at: BatchPlace) -> bool:
            leading = self._shape(name)[: at.axis + 1]
            same = [self._shape(output)[: at.axis + 1] for output in node.outputs]
            return all(shape[-1:] == leading[-1:] and len(shape) == len(leading) for shape in same)

        if node.attrs["op"] in _MIXING:
            return set()
        if kept(node.inputs[index], place):
            return {place}
        # Another operand may pick from this one's items, as regions do from images.
        return {at for name in node.inputs for at in self._places(name) if not place.axis and kept(name, at)}


def _indexed_axis(node: Node, index: int) -> int | None:
    """The axis of this operand into which the second operand points, if it does."""
    if node.op in ("Gather", "GatherElements") and index == 0:
        return int(node.attrs["axis"])
    return 0 if node.op == "RoiAlign" and index not in (1, 2) else None
