"""Fit a correction's constants to whole-model times. Priors hold them, so that a handful of times is enough."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.pipeline import loads_of, timeline
from cdmpp.e2e.pricing.correction import ALONE, CALL, COLD, COPY, GAP, Load, corrected_us

Vector = NDArray[np.float64]

_TIMES = (CALL, GAP, COLD, COPY)  # They are fitted as logarithms, and so stay above zero.
_STEPS, _MOST_RATIO = 25, 10
_DEGREES = 4  # of the Student's t that the errors are taken to follow, so that one odd time moves little


class Prior(NamedTuple):
    """Standard deviations of logarithms: of a time's own error, and of how far each constant may move."""

    noise: float
    spreads: Mapping[str, float]
    others: float  # of the traits that `spreads` does not name


class Timed(NamedTuple):
    loads: Sequence[Load]
    measured_us: float
    arithmetic_us: float = 0  # what the device's peak rates alone require


class Fit(NamedTuple):
    constants: dict[str, float]
    left_out_us: Vector  # the estimate of each time by a fit to the others


def timed(graph: Graph, precision: Precision, estimator: Estimator, measured_us: float) -> Timed:
    """The estimator's own correction is not applied."""
    run = timeline(Cutter(graph), precision, estimator.uncorrected())
    loads = loads_of(run.tasks, {step.task: step.price for step in run.kernels})
    arithmetic = sum(min(step.price.roof.compute, step.price.latency_us) for step in run.kernels)
    return Timed(list(loads.values()), measured_us, arithmetic)


def total_us(loads: Sequence[Load], constants: Mapping[str, float]) -> float:
    kernels = sum(corrected_us(load, constants) for load in loads)
    return kernels + constants.get(GAP, 0) * (len(loads) - 1) + constants.get(CALL, 0)


def fit_constants(models: Sequence[Timed], start: Mapping[str, float], prior: Prior) -> Fit:
    """A time constant moves only if `start` has it above zero and the prior names it."""
    traits = sorted({trait for model in models for load in model.loads for trait in load.traits})
    problem = _Problem(models, start, traits, prior)
    everyone = np.ones(len(models), bool)
    left_out = [problem.totals(problem.solve(everyone != row))[0][i] for i, row in enumerate(np.eye(len(models)) > 0)]
    moves = problem.solve(everyone)
    factors = {trait: start.get(trait, 0) + move for trait, move in zip(traits, moves.tolist(), strict=False)}
    times = {
        name: start[name] * math.exp(move)
        for name, move in zip(_TIMES, moves[len(traits) :], strict=True)
        if name in start
    }
    return Fit(
        {name: round(value, 5) for name, value in sorted({**start, **factors, **times}.items())}, np.array(left_out)
    )


class _Problem:
    """The unknowns are how far the logarithm of each constant moves from its start: the traits', then the times'."""

    def __init__(self, models: Sequence[Timed], start: Mapping[str, float], traits: list[str], prior: Prior) -> None:
        loads = [load for model in models for load in model.loads]
        warm = {name: value for name, value in start.items() if name not in _TIMES}
        self._own = np.array([corrected_us(load, warm) for load in loads])
        self._traits = np.array([[load.traits.get(trait, 0) for trait in traits] for load in loads])
        self._firsts = np.cumsum([0, *(len(model.loads) for model in models[:-1])])
        sums = np.add.reduceat([(1, load.cold_mib, load.copies) for load in loads], self._firsts)
        self._times = np.column_stack([np.ones(len(models)), sums - (1, 0, 0)]) * [start.get(x, 0) for x in _TIMES]
        self._measured, self._noise = np.log([model.measured_us for model in models]), prior.noise
        spreads = [prior.spreads.get(x, prior.others) for x in traits] + [prior.spreads.get(x, 0) for x in _TIMES]
        self._stiffness = np.diag(np.maximum(spreads, 1e-6) ** -2.0)

    def totals(self, moves: Vector) -> tuple[Vector, Vector]:
        """Each model's time, and the slopes of its logarithm."""
        kernels = self._own * np.exp(self._traits @ moves[: -len(_TIMES)])
        times = self._times * np.exp(moves[-len(_TIMES) :])
        totals = np.add.reduceat(kernels, self._firsts) + times.sum(1)
        slopes = np.column_stack([np.add.reduceat(self._traits * kernels[:, None], self._firsts), times])
        return totals, slopes / totals[:, None]

    def solve(self, used: NDArray[np.bool]) -> Vector:
        """Gauss-Newton, with the weights made anew from the errors once it has come near."""
        moves = np.zeros(len(self._stiffness))
        for step in range(_STEPS):
            totals, slopes = self.totals(moves)
            errors = self._measured - np.log(totals)
            odd = (errors / self._noise) ** 2 * (step >= _STEPS // 3)
            weights = used * (_DEGREES + 1) / (_DEGREES + odd) / self._noise**2
            pull = slopes.T @ (weights * errors) - self._stiffness @ moves
            moves += np.linalg.solve(slopes.T @ (weights[:, None] * slopes) + self._stiffness, pull).clip(-1, 1)
        return moves


def measured_overheads(chains: Mapping[int, float], *, kernels_hold_call: bool) -> dict[str, float]:
    """From the times of two chains of empty kernels, by their lengths."""
    (short, short_us), (long, long_us) = sorted(chains.items())
    gap = max(0.0, (long_us - short_us) / (long - short))
    return {CALL: short_us, ALONE: short_us * kernels_hold_call, GAP: gap}


def summing_factor(estimated: Vector, measured: Vector) -> float:
    """A prediction is a median, and a few kernels are far slower than that. So a model's sum needs a factor.

    A longer kernel counts more, but by a root and up to a bound, so that no one kernel sets it.
    """
    ratios = np.clip(measured / estimated, 1 / _MOST_RATIO, _MOST_RATIO)
    return float(np.average(ratios, weights=np.sqrt(estimated)))


def interval_of(estimated: Vector, measured: Vector, least: tuple[float, float] = (1, 1)) -> tuple[float, float]:
    """The factors that span 80% of the errors."""
    low, high = np.quantile(measured / estimated, [0.1, 0.9])
    return round(min(float(low), least[0]), 3), round(max(float(high), least[1]), 3)
