"""Change the dtype of a model's floats."""

from collections.abc import Collection
from dataclasses import replace

from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Graph

_NUMPY_NAMES = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
_CONVERTED = {*FLOAT_DTYPES, "float64"}


def converted(graph: Graph, storage: str | None, dtypes: Collection[str] = _CONVERTED) -> Graph:
    """The graph with every tensor of these dtypes in one. Casts between them then do nothing. None keeps all."""
    if storage is None:
        return graph
    tensors = {
        name: replace(tensor, dtype=_NUMPY_NAMES[storage]) if tensor.dtype in dtypes else tensor
        for name, tensor in graph.tensors.items()
    }
    nodes = tuple(
        replace(node, op="Reshape")
        if node.op == "Cast" and tensors[node.inputs[0]].dtype == tensors[node.output].dtype
        else node
        for node in graph.nodes
    )
    return Graph(nodes, tensors, graph.inputs, graph.outputs)


def without_float64(graph: Graph) -> Graph:
    return converted(graph, "fp32", ["float64"]) if has_float64(graph) else graph


def has_float64(graph: Graph) -> bool:
    return any(graph.tensors[name].dtype == "float64" for node in graph.nodes for name in (*node.inputs, *node.outputs))
