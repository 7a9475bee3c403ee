"""Change the dtype of a model's floats."""

import functools
from collections.abc import Collection
from dataclasses import replace

from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Graph, Tensor

_NUMPY_NAMES = {dtype: name for name, dtype in FLOAT_DTYPES.items()}
_CONVERTED = {*FLOAT_DTYPES, "float64"}


def converted(graph: Graph, storage: str | None, dtypes: Collection[str] = _CONVERTED) -> Graph:
    """The graph with every tensor of these dtypes in one. Casts between them then do nothing. None keeps all."""
    if storage is None:
        return graph
    tensors = {
        name: _in_dtype(tensor, tensor.form, tensor.storage, _NUMPY_NAMES[storage])
        if tensor.dtype in dtypes
        else tensor
        for name, tensor in graph.tensors.items()
    }
    nodes = tuple(
        replace(node, op="Reshape")
        if node.op == "Cast" and tensors[node.inputs[0]].dtype == tensors[node.output].dtype
        else node
        for node in graph.nodes
    )
    return Graph(nodes, tensors, graph.inputs, graph.outputs)


@functools.lru_cache(4096)
def _in_dtype(tensor: Tensor, form: str, storage: str, dtype: str) -> Tensor:
    """`form` and `storage` are the tensor's. They tell apart some that compare equal."""
    return replace(tensor, dtype=dtype)


def without_float64(graph: Graph) -> Graph:
    return converted(graph, "fp32", ["float64"]) if has_float64(graph) else graph


def has_float64(graph: Graph) -> bool:
    if "float64" not in {tensor.dtype for tensor in graph.tensors.values()}:
        return False
    return any(graph.tensors[name].dtype == "float64" for node in graph.nodes for name in (*node.inputs, *node.outputs))
