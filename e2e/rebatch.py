"""Change the batch size of a static graph, where every node treats the batch's items apart."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph, Node, Tensor
from cdmpp.errors import ModelError


class _Place(NamedTuple):
    """Where a tensor holds the batch."""

    axis: int
    outer: int = 1  # the size of whatever a reshape has merged into that axis, ahead of the batch


def rebatch(graph: Graph, old: int, new: int) -> Graph:
    def scaled(tensor: Tensor, axis: int) -> Tensor:
        return replace(tensor, shape=tuple(n // old * new if i == axis else n for i, n in enumerate(tensor.shape)))

    places = {name: _Place(0) for name in graph.inputs if graph.tensors[name].shape[:1] == (old,)}
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        found = {_follow(graph, node, i, places[x], old) for i, x in enumerate(node.inputs) if x in places}
        inputs = list(node.inputs)
        if found:
            place = found.pop()
            if place is None or found:
                raise _unsound(node, old)
            places[node.output] = place
            for i, name in enumerate(inputs):
                if name not in places and (axis := _baked_axis(graph, node, i, place)) is not None:
                    if not tensors[name].constant:
                        raise _unsound(node, old)
                    inputs[i] = f"{name} (re-batched along {axis})"
                    tensors[inputs[i]] = scaled(tensors[name], axis)
        nodes.append(replace(node, inputs=tuple(inputs)))
    tensors |= {name: scaled(graph.tensors[name], place.axis) for name, place in places.items()}
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _follow(graph: Graph, node: Node, index: int, place: _Place, batch: int) -> _Place | None:
    """Where the output holds the batch of one input, or None if the node mixes its items."""
    shape, out = graph.tensors[node.inputs[index]].shape, graph.tensors[node.output].shape
    op, axis, attrs = node.op, place.axis, node.attrs
    aligned: int | None = axis + len(out) - len(shape)
    if op == "Reshape":
        return _through_reshape(prod(shape[:axis]) * place.outer, out, batch)
    if op == "Transpose":
        aligned = attrs["perm"].index(axis)
    elif op in ops.REDUCTIONS | ops.NORMALISATIONS:
        dropped = sum(a < axis for a in attrs["axes"]) if len(out) < len(shape) else 0
        aligned = None if index or axis in attrs["axes"] else axis - dropped
    elif op == "MatMul":
        vector = any(len(graph.tensors[name].shape) < 2 for name in node.inputs)
        aligned = None if vector or axis == len(shape) - 1 - index else aligned
    elif op == "Gemm":
        aligned = 0 if index != 1 and axis == (0 if index else attrs["transA"]) else None
    elif op == "Gather" and index:
        aligned = attrs["axis"] + axis
    elif op in ("Gather", "GatherElements", "Concat") and not (op == "GatherElements" and index):
        aligned = None if axis == attrs["axis"] else axis if axis < attrs["axis"] else aligned
    elif op == ops.OPAQUE or (op in ops.CONVOLUTIONS | ops.POOLS and (index or axis)):
        aligned = None
    return None if aligned is None or out[aligned] != shape[axis] else _Place(aligned, place.outer)


def _through_reshape(ahead: int, out: tuple[int, ...], batch: int) -> _Place | None:
    """A reshape keeps the order of elements, so the batch still has `ahead` positions before it."""
    places = [
        _Place(axis, ahead // before)
        for axis, size in enumerate(out)
        if ahead % (before := prod(out[:axis])) == 0 and size % (ahead // before * batch) == 0
    ]
    return min(places, key=lambda place: place.outer, default=None)


def _baked_axis(graph: Graph, node: Node, index: int, place: _Place) -> int | None:
    """The axis along which an operand without a batch was nevertheless sized for one, such as a class token."""
    shape, out = graph.tensors[node.inputs[index]].shape, graph.tensors[node.output].shape
    axis = place.axis - len(out) + len(shape)
    if node.op == "Concat" or (node.op == "GatherElements" and index):
        return axis
    broadcasts = node.op in ops.POINTWISE - {"BatchNormalization"} or (node.op == "MatMul" and axis < len(shape) - 2)
    return axis if broadcasts and axis >= 0 and shape[axis] > 1 else None


def _unsound(node: Node, old: int) -> ModelError:
    return ModelError(
        f"The model was exported for a batch of {old} and cannot be re-batched: the node '{node.name}'"
        f" ({node.source_op}) does not keep the batch's items apart. Export it with an open batch dimension."
    )
