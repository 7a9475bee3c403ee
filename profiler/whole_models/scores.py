"""Whole-model estimates beside their measurements, and the scores of any part of them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import kendalltau

from cdmpp.e2e.estimator import Estimator
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.store import ModelTime
from cdmpp.profiler.training.card import learned_from_models
from cdmpp.profiler.training.selection import grouped
from cdmpp.profiler.whole_models.fit import Sample
from cdmpp.profiler.whole_models.samples import fits_of, fitted_sources

_FEWEST_RANKED = 5  # different models, that one source timed in one way

BREAKDOWNS: dict[str, Callable[[ModelTime], str]] = {
    "runtime": lambda time: f"{time.runtime}, training" if time.settings.get("train") else time.runtime,
    "source": lambda time: time.source,
    "device": lambda time: time.device.name,
    "dtype": lambda time: str(time.settings.get("dtype", "own")),
    "family": lambda time: time.family,
}


class ScoredTime(NamedTuple):
    sample: Sample
    estimated_us: float
    was_fitted: bool  # the constants or the network have seen its source


def scored_samples(samples: Iterable[Sample], predictor: Predictor, left_out: str | None) -> list[ScoredTime]:
    """By the predictor's own constants, or by fits that each leave out one source, family or chip."""
    scored = []
    for fit in fits_of(samples, predictor).values():
        estimator = Estimator(fit.runtime, predictor)
        times = fit.left_out_us(left_out) if left_out else fit.estimates_us(estimator.term_constants)
        seen = {} if left_out and not learned_from_models(predictor.card) else fitted_sources(estimator)
        scored += [
            ScoredTime(x, time, x.time.source in seen) for x, time in zip(fit.samples, times.tolist(), strict=True)
        ]
    return scored


def scores(rows: Sequence[ScoredTime]) -> dict[str, Any]:
    estimated, measured = np.array([(row.estimated_us, row.sample.time.latency_us) for row in rows]).T
    low, high = np.array([row.sample.interval.factors for row in rows]).T * estimated
    orders = taus(rows)
    return error_summary(estimated, measured) | {
        "in_interval": round(float(((low <= measured) & (measured <= high)).mean()), 4),
        "tau": round(float(np.mean(orders)), 4) if orders else None,
    }


def taus(rows: Iterable[ScoredTime]) -> list[float]:
    """Kendall's, for each way in which one source timed several models on one device."""

    def way(row: ScoredTime) -> str:
        time = row.sample.time
        settings = sorted(
            (name, value) for name, value in time.settings.items() if name not in ("dims", "shapes", "attention")
        )
        return repr((time.source, time.device.name, time.runtime, settings))

    found = [
        kendalltau([row.estimated_us for row in own], [row.sample.time.latency_us for row in own]).statistic
        for own in grouped(rows, way).values()
        if len({row.sample.time.graph for row in own}) >= _FEWEST_RANKED
    ]
    return [float(tau) for tau in found if not np.isnan(tau)]


def breakdowns(rows: Sequence[ScoredTime]) -> dict[str, dict[str, dict[str, Any]]]:
    def by(key: Callable[[ModelTime], str]) -> dict[str, dict[str, Any]]:
        return {name: scores(own) for name, own in sorted(grouped(rows, lambda row: key(row.sample.time)).items())}

    return {column: by(key) for column, key in BREAKDOWNS.items()}
