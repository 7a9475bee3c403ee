"""Repeat a program until its time is certain enough."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# The standard error of a median is 1.25 deviations over the root of the count, and a deviation is 1.48 MADs.
_MEDIAN_ERROR = 1.25 * 1.48
_MOST_GROWTH = 100


class Budget(NamedTuple):
    repeat_s: float  # a repeat has as many calls as fill this time
    least_repeats: int
    precision: float  # the standard error of the median, as a share of it, at which to stop
    most_s: float  # after which to stop in any case
    least_s: float = 0


QUICK = Budget(repeat_s=0.002, least_repeats=3, precision=0.01, most_s=0.05)
CAREFUL = Budget(repeat_s=0.01, least_repeats=9, precision=0.005, most_s=0.3)


class Timing(NamedTuple):
    repeats_us: tuple[float, ...]  # each of one call
    share: float  # of the time that the repeats took, how much the median explains; a disturbance changes it

    @property
    def latency_us(self) -> float:
        return statistics.median(self.repeats_us)


def repeat(run: Callable[[int], float], budget: Budget, clock: Callable[[], float] = time.perf_counter) -> Timing:
    """`run` makes a number of calls of a program that is warm, and returns the seconds that they took on the device."""
    calls, repeats, spent = 1, list[float](), 0.0
    while not repeats or not _enough(repeats, spent, budget):
        start = clock()
        seconds = run(calls)
        elapsed = clock() - start
        if not repeats and elapsed < budget.repeat_s:
            calls = math.ceil(calls * min(_MOST_GROWTH, 1.2 * budget.repeat_s / max(elapsed, 1e-9)))
        else:
            repeats.append(seconds / calls)
            spent += elapsed
    share = statistics.median(repeats) * calls * len(repeats) / spent
    return Timing(tuple(seconds * 1e6 for seconds in repeats), share)


def looped(call: Callable[[], object], calls: int, finish: Callable[[], object] = tuple) -> float:
    """The seconds that some calls take by the host's clock. `finish` waits for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    finish()
    return time.perf_counter() - start


def _enough(repeats: list[float], spent: float, budget: Budget) -> bool:
    if spent >= budget.most_s or spent < budget.least_s or len(repeats) < budget.least_repeats:
        return spent >= budget.most_s
    median = statistics.median(repeats)
    deviation = statistics.median(abs(seconds - median) for seconds in repeats)
    return _MEDIAN_ERROR * deviation / math.sqrt(len(repeats)) <= budget.precision * median
