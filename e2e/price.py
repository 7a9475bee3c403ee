"""Give each task a time."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from cdmpp.e2e import describe
from cdmpp.e2e.ast_cache import Program, compact_asts
from cdmpp.e2e.precision import Precision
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
    workload: Workload
    latency_us: float
    bound: str
    source: Literal["predictor", "fallback"]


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
    workloads, lowered = {}, set()
    for task in tasks:
        if task.kind == "view":
            continue
        own = describe.own_dtype(task)
        dtype = precision.dtype_of(task.kind, own) if own else "fp32"
        workloads[task] = describe.workload(task, dtype)
        if own and task.kind != "opaque":
            lowered.add(task)

    distinct = list(dict.fromkeys(workload for task, workload in workloads.items() if task in lowered))
    queries = reference_queries([(workload, device, runtime) for workload in distinct])
    predicted = dict(zip(distinct, predictor.predict_us(queries), strict=True))
    roofs = {workload: roofline(workload, device) for workload in set(workloads.values())}

    prices = {}
    for task, workload in workloads.items():
        roof = roofs[workload]
        latency = predicted[workload] if task in lowered else roof.base
        prices[task] = Price(workload, latency, roof.bound(latency), "predictor" if task in lowered else "fallback")
    return prices
