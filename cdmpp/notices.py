"""What an estimate says about itself: its assumptions, and its warnings."""

from collections import Counter
from collections.abc import Iterator

from cdmpp.e2e.pipeline import Timeline
from cdmpp.e2e.request import Outcome, Request
from cdmpp.predictor.workload import WIDTH
from cdmpp.result import Notice
from cdmpp.units import format_bytes

_WORTH_SAYING = 0.25  # of the latency


def assumptions(request: Request, outcome: Outcome) -> Iterator[str]:
    run, precision = outcome.timeline, request.precision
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
    if request.predictor.measured(precision.device) and run.unmeasured_share >= _WORTH_SAYING:
        yield (
            f"{run.unmeasured_share:.0%} of the time is in kinds of kernel, or dtypes, that were not measured on this"
            " part. Those follow from its spec sheet and from other devices."
        )


def warnings(request: Request, outcome: Outcome) -> Iterator[Notice]:
    run, device = outcome.timeline, request.precision.device
    yield from (Notice(*warning) for warning in (*request.network.warnings, *outcome.loaded.warnings))
    if run.fallback_share:
        advice = (
            f"Their roofline price is {run.fallback_share:.1%} of the latency. It may be far too low:"
            " for an unknown operator it counts memory traffic, and neither it nor `macs` counts arithmetic."
        )
        yield Notice("fallback", f"{fallbacks(run)} {advice}")
    if run.peak_memory_bytes > device.memory_bytes:
        need, have = format_bytes(run.peak_memory_bytes), format_bytes(device.memory_bytes)
        yield Notice("does-not-fit", f"The model needs {need} and does not fit the {have} of {device.name}.")
    works = (step.price.workload for step in run.steps if step.task.kind == "matmul" and not run.widened)
    unchecked = ["language model decoding"] * bool(outcome.generation or request.network.decodes)
    unchecked += ["weight-only quantisation"] * any(w.packing < 1 and WIDTH[w.dtype] > 1 for w in works)
    if unchecked:
        yield Notice(
            "not-validated",
            f"No whole-model measurement of {' or of '.join(unchecked)} stands behind this estimate,"
            " so its error is unknown and its range is that of other models.",
        )


def fallbacks(run: Timeline) -> str:
    tasks = [step.task for step in run.steps if step.price.source == "fallback"]
    counts = Counter(
        task.ops[0] if task.kind == "opaque" else f"{task.kind} in {task.tensors[task.inputs[0]].dtype}"
        for task in tasks
    )
    listed = ", ".join(f"{count} {what}" for what, count in counts.most_common())
    return f"The predictor cannot price some kernels: {listed} (the first is at the node '{tasks[0].node_names[0]}')."
