"""Replay kernels that a host issues one by one, while the device runs the earlier ones."""

from collections.abc import Iterable, Sequence

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.replay.queues import Span


def replay_issued(
    tasks: Iterable[Task], device_us: Sequence[float], host_us: Sequence[float], gap: float
) -> tuple[dict[Task, Span], dict[Task, float]]:
    """When each runs, and how long the device stood idle for those that it had to wait for."""
    spans, waits = {}, {}
    issued = free = 0.0
    for task, duration, host in zip(tasks, device_us, host_us, strict=True):
        issued += host
        if issued > free:
            waits[task] = issued - free
        spans[task] = Span(start := max(issued, free), start + duration)
        free = start + duration + gap
    return spans, waits
