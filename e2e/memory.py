"""Peak device memory: the weights, and the most activations that are alive at once."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

import networkx as nx

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph
from cdmpp.e2e.task import Task


def peak_memory(graph: Graph, tasks: "nx.DiGraph[Task]", eight_bit: Collection[Task] = ()) -> int:
    """The lesser of two orders: level by level, or one branch at a time, the longest first.

    Tasks in `eight_bit` hold their weights and outputs at a byte an element.
    """
    tensors = graph.tensors
    narrow = {name for task in eight_bit for name in task.outputs}
    narrow |= {node.inputs[1] for task in eight_bit for node in task.having(ops.CONTRACTIONS)}

    def size(name: str) -> int:
        return min(tensors[name].size, tensors[name].bytes) if name in narrow else tensors[name].bytes

    constants = (name for task in tasks for name in task.inputs if tensors[name].constant)
    weights = {(tensors[name].storage or name, size(name)) for name in constants}
    levels = list(tasks)
    backwards: nx.DiGraph[Task] = nx.DiGraph()
    backwards.add_nodes_from(reversed(levels))
    backwards.add_edges_from((reader, source) for source in reversed(levels) for reader in tasks.successors(source))
    branches = nx.dfs_postorder_nodes(backwards)
    activations = min(_peak_activations(graph, order, size) for order in (levels, list(branches)))
    return sum(count for _, count in weights) + activations


def _peak_activations(graph: Graph, order: Sequence[Task], size: Callable[[str], int]) -> int:
    # The caller's buffers, for the inputs and outputs, are there throughout.
    end = len(order) - 1
    last = dict.fromkeys((*graph.inputs, *graph.outputs), end)
    first = dict.fromkeys(graph.inputs, 0)
    for step, task in reversed(list(enumerate(order))):
        # A view or an update in place owns no memory, but keeps its sources alive for as long as it is read.
        borrows = task.kind == "view" or task.nodes[-1].attrs.get("in_place")
        needed_until = max(last[name] for name in task.outputs) if borrows else step
        for name in task.inputs:
            last[name] = max(last.get(name, 0), needed_until)
        if not borrows:
            first |= {name: 0 if name in graph.outputs else step for name in task.outputs}
    change = [0] * (end + 2)
    for name, step in first.items():
        change[step] += size(name)
        change[last[name] + 1] -= size(name)
    return max(accumulate(change))
