"""A module's calls that read no input. An engine makes them once, but PyTorch makes them again on each step."""

import itertools
from collections.abc import Collection
from typing import NamedTuple

import onnx

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node
from cdmpp.e2e.operators import pytorch as marks

_RESHAPES = ops.names("Reshape Transpose")


class FoldedCall(NamedTuple):
    layer: str
    aten: str
    ahead_of: str | None  # the `source_name` of the next node that stayed


def work_on_trained_weights(graph: Graph, trained: Collection[str]) -> set[Node]:
    """The nodes that a gradient has to pass on its way to a weight, such as the lookup of learnt positions.

    `graph` still has its work on weights alone. How a layer's own call arranges its weights is not among it.
    """
    data = set(graph.inputs)
    for node in graph.nodes:
        if not data.isdisjoint(node.inputs):
            data.update(node.outputs)
    on_data = {node.operator for node in graph.nodes if node.output in data}
    return {
        node
        for node in graph.nodes
        if node.operator not in on_data and node.op not in _RESHAPES and node.output in trained
    }


def folded_calls(graph: Graph, model: onnx.ModelProto) -> tuple[FoldedCall, ...]:
    """The calls that left no node in the graph, since they read no input or no output needs them."""
    stayed = {node.source_name for node in graph.nodes}
    found: list[FoldedCall] = []
    waiting: list[tuple[str, str]] = []
    for (call, layer), group in itertools.groupby(model.graph.node, _call_and_layer):
        written, aten = list(group), call.partition(" ")[0].removesuffix("_")
        if name := next((node.name for node in written if node.name in stayed), None):
            if aten == "batch_norm" and waiting[-1:] == [(layer, "add")]:  # A training step counts the batches itself.
                waiting.pop()
            found += [FoldedCall(*one, name) for one in waiting]
            waiting = []
        elif _launches_a_kernel(aten, {node.op_type for node in written}):
            waiting.append((layer, aten))
    return (*found, *(FoldedCall(*one, None) for one in waiting))


def _call_and_layer(node: onnx.NodeProto) -> tuple[str, str]:
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    return metadata.get(marks.OPERATOR, ""), metadata.get(marks.LAYER, "")


def _launches_a_kernel(aten: str, op_types: set[str]) -> bool:
    if aten in ("expand", "unfold") or "empty" in aten:
        return False
    return aten == "clone" or not op_types <= _RESHAPES | {"Slice"}
