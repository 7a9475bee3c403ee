"""All the rows of one model. This is what a worker process does."""

import functools
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.shared_flags import Flag
from cdmpp.errors import Error, ModelError
from cdmpp.estimating.model import OpenModel, PathLike, Run, Study, Target, target_of
from cdmpp.output.quantities import format_bytes, format_number
from cdmpp.ranking.batches import BOUND_BY_MEMORY, MOST_BATCH
from cdmpp.ranking.deployments import (
    BATCH_LADDER,
    Deployment,
    DeploymentSearch,
    fewest_gpus,
    search_together,
    usual_gpu_counts,
)
from cdmpp.ranking.search import Found, search
from cdmpp.result import Estimate, Notice, Row
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.usable_memory import usable_memory_bytes

_SHARED_FIELDS = (
    *("runtime", "dtype", "batch", "latency_ms", "interval_ms", "throughput_per_s", "ttft_ms", "tpot_ms"),
    *("peak_memory_bytes", "fits", "estimator_id", "fallback_share", "interval_widened_by", "transfer_ms"),
    *("gpus", "kv_dtype", "tokens_per_s", "ttft_interval_ms", "tpot_interval_ms", "usable_memory_bytes", "evidence"),
)
_TIMES = {"ttft_ms": "the first token", "tpot_ms": "each further token", "latency_ms": "a request"}
_NOT_A_DECODER = (
    "--max-ttft-ms and --max-tpot-ms apply only to a language model that is timed token by token."
    " Use --max-batch-under-ms, or for an exported decoder add --prompt-tokens."
)


class Screened(NamedTuple):
    rows: list[Row]
    studies: dict[int, Study]  # of the best rows, by their place in `rows`
    strays: dict[Flag, str] | None  # None if the model could not be opened
    error: Exception | None  # set if the model itself is to blame for every row's reason


@dataclass(frozen=True)
class Screen:
    devices: Sequence[Device]
    cases: Sequence[Case]
    runtime: str | None = None
    predictor: PathLike | None = None
    strict: bool = False
    limit_ms: float | None = None  # Each row then has the largest batch that meets it.
    batches: Sequence[int] = ()  # that it may choose from; empty for any
    studies: int = 0
    gpu_counts: Sequence[int] = ()  # that a row may choose from, rising; empty for the usual ones
    token_limits_ms: Mapping[str, float] = field(default_factory=dict)  # by the field of an estimate that each bounds

    def targets(self) -> list[Target | Error]:
        found: list[Target | Error] = []
        for device in self.devices:
            try:
                found.append(target_of(device, self.runtime, self.predictor))
            except Error as error:
                found.append(error)
        return found

    def rows_of(self, label: str, model: Any, targets: Sequence[Target | Error]) -> Screened:
        try:
            opened = model if isinstance(model, OpenModel) else OpenModel(model, label=label)
        except Exception as error:
            pairs = [(case, pair) for case in self.cases for pair in zip(self.devices, targets, strict=True)]
            rows = [replace(_blank(label, case, *pair), reason=_reason(error)) for case, pair in pairs]
            return Screened(rows, {}, None, _portable(error))
        rows, runs, errors, done = list[Row](), dict[int, Run](), list[Exception](), list[Case]()
        for case in self.cases:
            if case.without(opened.strays) in done:  # It differs only in a dimension that this model lacks.
                continue
            if self.token_limits_ms:
                outcomes = self._cheapest(opened, targets, case)
            else:
                outcomes = [self._try(opened, target, case) for target in targets]
            done.append(case := case.without(opened.strays))
            for device, target, outcome in zip(self.devices, targets, outcomes, strict=True):
                row = _blank(label, case, device, target)
                if isinstance(outcome, Exception):
                    errors.append(outcome)
                    rows.append(replace(row, reason=_reason(outcome)))
                else:
                    runs |= {len(rows): outcome.run} if self.studies else {}
                    rows.append(self._filled(row, outcome))
        best = sorted(runs, key=lambda i: (bool(rows[i].reason), -(rows[i].throughput_per_s or 0)))[: self.studies]
        own = [error for error in errors if isinstance(error, ModelError) or not isinstance(error, Error)]
        blame = _portable(own[0]) if own and len(errors) == len(rows) else None
        return Screened(rows, {i: runs[i].study() for i in best}, opened.strays, blame)

    def _try(self, opened: OpenModel, target: Target | Error, case: Case) -> Found | Exception:
        if isinstance(target, Error):
            return target

        @functools.cache
        def on(gpus: int) -> Found:
            def run(batch: int | None) -> Run:
                return opened.run(target, replace(case, batch=batch, gpus=gpus), strict=self.strict, shared=True)

            if self.limit_ms is None:
                return Found(run(case.batch))
            return search(run, self.limit_ms, target.estimator.runtime.usable_bytes(target.device), self.batches)

        def enough(estimate: Estimate) -> bool:
            return estimate.fits and not self._missed(estimate)

        try:
            if len(counts := self._counts(opened, target, case)) == 1:
                return on(counts[0])
            return on(fewest_gpus(lambda gpus: on(gpus).run.estimate(kernels=False), counts, enough))
        except Exception as error:  # Even a fault of ours on one model must not cost the others their rows.
            return error

    def _cheapest(self, opened: OpenModel, targets: Sequence[Target | Error], case: Case) -> list[Found | Exception]:
        """On each device, the GPUs and the batch that meet the targets for tokens most cheaply."""
        usable = [target for target in targets if not isinstance(target, Error)]
        batches = self.batches or BATCH_LADDER
        searches = [DeploymentSearch(self._limits_ms, self._counts(opened, x, case), batches) for x in usable]
        runs: dict[tuple[int, Deployment], Run] = {}

        def estimate(i: int, deployment: Deployment) -> Estimate:
            if not _is_language_model(opened, case):
                raise ModelError(_NOT_A_DECODER)
            own = replace(case, batch=deployment.batch, gpus=deployment.gpus)
            runs[i, deployment] = run = opened.run(usable[i], own, strict=self.strict, shared=True)
            if not run.outcome.generation:
                raise ModelError(_NOT_A_DECODER)
            return run.estimate(kernels=False)

        def best(i: int) -> Found | Exception:
            try:
                return Found(runs[i, searches[i].best()])
            except Error as error:
                return error

        try:
            search_together(searches, estimate)
        except Exception as error:  # a fault of ours, which must not cost other models their rows
            return [error for _ in targets]
        results = map(best, range(len(usable)))
        return [target if isinstance(target, Error) else next(results) for target in targets]

    def _counts(self, opened: OpenModel, target: Target, case: Case) -> Sequence[int]:
        return self.gpu_counts or (usual_gpu_counts(target.device) if _is_language_model(opened, case) else (1,))

    @property
    def _limits_ms(self) -> Mapping[str, float]:
        return {**self.token_limits_ms, "latency_ms": self.limit_ms} if self.limit_ms else self.token_limits_ms

    def _missed(self, estimate: Estimate) -> dict[str, float]:
        return {name: ms for name, ms in self._limits_ms.items() if getattr(estimate, name) > ms}

    def _filled(self, row: Row, found: Found) -> Row:
        estimate = found.run.estimate(kernels=False)
        figures = {name: getattr(estimate, name) for name in _SHARED_FIELDS}
        notes, warnings = estimate.assumptions, estimate.warnings
        if found.bound_by_memory:
            notes += (BOUND_BY_MEMORY,)
        if self.limit_ms and not self.batches and estimate.batch == MOST_BATCH:
            text = f"No batch over {MOST_BATCH:,} was tried, so a row with that batch may take a larger one."
            warnings += (Notice("batch-limit", text),)
        reason = self._why_unplaced(estimate, found.refusal)
        return replace(row, **figures, assumptions=notes, warnings=warnings, reason=reason)

    def _why_unplaced(self, estimate: Estimate, refusal: str | None) -> str | None:
        where = f" on {estimate.gpus} GPUs" if estimate.gpus > 1 else ""
        if not estimate.fits:
            need, have = format_bytes(estimate.peak_memory_bytes), format_bytes(estimate.usable_memory_bytes)
            each = f" on each of {estimate.gpus} GPUs" if estimate.gpus > 1 else ""
            reason = f"It needs {need}{each} at batch {estimate.batch}, and the device has {have} usable."
        elif missed := self._missed(estimate):
            name, limit = next(iter(missed.items()))
            time = f"{format_number(getattr(estimate, name))} ms"
            if self.token_limits_ms:
                time += f" for {_TIMES[name]}"
            reason = f"Even batch {estimate.batch}{where} takes {time}, which is over {limit:g} ms."
        elif refusal:
            reason = f"The largest batch is unknown, though batch {estimate.batch:,} meets the target."
        else:
            return None
        return f"{reason} {refusal}" if refusal else reason


def _is_language_model(opened: OpenModel, case: Case) -> bool:
    return opened.network.decodes or bool(case.prompt_tokens or case.output_tokens)


def _blank(label: str, case: Case, device: Device, target: Target | Error) -> Row:
    estimator = None if isinstance(target, Error) else target.estimator
    return Row(
        model=label,
        device=device.name,
        device_title=device.title,
        runtime=estimator.runtime.name if estimator else None,
        dtype=case.dtype,
        batch=case.batch,
        kv_dtype=case.kv_dtype,
        dims=dict(case.dims),
        case=", ".join(case.words()),
        evidence=estimator.evidence(device) if estimator else None,
        device_memory_bytes=device.memory_bytes,
        usable_memory_bytes=estimator.runtime.usable_bytes(device) if estimator else usable_memory_bytes(device),
    )


def _portable(error: Exception) -> Exception:
    """Not every exception can leave a worker."""
    return error if isinstance(error, Error) else RuntimeError("".join(traceback.format_exception(error)))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"A fault in cdmpp, which `cdmpp estimate` shows: {error!r}"
