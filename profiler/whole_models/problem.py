"""Find the constants under which the formula gives some whole-model times. Each fit and calibration does so."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.in_model import CALL, GAP, Constants, KernelTable, Term, Vector, table_of
from cdmpp.e2e.replay.timeline import TimedKernel, Timeline

Mask = NDArray[np.bool]
Loss = Callable[[Vector], tuple[Vector, Vector]]  # from the errors of the logarithms to each one's loss and its slope

TRANSFER = "transfer"  # how many times a measurement holds the copies between host and device
FACTOR = "factor"  # the logarithm of a factor on a whole measurement


_SEGMENTS = 12  # that the kernels of one queue are merged into


class PricedModel(NamedTuple):
    """A measured time, and all that the formula needs to estimate it."""

    table: KernelTable
    runs: Vector  # of each kernel
    counts: Mapping[str, float]  # how often the run pays CALL, and the microseconds of TRANSFER
    measured_us: float
    gaps: Vector  # after each kernel
    queues: tuple[int, ...] = (0,)  # the first kernel of each phase, before which the device is idle

    @classmethod
    def of(
        cls, timeline: Timeline, terms: Mapping[str, Term], measured_us: float, *, with_traits: bool
    ) -> "PricedModel":
        phases = phases_of(timeline, terms)
        table = _stacked([table_of([x.alone for x in own], terms, with_traits=with_traits) for own in phases.values()])
        lengths, counts = np.array([len(kernels) for kernels in phases.values()]), [count for _, count in phases]
        gaps, ends = np.ones(lengths.sum()), np.cumsum(lengths)
        gaps[ends - 1] = 0
        runs, queues = np.repeat(counts, lengths).astype(float), tuple((ends - lengths).tolist())
        runs *= [kernel.layers for kernels in phases.values() for kernel in kernels]
        return cls(table, runs, {CALL: sum(counts)}, measured_us, gaps, queues)

    def total_us(self, constants: Mapping[str, float]) -> float:
        device, host = self._device_and_host_us(constants)
        on_device, on_host = _longest_path(device, host, np.array(self.queues))
        rest = sum(count * constants.get(name, 0) for name, count in self.counts.items())
        return float(device @ on_device + host @ on_host + rest)

    def device_path(self, constants: Mapping[str, float]) -> Mask:
        """The kernels whose time counts. The others run while the host is still issuing."""
        return _longest_path(*self._device_and_host_us(constants), np.array(self.queues))[0]

    def _device_and_host_us(self, constants: Mapping[str, float]) -> tuple[Vector, Vector]:
        device = self.table.times_us(constants) + self.gaps * constants.get(GAP, 0)
        return device * self.runs, self.table.host_us(constants) * self.runs

    def merged(self) -> "PricedModel":
        """With few kernels that each stand for many, which is quicker to fit. It has no traits and no floors."""
        table, parts = self.table, _SEGMENTS if self.table.host_terms else 1
        ends = [*self.queues[1:], len(self.runs)]
        firsts = [
            np.unique(np.linspace(a, b - 1, parts + 1)[:-1].astype(int)) for a, b in zip(self.queues, ends, strict=True)
        ]
        after = np.cumsum([len(own) for own in firsts])

        def summed(values: Vector, *, on_host: bool = False) -> Vector:
            """A segment can start once the host has issued the one before. Each queue gets an empty last one."""
            sums = np.add.reduceat(values * self.runs, np.concatenate(firsts))
            return np.insert(sums, np.r_[0, after[:-1]] if on_host else after, 0)

        alone, stated = summed(table.alone_us), table.stated_host_us
        table = KernelTable(
            alone_us=alone,
            floor_us=alone / 100,  # A trial step may overshoot.
            terms={name: summed(values) for name, values in table.terms.items()},
            traits={},
            overheads={},
            host_terms={name: summed(values, on_host=True) for name, values in table.host_terms.items()},
            stated_host_us=None if stated is None else summed(stated, on_host=True),
        )
        queues = tuple((np.r_[0, after[:-1]] + np.arange(len(after))).tolist())
        return self._replace(table=table, runs=np.ones(len(alone)), gaps=summed(self.gaps), queues=queues)


def phases_of(timeline: Timeline, terms: Mapping[str, Term]) -> dict[tuple[str | None, int], list[TimedKernel]]:
    """By name and number of runs. The parts of a training step follow each other without a wait, and count as one."""
    phases = defaultdict(list)
    for kernel in table_rows(timeline, terms):
        phases[None if kernel.task.operator.phase else kernel.phase, kernel.runs].append(kernel)
    return phases


def table_rows(timeline: Timeline, terms: Mapping[str, Term]) -> Sequence[TimedKernel]:
    """The kernels of a `PricedModel`. How long a device waits for a host depends on their order in every layer."""
    if all(kernel.layers == 1 for kernel in timeline.kernels) or not any(term.on_host for term in terms.values()):
        return timeline.kernels
    copies = (
        replace(kernel, start_us=kernel.start_us + offset, layers=1, offsets_us=(0.0,))
        for kernel in timeline.kernels
        for offset in kernel.offsets_us
    )
    return sorted(copies, key=lambda kernel: kernel.start_us)


def _longest_path(device_us: Vector, host_us: Vector, queues: NDArray[np.int64]) -> tuple[Mask, Mask]:
    """A queue takes the host's time up to the kernel that the device last waits for, and the device's from there."""
    lengths, places = np.diff(queues, append=len(device_us)), np.arange(len(device_us))
    lead = np.cumsum(host_us - device_us) + device_us
    is_longest = lead >= np.repeat(np.maximum.reduceat(lead, queues), lengths)
    turn = np.repeat(np.minimum.reduceat(np.where(is_longest, places, len(places)), queues), lengths)
    return places >= turn, places <= turn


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
        self._gaps = np.concatenate([model.gaps for model in models])
        self._queues = np.concatenate(
            [first + np.array(x.queues) for first, x in zip(self._firsts, models, strict=True)]
        )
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
        table = self._table
        device = (table.times_us(by_kernel) + self._gaps * by_kernel.get(GAP, 0)) * self._runs
        host = table.host_us(by_kernel) * self._runs
        on_device, on_host = _longest_path(device, host, self._queues)
        totals = np.add.reduceat(device * on_device + host * on_host, self._firsts)
        totals += sum(counts * constants.get(name, 0) for name, counts in self._counts.items())
        slopes = dict(self._counts)
        for own, path in (
            (table.slopes(by_kernel) | {GAP: self._gaps}, on_device),
            (table.host_slopes(by_kernel), on_host),
        ):
            weights = path * self._runs
            slopes |= {name: np.add.reduceat(values * weights, self._firsts) for name, values in own.items()}
        slopes = {name: values / totals for name, values in slopes.items()} | {FACTOR: np.ones(len(totals))}
        return np.log(totals / self._measured) + constants.get(FACTOR, 0), slopes


def moved(start: Mapping[str, float], unknowns: Sequence[Unknown], values: Vector) -> dict[str, float]:
    """The constants that hold for every model."""
    constants = dict(start)
    for unknown, value in zip(unknowns, values.tolist(), strict=True):
        if unknown.rows is None:
            before, move = constants.get(unknown.constant, 0), unknown.size * value
            constants[unknown.constant] = before * math.exp(move) if unknown.logarithmic else before + move
    return constants


def _columns(rows: Sequence[Mapping[str, float]]) -> dict[str, Vector]:
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, 0) for row in rows], float) for name in names}


def _stacked(tables: Sequence[KernelTable]) -> KernelTable:
    blanks = [0 * table.alone_us for table in tables]

    def joined(parts: Sequence[Mapping[str, Vector]]) -> dict[str, Vector]:
        names = dict.fromkeys(name for part in parts for name in part)
        return {name: np.concatenate([x.get(name, y) for x, y in zip(parts, blanks, strict=True)]) for name in names}

    alone, floor, terms, traits, overheads, host_terms, stated = zip(*tables, strict=True)
    columns = joined(terms), joined(traits), joined(overheads), joined(host_terms)
    return KernelTable(
        np.concatenate(alone), np.concatenate(floor), *columns, None if stated[0] is None else np.concatenate(stated)
    )
