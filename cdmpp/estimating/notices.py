"""What an estimate says about itself: its assumptions, and its warnings."""

from collections import Counter
from collections.abc import Iterator

from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.replay.dispatch import LINK
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.e2e.request import Outcome, Request
from cdmpp.e2e.runtimes.runtime import Estimated
from cdmpp.errors import counted
from cdmpp.output.quantities import format_bytes
from cdmpp.result import Notice
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.device import OTHER_VENDOR
from cdmpp.zoo.dtypes import is_quantised
from cdmpp.zoo.usable_memory import offered_bytes, stated_bytes, usable_memory_bytes

_WORTH_SAYING = 0.25  # of the latency
_CLOSE_FIT = 0.1  # of the usable memory, either way


def assumptions(request: Request, outcome: Outcome) -> Iterator[str]:
    run, precision, estimator = outcome.timeline, request.precision, request.estimator
    yield from (*request.network.assumptions, *outcome.loaded.assumptions, *precision.assumptions)
    if precision.products is None and run.dtype == "tf32" and "matmul" in precision.tf32_kinds:
        yield "fp32 convolutions and matrix products run as tf32. --dtype fp32 turns that off."
    if run.widened:
        yield f"The model's {run.widened} kernels run in a wider type, as this device has no faster {run.widened}."
    if routines := dict.fromkeys(op for timed in run.kernels if timed.task.kind == "routine" for op in timed.task.ops):
        yield (
            f"{', '.join(routines)}: priced as the series of kernels that a library would launch."
            " No such series was measured as a whole."
        )
    yield from estimator.runtime.assumptions(_estimated(request, outcome))
    if request.case.streams > 1:
        yield _stream_use(request, run)
    if (calibration := estimator.calibration) and (setup := calibration.setup) and (host := calibration.host):
        threads = f" with {counted(setup.get('threads') or 1, 'thread')}" if precision.device.is_cpu else ""
        yield f"It was calibrated under {host.get('library')} on the provider {setup.get('provider')}{threads}."
    elif calibration:
        count = int(calibration.about.get("refitted_on", calibration.error.get("records", 0)))
        yield f"It is {calibration.about.get('base')}, corrected by {counted(count, 'whole-model time')}."
    yield from _memory_assumptions(run, precision.device)
    if "far-tasks" in run.interval.reasons:
        yield (
            f"{run.interval.far_share:.0%} of the time is in tasks far from the training data. For that share, the"
            " range is the one of single kernels on unseen chips."
        )
    elif estimator.measured(precision.device) and run.unmeasured_share >= _WORTH_SAYING:
        yield (
            f"{run.unmeasured_share:.0%} of the time is in kinds of kernel, or dtypes, that were not measured on this"
            " part. Those follow from its spec sheet and from other devices."
        )


def warnings(request: Request, outcome: Outcome) -> Iterator[Notice]:
    run, device = outcome.timeline, request.device
    yield from (Notice(*warning) for warning in (*request.network.warnings, *outcome.loaded.warnings))
    if run.fallback_share:
        advice = (
            f"Their fallback price is {run.fallback_share:.1%} of the latency. It may be far too low:"
            " for an unknown operator it counts memory traffic, and neither it nor `macs` counts arithmetic."
        )
        yield Notice("fallback", f"{fallbacks(run)} {advice}")
    if run.peak_memory_bytes > (usable := request.estimator.runtime.usable_bytes(device)):
        need, have, whole = map(format_bytes, (run.peak_memory_bytes, usable, device.memory_bytes))
        yield Notice(
            "does-not-fit", f"The model needs {need} and does not fit {device.name}: {have} of its {whole} is usable."
        )
    works = (timed.price.workload for timed in run.kernels if timed.task.kind == "matmul" and not run.widened)
    unchecked = ["language model decoding"] if outcome.generation or request.network.decodes else []
    if any(work.packing < 1 and not is_quantised(work.dtype) for work in works):
        unchecked.append("weight-only quantisation")
    estimator = request.estimator
    if device.is_cpu and not estimator.calibration and not estimator.measured(device):
        yield Notice(
            "uncalibrated",
            f"This CPU is uncalibrated under {estimator.runtime.name}. The estimate rests on another CPU's"
            " measurements, and its range is assumed."
            f" Run `cdmpp calibrate NAME --runtime {estimator.runtime.name}` on it.",
        )
    if estimator.has_stale_correction or _lost_times(estimator):
        yield Notice(
            "stale-calibration",
            f"{device.name} was calibrated for another version's estimates, and its times of model files cannot be"
            " fitted anew. Run `cdmpp calibrate --from` again: its device.json lists the times.",
        )
    estimated = _estimated(request, outcome)
    yield from (Notice(*warning) for warning in estimator.runtime.warnings(estimated))
    unchecked = estimator.runtime.unvalidated(estimated, unchecked)
    if len({timed.unit for timed in run.kernels} - {LINK}) > 1:
        unchecked.append("kernels that run side by side")
    if device.vendor == OTHER_VENDOR and not estimator.calibration:
        unchecked.append("this vendor's devices")
    if unchecked:
        yield Notice(
            "not-validated",
            f"No whole-model measurement of {' or of '.join(unchecked)} stands behind this estimate,"
            " so its error is unknown, and may lie beyond its range.",
        )


def _estimated(request: Request, outcome: Outcome) -> Estimated:
    estimator = request.estimator
    return Estimated(
        outcome.loaded.graph, outcome.timeline, request.precision, estimator.database, estimator.calibration
    )


def _lost_times(estimator: Estimator) -> bool:
    about = estimator.calibration.about if estimator.calibration else {}
    return "refitted_on" in about and about["refitted_on"] < len(about["timings"])


def _memory_assumptions(run: Timeline, device: Device) -> Iterator[str]:
    stated, offered, usable = stated_bytes(device), offered_bytes(device), usable_memory_bytes(device)
    if device.driver_memory_mib and not stated:
        yield (
            f"The driver_memory_mib of {device.name}, {device.driver_memory_mib:g}, does not go with its memory_gb,"
            f" {device.memory_gb:g}, and is not used."
        )
    if abs(run.peak_memory_bytes - usable) > _CLOSE_FIT * usable:
        return
    takers = ["the system"] if device.is_cpu or device.shares_host_memory else []
    takers += [] if device.is_cpu else ["the context and workspaces"]
    offers = "offers" if stated or device.is_cpu else "has no driver_memory_mib, and is taken to offer"
    yield (
        f"Memory is close to its limit: {device.name} {offers} {format_bytes(offered)}, of which"
        f" {format_bytes(offered - usable)} is set aside for {', '.join(takers)}."
    )


def _stream_use(request: Request, run: Timeline) -> str:
    if request.estimator.runtime.is_pytorch:
        return "PyTorch issues every kernel to one stream, so --streams changes nothing."
    if request.device.is_cpu:
        return "On a CPU each kernel takes every thread, so --streams changes nothing."
    if len({timed.unit for timed in run.kernels} - {LINK}) == 1:
        return "No kernels gain from running side by side, so one stream is used."
    return "Independent kernels of one pass run side by side, and share the device's compute and bandwidth."


def fallbacks(run: Timeline) -> str:
    tasks = [timed.task for timed in run.kernels if timed.price.source == "fallback" for _ in range(timed.layers)]
    counts = Counter(
        task.ops[0] if task.kind == "opaque" else f"{task.kind} in {task.tensors[task.inputs[0]].dtype}"
        for task in tasks
    )
    listed = ", ".join(f"{count} {what}" for what, count in counts.most_common())
    return f"The predictor cannot price some kernels: {listed} (the first is at the node '{tasks[0].node_names[0]}')."
