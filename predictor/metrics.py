"""How far predictions are from measurements. All figures but counts are fractions."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cdmpp.predictor.inputs import Prediction

Times = NDArray[np.float64]


def error_summary(predicted: ArrayLike, measured: ArrayLike) -> dict[str, float]:
    """`bias` is the median signed error."""
    error = np.asarray(predicted) / np.asarray(measured) - 1
    return {
        "records": error.size,
        "mape": round(float(np.abs(error).mean()), 6),
        "median_ape": round(float(np.median(np.abs(error))), 4),
        "within_10": round(float((np.abs(error) <= 0.1).mean()), 4),
        "within_20": round(float((np.abs(error) <= 0.2).mean()), 4),
        "bias": round(float(np.median(error)), 4),
    }


def ranking_summary(predicted: Prediction, measured: Times, tasks: NDArray[np.int64]) -> dict[str, float | None]:
    """How well the schedules of each task are put in order. A task is a workload on a device; it needs two times."""
    order = np.argsort(tasks, kind="stable")
    groups = [
        rows for rows in np.split(order, np.flatnonzero(np.diff(tasks[order])) + 1) if len(set(measured[rows])) > 1
    ]
    if not groups:
        return {"ranked_tasks": 0} | dict.fromkeys(("pairwise", "top1", "top5", "top1_by_latency"))
    shares = [_in_order(predicted.latency_us[rows], measured[rows]) for rows in groups]
    return {
        "ranked_tasks": len(groups),
        "pairwise": round(float(np.average(shares, weights=list(map(len, groups)))), 4),
        "top1": _top_score(1, predicted.cautious_us, measured, groups),
        "top5": _top_score(5, predicted.cautious_us, measured, groups),
        "top1_by_latency": _top_score(1, predicted.latency_us, measured, groups),
    }


def _top_score(k: int, predicted: Times, measured: Times, groups: list[NDArray[np.intp]]) -> float:
    """TenSet's: the best times over the best among the k schedules that come first, each summed over tasks.

    Times are in units of their task's best, or the longest task alone would decide. A tie goes to the slower schedule,
    so that a predictor gains nothing from the order of the records.
    """
    picks = (measured[rows][np.lexsort((-measured[rows], predicted[rows]))] / measured[rows].min() for rows in groups)
    return round(len(groups) / sum(float(times[:k].min()) for times in picks), 4)


def _in_order(predicted: Times, measured: Times) -> float:
    """The share of the pairs with unequal times that are in the right order. A predicted tie is half right."""
    score = pairs = 0.0
    for start in range(0, len(measured), 512):
        slower = measured[start : start + 512, None] > measured
        score += np.sign(predicted[start : start + 512, None] - predicted)[slower].sum()
        pairs += slower.sum()
    return (1 + score / pairs) / 2
