"""`cdmpp estimate`."""

import json
from collections import Counter
from typing import Any

import click

import cdmpp
from cdmpp.commands.common import format_option, predictor_option, size_options, warn, without_torch
from cdmpp.commands.explain import explanation_report
from cdmpp.e2e.packing import WEIGHT_DTYPES
from cdmpp.errors import some_of
from cdmpp.render import Column, Report, Section, show
from cdmpp.result import Estimate, Kernel
from cdmpp.units import format_bytes, format_count, format_number
from cdmpp.zoo.catalogue import DTYPES

_EVIDENCE = {
    "calibrated": "calibrated (adapted to times taken on this device)",
    "kernels": "kernels (some were measured on this part)",
    "spec-sheet": "spec-sheet (nothing was measured on this part)",
}
_RUNTIMES = {"vendor": "a compiled engine", "tvm": "TVM's own schedules", "onnxruntime": "ONNX Runtime's kernels"}
_CSV_FIELDS = ("model", "device", "runtime", "dtype", "batch", "latency_ms")
_CSV_TOTALS = ("throughput_per_s", "macs", "peak_memory_bytes", "fits", "evidence", "estimator_id", "fallback_share")
_CSV_TOKENS = ("weight_dtype", "prompt_tokens", "output_tokens", "ttft_ms", "tpot_ms", "kv_cache_bytes")
_COLUMNS = (Column("Kernel"), Column("us", True), Column("Share", True), Column("Bound"), Column("Nodes", wraps=True))
_NODES_SHOWN = 2
_INPUTS_SHOWN = 4


@click.command(short_help="Estimate one model on one device.")
@click.argument("model")
@click.option(
    "--device", required=True, metavar="D", help="A name from `cdmpp devices`, a spec file, or a calibrated folder."
)
@size_options
@click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="As if the model were converted to it.")
@click.option(
    "--weight-dtype",
    type=click.Choice(sorted(WEIGHT_DTYPES), case_sensitive=False),
    help="As if the weights were quantised.",
)
@click.option("--prompt-tokens", type=int, metavar="N", help="Time a decoder on a prompt this long.  [default: 512]")
@click.option("--output-tokens", type=int, metavar="N", help="Time a decoder making this many.  [default: 128]")
@click.option("--runtime", type=str.lower, metavar="R", help="vendor, tvm or onnxruntime.  [default: the device's]")
@click.option("--database", metavar="DIR", help="Take tvm's schedules from this MetaSchedule database.")
@click.option("--explain", metavar="KERNEL", help="Show the loop nest and compact AST of a kernel, or of a node.")
@click.option("--strict", is_flag=True, help="Fail if any kernel needs a fallback price.")
@predictor_option
@click.option("--top", type=click.IntRange(0), default=10, metavar="N", help="Kernels to list.  [default: 10]")
@format_option
def estimate(model: str, device: str, top: int, format_name: str, **options: Any) -> None:
    """Estimate how long MODEL takes on a device.

    MODEL is a file (ONNX, Relay text, Relax JSON, or a Llama-style config.json), or zoo:NAME with one of resnet18,
    resnet50, mobilenet_v2, bert_base, vit_b_16 and gpt2.
    """
    with without_torch():
        result = cdmpp.estimate(model, device, **options)
    show(explanation_report(result) if result.explanation else _report(result, top), format_name)
    for notice in result.warnings:
        warn(notice.message)


def _report(result: Estimate, top: int) -> Report:
    low, high = map(format_number, result.interval_ms)
    inputs = [f"{name} {'x'.join(map(str, shape)) or 'scalar'}" for name, shape in result.inputs.items()]
    dtype = f"{result.dtype}, with weights in {result.weight_dtype}" if result.weight_dtype else result.dtype
    unchecked = any(notice.code == "not-validated" for notice in result.warnings)
    uncalibrated = any(notice.code == "uncalibrated" for notice in result.warnings)
    evidence = (
        "uncalibrated (only its cores and vector width are known)" if uncalibrated else _EVIDENCE[result.evidence]
    )
    memory = f"{format_bytes(result.peak_memory_bytes)} of {format_bytes(result.device_memory_bytes)}"
    bounds = Counter[str]()
    for kernel in result.kernels:
        bounds[kernel.bound] += _total_us(kernel)  # type: ignore[assignment]
    shares = ", ".join(f"{time / bounds.total():.0%} {bound}" for bound, time in bounds.most_common())
    facts = [
        ("Latency", f"{format_number(result.latency_ms)} ms (80% range {low} to {high} ms)"),
        *_token_facts(result),
        ("Throughput", f"{format_number(result.throughput_per_s)} per second at batch {result.batch}"),
        ("Memory", memory if result.fits else f"{memory}: does not fit"),
        ("Work", f"{format_count(result.macs)} multiply-accumulates in {len(result.kernels)} kernels"),
        ("Bound by", shares),
        ("Runtime", f"{result.runtime} ({_RUNTIMES[result.runtime]}; device time, no host copies)"),
        ("Dtype", dtype),
        ("Inputs", some_of(inputs, _INPUTS_SHOWN)),
        ("Evidence", evidence + "; never checked on a whole model of this kind" * unchecked),
    ]
    if result.fallback_share:
        facts.append(("Fallback", f"{result.fallback_share:.1%} of the latency has only a roofline price"))
    costliest = sorted(result.kernels, key=_total_us, reverse=True)[:top]
    return Report(
        data=result.to_dict(),
        records=[_record(result, kernel) for kernel in result.kernels],
        title=f"{result.model} on {result.device_title} ({result.device})",
        facts=facts,
        sections=[Section("Costliest kernels", _COLUMNS, [_row(result, kernel) for kernel in costliest])],
        notes=result.assumptions,
    )


def _token_facts(result: Estimate) -> list[tuple[str, str]]:
    if result.ttft_ms is None or result.tpot_ms is None or result.kv_cache_bytes is None:
        return []
    rate = format_number(result.batch * 1e3 / result.tpot_ms)
    return [
        ("First token", f"{format_number(result.ttft_ms)} ms for a prompt of {result.prompt_tokens:,}"),
        ("Next tokens", f"{format_number(result.tpot_ms)} ms each, up to {result.output_tokens:,} ({rate} per second)"),
        ("KV cache", f"{format_bytes(result.kv_cache_bytes)} at the final length"),
    ]


def _total_us(kernel: Kernel) -> float:
    return kernel.latency_us * kernel.runs


def _row(result: Estimate, kernel: Kernel) -> list[str]:
    return [
        kernel.name + " (fallback)" * (kernel.source == "fallback"),
        format_number(kernel.latency_us) + f" x {kernel.runs}" * (kernel.runs > 1),
        f"{_total_us(kernel) / result.latency_ms / 1e3:.1%}",
        kernel.bound,
        some_of(kernel.nodes, _NODES_SHOWN),
    ]


def _record(result: Estimate, kernel: Kernel) -> dict[str, object]:
    """A row for each kernel, each with the whole model's figures, so that files can be joined end to end."""
    return {
        **{name: getattr(result, name) for name in _CSV_FIELDS},
        **dict(zip(("interval_low_ms", "interval_high_ms"), result.interval_ms, strict=True)),
        **{name: getattr(result, name) for name in _CSV_TOTALS + _CSV_TOKENS},
        "inputs": json.dumps(result.inputs),
        "kernel": kernel.name,
        **{name: getattr(kernel, name) for name in ("start_us", "latency_us", "bound", "source", "phase", "runs")},
        "nodes": " ".join(kernel.nodes),
        "schedule": kernel.schedule,
    }
