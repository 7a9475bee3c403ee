"""Fit the constants of `e2e/pricing/engine.py` to whole-model times, and the interval to times that a fit left out.

A published time is an engine's time plus what its source did: an older engine, a slow host, a copy. So each source
has terms of its own, with priors round zero. They are thrown away after the fit, and no reported error uses them.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from cdmpp.e2e.pricing.engine import TERMS, Kernel, joined_parts
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import spec_digest
from cdmpp.zoo.catalogue import Device

Vector = NDArray[np.float64]
Mask = NDArray[np.bool]

LEFT_OUT = ("source", "family", "chip")
# For each kind of evidence, what a row's fit must not have seen, so that it stands for an estimate with that evidence.
TIERS = {"whole-model": ("source",), "kernels": ("source", "chip"), "spec-sheet": ("source", "chip")}
FEWEST_SOURCES = 2  # that must bear on a constant. With fewer it cannot be told from a habit, and stays zero.

# Times that only some sources add. Each also has its own overall factor, and its own change to every constant.
_HABITS: dict[str, Callable[[Kernel], float]] = {
    "launches from the host": lambda kernel: 2.0 * kernel.launches,
    "unfused attention": lambda kernel: kernel.unfused_us,
    "a slow path for tf32": lambda kernel: 0.3 * kernel.alone_us if kernel.price.workload.dtype == "tf32" else 0,
    "copied concatenations": lambda kernel: kernel.alone_us if joined_parts(kernel.task) else 0,
}
_SYNCHRONISED_CALL_US = 100.0  # like the factors above, only the size at which the prior expects it

_BEARING_SHARE = 0.05  # of a row's time. A source bears on a constant if the term can be that much of one of its rows.
# The priors, as weights of squares against the mean error of the logarithm.
_CONSTANT_PULL, _HABIT_PULL, _FACTOR_PULL = 0.0007, 0.01, 0.05
# A source that is further off than this pulls no harder. So a constant follows the median source, and not the mean.
_USUAL_HABIT, _USUAL_FACTOR = 0.3, 0.15
_SMOOTH = 0.05  # the error below which the loss is quadratic
_SIZES = np.array([term.size for term in TERMS.values()])


class Kernels(NamedTuple):
    """Those of one model. Each has a row, in microseconds."""

    alone: Vector
    floor: Vector
    terms: Vector  # a column for each of TERMS
    habits: Vector  # for all kernels together

    @classmethod
    def of(cls, kernels: Sequence[Kernel]) -> "Kernels":
        return cls(
            alone=np.array([kernel.alone_us for kernel in kernels]),
            floor=np.array([kernel.price.roof.floor for kernel in kernels]),
            terms=np.array([[term.of(kernel) for term in TERMS.values()] for kernel in kernels]),
            habits=np.array([sum(map(habit, kernels)) for habit in _HABITS.values()]),
        )

    def total_us(self, constants: Vector) -> float:
        return float(np.maximum(self.alone + self.terms @ constants, self.floor).sum())


class Timed(NamedTuple):
    source: str
    family: str
    device: Device
    measured_us: float
    kernels: Kernels
    unknown: Kernels  # the same if their chip were new to the predictor
    gaps_us: float
    transfer_us: float
    includes_transfer: bool  # as its source states. A source that is silent may have that habit too.

    @property
    def rest_us(self) -> float:
        return self.gaps_us + (self.transfer_us if self.includes_transfer else 0)


class EngineFit:
    def __init__(self, rows: Sequence[Timed]) -> None:
        self.rows, self.measured = rows, np.array([row.measured_us for row in rows])
        self.groups = {
            "source": np.array([row.source for row in rows]),
            "family": np.array([row.family for row in rows]),
            "chip": np.array([row.device.target or row.device.name for row in rows]),
        }
        self._alone = np.array([row.kernels.alone.sum() + row.rest_us for row in rows])
        self._terms = np.array([row.kernels.terms.sum(axis=0) for row in rows]) * _SIZES
        self._habits = np.array([[*row.kernels.habits, _SYNCHRONISED_CALL_US, row.transfer_us] for row in rows])
        self.left_out_us = functools.cache(self._left_out_us)
        self._without = functools.cache(lambda source: EngineFit([row for row in rows if row.source != source]))

    def support(self, used: Mask) -> dict[str, list[str]]:
        """The sources that bear on each constant."""
        bears = used[:, None] & (self._terms >= _BEARING_SHARE * self.measured[:, None])
        return {x: np.unique(self.groups["source"][rows]).tolist() for x, rows in zip(TERMS, bears.T, strict=True)}

    def solve(self, used: Mask) -> Vector:
        """The shipped constants. A source with a hundred times the rows counts ten times as much."""
        sources, source, counts = np.unique(self.groups["source"][used], return_inverse=True, return_counts=True)
        weights, member = counts[source] ** -0.5 / np.sqrt(counts).sum(), np.eye(len(sources))[source]
        alone, terms, measured = self._alone[used], self._terms[used], self.measured[used]
        own = np.column_stack([terms, self._habits[used]])

        def loss(unknowns: Vector) -> tuple[float, Vector]:
            constants, factors, habits = np.split(unknowns, [len(TERMS), len(TERMS) + len(sources)])
            added = terms @ constants + (own * habits.reshape(len(sources), -1)[source]).sum(axis=1)
            times = np.maximum(alone + added, alone / 100)  # A trial step may overshoot.
            errors = np.log(times / measured) + factors[source]
            slopes = weights * errors / np.hypot(errors, _SMOOTH)
            by_source = member.T @ (own * (slopes / times)[:, None])
            gradient = np.concatenate([(slopes / times) @ terms, slopes @ member, by_source.ravel()])
            beyond = np.hypot(1, unknowns / reaches)
            prior = pulls @ (2 * unknowns**2 / (1 + beyond))  # the square near zero, and linear beyond its reach
            return weights @ np.hypot(errors, _SMOOTH) + prior, gradient + 2 * pulls * unknowns / beyond

        supported = [len(names) >= FEWEST_SOURCES for names in self.support(used).values()]
        limits = [
            np.divide(x.limits, x.size) if ok else (0, 0) for x, ok in zip(TERMS.values(), supported, strict=True)
        ]
        free, slower = (-np.inf, np.inf), (0, np.inf)
        own_limits = [free] * len(TERMS) + [slower] * self._habits.shape[1]
        bounds = [*limits, *[free] * len(sources), *own_limits * len(sources)]
        sizes = len(TERMS), len(sources), len(sources) * len(own_limits)
        pulls = np.repeat([_CONSTANT_PULL, _FACTOR_PULL, _HABIT_PULL], sizes)
        reaches = np.repeat([np.inf, _USUAL_FACTOR, _USUAL_HABIT], sizes)
        best: Vector = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
        return np.asarray(np.round(best[: len(TERMS)] * _SIZES, 3))

    def constants(self, used: Mask) -> dict[str, float]:
        """As a card holds them."""
        return dict(zip(TERMS, self.solve(used).tolist(), strict=True))

    def estimates_us(self, constants: Vector, rows: Mask | None = None, *, unknown: bool = False) -> Vector:
        """What a user would be told: `latency_ms`, plus `transfer_ms` if the source says that it timed copies."""
        chosen = self.rows if rows is None else compress(self.rows, rows)
        return np.array([(row.unknown if unknown else row.kernels).total_us(constants) + row.rest_us for row in chosen])

    def _left_out_us(self, *by: str, unknown: bool = False) -> Vector:
        """Each row's estimate from a fit to the rows that share none of these groups with it."""
        keys, estimates = np.column_stack([self.groups[name] for name in by]), np.zeros(len(self.rows))
        for key in np.unique(keys, axis=0):
            own, others = (keys == key).all(axis=1), (keys != key).all(axis=1)
            constants = self.solve(others) if others.any() else np.zeros(len(TERMS))
            estimates[own] = self.estimates_us(constants, own, unknown=unknown)
        return estimates

    def ratios(self, evidence: str) -> Vector:
        """Measured over estimated."""
        return np.asarray(self.measured / self.left_out_us(*TIERS[evidence], unknown=evidence == "spec-sheet"))

    def intervals(self) -> dict[str, tuple[float, float]]:
        """Each holds the one before: less evidence never narrows it."""
        found, (low, high) = {}, (1.0, 1.0)
        for evidence in TIERS:
            ends = np.quantile(self.ratios(evidence), [0.1, 0.9]).round(3).tolist()
            low, high = found[evidence] = min(low, ends[0]), max(high, ends[1])
        return found

    def inside(self, evidence: str) -> Mask:
        """Whether each row lies in the interval that the other sources give, from fits to those alone."""
        ratios, inside, sources = self.ratios(evidence), np.zeros(len(self.rows), bool), self.groups["source"]
        for source in np.unique(sources):
            low, high = self._without(source).intervals()[evidence]
            inside |= (sources == source) & (low <= ratios) & (ratios <= high)
        return inside

    def card_entry(self) -> dict[str, Any]:
        everyone, vendors = np.ones(len(self.rows), bool), np.array([row.device.vendor for row in self.rows])
        return {
            "constants": self.constants(everyone),
            "support": self.support(everyone),
            "interval": self.intervals(),
            # With a single chip, nothing shows how the error carries over to another.
            "vendors": [x for x in np.unique(vendors).tolist() if len(set(self.groups["chip"][vendors == x])) > 1],
            "errors": {by: error_summary(self.left_out_us(by), self.measured) for by in LEFT_OUT},
            "sources": {x: int((self.groups["source"] == x).sum()) for x in sorted({row.source for row in self.rows})},
            "devices": dict(sorted((row.device.name, spec_digest(row.device)) for row in self.rows)),
        }
