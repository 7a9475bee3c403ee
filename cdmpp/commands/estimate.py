"""`cdmpp estimate`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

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
from cdmpp.e2e.case import case_of
from cdmpp.e2e.runtimes import find_runtime, runtime_for
from cdmpp.errors import some_of
from cdmpp.files.writing import write_text
from cdmpp.output.quantities import format_bytes, format_count, format_number, format_runs
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.result import Estimate, Kernel, transfer_matters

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
_COLUMNS = (Column("Kernel"), Column("us", True), Column("Share", True), Column("Bound"), Column("Nodes", wraps=True))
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
        study = OpenModel(model).run(target, case_of(options), strict=options["strict"]).study(options["explain"])
    result = study.estimate
    if report:
        from cdmpp.reports.pages import estimate_page

        write_text(report, estimate_page(study, estimate_report(result, 0)))
    if trace:
        from cdmpp.reports.trace import chrome_trace

        write_text(trace, chrome_trace(result))
    show(explanation_report(result) if result.explanation else estimate_report(result, top), format_name)
    for notice in result.warnings:
        warn(notice.message)


def estimate_report(result: Estimate, top: int) -> Report:
    low, high = map(format_number, result.interval_ms)
    widened = " and ".join(_WIDENED[reason] for reason in result.interval_widened_by)
    inputs = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in result.inputs.items()]
    dtype = f"{result.dtype}, with weights in {result.weight_dtype}" if result.weight_dtype else result.dtype
    codes = {notice.code for notice in result.warnings}
    evidence = _EVIDENCE["uncalibrated" if "uncalibrated" in codes else result.evidence]
    if "not-validated" in codes:
        evidence += "; never checked on a whole model of this kind"
    memory = f"{format_bytes(result.peak_memory_bytes)} of {format_bytes(result.usable_memory_bytes)} usable"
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
        ("Latency", f"{format_number(result.latency_ms)} ms (80% range {low} to {high} ms)"),
        *([("Range", f"widened for {widened}")] if widened else []),
        *_transfer_facts(result),
        *_token_facts(result),
        ("Throughput", f"{format_number(result.throughput_per_s)} per second at batch {result.batch}"),
        ("Memory", memory if result.fits else f"{memory}: does not fit"),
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
    costliest = sorted(result.kernels, key=lambda kernel: kernel.total_us, reverse=True)[:top]
    caption = "Costliest kernels (* on the critical path)" if overlaps else "Costliest kernels"
    return Report(
        data=result.to_dict(),
        records=[_record(result, kernel) for kernel in result.kernels],
        title=f"{result.model} on {result.device_title} ({result.device})",
        facts=facts,
        sections=[Section(caption, _COLUMNS, [_row(kernel, whole_us, marked=overlaps) for kernel in costliest])],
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
    rate = format_number(result.batch * 1e3 / result.tpot_ms)
    return [
        ("First token", f"{format_number(result.ttft_ms)} ms for a prompt of {result.prompt_tokens:,}"),
        ("Next tokens", f"{format_number(result.tpot_ms)} ms each, up to {result.output_tokens:,} ({rate} per second)"),
        ("KV cache", f"{format_bytes(result.kv_cache_bytes)} at the final length"),
    ]


def _row(kernel: Kernel, whole_us: float, *, marked: bool) -> list[str]:
    name = f"{kernel.name} *" if marked and kernel.critical else kernel.name
    return [
        f"{name} (fallback)" if kernel.source == "fallback" else name,
        format_runs(kernel.latency_us, kernel.runs),
        f"{kernel.total_us / whole_us:.1%}",
        kernel.bound,
        some_of(kernel.nodes, _NODES_SHOWN),
    ]


def _record(result: Estimate, kernel: Kernel) -> dict[str, object]:
    """A row for each kernel, each with the whole model's figures, so that files can be joined end to end."""
    return {
        **{name: getattr(result, name) for name in _CSV_FIELDS},
        **dict(zip(("interval_low_ms", "interval_high_ms"), result.interval_ms, strict=True)),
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
    }
