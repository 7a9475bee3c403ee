"""Several models that a request goes through in turn, on one device. Their times and their memory add."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.shared_flags import Flag
from cdmpp.e2e.runtimes import DEFAULT_RUNTIME, find_runtime
from cdmpp.errors import ModelError
from cdmpp.estimating.model import OpenModel, Run, Study, Target, target_of
from cdmpp.output.quantities import format_bytes
from cdmpp.result import Estimate, Notice

_TOO_LARGE = "does-not-fit"


class Stage(NamedTuple):
    model: OpenModel
    items: int  # of its batch, for each request


class Pipeline:
    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.label = " + ".join(f"{x.model.label} x {x.items}" if x.items > 1 else x.model.label for x in stages)
        if len(decoders := [x.model.label for x in stages if x.model.network.decodes]) > 1:
            raise ModelError(f"A pipeline can have one language model, and not both {decoders[0]} and {decoders[1]}.")
        self.decodes = bool(decoders)

    @property
    def strays(self) -> dict[Flag, str]:
        """The flags that name nothing in any of the models."""
        first, *others = (stage.model.strays for stage in self.stages)
        return {flag: message for flag, message in first.items() if all(flag in own for own in others)}

    def run(self, target: Target, case: Case, *, strict: bool = False, shared: bool = True) -> "PipelineRun":
        """The batch counts requests. What is meant for a language model goes to that alone."""
        requests, runs = case.batch or 1, []
        plain = replace(case, prompt_tokens=None, output_tokens=None, kv_dtype=None, weight_dtype=None, gpus=1)
        for model, items in self.stages:
            own, on = (plain, _for_any_model(target)) if self.decodes and not model.network.decodes else (case, target)
            runs.append(model.run_among_others(on, replace(own, batch=requests * items), strict=strict))
        return PipelineRun(self.label, requests, tuple(runs))


class PipelineRun(NamedTuple):
    label: str
    requests: int
    runs: tuple[Run, ...]

    def estimate(self, *, kernels: bool = False) -> Estimate:
        return self._added([run.estimate(kernels=kernels) for run in self.runs])

    def study(self) -> Study:
        """A report shows only its estimate."""
        return Study(self.estimate(kernels=True), self.runs[0].request.device, ())

    def _added(self, parts: Sequence[Estimate]) -> Estimate:
        """The ranges add end to end, since estimates on one device err alike."""
        decoder = next((part for part in parts if part.ttft_ms is not None), None)
        main = decoder or max(parts, key=lambda part: part.latency_ms)
        latency_ms, memory = _total(x.latency_ms for x in parts), sum(x.peak_memory_bytes for x in parts)
        usable = min(part.usable_memory_bytes for part in parts)
        warnings = [
            Notice(y.code, f"{x.model}: {y.message}") for x in parts for y in x.warnings if y.code != _TOO_LARGE
        ]
        if memory > usable:
            warnings.append(Notice(_TOO_LARGE, f"It needs {format_bytes(memory)}, of {format_bytes(usable)} usable."))
        kernels, start_us = [], 0.0
        for number, part in enumerate(parts, 1):
            for x in part.kernels:  # Each model is a module of its own.
                nodes = tuple(_within(f"{number}. {part.model}", name) for name in x.nodes)
                kernels.append(replace(x, name=f"{number}.{x.name}", nodes=nodes, start_us=start_us + x.start_us))
            start_us += 1e3 * part.latency_ms
        whole = replace(
            main,
            model=self.label,
            batch=self.requests,
            latency_ms=latency_ms,
            interval_ms=_total_range([x.interval_ms for x in parts]),
            interval_widened_by=tuple(dict.fromkeys(reason for x in parts for reason in x.interval_widened_by)),
            critical_path_ms=_total(x.critical_path_ms for x in parts),
            transfer_ms=_total(x.transfer_ms for x in parts),
            throughput_per_s=round(self.requests / latency_ms * 1e3, 6),
            macs=sum(x.macs for x in parts),
            peak_memory_bytes=memory,
            usable_memory_bytes=usable,
            fits=memory <= usable,
            fallback_share=sum(x.fallback_share * x.latency_ms for x in parts) / latency_ms,
            assumptions=tuple(dict.fromkeys(f"{x.model}: {note}" for x in parts for note in x.assumptions)),
            warnings=tuple(warnings),
            kernels=tuple(kernels),
        )
        if not decoder:
            return whole
        assert decoder.ttft_ms and decoder.ttft_interval_ms and decoder.tokens_per_s
        before = parts[: parts.index(decoder)]
        return replace(
            whole,
            ttft_ms=_total([decoder.ttft_ms, *(x.latency_ms for x in before)]),
            ttft_interval_ms=_total_range([decoder.ttft_interval_ms, *(x.interval_ms for x in before)]),
            tokens_per_s=round(decoder.tokens_per_s * decoder.latency_ms / latency_ms, 6),
        )


def _for_any_model(target: Target) -> Target:
    """Beside an engine that runs only language models, the others run in a compiled one."""
    if not target.estimator.runtime.only_decodes:
        return target
    if target.estimator.calibration:
        return target_of(target.device, DEFAULT_RUNTIME)
    return target._replace(estimator=replace(target.estimator, runtime=find_runtime(DEFAULT_RUNTIME)))


def _within(stage: str, name: str) -> str:
    """Slashes part a path's modules, so the stage's name can have none."""
    return f"{re.sub('[^ ]*/', '', stage)}/{name.lstrip('/') if '/' in name else name.replace('.', '/')}"


def _total(times_ms: Iterable[float]) -> float:
    return round(sum(times_ms), 6)


def _total_range(ranges: Sequence[tuple[float, float]]) -> tuple[float, float]:
    low, high = map(_total, zip(*ranges, strict=True))
    return low, high
