"""From the replay of a graph that has each distinct layer once, to the times of the whole model."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.replay.queues import Span
from cdmpp.zoo.networks.repeats import Repeats


def layer_of(task: Task, repeats: Repeats) -> str:
    if not repeats.has_layers:
        return ""
    return next(filter(None, (repeats.layer_of(node.name) for node in task.nodes)), "")


def borders(graph: Graph, repeats: Repeats) -> list[str]:
    """The tensors that enter or leave a layer. A kernel fused across one could not be counted for each layer."""
    return [
        name
        for name, source in graph.producer.items()
        if any(repeats.layer_of(x.name) != repeats.layer_of(source.name) for x in graph.consumers.get(name, ()))
    ]


def in_every_layer(tasks: Sequence[Task], repeats: Repeats) -> list[Task]:
    """The tasks in the order of the whole model, where each comes once for each layer that it stands for."""
    if not repeats:
        return list(tasks)
    return [tasks[index] for index, _ in repeats.order([layer_of(task, repeats) for task in tasks])]


def repeated_starts(spans: Mapping[Task, Span], repeats: Repeats, gap: float) -> dict[Task, list[float]]:
    """When each kernel starts in each of its layers. Every copy delays the rest as much as the written kernel does."""
    if not repeats:
        return {task: [span.start] for task, span in spans.items()}
    delays, busy_until = {}, 0.0
    for task, span in spans.items():
        delays[task] = span.start - busy_until, max(0.0, span.end + gap - busy_until)
        busy_until += delays[task][1]
    starts, busy_until = defaultdict(list), 0.0
    for task in in_every_layer(list(spans), repeats):
        lead, delay = delays[task]
        starts[task].append(busy_until + lead)
        busy_until += delay
    return starts
