"""How far predictions are from measurements."""

import numpy as np
from numpy.typing import ArrayLike


def error_summary(predicted: ArrayLike, measured: ArrayLike) -> dict[str, float]:
    """All but `records` are fractions. `bias` is the median signed error."""
    error = np.asarray(predicted) / np.asarray(measured) - 1
    return {
        "records": error.size,
        "mape": round(float(np.abs(error).mean()), 4),
        "median_ape": round(float(np.median(np.abs(error))), 4),
        "bias": round(float(np.median(error)), 4),
    }
