"""Find the times that their stated dtype cannot give, without taking a quicker device for a wrong label."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Standard deviations of logarithms: of one estimate's error, and of how far a device lies from its base.
_NOISE, _DEVICE_SPREAD = 0.2, 0.5
# Of `log_odds`: from the first a label is in doubt, and from the second it is taken to be wrong.
DOUBTFUL, WRONG = 0.25, 5.0
_LEAST_RATIO_OF_BASE = 0.85  # Times below this share of the estimates show a quicker device.
_FAR_AHEAD = 0.6  # of the expected time, which is 2.5 times the noise
_TRANSFORM_GAIN = 1.25  # Winograd convolutions let a whole model pass the nominal peak by a little.
_PEER_SHARE = 0.5  # of a model's own share of arithmetic, that another needs to show the device's speed at it


class Bounded(NamedTuple):
    """A time, beside what the base device gives in one dtype."""

    measured_us: float
    estimated_us: float
    arithmetic_us: float  # the part of the estimate that the peak rates require

    @property
    def ratio(self) -> float:
        return self.measured_us / self.estimated_us

    @property
    def arithmetic_share(self) -> float:
        return self.arithmetic_us / self.estimated_us

    def is_beyond_peak(self, time_factor: float = 1) -> bool:
        """On a device that takes `time_factor` times as long as the base."""
        return self.measured_us * _TRANSFORM_GAIN < self.arithmetic_us * time_factor


def log_odds(other: Sequence[Bounded], stated: Sequence[Bounded]) -> float:
    """That the times are of other dtypes than they state.

    A quicker device speeds all models up alike. A narrower dtype does so only by their share of arithmetic.
    """
    return _misfit(stated) - _misfit(other)


def is_no_quicker(cases: Sequence[Bounded]) -> bool:
    """Whether three quarters of the times show a device that is no quicker than the base."""
    return bool(np.quantile([case.ratio for case in cases], 0.25) > _LEAST_RATIO_OF_BASE)


def is_far_ahead(case: Bounded, cases: Sequence[Bounded]) -> bool:
    """Of the base, and of the usual time among all the cases."""
    return case.ratio < _FAR_AHEAD * min(1, statistics.median(other.ratio for other in cases))


def is_unreachable(case: Bounded, others: Sequence[Bounded]) -> bool:
    """Beyond the peak of the base, even if that were as much quicker as the times of like models show."""
    peers = [other.ratio for other in others if other.arithmetic_share >= _PEER_SHARE * case.arithmetic_share]
    return bool(peers) and case.is_beyond_peak(min(1, statistics.median(peers)))


def _misfit(cases: Sequence[Bounded]) -> float:
    """The negative log-likelihood that the times are the estimates, times one factor for the device."""
    errors = np.log([case.ratio for case in cases])
    shift = errors.sum() / (len(errors) + (_NOISE / _DEVICE_SPREAD) ** 2)
    return float((((errors - shift) / _NOISE) ** 2).sum() + (shift / _DEVICE_SPREAD) ** 2) / 2
