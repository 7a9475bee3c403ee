"""Fit the constants of `e2e/engine.py` to whole-model times, and the interval to times that a fit left out."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize

from cdmpp.e2e.engine import FACTORS, TERMS, InEngine
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import spec_digest
from cdmpp.zoo.catalogue import Device

Vector = NDArray[np.float64]
Mask = NDArray[np.bool]

LEFT_OUT = ("source", "family", "chip")
# For each kind of evidence, what a row's fit must not have seen, so that it stands for an estimate with that evidence.
TIERS = {"whole-model": ("source",), "kernels": ("source", "chip"), "spec-sheet": ("source", "chip")}

_PULL = 0.002  # of each constant towards no effect, against the mean error
_SCALES = {"jetson": 4.0}  # a constant's size at which that pull is as strong as on 1
_SMOOTH = 0.05  # the error below which the loss is quadratic
_COPY_BYTES_PER_US = 5e3  # only a scale: the rate is fitted


class Timed(NamedTuple):
    source: str
    family: str
    device: Device
    measured_us: float
    kernels: Sequence[InEngine]
    unknown: Sequence[InEngine]  # the same if their chip were new to the predictor
    rest_us: float  # gaps and fallbacks
    copied_bytes: int  # from the host, within the measured time. The fit allows for them, and no estimate does.


class EngineFit:
    def __init__(self, rows: Sequence[Timed]) -> None:
        self.rows, self.measured = rows, np.array([row.measured_us for row in rows])
        self.groups = {
            "source": np.array([row.source for row in rows]),
            "family": np.array([row.family for row in rows]),
            "chip": np.array([row.device.target or row.device.name for row in rows]),
        }
        # Kernels of one row that are alike in all respects are counted, not repeated.
        table, self._count = np.unique(
            [
                (i, kernel.floor_us, *kernel[:2], *unknown[:2], *kernel.traits)
                for i, row in enumerate(rows)
                for kernel, unknown in zip(row.kernels, row.unknown, strict=True)
            ],
            axis=0,
            return_counts=True,
        )
        self._row, self._floor, self._traits = table[:, 0].astype(np.intp), table[:, 1], table[:, 6:]
        self._known, self._unknown = table[:, 2:4], table[:, 4:6]
        terms = [np.sum([kernel.terms_us for kernel in row.kernels], axis=0) for row in rows]
        self._terms = np.column_stack([terms, [row.copied_bytes / _COPY_BYTES_PER_US for row in rows]])
        self._rest = np.array([row.rest_us for row in rows])
        self._scales = np.array([_SCALES.get(name, 1) for name in (*FACTORS, *TERMS, "copy")])
        self.left_out_us = functools.cache(self._left_out_us)
        self._without = functools.cache(lambda source: EngineFit([row for row in rows if row.source != source]))

    def solve(self, used: Mask) -> Vector:
        """The least percentage error. A source with a hundred times the rows counts ten times as much."""
        _, source, sizes = np.unique(self.groups["source"], return_inverse=True, return_counts=True)
        weights = used * sizes[source] ** -0.5
        weights /= weights.sum()

        def loss(scaled: Vector) -> tuple[float, Vector]:
            factors, terms = np.split(scaled * self._scales, [len(FACTORS)])
            kernels, traits = self._kernels_us(self._known, factors)
            kernels *= self._count
            errors = (np.bincount(self._row, kernels) + self._rest + self._terms @ terms) / self.measured - 1
            slopes = weights * errors / np.hypot(errors, _SMOOTH) / self.measured
            gradient = np.concatenate([(slopes[self._row] * kernels) @ traits, slopes @ self._terms])
            pull = _PULL * scaled @ scaled
            return weights @ np.hypot(errors, _SMOOTH) + pull, gradient * self._scales + 2 * _PULL * scaled

        bounds = [(None, None)] * len(FACTORS) + [(0, None)] * self._terms.shape[1]
        best: Vector = minimize(loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
        return np.asarray(np.round(best * self._scales, 3))

    def _kernels_us(self, times: Vector, factors: Vector) -> tuple[Vector, Vector]:
        """Each kernel's time, and the traits whose factors are in it: one that runs in fp32 loses that of tf32."""
        (alone, in_fp32), traits = times.T, self._traits.copy()
        falls_back = in_fp32 < alone * np.exp(factors[-1] * traits[:, -1])
        traits[falls_back, -1] = 0
        return np.where(falls_back, in_fp32, alone) * np.exp(traits @ factors), traits

    def constants(self, used: Mask) -> dict[str, float]:
        """As a card holds them."""
        return dict(zip((*FACTORS, *TERMS), self.solve(used).tolist(), strict=False))

    def estimates_us(self, constants: Vector, *, unknown: bool = False) -> Vector:
        """What a user would be told."""
        factors, terms = np.split(constants[:-1], [len(FACTORS)])
        kernels = np.maximum(self._kernels_us(self._unknown if unknown else self._known, factors)[0], self._floor)
        return np.asarray(np.bincount(self._row, kernels * self._count) + self._rest + self._terms[:, :-1] @ terms)

    def _left_out_us(self, *by: str, unknown: bool = False) -> Vector:
        """Each row's estimate from a fit to the rows that share none of these groups with it."""
        keys, estimates = np.column_stack([self.groups[name] for name in by]), np.zeros(len(self.rows))
        for key in np.unique(keys, axis=0):
            own, others = (keys == key).all(axis=1), (keys != key).all(axis=1)
            constants = self.solve(others) if others.any() else np.zeros(len(self._scales))
            estimates[own] = self.estimates_us(constants, unknown=unknown)[own]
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
            "interval": self.intervals(),
            # With a single chip, nothing shows how the error carries over to another.
            "vendors": [x for x in np.unique(vendors).tolist() if len(set(self.groups["chip"][vendors == x])) > 1],
            "errors": {by: error_summary(self.left_out_us(by), self.measured) for by in LEFT_OUT},
            "sources": {x: int((self.groups["source"] == x).sum()) for x in sorted({row.source for row in self.rows})},
            "devices": dict(sorted((row.device.name, spec_digest(row.device)) for row in self.rows)),
        }
