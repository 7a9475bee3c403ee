"""Make a layer of routed experts one task, as an engine for language models runs it."""

from collections import defaultdict

from cdmpp.e2e.fusion.partition import Partition
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator

_EXPERT_OPERATORS = ("MoE", "QMoE")


def fuse_experts(part: Partition) -> None:
    """The nodes that one such operator became, and any that a pass put between them to quantise activations."""
    layers: dict[Operator, list[Node]] = defaultdict(list)
    for node in part.graph.nodes:
        if node.source_op in _EXPERT_OPERATORS and node not in part.owner:
            layers[node.operator].append(node)
    for nodes in layers.values():
        is_routed = any(node.op == "TopK" for node in nodes)
        if is_routed and sum(node.op in ops.PRODUCTS for node in nodes) >= 2:
            inserted = _between(part.graph, nodes)
            if not any(node in part.owner for node in inserted):
                part.claim("experts", nodes + inserted)


def _between(graph: Graph, nodes: list[Node]) -> list[Node]:
    """The other nodes on the paths from the first of these to the last."""
    span = graph.nodes[graph.nodes.index(nodes[0]) : graph.nodes.index(nodes[-1])]
    members, written, found = set(nodes), set[str](), []
    for node in span:
        if node in members or not written.isdisjoint(node.inputs):
            written.update(node.outputs)
            if node not in members:
                found.append(node)
    return found
