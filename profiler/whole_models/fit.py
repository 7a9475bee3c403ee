"""Fit a runtime's constants to times from several sources, and its interval to times that a fit left out.

A published time is the runtime's time plus what its source did: an older engine, a slow host, a copy. So each source
has unknowns of its own, with priors round zero. They are thrown away after the fit, and no reported error uses them.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.in_model import CALL, GAP, HOST, Vector
from cdmpp.e2e.pricing.interval import Interval
from cdmpp.e2e.runtimes.runtime import Runtime
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import spec_digest
from cdmpp.profiler.store import ModelTime
from cdmpp.profiler.whole_models.dependence import NO_DEPENDENCE, Dependence
from cdmpp.profiler.whole_models.intervals import class_intervals
from cdmpp.profiler.whole_models.problem import FACTOR, TRANSFER, Mask, PricedModel, Problem, Unknown, moved

LEFT_OUT = ("source", "family", "chip")
# For each kind of evidence, what a row's fit must not have seen, so that it stands for an estimate with that evidence.
TIERS = {"whole-model": ("source",), "kernels": ("source", "chip"), "spec-sheet": ("source", "chip")}
FEWEST_SOURCES = 2  # that must bear on a constant. With fewer it cannot be told from a habit, and does not move.

_SYNCHRONISED_CALL_US = 100.0  # the size at which the prior expects a source's wait for the device
_BEARING_SHARE = 0.05  # of a row's time. A source bears on a constant if the term can be that much of one of its rows.
# The priors, as weights of squares against the mean error of the logarithm.
_HABIT_PULL = 0.01
# A source that is further off than this pulls no harder. So a constant follows the median source, and not the mean.
_USUAL_HABIT, _USUAL_FACTOR = 0.3, 0.15
_FEWEST_FOR_CLASSES = 200  # times, for a range of each class's own
_SMOOTH = 0.05  # the error below which the loss is quadratic


class Sample(NamedTuple):
    time: ModelTime
    model: PricedModel
    interval: Interval = Interval((1, 1), (1, 1))  # that a user is told
    roofline_us: float = 0  # what the peak rates and the bandwidth alone require
    fits: bool = True  # the device's memory
    fit_name: str = ""  # of the fit that its estimate belongs to
    as_new_chip: PricedModel | None = None  # the same, if its chip were new to the predictor
    dependence: Dependence = NO_DEPENDENCE

    @property
    def given(self) -> dict[str, float]:
        """The constants that are not fitted. A source that is silent on copies may have that habit too."""
        return {GAP: self.time.device.launch_gap_us, TRANSFER: float(self.time.includes_transfer)}


def groups_of(samples: Sequence[Sample]) -> dict[str, NDArray[np.str_]]:
    """Each sample's name under each of LEFT_OUT."""
    return {
        "source": np.array([x.time.source for x in samples]),
        "family": np.array([x.time.family for x in samples]),
        "chip": np.array([x.time.device.target or x.time.device.name for x in samples]),
    }


class RuntimeFit:
    def __init__(self, runtime: Runtime, samples: Sequence[Sample], start: Mapping[str, float] | None = None) -> None:
        """Without a `start`, every constant starts where its term does."""
        self.runtime, self.samples, self.start = (
            runtime,
            samples,
            {name: term.start for name, term in runtime.terms.items()} | dict(start or {}),
        )
        self.measured = np.array([x.time.latency_us for x in samples])
        self.groups = groups_of(samples)
        # If all the times are of one source, they are the user's own, and its habits are what the user wants.
        self._is_own = len(set(self.groups["source"])) == 1
        merged = [x.model.merged() for x in samples]
        self._problem = Problem(merged, [self.start | x.given for x in samples])
        self._usual_us = {
            name: term.size
            * np.array([np.sum({**model.table.terms, **model.table.host_terms}.get(name, 0)) for model in merged])
            for name, term in runtime.terms.items()
        }
        self.left_out_us = functools.cache(self._left_out_us)

    def support(self, used: Mask) -> dict[str, list[str]]:
        """The sources that bear on each constant."""
        bears = {name: used & (time >= _BEARING_SHARE * self.measured) for name, time in self._usual_us.items()}
        return {name: np.unique(self.groups["source"][rows]).tolist() for name, rows in bears.items()}

    def constants(self, used: Mask) -> dict[str, float]:
        """Those to ship, from the rows in use."""
        return {name: round(value, 3) for name, value in moved(self.start, *self._solve(used)).items()}

    def with_habits(self, used: Mask) -> Iterator[dict[str, float]]:
        """For each row in use, the constants as its own source has them."""
        unknowns, values = self._solve(used)
        for row in np.flatnonzero(used).tolist():
            own = [x._replace(rows=None) if x.rows is not None and x.rows[row] else x for x in unknowns]
            yield moved(self.start | self.samples[row].given, own, values)

    def weights(self, used: Mask) -> Vector:
        """A source with a hundred times the rows counts ten times as much."""
        weights = np.zeros(len(used))
        for rows in self._sources(used):
            weights[rows] = rows.sum() ** -0.5
        return weights

    def _solve(self, used: Mask) -> tuple[list[Unknown], Vector]:
        if not (unknowns := list(self._unknowns(used))):
            return [], np.zeros(0)
        weights = self.weights(used)
        return unknowns, self._problem.solve(unknowns, weights / weights.sum(), _smooth_absolute)

    def _sources(self, used: Mask) -> list[Mask]:
        return [used & (self.groups["source"] == source) for source in np.unique(self.groups["source"][used])]

    def _unknowns(self, used: Mask) -> Iterator[Unknown]:
        for name, sources in self.support(used).items():
            if len(sources) >= (1 if self._is_own else FEWEST_SOURCES):
                term, start = self.runtime.terms[name], self.start[name]
                limits = term.limits[0] - start, term.limits[1] - start
                yield Unknown(name, term.size, self.runtime.constant_pull, limits=limits)
        slower = {name: x.size for name, x in self.runtime.habits.items()} | {CALL: _SYNCHRONISED_CALL_US, TRANSFER: 1}
        for rows in () if self._is_own else self._sources(used):
            yield Unknown(FACTOR, 1, self.runtime.factor_pull, _USUAL_FACTOR, rows=rows)
            if self.runtime.is_pytorch:
                yield Unknown(HOST, 1, _HABIT_PULL, _USUAL_HABIT, rows=rows)
            for name, term in self.runtime.terms.items():
                yield Unknown(name, term.size, _HABIT_PULL, _USUAL_HABIT, rows=rows)
            for name, size in slower.items():
                yield Unknown(name, size, _HABIT_PULL, _USUAL_HABIT, (0, math.inf), rows)

    def estimates_us(
        self, constants: Mapping[str, float], rows: Mask | None = None, *, as_new_chip: bool = False
    ) -> Vector:
        """What a user would be told: `latency_ms`, plus `transfer_ms` if the source says that it timed copies."""
        chosen = self.samples if rows is None else compress(self.samples, rows)
        return np.array(
            [((as_new_chip and x.as_new_chip) or x.model).total_us({**x.given, **constants}) for x in chosen]
        )

    def _left_out_us(self, *by: str, as_new_chip: bool = False) -> Vector:
        """Each row's estimate from a fit to the rows that share none of these groups with it."""
        keys, estimates = np.column_stack([self.groups[name] for name in by]), np.zeros(len(self.samples))
        for key in np.unique(keys, axis=0):
            own, others = (keys == key).all(axis=1), (keys != key).all(axis=1)
            estimates[own] = self.estimates_us(self.constants(others), own, as_new_chip=as_new_chip)
        return estimates

    def ratios(self, evidence: str) -> Vector:
        """Measured over estimated."""
        groups = ["family" if self._is_own and group == "source" else group for group in TIERS[evidence]]
        return np.asarray(self.measured / self.left_out_us(*groups, as_new_chip=evidence == "spec-sheet"))

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Each holds the one before: less evidence never narrows it."""
        found, (low, high) = {}, (1.0, 1.0)
        for evidence in TIERS:
            ends = np.quantile(self.ratios(evidence), [0.1, 0.9]).round(3).tolist()
            low, high = found[evidence] = min(low, ends[0]), max(high, ends[1])
        return found

    def class_intervals(self, ratios: Vector) -> dict[str, tuple[float, float]]:
        """For the best evidence, if there are enough times to tell the classes apart."""
        if len(self.samples) < _FEWEST_FOR_CLASSES:
            return {}
        return class_intervals(np.array([x.interval.shares for x in self.samples]), ratios)

    def after_learning(self, entry: Mapping[str, Any], left_out_us: Mapping[str, Vector]) -> dict[str, Any]:
        """The card's entry for a network that has seen these times. Only `left_out_us` can then show its errors."""
        by_class = self.class_intervals(self.measured / left_out_us["family" if self._is_own else "source"])
        errors = {by: error_summary(left_out_us[by], self.measured) for by in LEFT_OUT}
        return {
            **entry,
            "constants": self.constants(self.measured > 0),
            "interval_by_class": by_class,
            "errors": errors,
        }

    def card_entry(self) -> dict[str, Any]:
        everyone, devices = np.ones(len(self.samples), bool), [x.time.device for x in self.samples]
        vendors, sources = np.array([device.vendor for device in devices]), self.groups["source"]
        return {
            "constants": self.constants(everyone),
            "support": self.support(everyone),
            "interval": self.intervals(),
            "interval_by_class": self.class_intervals(self.ratios("whole-model")),
            # With a single chip, nothing shows how the error carries over to another.
            "vendors": [x for x in np.unique(vendors).tolist() if len(set(self.groups["chip"][vendors == x])) > 1],
            "errors": {by: error_summary(self.left_out_us(by), self.measured) for by in LEFT_OUT},
            "sources": {source: int((sources == source).sum()) for source in np.unique(sources).tolist()},
            "devices": dict(sorted((device.name, spec_digest(device)) for device in devices)),
        }


def _smooth_absolute(errors: Vector) -> tuple[Vector, Vector]:
    losses = np.hypot(errors, _SMOOTH)
    return losses, errors / losses
