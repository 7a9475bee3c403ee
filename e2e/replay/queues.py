"""Replay a task graph on a device's execution units."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import NamedTuple, TypeVar

from cdmpp.e2e.ir.dag import Dag

T = TypeVar("T", bound=Hashable)

STREAM = "stream"  # the only kind of unit on a device without engines


class Job(NamedTuple):
    """A kernel, as it runs with the device to itself."""

    duration: float
    engine: str = STREAM
    compute: float = 1.0  # the share that it takes of all units of that kind
    bandwidth: float = 0.0  # the share that it takes of the device's


class Span(NamedTuple):
    start: float
    end: float
    unit: int = 0  # among those of its engine's kind


def replay(
    graph: Dag[T], jobs: Mapping[T, Job], gap: float = 0.0, units: Mapping[str, int] | None = None
) -> dict[T, Span]:
    """When each job runs, in the order of their starts. A task that is no job needs no unit and leaves no gap.

    Each kind of engine has a queue ordered by ready time, whose head goes to its first free unit. Jobs that run
    together, and ask for more compute or bandwidth than there is, all slow down by that excess. A job's unit and its
    readers wait out the gap after it.
    """
    order = {task: i for i, task in enumerate(graph)}
    waiting = {task: len(graph.predecessors(task)) for task in graph}
    free = {engine: list(range(count)) for engine, count in (units or {STREAM: 1}).items()}
    queues: dict[str, list[tuple[float, int, T]]] = defaultdict(list)
    left: dict[T, float] = {}  # of each running job's duration
    gaps: list[tuple[float, int, T]] = []
    spans: dict[T, Span] = {}
    now, released = 0.0, [task for task in graph if not waiting[task]]

    def release_readers(task: T) -> None:
        for reader in graph.successors(task):
            waiting[reader] -= 1
            if not waiting[reader]:
                released.append(reader)

    while True:
        while released:
            if (task := released.pop()) in jobs:
                heapq.heappush(queues[jobs[task].engine], (now, order[task], task))
            else:
                release_readers(task)
        for engine, queue in queues.items():
            while queue and free[engine]:
                task = heapq.heappop(queue)[2]
                spans[task], left[task] = Span(now, now, heapq.heappop(free[engine])), jobs[task].duration
        if not left and not gaps:
            return spans
        slowdowns, then = _slowdowns(left, jobs), gaps[0][0] if gaps else math.inf
        for task, slowdown in slowdowns.items():
            then = min(then, now + left[task] * slowdown)
        for task, slowdown in slowdowns.items():
            if (end := now + left[task] * slowdown) > then:
                left[task] -= (then - now) / slowdown
            else:
                del left[task]
                spans[task] = Span(spans[task].start, end, spans[task].unit)
                heapq.heappush(gaps, (end + gap, order[task], task))
        now = then
        while gaps and gaps[0][0] <= now:
            task = heapq.heappop(gaps)[2]
            heapq.heappush(free[jobs[task].engine], spans[task].unit)
            release_readers(task)


def replay_in_turn(graph: Dag[T], durations: Mapping[T, float], gap: float = 0.0) -> dict[T, Span]:
    """What `replay` gives on a single unit, where no jobs overlap."""
    order = {task: i for i, task in enumerate(graph)}
    waiting = {task: len(graph.predecessors(task)) for task in graph}
    queue = [(0.0, order[task], task) for task in graph if not waiting[task] and task in durations]
    done = [task for task in graph if not waiting[task] and task not in durations]
    spans: dict[T, Span] = {}
    now = 0.0
    while True:
        while done:
            for reader in graph.successors(done.pop()):
                waiting[reader] -= 1
                if waiting[reader]:
                    continue
                if reader in durations:
                    heapq.heappush(queue, (now, order[reader], reader))
                else:
                    done.append(reader)
        if not queue:
            return spans
        done.append(task := heapq.heappop(queue)[2])
        spans[task] = Span(now, end := now + durations[task])
        now = end + gap if gap > 0 else end


def _slowdowns(tasks: Collection[T], jobs: Mapping[T, Job]) -> dict[T, float]:
    if len(tasks) < 2:
        return dict.fromkeys(tasks, 1.0)
    running = {task: jobs[task] for task in tasks}
    compute, bandwidth = Counter[str](), sum(job.bandwidth for job in running.values())
    for job in running.values():
        compute[job.engine] += job.compute  # type: ignore[assignment]
    return {task: max(1.0, compute[job.engine], bandwidth) for task, job in running.items()}


def critical_path(graph: Dag[T], spans: Mapping[T, Span], gap: float = 0.0) -> tuple[list[T], float]:
    """The longest chain of jobs that each need the one before, and its length. `graph` is in topological order."""
    length: dict[T, float] = {}
    before: dict[T, T | None] = {}
    for task in graph:
        source, longest = None, 0.0
        for other in graph.predecessors(task):
            if source is None or length[other] > longest:
                source, longest = other, length[other]
        own = span.end - span.start + gap if (span := spans.get(task)) else 0.0
        before[task], length[task] = source, own + longest
    last = max(length, key=length.__getitem__)
    chain = [last]
    while (source := before[chain[-1]]) is not None:
        chain.append(source)
    return [task for task in reversed(chain) if task in spans], length[last] - gap
