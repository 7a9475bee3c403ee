"""Repeat a program until its time is certain enough."""

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

# The standard error of a median is 1.25 deviations over the root of the count, and a deviation is 1.48 MADs.
_MEDIAN_ERROR = 1.25 * 1.48
_MOST_GROWTH = 100  # of the calls in a repeat, from one try to the next
_OVERSHOOT = 1.2  # A try aims this far past a repeat's length, so that it is seldom too short again.


class Budget(NamedTuple):
    repeat_s: float  # a repeat has as many calls as fill this time
    least_repeats: int
    precision: float  # the standard error of the median, as a share of it, at which to stop
    most_s: float  # after which to stop in any case
    least_s: float = 0


QUICK = Budget(repeat_s=0.002, least_repeats=2, precision=0.01, most_s=0.03)
CAREFUL = Budget(repeat_s=0.01, least_repeats=7, precision=0.005, most_s=0.2)
# A whole model allocates and touches its memory over its first few runs.
WARM_UP = Budget(repeat_s=0, least_repeats=3, precision=1, most_s=1, least_s=0.2)


class RunTiming(NamedTuple):
    repeats_us: tuple[float, ...]  # each of one call
    share: float  # the median times all calls, over the wall time of the repeats; a disturbance changes it

    @property
    def latency_us(self) -> float:
        return statistics.median(self.repeats_us)


def repeat(run: Callable[[int], float], budget: Budget, clock: Callable[[], float] = time.perf_counter) -> RunTiming:
    """`run` makes a number of calls of a program, and returns the seconds that they took on the device.

    The first call warms up. It counts only if it was long enough for a repeat, and the next one bears it out.
    """

    def timed(calls: int) -> tuple[float, float]:
        start = clock()
        return run(calls) / calls, clock() - start

    calls, cold, runs = 1, timed(1), [timed(1)]
    while (elapsed := runs[0][1]) < budget.repeat_s:
        calls = math.ceil(calls * min(_MOST_GROWTH, _OVERSHOOT * budget.repeat_s / max(elapsed, 1e-9)))
        runs = [timed(calls)]
    if calls == 1 and cold[0] <= runs[0][0] * (1 + 2 * budget.precision):
        runs.insert(0, cold)
    repeats, spent = [seconds for seconds, _ in runs], sum(elapsed for _, elapsed in runs)
    while not _enough(repeats, spent, budget):
        seconds, elapsed = timed(calls)
        repeats.append(seconds)
        spent += elapsed
    share = statistics.median(repeats) * calls * len(repeats) / spent
    return RunTiming(tuple(seconds * 1e6 for seconds in repeats), share)


def looped(call: Callable[[], object], calls: int, finish: Callable[[], object] = tuple) -> float:
    """The seconds that some calls take by the host's clock. `finish` waits for the device."""
    start = time.perf_counter()
    for _ in range(calls):
        call()
    finish()
    return time.perf_counter() - start


def _enough(repeats: list[float], spent: float, budget: Budget) -> bool:
    if spent >= budget.most_s:
        return True
    if spent < budget.least_s or len(repeats) < budget.least_repeats:
        return False
    median = statistics.median(repeats)
    deviation = statistics.median(abs(seconds - median) for seconds in repeats)
    return _MEDIAN_ERROR * deviation / math.sqrt(len(repeats)) <= budget.precision * median
