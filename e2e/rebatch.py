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

    places = _locate(graph, old)
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        inputs = list(node.inputs)
        for i, name in enumerate(inputs if node.output in places else []):
            if name not in places and (axis := _baked_axis(graph, node, i, places[node.output])) is not None:
                if not tensors[name].constant:
                    raise _unsound(node, old)
                inputs[i] = f"{name} (re-batched along {axis})"
                tensors[inputs[i]] = scaled(tensors[name], axis)
        nodes.append(replace(node, inputs=tuple(inputs)))
    tensors |= {name: scaled(graph.tensors[name], place.axis) for name, place in places.items()}
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _locate(graph: Graph, batch: int) -> dict[str, _Place]:
    """A reshape can hide a batch of 1 in either of two axes, and only later nodes tell which.

    So gather each tensor's possible places, strike out those that a reader cannot take, and then choose.
    """
    states = (node.output for node in graph.nodes if node.op == "Reshape" and node.attrs.get("varies"))
    options = {name: {_Place(0)} for name in (*graph.inputs, *states) if graph.tensors[name].shape[:1] == (batch,)}

    # All outputs of a node hold the batch in the same place.
    first = {name: node.output for node in graph.nodes for name in node.outputs[1:]}

    def batched(node: Node) -> list[tuple[int, str]]:
        return [(i, name) for i, name in enumerate(first.get(x, x) for x in node.inputs) if name in options]

    def narrow(node: Node) -> None:
        for i, name in batched(node):
            reached = {to for place in options[name] for to in _follow(graph, node, i, place, batch)}
            options[node.output] = reached & options.get(node.output, reached)
            if not options[node.output]:
                raise _unsound(node, batch)

    for node in graph.nodes:
        narrow(node)
    for node in reversed(graph.nodes):
        for i, name in batched(node):
            options[name] = {p for p in options[name] if _follow(graph, node, i, p, batch) & options[node.output]}
    for node in filter(batched, graph.nodes):
        narrow(node)
        options[node.output] = {min(options[node.output], key=lambda place: (place.outer, place.axis))}
    places = {name: place for name, (place,) in options.items()}
    return places | {name: places[head] for name, head in first.items() if head in places}


def _follow(graph: Graph, node: Node, index: int, place: _Place, batch: int) -> set[_Place]:
    """Where the output can hold the batch of one input: nowhere, if the node mixes its items."""
    shape, out = graph.tensors[node.inputs[index]].shape, graph.tensors[node.output].shape
    op, axis, attrs = node.op, place.axis, node.attrs
    aligned: int | None = axis + len(out) - len(shape)
    if op == "Reshape":
        return _through_reshape(prod(shape[:axis]) * place.outer, out, batch)
    if op == "Transpose":
        aligned = attrs["perm"].index(axis)
    elif op in ops.ROWWISE:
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
    elif op == "Recurrence":
        aligned = 1 if axis == 1 and index < 3 else None
    elif op in ("CumProd", "CumSum", "GridSample", "ScatterElements", "TopK"):
        aligned = None if axis == attrs.get("axis") or (op == "GridSample" and axis) else axis
    elif op in ops.ROUTINES or op == ops.OPAQUE or (op in ops.CONVOLUTIONS | ops.POOLS and (index or axis)):
        aligned = None
    return set() if aligned is None or out[aligned] != shape[axis] else {_Place(aligned, place.outer)}


def _through_reshape(ahead: int, out: tuple[int, ...], batch: int) -> set[_Place]:
    """A reshape keeps the order of elements, so the batch still has `ahead` positions before it."""
    return {
        _Place(axis, ahead // before)
        for axis, size in enumerate(out)
        if ahead % (before := prod(out[:axis])) == 0 and size % (ahead // before * batch) == 0
    }


def _baked_axis(graph: Graph, node: Node, index: int, place: _Place) -> int | None:
    """The axis along which an operand without a batch was nevertheless sized for one, such as a class token."""
    shape, out = graph.tensors[node.inputs[index]].shape, graph.tensors[node.output].shape
    axis = place.axis - len(out) + len(shape)
    if node.op == "Reshape":  # a loop's first state
        return 0
    if node.op == "Recurrence":
        return 1 if index < 3 else None
    if node.op in ("Concat", "GridSample", "ScatterElements") or (node.op == "GatherElements" and index):
        return axis
    broadcasts = node.op in ops.POINTWISE - {"BatchNormalization"} or (node.op == "MatMul" and axis < len(shape) - 2)
    return axis if broadcasts and axis >= 0 and shape[axis] > 1 else None


def _unsound(node: Node, old: int) -> ModelError:
    fault = "is not known to keep" if node.op == ops.OPAQUE else "does not keep"
    return ModelError(
        f"The model was exported for a batch of {old} and cannot be re-batched: the node '{node.name}'"
        f" ({node.source_op}) {fault} the batch's items apart. Export it with an open batch dimension."
    )
