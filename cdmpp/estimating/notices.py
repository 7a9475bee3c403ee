"""What an estimate says about itself: its assumptions, and its warnings."""

from collections import Counter
from collections.abc import Iterator

from cdmpp.e2e.estimator import CANDIDATES, Estimator, Scored
from cdmpp.e2e.passes.convert import has_float64
from cdmpp.e2e.pipeline import Timeline
from cdmpp.e2e.programs.program import CPU_CANDIDATES
from cdmpp.e2e.request import Outcome, Request
from cdmpp.output.quantities import format_bytes
from cdmpp.predictor.workload import MATRIX_KINDS, WIDTH
from cdmpp.result import Notice
from cdmpp.zoo.catalogue import OTHER_VENDOR, Device
from cdmpp.zoo.usable_memory import offered_bytes, stated_bytes, usable_memory_bytes

_WORTH_SAYING = 0.25  # of the latency
_MATRIX_UNITS = 4  # a peak of more than this many times that of fp32 takes tensor cores
_CLOSE_FIT = 0.1  # of the usable memory, either way


def assumptions(request: Request, outcome: Outcome) -> Iterator[str]:
    run, precision, estimator = outcome.timeline, request.precision, request.estimator
    yield from (*request.network.assumptions, *outcome.loaded.assumptions, *precision.assumptions)
    if precision.products is None and run.dtype == "tf32":
        yield "fp32 convolutions and matrix products run as tf32. --dtype fp32 turns that off."
    if run.widened:
        yield f"The model's {run.widened} kernels run in a wider type, as this device has no faster {run.widened}."
    if routines := dict.fromkeys(op for step in run.steps if step.task.kind == "routine" for op in step.task.ops):
        yield (
            f"{', '.join(routines)}: priced as the series of kernels that a library would launch."
            " No such series was measured as a whole."
        )
    if estimator.runtime == "vendor" and precision.storage is None and has_float64(outcome.loaded.graph):
        yield "An engine has no float64, so that part of the model runs in fp32."
    if run.lower_fp16_peak and any(step.price.workload.dtype == "fp16" for step in run.steps):
        yield "A language model's fp16 products accumulate in fp32, which this device runs at a lower peak."
    if request.streams > 1:
        yield _stream_use(request, run)
    if estimator.runtime == "tvm":
        yield from _schedule_sources(request, run)
    if (calibration := estimator.calibration) and (setup := calibration.setup) and (host := calibration.host):
        threads = f" with {setup.get('threads')} thread{'s' * (setup.get('threads') != 1)}" * precision.device.is_cpu
        yield f"It was calibrated under {host.get('library')} on the provider {setup.get('provider')}{threads}."
    elif calibration:
        count = int(calibration.about.get("refitted_on", calibration.error.get("records", 0)))
        yield f"It is {calibration.about.get('base')}, corrected by {count} whole-model time{'s' * (count != 1)}."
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
    run, device = outcome.timeline, request.precision.device
    yield from (Notice(*warning) for warning in (*request.network.warnings, *outcome.loaded.warnings))
    if run.fallback_share:
        advice = (
            f"Their fallback price is {run.fallback_share:.1%} of the latency. It may be far too low:"
            " for an unknown operator it counts memory traffic, and neither it nor `macs` counts arithmetic."
        )
        yield Notice("fallback", f"{fallbacks(run)} {advice}")
    if run.peak_memory_bytes > (usable := usable_memory_bytes(device)):
        need, have, whole = map(format_bytes, (run.peak_memory_bytes, usable, device.memory_bytes))
        yield Notice(
            "does-not-fit", f"The model needs {need} and does not fit {device.name}: {have} of its {whole} is usable."
        )
    works = (step.price.workload for step in run.steps if step.task.kind == "matmul" and not run.widened)
    unchecked = ["language model decoding"] * bool(outcome.generation or request.network.decodes)
    unchecked += ["weight-only quantisation"] * any(w.packing < 1 and WIDTH[w.dtype] > 1 for w in works)
    estimator = request.estimator
    if device.is_cpu and not estimator.calibration and not estimator.measured(device):
        yield Notice(
            "uncalibrated",
            f"This CPU is uncalibrated under {estimator.runtime}. The estimate rests on another CPU's measurements, and"
            f" its range is assumed. Run `cdmpp calibrate NAME --runtime {estimator.runtime}` on it.",
        )
    if estimator.has_stale_correction or _lost_times(estimator):
        yield Notice(
            "stale-calibration",
            f"{device.name} was calibrated for another version's estimates, and its times of model files cannot be"
            " fitted anew. Run `cdmpp calibrate --from` again: its device.json lists the times.",
        )
    if estimator.runtime == "onnxruntime":
        unchecked += ["quantised kernels"] * bool(run.widened or WIDTH[run.dtype] == 1)
    if estimator.runtime == "tvm":
        yield from _schedule_warnings(request, run)
        unchecked = (
            unchecked
            if device.is_cpu or (estimator.calibration and not estimator.calibration.setup)
            else ["the tvm runtime"]
        )
    unchecked += ["kernels that run side by side"] * (len({step.unit for step in run.steps}) > 1)
    unchecked += ["this vendor's devices"] * (device.vendor == OTHER_VENDOR and not estimator.calibration)
    if unchecked:
        yield Notice(
            "not-validated",
            f"No whole-model measurement of {' or of '.join(unchecked)} stands behind this estimate,"
            " so its error is unknown, and may lie beyond its range.",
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
    if request.precision.device.is_cpu:
        return "On a CPU each kernel takes every thread, so --streams changes nothing."
    if len({step.unit for step in run.steps}) == 1:
        return "No kernels gain from running side by side, so one stream is used."
    return "Independent kernels of one pass run side by side, and share the device's compute and bandwidth."


def _schedule_sources(request: Request, run: Timeline) -> Iterator[str]:
    database, device = request.estimator.database, request.precision.device
    tuned = sum(scored.origin == "database" for scored in _main_programs(run))
    if database:
        yield f"{tuned} of {len(run.steps)} kernels take their schedule from {database.folder}."
        if tuned and database.targets and not device.is_cpu and device.target not in database.targets:
            yield f"Those were tuned for {', '.join(database.targets)}. Tuning on {device.name} may find quicker ones."
    if tuned < len(_main_programs(run)):
        most = max(CPU_CANDIDATES.values()) if device.is_cpu else CANDIDATES
        yield f"A kernel with no tuning record takes the predictor's pick of up to {most} seeded schedules."


def _schedule_warnings(request: Request, run: Timeline) -> Iterator[Notice]:
    device, programs = request.precision.device, _main_programs(run)
    if refusals := [scored.refusal for scored in programs if scored.refusal]:
        count, reason = f"{len(refusals)} of the kernels", refusals[0].rstrip(".")
        yield Notice("record-not-used", f"The database's best record could not be scored for {count}: {reason}.")
    elif request.estimator.database and not any(scored.origin == "database" for scored in programs):
        yield Notice("record-not-used", "No record of the database has the shape and dtype of a kernel of this model.")
    products = [step.price.workload for step in run.steps if step.price.workload.shape.kind in MATRIX_KINDS]
    if any(device.matrix_tflops(w.dtype) > _MATRIX_UNITS * device.peak_tflops["fp32"] for w in products):
        yield Notice(
            "no-tensor-cores",
            "These schedules leave the device's tensor cores unused, as all measured ones do."
            " A search with tensor intrinsics can be several times quicker.",
        )
    if any(w.packing < 1 for w in products):
        yield Notice("weights-unpacked", "These schedules read quantised weights as if they were stored unpacked.")


def _main_programs(run: Timeline) -> list[Scored]:
    return [step.price.programs[0][0] for step in run.steps if step.price.programs]


def fallbacks(run: Timeline) -> str:
    tasks = [step.task for step in run.steps if step.price.source == "fallback"]
    counts = Counter(
        task.ops[0] if task.kind == "opaque" else f"{task.kind} in {task.tensors[task.inputs[0]].dtype}"
        for task in tasks
    )
    listed = ", ".join(f"{count} {what}" for what, count in counts.most_common())
    return f"The predictor cannot price some kernels: {listed} (the first is at the node '{tasks[0].node_names[0]}')."
