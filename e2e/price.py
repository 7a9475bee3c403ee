"""Give each task a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cdmpp.e2e import describe
from cdmpp.e2e.ast_cache import Program, compact_asts
from cdmpp.e2e.precision import Precision
from cdmpp.e2e.routines import Launches, launches
from cdmpp.e2e.schedule import reference_tiling
from cdmpp.e2e.task import Task
from cdmpp.predictor.compact_ast import CompactAst
from cdmpp.predictor.inputs import Query
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.trained import Predictor
from cdmpp.predictor.workload import Workload
from cdmpp.zoo.catalogue import Device


@dataclass(frozen=True)
class Price:
    launches: Launches
    latency_us: float  # with the gaps between the launches
    bound: str
    source: Literal["predictor", "fallback"]
    own: str | None  # the dtype that the model gives the task

    @property
    def workload(self) -> Workload:
        """The main one."""
        return self.launches[0][0]


def reference_queries(
    cases: Sequence[tuple[Workload, Device, str]],
    featurise: Callable[[list[Program]], Mapping[Program, CompactAst]] = compact_asts,
) -> list[Query]:
    """What the predictor is asked about each workload, device and runtime: in an estimate and in training alike."""
    programs = {workload.shape: (workload.shape, reference_tiling(workload.shape)) for workload, _, _ in cases}
    asts = featurise(list(programs.values()))
    scheduled = {shape: (tiling, asts[shape, tiling]) for shape, tiling in programs.values()}
    return [Query(workload, *scheduled[workload.shape], device, runtime) for workload, device, runtime in cases]


def price(tasks: Iterable[Task], precision: Precision, predictor: Predictor, runtime: str) -> dict[Task, Price]:
    """Views are left out. Equal workloads share one prediction."""
    device = precision.device
    series: dict[Task, Launches] = {}
    dtypes, lowered = {}, set()
    for task in tasks:
        if task.kind == "view":
            continue
        own = dtypes[task] = describe.own_dtype(task)
        dtype = precision.dtype_of(task.kind, own) if own else "fp32"
        series[task] = launches(task, dtype) if task.kind == "routine" else ((describe.workload(task, dtype), 1),)
        if own and task.kind != "opaque":
            lowered.add(task)

    distinct = list(dict.fromkeys(work for task, parts in series.items() if task in lowered for work, _ in parts))
    queries = reference_queries([(workload, device, runtime) for workload in distinct])
    predicted = dict(zip(distinct, predictor.predict_us(queries), strict=True))
    roofs = {work: roofline(work, device) for work in {work for parts in series.values() for work, _ in parts}}

    prices = {}
    for task, parts in series.items():
        times = {work: predicted[work] if task in lowered else roofs[work].base for work, _ in parts}
        gaps = device.launch_gap_us * (sum(count for _, count in parts) - 1)
        latency, main = sum(times[work] * count for work, count in parts) + gaps, parts[0][0]
        source: Literal["predictor", "fallback"] = "predictor" if task in lowered else "fallback"
        prices[task] = Price(parts, latency, roofs[main].bound(times[main]), source, dtypes[task])
    return prices
