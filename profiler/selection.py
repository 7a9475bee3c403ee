"""Choose which measurements to train on, and split them by shape."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.workload import Shape, Workload, canonical, shape_key
from cdmpp.profiler.sources import source_named, unfit
from cdmpp.profiler.store import Measurement

# A kernel this many times slower than its roofline ran on a library's fallback path.
_FALLBACK_RATIO = 30
_MOST_LAUNCH_US = 200

Key = TypeVar("Key", bound=Hashable)


def workload_of(row: Measurement) -> Workload:
    return canonical(Workload(row.shape, row.dtype))


def usable(rows: Iterable[Measurement]) -> tuple[list[Measurement], Counter[str]]:
    """The rows fit to learn from, and a count of the others by reason."""
    kept, dropped = [], Counter[str]()
    for row in rows:
        reason = unfit(row)
        if reason is None:
            launch = _MOST_LAUNCH_US if source_named(row.source).includes_launch else 0
            if row.latency_us - launch > _FALLBACK_RATIO * roofline(workload_of(row), row.device).base:
                reason = f"over {_FALLBACK_RATIO} times the roofline, as on a library's fallback path"
        if reason:
            dropped[reason] += 1
        else:
            kept.append(row)
    return kept, dropped


def select(rows: Sequence[Measurement], budget: int, seed: int) -> list[Measurement]:
    """Share the budget among sources and kinds, then devices and dtypes, then sizes, so that rare cases all stay."""
    families = grouped(rows, lambda row: (row.source, row.shape.kind))
    chosen: list[Measurement] = []
    for family, quota in _shares(families, budget, lambda count: count**0.4):
        for part, part_quota in _shares(grouped(family, lambda row: (row.device.name, row.dtype)), quota):
            for size, size_quota in _shares(
                grouped(part, lambda row: int(math.log(row.latency_us))), part_quota, math.sqrt
            ):
                # Every device prefers the same shapes, which leaves fewer to featurise.
                chosen += sorted(size, key=lambda row: _draw(row.shape, f"select {seed}"))[:size_quota]
    return chosen


def split_of(shape: Shape) -> str:
    """A shape falls on one side on every device, in every dtype, with any residual and under every seed."""
    draw = _draw(canonical(Workload(shape, "fp32")).shape, "split")
    return "train" if draw < 0.8 else "validation" if draw < 0.9 else "test"


def grouped(rows: Iterable[Measurement], key: Callable[[Measurement], Key]) -> dict[Key, list[Measurement]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _shares(
    groups: dict[Key, list[Measurement]], budget: int, weight: Callable[[int], float] = lambda count: 1
) -> Iterable[tuple[list[Measurement], int]]:
    """Share a budget by weight. What a small group cannot use goes to the larger ones."""
    ordered = sorted(groups.values(), key=len)
    for i, group in enumerate(ordered):
        quota = min(len(group), round(budget * weight(len(group)) / sum(weight(len(rest)) for rest in ordered[i:])))
        budget -= quota
        yield group, quota


def _draw(shape: Shape, salt: str) -> float:
    return int.from_bytes(hashlib.blake2b(f"{salt} {shape_key(shape)}".encode(), digest_size=6).digest()) / 2**48
