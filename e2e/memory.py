"""Peak device memory: the weights, and the most activations that are alive at once."""

from collections.abc import Collection, Sequence
from itertools import accumulate

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph
from cdmpp.e2e.task import Task


def peak_memory(graph: Graph, order: Sequence[Task], eight_bit: Collection[Task] = ()) -> int:
    """`order` is the order of dispatch. Tasks in `eight_bit` hold their weights and outputs at a byte an element."""
    tensors = graph.tensors
    narrow = {name for task in eight_bit for name in task.outputs}
    narrow |= {node.inputs[1] for task in eight_bit for node in task.having(ops.CONVOLUTIONS | ops.PRODUCTS)}

    def size(name: str) -> int:
        return tensors[name].size if name in narrow else tensors[name].bytes

    weights = {name for task in order for name in task.inputs if tensors[name].constant}
    # The caller's buffers, for the inputs and outputs, are there throughout.
    end = len(order) - 1
    last = dict.fromkeys((*graph.inputs, *graph.outputs), end)
    first = dict.fromkeys(graph.inputs, 0)
    for step, task in reversed(list(enumerate(order))):
        # A view owns no memory, but keeps its sources alive for as long as it is read.
        needed_until = max(last[name] for name in task.outputs) if task.kind == "view" else step
        for name in task.inputs:
            last[name] = max(last.get(name, 0), needed_until)
        if task.kind != "view":
            first |= {name: 0 if name in graph.outputs else step for name in task.outputs}
    change = [0] * (end + 2)
    for name, step in first.items():
        change[step] += size(name)
        change[last[name] + 1] -= size(name)
    return sum(map(size, weights)) + max(accumulate(change))
