"""Give each task a time."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from cdmpp.e2e import describe
from cdmpp.e2e.ast_cache import compact_asts
from cdmpp.e2e.precision import Precision
from cdmpp.e2e.schedule import reference_tiling
from cdmpp.e2e.task import Task
from cdmpp.predictor.inputs import Query
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.trained import Predictor
from cdmpp.predictor.workload import Workload


@dataclass(frozen=True)
class Price:
    workload: Workload
    latency_us: float
    bound: str
    source: Literal["predictor", "fallback"]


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
    programs = [(workload.shape, reference_tiling(workload.shape)) for workload in distinct]
    asts = compact_asts(programs)
    queries = [Query(w, p[1], asts[p], device, runtime) for w, p in zip(distinct, programs, strict=True)]
    predicted = dict(zip(distinct, predictor.predict_us(queries), strict=True))

    prices = {}
    for task, workload in workloads.items():
        roof = roofline(workload, device)
        latency = predicted[workload] if task in lowered else roof.base
        prices[task] = Price(workload, latency, roof.bound(latency), "predictor" if task in lowered else "fallback")
    return prices
