"""Replay kernels that a host issues one by one, while the device runs the earlier ones."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from cdmpp.e2e.ir.task import Task


def replay_issued(
    tasks: Iterable[Task], device_us: Mapping[Task, float], host_us: Mapping[Task, float], gap: float
) -> tuple[dict[Task, list[float]], dict[Task, list[float]]]:
    """Each one's starts, and the times that the device stood idle for it. A task of a repeated layer has several."""
    starts, waits = defaultdict(list), defaultdict(list)
    issued = free = 0.0
    for task in tasks:
        issued += host_us[task]
        if issued > free:
            waits[task].append(issued - free)
        starts[task].append(start := max(issued, free))
        free = start + device_us[task] + gap
    return starts, waits
