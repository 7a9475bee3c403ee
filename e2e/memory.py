"""Peak device memory: the weights, and the most activations that are alive at once."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import inf

import networkx as nx

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph
from cdmpp.e2e.replay import Span
from cdmpp.e2e.task import Task


def peak_memory(graph: Graph, tasks: "nx.DiGraph[Task]", eight_bit: Collection[Task] = ()) -> int:
    """The lesser of two orders: level by level, or one branch at a time, the longest first.

    Tasks in `eight_bit` hold their weights and outputs at a byte an element.
    """
    levels = list(tasks)
    backwards: nx.DiGraph[Task] = nx.DiGraph()
    backwards.add_nodes_from(reversed(levels))
    backwards.add_edges_from((reader, source) for source in reversed(levels) for reader in tasks.successors(source))
    orders = levels, nx.dfs_postorder_nodes(backwards)
    return _peak(graph, levels, [{task: Span(i, i + 1) for i, task in enumerate(x)} for x in orders], eight_bit)


def overlapped_memory(
    graph: Graph, tasks: "nx.DiGraph[Task]", spans: Mapping[Task, Span], eight_bit: Collection[Task] = ()
) -> int:
    """With kernels running side by side, at these times."""
    return _peak(graph, list(tasks), [spans], eight_bit)


def _peak(
    graph: Graph, tasks: Sequence[Task], plans: Sequence[Mapping[Task, Span]], eight_bit: Collection[Task]
) -> int:
    tensors = graph.tensors
    narrow = {name for task in eight_bit for name in task.outputs}
    narrow |= {node.inputs[1] for task in eight_bit for node in task.having(ops.CONTRACTIONS)}

    def size(name: str) -> int:
        return min(tensors[name].size, tensors[name].bytes) if name in narrow else tensors[name].bytes

    def activations(spans: Mapping[Task, Span]) -> int:
        change = Counter[float]()
        for name, (first, last) in _lifetimes(graph, tasks, spans).items():
            change[first] += (count := size(name))
            change[last] -= count
        return max(accumulate(change[time] for time in sorted(change)))

    constants = (name for task in tasks for name in task.inputs if tensors[name].constant)
    weights = {(tensors[name].storage or name, size(name)) for name in constants}
    return sum(count for _, count in weights) + min(map(activations, plans))


def _lifetimes(graph: Graph, tasks: Sequence[Task], spans: Mapping[Task, Span]) -> dict[str, tuple[float, float]]:
    # The caller's buffers, for the inputs and outputs, are there throughout.
    last = dict.fromkeys((*graph.inputs, *graph.outputs), inf)
    first = dict.fromkeys(graph.inputs, 0.0)
    for task in reversed(tasks):
        # A view or an update in place owns no memory, but keeps its sources alive for as long as it is read.
        borrows = task.kind == "view" or task.nodes[-1].attrs.get("in_place")
        needed_until = max(last[name] for name in task.outputs) if borrows else spans[task].end
        for name in task.inputs:
            last[name] = max(last.get(name, 0), needed_until)
        if not borrows:
            first |= {name: 0 if name in graph.outputs else spans[task].start for name in task.outputs}
    return {name: (start, last[name]) for name, start in first.items()}
