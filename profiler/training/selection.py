"""Choose which measurements to train on."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import islice
from typing import TypeVar

from cdmpp.predictor.roofline import rooflines
from cdmpp.predictor.workload import Workload, canonical, shape_key
from cdmpp.profiler.sources import source_named, unfit
from cdmpp.profiler.store import Measurement, ScheduleRecord
from cdmpp.profiler.training.identity import draw

# A kernel this many times slower than its roofline ran on a library's fallback path.
_FALLBACK_RATIO = 30
_MOST_LAUNCH_US = 200
_FAMILY_POWER = 0.4  # A family's share of the budget grows as this power of its rows.
_CHUNK = 2048

# Replaying a trace takes twenty times as long as following Ansor's steps.
_MOST_TRACES = 250  # of one task, where records must be left out anyway

Record = TypeVar("Record")
Key = TypeVar("Key", bound=Hashable)


def workload_of(row: Measurement) -> Workload:
    return canonical(Workload(row.shape, row.dtype))


def usable(rows: Iterable[Measurement]) -> tuple[list[Measurement], Counter[str]]:
    """The rows fit to learn from, and a count of the others by reason."""
    kept, dropped = [], Counter[str]()
    rows = iter(rows)
    while chunk := list(islice(rows, _CHUNK)):
        reasons = _reasons(chunk)
        kept += [row for row, reason in zip(chunk, reasons, strict=True) if not reason]
        dropped.update(filter(None, reasons))
    return kept, dropped


def _reasons(rows: Sequence[Measurement]) -> list[str | None]:
    reasons = list(map(unfit, rows))
    for device, places in grouped((i for i, x in enumerate(reasons) if not x), lambda i: rows[i].device).items():
        for i, roof in zip(places, rooflines([workload_of(rows[i]) for i in places], device), strict=True):
            launch = _MOST_LAUNCH_US if source_named(rows[i].source).includes_launch else 0
            if rows[i].latency_us - launch > _FALLBACK_RATIO * roof.base:
                reasons[i] = f"over {_FALLBACK_RATIO} times the roofline, as on a library's fallback path"
    return reasons


def select_kernels(rows: Sequence[Measurement], budget: int, seed: int) -> list[Measurement]:
    """Share the budget among sources and kinds, then devices and dtypes, then sizes, so that rare cases all stay."""
    families = grouped(rows, lambda row: (row.source, row.shape.kind))
    chosen: list[Measurement] = []
    for family, quota in _shares(families, budget, lambda count: count**_FAMILY_POWER):
        for part, part_quota in _shares(grouped(family, lambda row: (row.device.name, row.dtype)), quota):
            for size, size_quota in _shares(
                grouped(part, lambda row: int(math.log(row.latency_us))), part_quota, math.sqrt
            ):
                # Every device prefers the same shapes, which leaves fewer to featurise.
                chosen += sorted(size, key=lambda row: draw(f"select {seed} {shape_key(row.shape)}"))[:size_quota]
    return chosen


def select_gradients(rows: Sequence[Measurement], budget: int, seed: int) -> list[Measurement]:
    """Share the budget equally among devices, dtypes and kinds. Within one, take records at random."""
    groups = grouped(rows, lambda row: (row.device.name, row.dtype, row.shape.kind))
    for members in groups.values():
        members.sort(key=lambda row: draw(f"select {seed} {row.id}"))
    return [row for members, quota in _shares(groups, budget) for row in members[:quota]]


def select_schedules(rows: Sequence[ScheduleRecord], budget: int, seed: int) -> list[ScheduleRecord]:
    """Share the budget equally among tasks. Within one, take records at random."""
    if len(rows) <= budget:
        return list(rows)
    tasks = grouped(rows, lambda row: (row.workload, row.device.name))
    for key, members in tasks.items():
        members.sort(key=lambda row: draw(f"select {seed} {row.id}"))
        tasks[key] = members[:_MOST_TRACES] if members[0].format == "metaschedule" else members
    return [row for members, quota in _shares(tasks, budget) for row in members[:quota]]


def grouped(rows: Iterable[Record], key: Callable[[Record], Key]) -> dict[Key, list[Record]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _shares(
    groups: dict[Key, list[Record]], budget: int, weight: Callable[[int], float] = lambda count: 1
) -> Iterable[tuple[list[Record], int]]:
    """Share a budget by weight. What a small group cannot use goes to the larger ones."""
    ordered = sorted(groups.values(), key=len)
    for i, group in enumerate(ordered):
        quota = min(len(group), round(budget * weight(len(group)) / sum(weight(len(rest)) for rest in ordered[i:])))
        budget -= quota
        yield group, quota
