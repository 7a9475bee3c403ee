"""DOPpler's decisions: how many candidates to time at once, and which of them to time again alone."""

import math
import statistics
from collections.abc import Sequence
from random import Random

from cdmpp.profiler.measuring.timing import RunTiming

MOST_CONTENTION = 0.05
_MOST_FAILURES = 0.05  # of the degree
# TCP BIC's figures: the first ceiling, the share to back off by, and the least and most growth in one step.
_CEILING, _BETA, _STEPS = 128, 0.2, (2, 12)
_SAMPLE = 0.2  # the share of a round that is timed again alone
_ROUND = 15  # candidates at least, so that a round of small waves has a sample to judge by
_LONGEST_HOLD = 480  # candidates that run alone before company is tried again
_OUTLIER_SCORE, _MAD_TO_SCORE = 3, 0.6745  # of the modified z-score
_LEAST_DEVIATION = 0.02  # of the median share; below it, a harmless wobble would make outliers


class Degree:
    """How many candidates run at once, from 1 to `most`. Unless fixed, it moves as TCP BIC's window does."""

    def __init__(self, most: int, *, fixed: bool = False) -> None:
        self.value = most if fixed else 1
        self._most, self._fixed = most, fixed
        self._ceiling, self._hold = _CEILING, 1

    @property
    def round_size(self) -> int:
        """How many candidates to time before the next decision."""
        return self._hold if self.value == 1 else max(_ROUND, self.value)

    def update(self, contention: float, failures: int) -> None:
        """`failures` counts the candidates that failed in company and then ran alone."""
        if self._fixed:
            return
        old, probe = self.value, self.value + 1
        if contention > MOST_CONTENTION or failures > math.floor(_MOST_FAILURES * old):
            self._ceiling = math.floor(probe * (1 - _BETA / 2)) if probe < self._ceiling else probe
            self.value = max(1, min(old - 1, math.floor(probe * (1 - _BETA))))
            # At 1 nothing can go wrong, so a device that suffers from any company would be probed at every other round.
            if self.value == 1:
                self._hold = min(_LONGEST_HOLD, max(_ROUND, 2 * self._hold))
        elif old == 1 and self._hold > 1:
            self.value = 2
        else:
            step = (self._ceiling - probe) / 2 if probe < self._ceiling else probe - self._ceiling
            self.value = min(self._most, math.floor(probe + min(max(step, _STEPS[0]), _STEPS[1])))
            self._hold = 1


def outliers(timings: Sequence[RunTiming]) -> list[int]:
    """The timings with an unusual `share`. Their latencies cannot be compared, as the programs differ."""
    shares = [timing.share for timing in timings]
    median = statistics.median(shares)

    def score(share: float) -> float:
        side = [abs(other - median) for other in shares if (other - median) * (share - median) >= 0]
        return _MAD_TO_SCORE * abs(share - median) / max(statistics.median(side), _LEAST_DEVIATION * median)

    return [index for index, share in enumerate(shares) if score(share) > _OUTLIER_SCORE]


def to_time_again(timings: Sequence[RunTiming], random: Random) -> list[int]:
    """All outliers, topped up at random to a fifth."""
    chosen = outliers(timings) if timings else []
    others = [index for index in range(len(timings)) if index not in chosen]
    return chosen + random.sample(others, max(0, math.ceil(_SAMPLE * len(timings)) - len(chosen)))


def contention(pairs: Sequence[tuple[RunTiming, RunTiming]]) -> float:
    """The mean share of its time in company that a candidate loses alone. It keeps its sign, so noise cancels."""
    return statistics.fmean([1 - alone.latency_us / together.latency_us for together, alone in pairs] or [0])
