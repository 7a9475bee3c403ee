"""Replay a task graph on a device's execution units."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

import networkx as nx

T = TypeVar("T", bound=Hashable)


class Span(NamedTuple):
    start: float
    end: float


def replay(
    graph: "nx.DiGraph[T]",
    durations: Mapping[T, float],
    gap: float = 0.0,
    unit_of: Callable[[T], Hashable] = lambda task: 0,
) -> dict[T, Span]:
    """When each task runs, in the order of dispatch. A task with no duration needs no unit and leaves no gap.

    Each unit has a clock and a queue ordered by ready time. The unit with the lowest clock runs its queue's head.
    """
    order = {task: i for i, task in enumerate(graph)}
    waiting = dict(graph.in_degree)
    clocks: dict[Hashable, float] = defaultdict(float)
    queues: dict[Hashable, list[tuple[float, int, T]]] = defaultdict(list)
    spans: dict[T, Span] = {}
    released = [task for task in graph if not waiting[task]]

    def finish(task: T, span: Span) -> None:
        spans[task] = span
        for successor in graph.successors(task):
            waiting[successor] -= 1
            if not waiting[successor]:
                released.append(successor)

    while True:
        while released:
            task = released.pop()
            ready = max((spans[source].end for source in graph.predecessors(task)), default=0.0)
            if task in durations:
                heapq.heappush(queues[unit_of(task)], (ready, order[task], task))
            else:
                finish(task, Span(ready, ready))
        busy = [unit for unit, queue in queues.items() if queue]
        if not busy:
            return spans
        unit = min(busy, key=clocks.__getitem__)
        ready, _, task = heapq.heappop(queues[unit])
        start = max(ready, clocks[unit])
        clocks[unit] = start + durations[task] + gap
        finish(task, Span(start, start + durations[task]))
