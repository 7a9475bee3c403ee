"""Fit the ends of the 80% range for each class of time, to the errors of estimates that their fit left out."""

import numpy as np

from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.e2e.pricing.interval import TIME_CLASSES, Factors

_QUANTILES = (0.1, 0.9)
_PULL = 0.01  # of each class's end towards the one that holds over all rows
_SMOOTH = 0.01  # of the quantile loss, in the logarithm
_LEAST_REACH = 0.07  # of each end from the estimate, in the logarithm. No two sources agree better.


def class_intervals(shares: Vector, ratios: Vector) -> dict[str, Factors]:
    """`shares` is rows by TIME_CLASSES, and `ratios` are measured over estimated."""
    low, high = (_ends(shares, ratios, quantile).round(3).tolist() for quantile in _QUANTILES)
    return dict(zip(TIME_CLASSES, zip(low, high, strict=True), strict=True))


def _ends(shares: Vector, ratios: Vector, quantile: float) -> Vector:
    from scipy.optimize import minimize

    pooled = np.log(np.quantile(ratios, quantile))

    def loss(logs: Vector) -> float:
        beyond = np.log(ratios / (shares @ np.exp(logs)))
        pinball = (quantile - 0.5) * beyond + 0.5 * np.hypot(beyond, _SMOOTH)
        return float(pinball.mean() + _PULL * np.square(logs - pooled).sum())

    bounds = (None, -_LEAST_REACH) if quantile < 0.5 else (_LEAST_REACH, None)
    return np.asarray(np.exp(minimize(loss, np.full(shares.shape[1], pooled), bounds=[bounds] * shares.shape[1]).x))
