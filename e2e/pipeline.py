"""The whole way from a graph to a timeline on one device: fuse, price each kernel alone and in the model, replay."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.ir.records import token
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.pricing.in_model import CALL, GAP, Kernel, kernels_of, table_of
from cdmpp.e2e.pricing.interval import TIME_CLASSES, is_far, time_class
from cdmpp.e2e.pricing.price import Price, price
from cdmpp.e2e.replay.dispatch import LINK, dispatch, unit_name
from cdmpp.e2e.replay.host import replay_issued
from cdmpp.e2e.replay.layers import in_every_layer, repeated_starts
from cdmpp.e2e.replay.memory import overlapped_memory
from cdmpp.e2e.replay.queues import Span, critical_path
from cdmpp.e2e.replay.timeline import TimedKernel, Timeline
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import is_quantised, measured_as


def timeline(
    cutter: Cutter,
    precision: Precision,
    estimator: Estimator,
    streams: int = 1,
    passes: tuple[Pass, ...] = (),
    gpus: int = 1,
) -> Timeline:
    """With several GPUs it is that of each one, but for `macs`, which are the whole model's."""
    device, runtime = precision.device, estimator.runtime
    cut, undivided = (
        own.cut(precision.storage, runtime, estimator.block(device), passes) for own in (cutter.sharded(gpus), cutter)
    )
    if device.sums_slower_in_fp32:
        precision = replace(precision, fp32_sums=runtime.sums_in_fp32(cut.flow, has_cache=precision.has_cache))

    pricer, constants = estimator.pricer(device), estimator.constants(device)
    prices = price(cut.flow, precision, pricer)
    kernels = kernels_of(cut.flow, prices, precision, pricer if runtime.unfuses_wide_attention else None)
    table = table_of(
        kernels,
        runtime.terms_on(device),
        with_traits=bool(estimator.correction),
        by_structure=runtime.terms_by_structure,
    )
    times = table.times_us(constants).tolist()
    prices = {x.task: x.price.taking(time) for x, time in zip(kernels, times, strict=True)}

    gap, layers = constants[GAP], cut.layers
    waits: dict[Task, list[float]] = {}
    if runtime.has_host:
        device_us, host_us = (dict(zip(prices, x, strict=True)) for x in (times, table.host_us(constants).tolist()))
        starts, waits = replay_issued(in_every_layer(list(prices), cut.repeats), device_us, host_us, gap)
        spans = {task: Span(starts[task][0], starts[task][0] + device_us[task]) for task in prices}
        mostly_waiting = (task for task, own in waits.items() if 2 * len(own) > layers[task])
        prices |= {task: replace(prices[task], bound="host") for task in mostly_waiting}
    else:
        spans = dispatch(cut.flow, prices, device, streams, gap)
        starts = repeated_starts(spans, cut.repeats, gap)
    latency = max(span.end + (starts[task][-1] - span.start) for task, span in spans.items()) + constants.get(CALL, 0)
    # On the critical path, a kernel of a repeated layer is as long as all of its copies.
    repeated = ((x, span.start, span.end) for x, span in spans.items() if layers[x] > 1)
    all_copies = spans | {x: Span(start, end + (end - start + gap) * (layers[x] - 1)) for x, start, end in repeated}
    path, path_us = critical_path(cut.flow, all_copies, gap)
    critical, position = set(path), {task: i for i, task in enumerate(prices)}
    units = {task: unit_name(task, prices[task], device, span) for task, span in spans.items()}

    converts = precision.quantises_all_products
    eight_bit = {task for task, cost in prices.items() if converts and is_quantised(cost.workload.dtype)}
    memory = cut.peak_memory(eight_bit, in_order=runtime.is_pytorch)
    if len(set(units.values()) - {LINK}) > 1:
        memory = max(memory, overlapped_memory(cut.graph, cut.tasks, spans, eight_bit, cut.repeats))

    # Where kernels overlap, their times add up to more than the latency.
    whole = max(latency, sum(cost.latency_us * layers[task] for task, cost in prices.items()))
    fallback, unmeasured, far = (time / whole for time in _doubtful_us(kernels, times, layers, device, estimator))
    widened = (x.own for x in prices.values() if x.own and is_quantised(x.own) and not is_quantised(x.workload.dtype))
    host_wait_us = sum(map(sum, waits.values()))
    return Timeline(
        kernels=tuple(
            TimedKernel(
                x,
                prices[x],
                kernels[position[x]],
                starts[x][0],
                end - start,
                units[x],
                x in critical,
                position[x],
                x.operator.phase,
                layers=layers[x],
                offsets_us=tuple([own - starts[x][0] for own in starts[x]]) if len(starts[x]) > 1 else (0.0,),
            )
            for x, (start, end, _) in spans.items()
        ),
        latency_us=latency,
        critical_path_us=path_us + constants.get(CALL, 0),
        interval=estimator.interval(device)._replace(far_share=far, shares=_shares(prices, layers, gap, host_wait_us)),
        macs=sum(undivided.macs.values()),
        peak_memory_bytes=memory,
        dtype=_main_dtype(prices, cut.macs, precision),
        fallback_share=fallback,
        unmeasured_share=unmeasured,
        widened=next(widened, None),
        host_wait_us=host_wait_us,
        lower_fp16_peak=precision.fp32_sums,
    )


def _main_dtype(prices: Mapping[Task, Price], macs: Mapping[Task, int], precision: Precision) -> str:
    work: dict[str, int] = defaultdict(int)
    for task, cost in prices.items():
        work[cost.workload.dtype] += macs[task] + 1
    busiest = max(work, key=work.__getitem__)
    return busiest if is_quantised(busiest) else precision.products or busiest


def _shares(
    prices: Mapping[Task, Price], layers: Mapping[Task, int], gap_us: float, wait_us: float
) -> tuple[float, ...]:
    """Of the time, for each of TIME_CLASSES."""
    times = dict.fromkeys(TIME_CLASSES, 0.0) | {"host": wait_us}
    for task, cost in prices.items():
        times[time_class(cost.workload.shape.kind, cost.bound)] += (cost.latency_us + gap_us) * layers[task]
    return tuple(time / sum(times.values()) for time in times.values())


def _doubtful_us(
    kernels: Sequence[Kernel], times: Sequence[float], layers: Mapping[Task, int], device: Device, estimator: Estimator
) -> tuple[float, float, float]:
    """The time in fallbacks, in kernels unlike any that were timed on the device, and far from all training data."""
    fallback = unmeasured = far = 0.0
    measured = estimator.measured(device)
    key = token(device)  # A kernel's own may have another peak.
    for kernel, once in zip(kernels, times, strict=True):
        time, answers = once * layers[kernel.task], kernel.price.answers
        is_unmeasured, is_far_off = answers.get(key) or answers.keep(key, _doubts(kernel, device, estimator, measured))
        if not kernel.price.programs:
            fallback += time
        if is_unmeasured:
            unmeasured += time
        if is_far_off:
            far += time
    return fallback, unmeasured, far


def _doubts(
    kernel: Kernel, device: Device, estimator: Estimator, measured: Mapping[str, Mapping[str, int]]
) -> tuple[bool, bool]:
    cost = kernel.price
    if kernel.task.kind == "routine":
        return True, True
    if cost.by_formula:
        return device.name.lower() not in estimator.predictor.llm_kernels_entry["devices"], not cost.programs
    kinds = measured if device.is_cpu else [kernel.kind]  # A calibration takes in every kind.
    timed = {measured_as(dtype) for kind in kinds for dtype in measured.get(kind, ())}
    is_far_off = not cost.programs or is_far(cost.workload, estimator.trained_on(device))
    return measured_as(cost.workload.dtype) not in timed, is_far_off
