"""Find the constants under which the formula gives some whole-model times. Each fit and calibration does so."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.in_model import CALL, GAP, Constants, KernelTable, Term, Vector, table_of
from cdmpp.e2e.replay.timeline import Timeline

Mask = NDArray[np.bool]
Loss = Callable[[Vector], tuple[Vector, Vector]]  # from the errors of the logarithms to each one's loss and its slope

TRANSFER = "transfer"  # how many times a measurement holds the copies between host and device
FACTOR = "factor"  # the logarithm of a factor on a whole measurement


class PricedModel(NamedTuple):
    """A measured time, and all that the formula needs to estimate it."""

    table: KernelTable
    runs: Vector  # of each kernel
    counts: Mapping[str, float]  # how often the run pays GAP and CALL, and the microseconds of TRANSFER
    measured_us: float

    @classmethod
    def of(
        cls, timeline: Timeline, terms: Mapping[str, Term], measured_us: float, *, with_traits: bool
    ) -> "PricedModel":
        phases = defaultdict(list)
        for kernel in timeline.kernels:
            phases[kernel.phase, kernel.runs].append(kernel.alone)
        table = _stacked([table_of(kernels, terms, with_traits=with_traits) for kernels in phases.values()])
        runs = np.concatenate([np.full(len(kernels), float(count)) for (_, count), kernels in phases.items()])
        calls = sum(count for _, count in phases)
        return cls(table, runs, {GAP: runs.sum() - calls, CALL: calls}, measured_us)

    def total_us(self, constants: Mapping[str, float]) -> float:
        rest = sum(count * constants.get(name, 0) for name, count in self.counts.items())
        return float(self.runs @ self.table.times_us(constants) + rest)

    def merged(self) -> "PricedModel":
        """With all its kernels as one, which is quicker to fit. That is the same but for floors, and has no traits."""
        alone = np.array([self.runs @ self.table.alone_us])
        terms = {name: np.array([self.runs @ values]) for name, values in self.table.terms.items()}
        floor = alone / 100  # A trial step may overshoot.
        return self._replace(table=KernelTable(alone, floor, terms, {}, {}), runs=np.ones(1))


class Unknown(NamedTuple):
    """How far one constant moves from its start, in units of `size`. Its prior costs `pull` times its square."""

    constant: str
    size: float
    pull: float
    reach: float = math.inf  # beyond which the prior grows only linearly
    limits: tuple[float, float] = (-math.inf, math.inf)  # of the move, in the constant's own units
    rows: Mask | None = None  # the only models that it applies to, such as those of one source
    logarithmic: bool = False  # it moves the constant's logarithm, so that the constant keeps its sign


class Problem:
    def __init__(self, models: Sequence[PricedModel], start: Sequence[Mapping[str, float]]) -> None:
        """`start` has each model's constants before anything moves."""
        self._table, self._runs = _stacked([x.table for x in models]), np.concatenate([x.runs for x in models])
        self._lengths = np.array([len(model.runs) for model in models])
        self._firsts = np.cumsum(self._lengths) - self._lengths
        self._counts, self._start = _columns([model.counts for model in models]), _columns(start)
        self._measured = np.array([model.measured_us for model in models])

    def solve(self, unknowns: Sequence[Unknown], weights: Vector, loss: Loss, first: Vector | None = None) -> Vector:
        """The values of the unknowns at which the weighted loss and the priors are least."""
        from scipy.optimize import minimize

        names = list(dict.fromkeys(x.constant for x in unknowns))
        column, zeros = np.array([names.index(x.constant) for x in unknowns]), np.zeros(len(weights))
        reach_of = np.column_stack([x.size * (np.ones(len(weights)) if x.rows is None else x.rows) for x in unknowns])
        pulls, reaches = np.array([x.pull for x in unknowns]), np.array([x.reach for x in unknowns])
        logarithmic, into = {x.constant for x in unknowns if x.logarithmic}, np.eye(len(names))[column]

        def objective(values: Vector) -> tuple[float, Vector]:
            constants = dict(self._start)
            for name, move in zip(names, (reach_of @ (values[:, None] * into)).T, strict=True):
                start = constants.get(name, zeros)
                constants[name] = start * np.exp(move) if name in logarithmic else start + move
            errors, slopes = self._errors(constants)
            losses, pressure = loss(errors)
            by_name = np.column_stack([slopes.get(x, zeros) * (constants[x] if x in logarithmic else 1) for x in names])
            gradient = (reach_of.T @ (by_name * (weights * pressure)[:, None]))[np.arange(len(values)), column]
            beyond = np.hypot(1, values / reaches)
            prior = pulls @ (2 * values**2 / (1 + beyond))  # the square near zero, and linear beyond its reach
            return weights @ losses + prior, gradient + 2 * pulls * values / beyond

        bounds = [np.divide(x.limits, x.size) for x in unknowns]
        first = np.zeros(len(unknowns)) if first is None else first
        return np.asarray(minimize(objective, first, jac=True, bounds=bounds).x)

    def _errors(self, constants: Mapping[str, Vector]) -> tuple[Vector, dict[str, Vector]]:
        """Each model's error of the logarithm, and how that moves with each constant."""
        by_kernel: Constants = {name: np.repeat(values, self._lengths) for name, values in constants.items()}
        totals = self._summed(self._table.times_us(by_kernel))
        totals += sum(counts * constants.get(name, 0) for name, counts in self._counts.items())
        slopes = {name: self._summed(values) for name, values in self._table.slopes(by_kernel).items()} | self._counts
        slopes = {name: values / totals for name, values in slopes.items()} | {FACTOR: np.ones(len(totals))}
        return np.log(totals / self._measured) + constants.get(FACTOR, 0), slopes

    def _summed(self, by_kernel: Vector) -> Vector:
        return np.add.reduceat(by_kernel * self._runs, self._firsts)


def moved(start: Mapping[str, float], unknowns: Sequence[Unknown], values: Vector) -> dict[str, float]:
    """The constants that hold for every model."""
    constants = dict(start)
    for unknown, value in zip(unknowns, values.tolist(), strict=True):
        if unknown.rows is None:
            before, move = start.get(unknown.constant, 0), unknown.size * value
            constants[unknown.constant] = before * math.exp(move) if unknown.logarithmic else before + move
    return constants


def _columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Vector]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0) for row in rows], float) for name in names}


def _stacked(tables: Sequence[KernelTable]) -> KernelTable:
    def joined(parts: Sequence[Mapping[str, Vector]]) -> dict[str, Vector]:
        names, blanks = dict.fromkeys(name for part in parts for name in part), [0 * x.alone_us for x in tables]
        return {name: np.concatenate([x.get(name, y) for x, y in zip(parts, blanks, strict=True)]) for name in names}

    alone, floor, *columns = zip(*tables, strict=True)
    return KernelTable(np.concatenate(alone), np.concatenate(floor), *map(joined, columns))
