"""From an ONNX model and the user's sizes to a graph."""

from dataclasses import dataclass

import networkx as nx
import onnx
import onnx.inliner

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph, Node
from cdmpp.e2e.onnx_nodes import to_nodes
from cdmpp.e2e.onnx_shapes import Scope, declared_shape, node_name
from cdmpp.e2e.rebatch import rebatch
from cdmpp.e2e.sizes import Sizes, bind
from cdmpp.errors import ModelError


@dataclass(frozen=True)
class Loaded:
    graph: Graph
    batch: int
    assumptions: tuple[str, ...]


def load(model: onnx.ModelProto, sizes: Sizes) -> Loaded:
    _check_whole(model)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise ModelError(f"The model's local functions cannot be inlined: {error}") from None
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    sparse = {tensor.values.name: tensor for tensor in model.graph.sparse_initializer}
    inputs = {info.name: info.type for info in model.graph.input if info.name not in weights | sparse}
    outputs = tuple(info.name for info in model.graph.output)
    for name, info in inputs.items():
        if not info.HasField("tensor_type"):
            raise ModelError(f"The input '{name}' is not a plain tensor, and cdmpp reads no sequences or maps.")
    binding = bind({name: declared_shape(info) for name, info in inputs.items()}, sizes)

    scope = Scope(model, binding.dims, trust_stated=not binding.resized)
    for name, shape in binding.shapes.items():
        scope.add(name, shape, inputs[name].tensor_type.elem_type)
    for name, tensor in weights.items():
        scope.add_stored(name, tensor)
    for name, packed in sparse.items():
        scope.add(name, tuple(packed.dims), packed.values.data_type, constant=True)
    protos = _live_in_order(model.graph, set(scope.tensors))
    for proto in protos:
        if binding.resized and proto.op_type == "Resize" and any(proto.input[3:]):
            raise ModelError(
                f"--shape cannot apply: the node '{node_name(proto)}' resizes to a size that was fixed at export."
                " Export the model at the new size, or with open dimensions."
            )
    needed = {*outputs, *(name for proto in protos for name in proto.input if name)}
    nodes = [node for proto in protos for node in _convert(proto, scope, needed)]

    graph, assumptions = Graph(tuple(nodes), scope.tensors, tuple(inputs), outputs).pruned(), binding.assumptions
    if binding.exported_batch:
        graph = rebatch(graph, binding.exported_batch, binding.batch)
        assumptions.append(f"The model was exported for a batch of {binding.exported_batch}, and was re-batched.")
    return Loaded(graph, binding.batch, tuple(assumptions))


def _check_whole(model: onnx.ModelProto) -> None:
    graph = model.graph
    if not graph.output or not model.opset_import:
        raise ModelError("The model has no outputs or names no opset, so it is empty or damaged.")
    names = [graph.name, *(opset.domain for opset in model.opset_import)]
    for info in (*graph.input, *graph.output):
        names += [info.name, *(dim.dim_param for dim in info.type.tensor_type.shape.dim)]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    # protobuf hands over bytes where a string is not valid UTF-8.
    if bad := next((name for name in names if not isinstance(name, str)), None):
        raise ModelError(f"The model is damaged: the name {bad!r} is not UTF-8 text.")


def _convert(proto: onnx.NodeProto, scope: Scope, needed: set[str]) -> list[Node]:
    """The nodes that run for an ONNX node: none if it depends only on weights and shapes, or writes nothing."""
    scope.visit(proto)
    if unknown := [name for name in proto.output if name in needed and name not in scope.tensors]:
        raise ModelError(f"The shape of '{unknown[0]}', from the node '{node_name(proto)}', cannot be worked out.")
    written = [scope.tensors[name] for name in proto.output if name in needed]
    if all(tensor.constant for tensor in written):
        return []
    if not any(tensor.size for tensor in written):
        if proto.op_type in ops.CONVOLUTIONS | ops.POOLS and scope.tensors[proto.input[0]].size:
            raise scope.mismatch(proto, "the input is smaller than the window")
        return []
    return [node for node in to_nodes(proto, scope, needed) if any(scope.tensors[x].size for x in node.outputs)]


def _live_in_order(graph: onnx.GraphProto, given: set[str]) -> list[onnx.NodeProto]:
    """The nodes that an output needs, in the file's order as far as that is topological."""
    producer = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    flow: nx.DiGraph[int] = nx.DiGraph()
    end = len(graph.node)
    flow.add_node(end)
    pending = [(end, info.name) for info in graph.output]
    while pending:
        reader, name = pending.pop()
        if name not in producer:
            if name not in given:
                raise ModelError(f"The model is damaged: nothing produces its tensor '{name}'.")
            continue
        index = producer[name]
        if index not in flow:
            node = graph.node[index]
            if any(attribute.HasField("g") for attribute in node.attribute):
                raise ModelError(f"The node '{node_name(node)}' is control flow ({node.op_type}), which cdmpp lacks.")
            pending += [(index, source) for source in node.input if source]
        flow.add_edge(index, reader)
    try:
        return [graph.node[i] for i in nx.lexicographical_topological_sort(flow) if i != end]
    except nx.NetworkXUnfeasible:
        raise ModelError("The model is damaged: its nodes form a cycle.") from None
