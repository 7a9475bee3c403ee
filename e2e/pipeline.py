"""The whole way from a graph to a timeline on one device."""

import functools
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.pricing.correction import CALL, GAP, Load, corrected_us, load_of, saved_copies, weight_mib
from cdmpp.e2e.pricing.engine import in_engine
from cdmpp.e2e.pricing.interval import is_far
from cdmpp.e2e.pricing.price import Price, price
from cdmpp.e2e.replay.dispatch import dispatch, engine_of
from cdmpp.e2e.replay.memory import overlapped_memory
from cdmpp.e2e.replay.queues import critical_path
from cdmpp.e2e.replay.timeline import TimedKernel, Timeline
from cdmpp.zoo.dtypes import is_quantised, measured_as


def timeline(cutter: Cutter, precision: Precision, estimator: Estimator, streams: int = 1) -> Timeline:
    device, constants = precision.device, estimator.correction
    cut = cutter.cut(precision.storage, estimator.runtime, estimator.block(device))
    flow, macs = cut.flow, cut.macs
    if device.sums_slower_in_fp32:
        precision = replace(precision, fp32_sums=estimator.runtime.sums_in_fp32(flow, has_cache=precision.has_cache))
    prices = price(flow, precision, pricer := estimator.pricer(device))
    if estimator.runtime.is_engine:
        prices = in_engine(prices, precision, pricer, estimator.engine_constants)
    if constants:
        loads = loads_of(flow, prices)
        prices = {task: replace(cost, latency_us=corrected_us(loads[task], constants)) for task, cost in prices.items()}
    gap = constants.get(GAP, device.launch_gap_us)
    spans = dispatch(flow, prices, device, streams, gap)
    latency = max(span.end for span in spans.values()) + constants.get(CALL, 0)
    path, path_us = critical_path(flow, spans, gap)
    critical, position = set(path), {task: i for i, task in enumerate(prices)}
    units = {task: f"{engine_of(prices[task], device)} {span.unit}" for task, span in spans.items()}

    work, measured = Counter[str](), estimator.measured(device)
    fallback = unmeasured = far = 0.0
    is_far_here = functools.cache(functools.partial(is_far, trained=estimator.trained_on(device)))
    for task, cost in prices.items():
        work[cost.workload.dtype] += macs[task] + 1
        fallback += cost.latency_us * (cost.source == "fallback")
        kinds = measured if device.is_cpu else [cost.workload.shape.kind]  # A calibration takes in every kind.
        timed = {measured_as(dtype) for kind in kinds for dtype in measured.get(kind, ())}
        unmeasured += cost.latency_us * (task.kind == "routine" or measured_as(cost.workload.dtype) not in timed)
        far += cost.latency_us * (not cost.programs or task.kind == "routine" or is_far_here(cost.workload))
    converted = precision.products and is_quantised(precision.products)
    eight_bit = {task for task, cost in prices.items() if converted and is_quantised(cost.workload.dtype)}
    busiest = work.most_common(1)[0][0]
    memory = cut.peak_memory(eight_bit)
    if len(set(units.values())) > 1:
        memory = max(memory, overlapped_memory(cut.graph, cut.tasks, spans, eight_bit))
    # Where kernels overlap, their times add up to more than the latency.
    whole = max(latency, sum(cost.latency_us for cost in prices.values()))
    return Timeline(
        kernels=tuple(
            TimedKernel(task, prices[task], start, end - start, units[task], task in critical, position[task])
            for task, (start, end, _) in spans.items()
        ),
        tasks=tuple(flow),
        latency_us=latency,
        critical_path_us=path_us + constants.get(CALL, 0),
        interval=estimator.interval(device)._replace(far_share=far / whole),
        macs=sum(macs.values()),
        peak_memory_bytes=memory,
        dtype=busiest if is_quantised(busiest) else precision.products or busiest,
        fallback_share=fallback / whole,
        unmeasured_share=unmeasured / whole,
        widened=next(
            (c.own for c in prices.values() if c.own and is_quantised(c.own) and not is_quantised(c.workload.dtype)),
            None,
        ),
        lower_fp16_peak=precision.fp32_sums,
    )


def loads_of(tasks: Iterable[Task], prices: Mapping[Task, Price]) -> dict[Task, Load]:
    """`tasks` are in order, with the views. The copies that a view saves count for the kernel after it."""
    weights = sum(weight_mib(task, cost.workload) for task, cost in prices.items())
    loads, copies = {}, 0
    for task in tasks:
        copies += saved_copies(task)
        if cost := prices.get(task):
            loads[task], copies = load_of(task, cost.workload, cost.latency_us, cost.roof, weights, copies), 0
    return loads
