"""Fit a calibrated device's own constants to whole-model times. Priors hold them, so that a handful is enough."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.pricing.in_model import ALONE, CALL, COLD, COPY, GAP, HOST, Vector
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.profiler.whole_models.problem import PricedModel, Problem, Unknown, moved, table_rows

_TIMES = (CALL, GAP, COLD, COPY)  # They are fitted as logarithms, and so stay above zero.
_MOST_RATIO = 10
_MOST_MOVE = 25  # of a logarithm, so that no trial step overflows
_DEGREES = 4  # of the Student's t that the errors are taken to follow, so that one odd time moves little


class Prior(NamedTuple):
    """Standard deviations of logarithms: of a time's own error, and of how far each constant may move."""

    noise: float
    spreads: Mapping[str, float]
    others: float  # of the traits that `spreads` does not name


class Fit(NamedTuple):
    constants: dict[str, float]
    left_out_us: Vector  # the estimate of each time by a fit to the others


def priced(run: Timeline, estimator: Estimator, measured_us: float) -> tuple[PricedModel, float]:
    """The model under the runtime's own constants alone, and the time that the device's peak rates require."""
    terms = estimator.runtime.terms_on(run.kernels[0].alone.device)
    model = PricedModel.of(run, terms, measured_us, with_traits=True)
    constants = {name: estimator.correction.get(name, value) for name, value in estimator.term_constants.items()}
    times = model.table.times_us(constants)
    kernels = table_rows(run, terms)
    arithmetic = (np.minimum([x.price.roof.compute for x in kernels], times) * [x.layers for x in kernels]).sum()
    host = model.table.host_us(constants) if model.table.host_terms else None
    table = model.table._replace(alone_us=times, terms={}, host_terms={}, stated_host_us=host)
    return model._replace(table=table), float(arithmetic)


def fit_constants(models: Sequence[PricedModel], start: Mapping[str, float], prior: Prior) -> Fit:
    """A time constant moves only if `start` has it above zero and the prior names it."""
    traits = sorted({trait for model in models for trait in model.table.traits})
    if models[0].table.stated_host_us is not None:
        traits.append(HOST)
    spreads = {x: prior.spreads.get(x, prior.others) for x in traits} | {x: prior.spreads.get(x, 0) for x in _TIMES}
    unknowns = [
        Unknown(name, spread, pull=0.5, limits=(-_MOST_MOVE, _MOST_MOVE), logarithmic=name in _TIMES)
        for name, spread in spreads.items()
        if spread and (name in start or name in traits)
    ]
    problem = Problem(models, [start] * len(models))

    def normal(errors: Vector) -> tuple[Vector, Vector]:
        precision = (_DEGREES + 1) / _DEGREES / prior.noise**2
        return precision * errors**2 / 2, precision * errors

    def student(errors: Vector) -> tuple[Vector, Vector]:
        spread = _DEGREES * prior.noise**2 + errors**2
        return (_DEGREES + 1) / 2 * np.log(spread), (_DEGREES + 1) * errors / spread

    def fitted(weights: Vector) -> dict[str, float]:
        """Student's loss has several minima, so the search starts from that of the normal one."""
        return moved(
            start, unknowns, problem.solve(unknowns, weights, student, problem.solve(unknowns, weights, normal))
        )

    left_out = [model.total_us(fitted(1 - own)) for model, own in zip(models, np.eye(len(models)), strict=True)]
    constants = fitted(np.ones(len(models)))
    return Fit({name: round(constants[name], 5) for name in sorted(constants)}, np.array(left_out))


def measured_overheads(chains: Mapping[int, float], *, kernels_hold_call: bool) -> dict[str, float]:
    """From the times of two chains of empty kernels, by their lengths."""
    (short, short_us), (long, long_us) = sorted(chains.items())
    gap = max(0.0, (long_us - short_us) / (long - short))
    return {CALL: short_us, ALONE: short_us if kernels_hold_call else 0, GAP: gap}


def host_overheads(chains: Mapping[int, float], long_chain: PricedModel, gap_us: float) -> dict[str, float]:
    """As `measured_overheads`, where a host issues a GPU's kernels. It cannot keep up with empty ones, so it is timed.

    The kernels were timed back to back, and so each one's time holds a gap.
    """
    (short, short_us), (long, long_us) = sorted(chains.items())
    host_us, expected = (long_us - short_us) / (long - short), long_chain.table.host_us({})
    constants = {CALL: max(0.0, short_us - float(expected[0])), ALONE: gap_us, GAP: gap_us}
    if len(expected) < long or host_us <= 0:  # A compiler fuses the chain.
        return constants
    return constants | {CALL: max(0.0, short_us - host_us), HOST: float(np.log(host_us / expected.mean()))}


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
