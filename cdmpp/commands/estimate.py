"""`cdmpp estimate`."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands import kinds
from cdmpp.commands.common import (
    device_option,
    dtype_option,
    format_option,
    report_option,
    setting_options,
    size_options,
    warn,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.commands.explain import explanation_report
from cdmpp.commands.outputs import Output
from cdmpp.e2e.case import Case, case_of
from cdmpp.e2e.runtimes import find_runtime, runtime_for
from cdmpp.errors import some_of
from cdmpp.files.writing import write_text
from cdmpp.output.quantities import format_bytes, format_count, format_number, format_runs, interval_columns
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.output.repeats import repeated_kernels, total_us
from cdmpp.ranking.deployments import fewest_gpus, usual_gpu_counts
from cdmpp.result import Estimate, Kernel, transfer_matters

if TYPE_CHECKING:
    from cdmpp.estimating.model import OpenModel, Target

_EVIDENCE = {
    "calibrated": "calibrated (adapted to times taken on this device)",
    "whole-model": "whole-model (networks were timed on this part)",
    "kernels": "kernels (some were measured on this part)",
    "spec-sheet": "spec-sheet (nothing was measured on this part)",
    "uncalibrated": "uncalibrated (only its cores and vector width are known)",
}
_WIDENED = {
    "kernels": "a device on which no whole model was timed",
    "spec-sheet": "a device known only from its spec sheet",
    "far-tasks": "tasks far from the training data",
}
_CSV_FIELDS = ("model", "device", "runtime", "dtype", "batch", "latency_ms")
_CSV_TOTALS = ("throughput_per_s", "macs", "peak_memory_bytes", "fits", "evidence", "estimator_id", "fallback_share")
_CSV_TOKENS = ("weight_dtype", "prompt_tokens", "output_tokens", "ttft_ms", "tpot_ms", "kv_cache_bytes")
_COLUMNS = (
    Column("Kernel"),
    Column("Count", True),
    Column("us", True),
    Column("Share", True),
    Column("Bound"),
    Column("Nodes", wraps=True),
)
_NODES_SHOWN = 2
_INPUTS_SHOWN = 4


@click.command(short_help="Estimate one model on one device.")
@click.argument("model", shell_complete=complete_model)
@device_option
@size_options
@dtype_option
@setting_options
@click.option("--database", metavar="DIR", help="Take tvm's schedules from this MetaSchedule database.")
@click.option("--explain", metavar="KERNEL", help="Show the loop nest and compact AST of a kernel, or of a node.")
@click.option("--top", type=click.IntRange(0), default=10, metavar="N", help="Kernels to list.  [default: 10]")
@report_option
@click.option(
    "--trace", type=Output(kinds.TRACE), metavar="FILE", help="Also write a Chrome trace, which Perfetto opens."
)
@format_option
def estimate(model: str, top: int, report: Path | None, trace: Path | None, format_name: str, **options: Any) -> None:
    """Estimate how long MODEL takes on a device.

    MODEL is a file (ONNX, Relay text, Relax JSON, or a Llama-style config.json), FILE.py:NAME for a function
    that returns a PyTorch module and its inputs, hf:ORG/NAME for a Hub model, or zoo:NAME with one of resnet18,
    resnet50, mobilenet_v2, bert_base, vit_b_16 and gpt2.
    """
    from cdmpp.estimating.model import OpenModel, target_of

    with without_torch():
        target = target_of(options["device"], runtime_for(options), options["predictor"], options["database"])
        opened, case = OpenModel(model), case_of(options)
        study = opened.run(target, case, strict=options["strict"]).study(options["explain"])
        result = study.estimate
        advice = _gpus_needed(opened, target, case, result)
    if report:
        from cdmpp.reports.pages import estimate_page

        write_text(report, estimate_page(study, estimate_report(result, 0, advice)))
    if trace:
        from cdmpp.reports.trace import chrome_trace

        write_text(trace, chrome_trace(result))
    show(explanation_report(result) if result.explanation else estimate_report(result, top, advice), format_name)
    for notice in result.warnings:
        warn(f"{notice.message} {advice}" if advice and notice.code == "does-not-fit" else notice.message)


def _gpus_needed(opened: "OpenModel", target: "Target", case: Case, result: Estimate) -> str:
    """A sentence for a language model that does not fit, or else nothing."""
    if result.fits or result.ttft_ms is None:
        return ""
    estimates = {case.gpus: result}

    def on(gpus: int) -> Estimate:
        if gpus not in estimates:
            estimates[gpus] = opened.run(target, replace(case, gpus=gpus)).estimate(kernels=False)
        return estimates[gpus]

    gpus = fewest_gpus(on, [case.gpus, *(count for count in usual_gpu_counts(target.device) if count > case.gpus)])
    if estimates[gpus].fits:
        return f"It needs {gpus} GPUs (--gpus {gpus})."
    return f"Even {gpus} GPUs are too few." if gpus > case.gpus else ""


def estimate_report(result: Estimate, top: int, memory_advice: str = "") -> Report:
    widened = " and ".join(_WIDENED[reason] for reason in result.interval_widened_by)
    inputs = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in result.inputs.items()]
    dtype = f"{result.dtype}, with weights in {result.weight_dtype}" if result.weight_dtype else result.dtype
    codes = {notice.code for notice in result.warnings}
    evidence = _EVIDENCE["uncalibrated" if "uncalibrated" in codes else result.evidence]
    if "not-validated" in codes:
        evidence += "; never checked on a whole model of this kind"
    memory = f"{format_bytes(result.peak_memory_bytes)} of {format_bytes(result.usable_memory_bytes)} usable"
    if result.gpus > 1:
        memory += " on each GPU"
    if not result.fits:
        memory += f": does not fit. {memory_advice}" if memory_advice else ": does not fit"
    bounds, end_us = Counter[str](), 0.0
    for kernel in result.kernels:
        waited_us = max(0, kernel.start_us - end_us) if kernel.bound == "host" else 0
        bounds[kernel.bound] += kernel.total_us + waited_us * kernel.runs  # type: ignore[assignment]
        end_us = kernel.start_us + kernel.latency_us
    shares = ", ".join(f"{time / bounds.total():.0%} {bound}" for bound, time in bounds.most_common())
    critical, used = sum(kernel.critical for kernel in result.kernels), len({x.unit for x in result.kernels})
    overlaps, units = used > 1, f", on {used} units" if used > 1 else ""
    whole_us = max(result.latency_ms * 1e3, bounds.total())  # Times that overlap add up to more than the latency.
    runtime = find_runtime(result.runtime)
    facts = [
        ("Latency", f"{format_number(result.latency_ms)} ms{_range(result.interval_ms)}"),
        *([("Range", f"widened for {widened}")] if widened else []),
        *_transfer_facts(result),
        *_token_facts(result),
        ("Throughput", f"{_rate(result)} at batch {result.batch}"),
        *([("GPUs", f"{result.gpus}, by tensor parallelism")] if result.gpus > 1 else []),
        ("Memory", memory),
        ("Work", f"{format_count(result.macs)} multiply-accumulates in {len(result.kernels)} kernels"),
        ("Bound by", shares),
        ("Critical path", f"{format_number(result.critical_path_ms)} ms through {critical} kernels{units}"),
        ("Runtime", f"{result.runtime} ({runtime.title}; {runtime.timed_as}, no host copies)"),
        ("Dtype", dtype),
        ("Inputs", some_of(inputs, _INPUTS_SHOWN)),
        ("Evidence", evidence),
    ]
    if result.fallback_share:
        facts.append(("Fallback", f"{result.fallback_share:.1%} of the latency has only a roofline price"))
    costliest = sorted(repeated_kernels(result.kernels), key=total_us, reverse=True)[:top]
    caption = "Costliest kernels (* on the critical path)" if overlaps else "Costliest kernels"
    return Report(
        data=result.to_dict(),
        records=[_record(result, kernel) for kernel in result.kernels],
        title=f"{result.model} on {result.device_title} ({result.device})",
        facts=facts,
        sections=[Section(caption, _COLUMNS, [_row(group, whole_us, marked=overlaps) for group in costliest])],
        notes=result.assumptions,
    )


def _transfer_facts(result: Estimate) -> list[tuple[str, str]]:
    if not transfer_matters(result):
        return []
    what = "inputs and outputs, in the model's own types" if result.ttft_ms is None else "tokens"
    return [("Transfer", f"{format_number(result.transfer_ms)} ms more to copy {what}")]


def _token_facts(result: Estimate) -> list[tuple[str, str]]:
    if result.ttft_ms is None or result.tpot_ms is None or result.kv_cache_bytes is None:
        return []
    first = f"{format_number(result.ttft_ms)} ms for a prompt of {result.prompt_tokens:,}"
    further = f"{format_number(result.tpot_ms)} ms each, up to {result.output_tokens:,}"
    kv_dtype = f", in {result.kv_dtype}" if result.kv_dtype else ""
    return [
        ("First token", first + _range(result.ttft_interval_ms)),
        ("Next tokens", further + _range(result.tpot_interval_ms)),
        ("KV cache", f"{format_bytes(result.kv_cache_bytes)} at the final length{kv_dtype}"),
    ]


def _range(interval_ms: tuple[float, float] | None) -> str:
    return f" (80% range {' to '.join(map(format_number, interval_ms))} ms)" if interval_ms else ""


def _rate(result: Estimate) -> str:
    requests = format_number(result.throughput_per_s)
    if result.tokens_per_s is None:
        return f"{requests} per second"
    return f"{format_number(result.tokens_per_s)} output tokens and {requests} requests per second"


def _row(repeats: Sequence[Kernel], whole_us: float, *, marked: bool) -> list[str]:
    """The first kernel stands for its repeats. The time is their mean, and the share is that of all."""
    kernel = repeats[0]
    name = f"{kernel.name} *" if marked and any(x.critical for x in repeats) else kernel.name
    return [
        f"{name} (fallback)" if kernel.source == "fallback" else name,
        f"{len(repeats):,}",
        format_runs(fmean(x.latency_us for x in repeats), kernel.runs),
        f"{total_us(repeats) / whole_us:.1%}",
        kernel.bound,
        some_of(kernel.nodes, _NODES_SHOWN),
    ]


def _record(result: Estimate, kernel: Kernel) -> dict[str, object]:
    """A row for each kernel, each with the whole model's figures, so that files can be joined end to end."""
    return {
        **{name: getattr(result, name) for name in _CSV_FIELDS},
        **interval_columns("interval_ms", result.interval_ms),
        "interval_widened_by": " ".join(result.interval_widened_by),
        **{name: getattr(result, name) for name in _CSV_TOTALS + _CSV_TOKENS},
        "inputs": json.dumps(result.inputs),
        "kernel": kernel.name,
        **{name: getattr(kernel, name) for name in ("start_us", "latency_us", "bound", "source", "phase", "runs")},
        "nodes": " ".join(kernel.nodes),
        **{name: getattr(kernel, name) for name in ("schedule", "shape", "flops", "bytes", "unit", "critical")},
        **{
            name: getattr(result, name)
            for name in ("streams", "critical_path_ms", "usable_memory_bytes", "transfer_ms")
        },
        **{name: getattr(result, name) for name in ("gpus", "kv_dtype", "tokens_per_s")},
        **interval_columns("ttft_interval_ms", result.ttft_interval_ms),
        **interval_columns("tpot_interval_ms", result.tpot_interval_ms),
    }
