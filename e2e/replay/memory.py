"""Peak device memory: the weights, and the most activations that are alive at once."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from math import inf

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.loading.packed_tensors import IDLE
from cdmpp.e2e.replay.queues import Span
from cdmpp.zoo.networks.repeats import Repeats

_NO_REPEATS = Repeats()
_LEAST_CACHE_RANK = 3


def peak_memory(
    graph: Graph,
    tasks: Dag[Task],
    eight_bit: Collection[Task] = (),
    repeats: Repeats = _NO_REPEATS,
    *,
    in_order: bool = False,
) -> int:
    """In the tasks' own order, or else in the better of that and one branch at a time, the longest first.

    Tasks in `eight_bit` hold their weights and outputs at a byte an element. A repeated layer has weights and a
    cache for each layer that it stands for, and the activations of one.
    """
    levels = list(tasks)
    if in_order:
        return _peak(graph, levels, [{task: Span(i, i + 1) for i, task in enumerate(levels)}], eight_bit, repeats)
    branches = tasks.depth_first()
    orders = [levels] if branches == levels else [levels, branches]
    return _peak(
        graph, levels, [{task: Span(i, i + 1) for i, task in enumerate(x)} for x in orders], eight_bit, repeats
    )


def overlapped_memory(
    graph: Graph,
    tasks: Dag[Task],
    spans: Mapping[Task, Span],
    eight_bit: Collection[Task] = (),
    repeats: Repeats = _NO_REPEATS,
) -> int:
    """With kernels running side by side, at these times."""
    return _peak(graph, list(tasks), [spans], eight_bit, repeats)


def _peak(
    graph: Graph,
    tasks: Sequence[Task],
    plans: Sequence[Mapping[Task, Span]],
    eight_bit: Collection[Task],
    repeats: Repeats,
) -> int:
    tensors = graph.tensors
    narrow = {name for task in eight_bit for name in task.outputs}
    narrow |= {node.inputs[1] for task in eight_bit for node in task.having(ops.CONTRACTIONS)}

    with_workspace = [task for task in tasks if "workspace" in task.nodes[0].attrs]

    def size(name: str) -> int:
        return min(tensors[name].size, tensors[name].bytes) if name in narrow else tensors[name].bytes

    def activations(spans: Mapping[Task, Span], copied: Collection[Task]) -> int:
        change: dict[float, int] = defaultdict(int)
        lifetimes = _lifetimes(graph, tasks, spans, copied)
        if repeats:
            lifetimes |= _read_by_later_layers(graph, spans, lifetimes, repeats)
            kept = (name for name, (_, last) in lifetimes.items() if last == inf)
            change[0] = sum(size(name) * (_cache_count(graph, name, repeats) - 1) for name in kept)
        for name, (first, last) in lifetimes.items():
            change[first] += (count := size(name))
            change[last] -= count
        for task in with_workspace:
            change[spans[task].start] += (count := task.nodes[0].attrs["workspace"])
            change[spans[task].end] -= count
        return max(accumulate(map(change.__getitem__, sorted(change))))

    # Kernels may read one weight in several forms, as with a tied embedding table. The widest serves them all.
    weights: dict[str, int] = {}
    for task in tasks:
        for name in task.inputs:
            if (tensor := tensors[name]).constant:
                stored, count = tensor.storage or name, size(name) if narrow else tensor.bytes
                if repeats.has_layers:
                    count *= repeats.count(stored)
                if count > weights.get(stored, 0):
                    weights[stored] = count
    weights[IDLE] = sum([tensor.bytes for tensor in tensors.values() if tensor.storage == IDLE])
    # An output that is a small part of a tensor, as a windowed cache is of a long prompt, need not keep it all alive.
    crops = _cropped_outputs(graph, tasks)
    choices = [set(), crops] if crops else [crops]
    return sum(weights.values()) + min(activations(spans, copied) for spans in plans for copied in choices)


def _cache_count(graph: Graph, name: str, repeats: Repeats) -> int:
    """How many layers have their own copy of a tensor that outlives the run."""
    if source := graph.producer.get(name):
        return repeats.count(source.name)
    if len(graph.tensors[name].shape) < _LEAST_CACHE_RANK:
        return 1
    return max((repeats.count(node.name) for node in graph.consumers.get(name, ())), default=1)


def _read_by_later_layers(
    graph: Graph, spans: Mapping[Task, Span], lifetimes: Mapping[str, tuple[float, float]], repeats: Repeats
) -> dict[str, tuple[float, float]]:
    """What every layer reads, such as rotary angles, lives until the last one ends. The hidden state does not."""
    ends = [span.end for task, span in spans.items() if repeats.count(task.nodes[-1].name) > 1]
    entering = [
        name
        for node in graph.nodes
        if repeats.count(node.name) > 1
        for name in node.inputs
        if name in graph.producer and name in lifetimes and not repeats.layer_of(graph.producer[name].name)
    ]
    hidden = max(entering, key=lambda name: graph.tensors[name].size, default=None)
    return {name: (lifetimes[name][0], max([lifetimes[name][1], *ends])) for name in entering if name != hidden}


def _cropped_outputs(graph: Graph, tasks: Sequence[Task]) -> set[Task]:
    outputs, tensors = set(graph.outputs), graph.tensors
    views = (task for task in tasks if task.kind == "view" and not outputs.isdisjoint(task.outputs))
    return {task for task in views if tensors[task.outputs[0]].size < tensors[task.inputs[0]].size}


def _lifetimes(
    graph: Graph, tasks: Sequence[Task], spans: Mapping[Task, Span], copied: Collection[Task]
) -> dict[str, tuple[float, float]]:
    """The views in `copied` get a buffer of their own, which is filled when their source is written."""
    # The caller's buffers, for the inputs and outputs, are there throughout.
    last = dict.fromkeys((*graph.inputs, *graph.outputs), inf)
    first, outputs = dict.fromkeys(graph.inputs, 0.0), set(graph.outputs)
    for task in reversed(tasks):
        if task in copied:
            first |= dict.fromkeys(task.outputs, 0.0)
            last |= {name: last.get(name, 0) for name in task.inputs}
            continue
        # A view or an update in place owns no memory, but keeps its sources alive for as long as it is read.
        borrows = task.kind == "view" or task.nodes[-1].attrs.get("in_place")
        if borrows:
            needed_until = max(last.get(name, 0) for name in task.outputs)
        else:
            start, needed_until, _ = spans[task]
            for name in task.outputs:
                first[name] = 0 if name in outputs else start
                if last.setdefault(name, needed_until) < needed_until:
                    last[name] = needed_until
        for name in task.inputs:
            if last.setdefault(name, needed_until) < needed_until:
                last[name] = needed_until
    return {name: (start, last[name]) for name, start in first.items()}
