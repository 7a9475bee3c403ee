"""Give each task a time."""

import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import bits_of
from cdmpp.e2e.ir.records import Memo, cached, record
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.kernels.arithmetic import further_arithmetic
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.kernels.routines import Launches, launches
from cdmpp.e2e.pricing.llm_kernels import FORMULA_KINDS, formula_times_us
from cdmpp.e2e.pricing.pricer import Pricer, Scored
from cdmpp.predictor.roofline import Roofline, rooflines
from cdmpp.predictor.workload import Workload, canonical
from cdmpp.zoo.catalogue import Device

Programs = tuple[tuple[Scored, int], ...]  # each with how often it runs

_WITHOUT_PROGRAMS = ("opaque", *FORMULA_KINDS)


@record
class Price:
    workload: Workload  # the main one, in canonical form
    programs: Programs  # A fallback has none.
    latency_us: float  # with the gaps between the launches
    roof: Roofline  # of the main workload
    bound: str
    own: str | None  # the dtype that the model gives the task
    flops: int  # this and the bytes are of all its launches
    bytes: int
    by_formula: bool = False  # a formula of predictor/llm_kernels/ gave the time, and not the network

    @property
    def source(self) -> Literal["predictor", "fallback"]:
        return "predictor" if self.programs else "fallback"

    @cached
    def answers(self) -> Memo[object, Any]:
        """For what follows from it. Only tasks of one structure, on one device and under one pricer, share a price."""
        return Memo(16)

    def taking(self, latency_us: float) -> "Price":
        return Price(
            self.workload,
            self.programs,
            latency_us,
            self.roof,
            self.bound,
            self.own,
            self.flops,
            self.bytes,
            self.by_formula,
        )


_PRICES = Memo[object, Price](2048)


def price(tasks: Iterable[Task], precision: Precision, pricer: Pricer) -> dict[Task, Price]:
    """Views are left out. Equal workloads share one prediction."""
    dtype_of = functools.cache(precision.dtype_of)
    series: dict[Task, Launches] = {}
    dtypes = {}
    for task in tasks:
        if task.kind == "view":
            continue
        own = describe.own_dtype(task)
        dtype = dtypes[task] = dtype_of("matmul" if task.kind == "experts" else task.kind, own) if own else "fp32"
        series[task] = launches(task, dtype) if task.kind == "routine" else ((describe.workload(task, dtype), 1),)
    device = precision.priced_device
    lowered = [task for task in series if task.kind not in _WITHOUT_PROGRAMS]
    if not pricer.splits_routines:
        series |= {task: ((series[task][0][0], 1),) for task in lowered}
    scores = iter(pricer.score([(task, work) for task in lowered for work, _ in series[task]], device))
    programs = {task: tuple([(x, count) for _, count in series[task] for x in next(scores)]) for task in lowered}
    by_formula = formula_times_us({task: parts[0][0] for task, parts in series.items()}, precision, pricer)
    for task, time in by_formula.items():
        ((program, count),) = programs.get(task, [(Scored(None, "library", time), 1)])
        programs[task] = ((program._replace(latency_us=time), count),)
    if not pricer.by_structure:
        return _priced(series, programs, by_formula, device)

    setting, prices, new = pricer.setting(device), {}, {}
    keys = {
        task: (setting, task.structure, dtype, task in by_formula, *[x.latency_us for x, _ in programs.get(task, ())])
        for task, dtype in dtypes.items()
    }
    for task, key in keys.items():
        if known := _PRICES.get(key):
            prices[key] = known
        else:
            new[key] = task
    if new:
        made = _priced({task: series[task] for task in new.values()}, programs, by_formula, device)
        prices |= {key: _PRICES.keep(key, made[task]) for key, task in new.items()}
    return {task: prices[key] for task, key in keys.items()}


def _priced(
    series: Mapping[Task, Launches], scored: Mapping[Task, Programs], by_formula: Collection[Task], device: Device
) -> dict[Task, Price]:
    every = list({work for parts in series.values() for work, _ in parts})
    roofs = dict(zip(every, rooflines(list(map(canonical, every)), device), strict=True))

    prices = {}
    for task, parts in series.items():
        programs = scored.get(task, ())
        times = [(p.latency_us, count) for p, count in programs] or [(roofs[work].base, n) for work, n in parts]
        latency = sum((time + device.launch_gap_us) * count for time, count in times) - device.launch_gap_us
        own = describe.own_dtype(task)
        if own is None:  # A product in a type such as float64 was scored in fp32, and is no quicker than that.
            operand = task.tensors[task.having(ops.CONTRACTIONS)[0].inputs[0]]
            programs, latency = (), latency * max(1, bits_of(operand.dtype) / 32)
        main = parts[0][0]
        flops, moved = sum(work.shape.flops * n for work, n in parts), sum(work.bytes * n for work, n in parts)
        bound = "link" if task.kind == "collective" else roofs[main].bound(times[0][0])
        if not device.is_cpu and task.kind not in FORMULA_KINDS:  # Otherwise the time covers every operator.
            arithmetic = further_arithmetic(task)
            bound = "compute" if arithmetic.time_us(device) > latency else bound
            latency = arithmetic.added_to(latency, device)
        prices[task] = Price(
            canonical(main), programs, latency, roofs[main], bound, own, flops, moved, task in by_formula
        )
    return prices
