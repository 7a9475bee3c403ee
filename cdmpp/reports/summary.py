"""An estimate, laid out for people and for CSV."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean

from cdmpp.e2e.runtimes import find_runtime
from cdmpp.errors import some_of
from cdmpp.output.quantities import (
    TimeUnit,
    format_bytes,
    format_count,
    format_number,
    format_runs,
    format_time,
    interval_columns,
    kernel_unit,
    time_unit,
)
from cdmpp.output.render import Column, Report, Section
from cdmpp.output.repeats import repeated_kernels, total_us
from cdmpp.reports.breakdown import Share, by_module, gathered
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
_DEFAULT_DEPTH, _MOST_MODULES, _LEAST_MODULE_SHARE = 2, 6, 0.05
_NODES_SHOWN = 2
_INPUTS_SHOWN = 4


def estimate_report(result: Estimate, top: int, memory_advice: str = "", depth: int | None = None) -> Report:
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
        ("Latency", format_time(result.latency_ms) + _range(result.latency_ms, result.interval_ms)),
        *([("Range", f"widened for {widened}")] if widened else []),
        *_transfer_facts(result),
        *_token_facts(result),
        ("Throughput", f"{_rate(result)} at batch {result.batch}"),
        *([("GPUs", f"{result.gpus}, by tensor parallelism")] if result.gpus > 1 else []),
        ("Memory", memory),
        ("Work", f"{format_count(result.macs)} multiply-accumulates in {len(result.kernels)} kernels"),
        ("Bound by", shares),
        ("Critical path", f"{format_time(result.critical_path_ms)} through {critical} kernels{units}"),
        ("Runtime", f"{result.runtime} ({runtime.title}; {runtime.timed_as}, no host copies)"),
        ("Dtype", dtype),
        ("Inputs", some_of(inputs, _INPUTS_SHOWN)),
        ("Evidence", evidence),
    ]
    if result.fallback_share:
        facts.append(("Fallback", f"{result.fallback_share:.1%} of the latency has only a roofline price"))
    costliest = sorted(repeated_kernels(result.kernels), key=total_us, reverse=True)[:top]
    caption = "Costliest kernels (* on the critical path)" if overlaps else "Costliest kernels"
    unit = kernel_unit(*(group[0].latency_us for group in costliest))
    columns = [Column("Kernel"), *(Column(title, numeric=True) for title in ("Count", unit.name, "Share"))]
    columns += [Column("Bound"), Column("Nodes", wraps=True)]
    kernels = Section(caption, columns, [_row(group, whole_us, unit, marked=overlaps) for group in costliest])
    return Report(
        data=result.to_dict(),
        records=[_record(result, kernel) for kernel in result.kernels],
        title=f"{result.model} on {result.device_title} ({result.device})",
        facts=facts,
        sections=[_modules(result, depth if top or depth else 0), kernels],
        notes=result.assumptions,
    )


def _transfer_facts(result: Estimate) -> list[tuple[str, str]]:
    if not transfer_matters(result):
        return []
    what = "inputs and outputs, in the model's own types" if result.ttft_ms is None else "tokens"
    return [("Transfer", f"{format_time(result.transfer_ms)} more to copy {what}")]


def _token_facts(result: Estimate) -> list[tuple[str, str]]:
    if result.ttft_ms is None or result.tpot_ms is None or result.kv_cache_bytes is None:
        return []
    first = f"{format_time(result.ttft_ms)} for a prompt of {result.prompt_tokens:,}"
    further = f"{format_time(result.tpot_ms)} each, up to {result.output_tokens:,}"
    kv_dtype = f", in {result.kv_dtype}" if result.kv_dtype else ""
    return [
        ("First token", first + _range(result.ttft_ms, result.ttft_interval_ms)),
        ("Next tokens", further + _range(result.tpot_ms, result.tpot_interval_ms)),
        ("KV cache", f"{format_bytes(result.kv_cache_bytes)} at the final length{kv_dtype}"),
    ]


def _range(time_ms: float, interval_ms: tuple[float, float] | None) -> str:
    unit = time_unit(time_ms)
    return f" (80% range {' to '.join(map(unit.number, interval_ms))} {unit.name})" if interval_ms else ""


def _modules(result: Estimate, depth: int | None) -> Section:
    """Nothing, for a model whose names show no modules."""
    tree = by_module(result.kernels)
    whole_us, unit = total_us(result.kernels), kernel_unit(*(part.us for part in tree))

    def rows(parts: Sequence[Share], level: int, levels: int) -> Iterator[list[str]]:
        if depth is None:
            parts = gathered(parts, min(_MOST_MODULES, sum(x.us >= _LEAST_MODULE_SHARE * whole_us for x in parts)))
        for part in parts if len(parts) > 1 or not level or depth else ():
            yield [
                "  " * level + (part.name.strip("./") or part.name),
                f"{part.kernels:,}",
                unit.number(part.us / 1e3),
                f"{part.us / whole_us:.1%}",
            ]
            if levels > 1 or (len(parts) == 1 and not level):  # A module that holds all the others takes no level.
                yield from rows(part.parts, level + 1, levels - (len(parts) > 1))

    if depth == 0 or (depth is None and not any(part.parts for part in tree)):
        return Section("")
    columns = Column("Module", wraps=True), *(Column(title, numeric=True) for title in ("Kernels", unit.name, "Share"))
    return Section("Time by module", columns, list(rows(tree, 0, depth or _DEFAULT_DEPTH)))


def _rate(result: Estimate) -> str:
    requests = format_number(result.throughput_per_s)
    if result.tokens_per_s is None:
        return f"{requests} per second"
    return f"{format_number(result.tokens_per_s)} output tokens and {requests} requests per second"


def _row(repeats: Sequence[Kernel], whole_us: float, unit: TimeUnit, *, marked: bool) -> list[str]:
    """The first kernel stands for its repeats. The time is their mean, and the share is that of all."""
    kernel = repeats[0]
    name = f"{kernel.name} *" if marked and any(x.critical for x in repeats) else kernel.name
    return [
        f"{name} (fallback)" if kernel.source == "fallback" else name,
        f"{len(repeats):,}",
        format_runs(fmean(x.latency_us for x in repeats), kernel.runs, unit),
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
