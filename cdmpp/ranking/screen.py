"""All the rows of one model. This is what a worker process does."""

import functools
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.shared_flags import Flag
from cdmpp.errors import Error, ModelError
from cdmpp.estimating.model import OpenModel, PathLike, Study, Target, target_of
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
from cdmpp.ranking.fleets import FLEET_BATCHES, FleetSearch
from cdmpp.ranking.order import score
from cdmpp.ranking.pipeline import Pipeline
from cdmpp.ranking.queueing import Fleet
from cdmpp.ranking.search import AnyRun, Found, search
from cdmpp.ranking.targets import Targets
from cdmpp.result import Estimate, Notice, Row
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.usable_memory import usable_memory_bytes

Opened = OpenModel | Pipeline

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
    wanted: Targets = field(default_factory=Targets)
    batches: Sequence[int] = ()  # that it may choose from; empty for any
    studies: int = 0
    gpu_counts: Sequence[int] = ()  # that a row may choose from, rising; empty for the usual ones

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
            opened = model if isinstance(model, Opened) else OpenModel(model, label=label)
        except Exception as error:
            pairs = [(case, pair) for case in self.cases for pair in zip(self.devices, targets, strict=True)]
            rows = [replace(_blank(label, case, *pair), reason=_reason(error)) for case, pair in pairs]
            return Screened(rows, {}, None, _portable(error))
        rows, runs, errors, done = list[Row](), dict[int, AnyRun](), list[Exception](), list[Case]()
        for case in self.cases:
            if case.without(opened.strays) in done:  # It differs only in a dimension that this model lacks.
                continue
            if self.wanted.for_tokens or self.wanted.requests_per_s:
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
        best = sorted(runs, key=lambda i: (bool(rows[i].reason), score(rows[i], "throughput")))[: self.studies]
        own = [error for error in errors if isinstance(error, ModelError) or not isinstance(error, Error)]
        blame = _portable(own[0]) if own and len(errors) == len(rows) else None
        return Screened(rows, {i: runs[i].study() for i in best}, opened.strays, blame)

    def _try(self, opened: Opened, target: Target | Error, case: Case) -> Found | Exception:
        if isinstance(target, Error):
            return target

        @functools.cache
        def on(gpus: int) -> Found:
            def run(batch: int | None) -> AnyRun:
                return opened.run(target, replace(case, batch=batch, gpus=gpus), strict=self.strict, shared=True)

            if not self.wanted.choose_batch:
                return Found(run(case.batch))
            return search(run, self.wanted, target.estimator.runtime.usable_bytes(target.device), self.batches)

        def enough(estimate: Estimate) -> bool:
            return estimate.fits and not self.wanted.missed(estimate)

        try:
            if len(counts := self._counts(opened, target, case)) == 1:
                return on(counts[0])
            return on(fewest_gpus(lambda gpus: on(gpus).run.estimate(kernels=False), counts, enough))
        except Exception as error:  # Even a fault of ours on one model must not cost the others their rows.
            return error

    def _cheapest(self, opened: Opened, targets: Sequence[Target | Error], case: Case) -> list[Found | Exception]:
        """On each device, the GPUs and the batch that carry the load, or meet the targets for tokens, most cheaply."""
        usable, wanted = [target for target in targets if not isinstance(target, Error)], self.wanted
        searches = [self._search_on(self._counts(opened, target, case)) for target in usable]
        runs: list[dict[Deployment, AnyRun]] = [{} for _ in usable]

        def estimate(i: int, deployment: Deployment) -> Estimate:
            if wanted.for_tokens and not _is_language_model(opened, case):
                raise ModelError(_NOT_A_DECODER)
            own = replace(case, batch=deployment.batch, gpus=deployment.gpus)
            try:
                run = opened.run(usable[i], own, strict=self.strict, shared=True)
            except ModelError:
                if deployment.batch > 1 or self.batches or wanted.for_tokens:
                    raise
                # A model that refuses a batch of 1 may still run at its own.
                run = opened.run(usable[i], replace(own, batch=None), strict=self.strict, shared=True)
            runs[i][deployment], result = run, run.estimate(kernels=False)
            if wanted.for_tokens and result.ttft_ms is None:
                raise ModelError(_NOT_A_DECODER)
            return result if wanted.requests_per_s else wanted.held(result)

        def best(i: int) -> Found | Exception:
            try:
                return _found(searches[i], runs[i])
            except Error as error:
                return error

        try:
            search_together(searches, estimate)
        except Exception as error:  # a fault of ours, which must not cost other models their rows
            return [error for _ in targets]
        results = map(best, range(len(usable)))
        return [target if isinstance(target, Error) else next(results) for target in targets]

    def _search_on(self, counts: Sequence[int]) -> DeploymentSearch | FleetSearch:
        if self.wanted.requests_per_s:
            return FleetSearch(self.wanted, counts, self.batches or FLEET_BATCHES)
        return DeploymentSearch(self.wanted.limits_ms, counts, self.batches or BATCH_LADDER)

    def _counts(self, opened: Opened, target: Target, case: Case) -> Sequence[int]:
        return self.gpu_counts or (usual_gpu_counts(target.device) if _is_language_model(opened, case) else (1,))

    def _filled(self, row: Row, found: Found) -> Row:
        estimate = found.run.estimate(kernels=False)
        figures = {name: getattr(estimate, name) for name in _SHARED_FIELDS}
        notes, warnings = estimate.assumptions, estimate.warnings
        if found.fleet:
            figures |= _fleet_figures(self.wanted.held(estimate), found.fleet, found.replicas_at_top)
        if found.bound_by_memory and self.wanted.limits_ms:
            notes += (BOUND_BY_MEMORY,)
        if self.wanted.choose_batch and not self.batches and estimate.batch == MOST_BATCH:
            text = f"No batch over {MOST_BATCH:,} was tried, so a row with that batch may take a larger one."
            warnings += (Notice("batch-limit", text),)
        if found.fleet and found.refusal:
            warnings += (Notice("largest-batch-unknown", f"Fewer replicas may do. {found.refusal}"),)
        reason = None if found.fleet else self._why_unplaced(estimate, found.refusal)
        return replace(row, **figures, assumptions=notes, warnings=warnings, reason=reason)

    def _why_unplaced(self, estimate: Estimate, refusal: str | None) -> str | None:
        where = f" on {estimate.gpus} GPUs" if estimate.gpus > 1 else ""
        if not estimate.fits:
            need, have = format_bytes(estimate.peak_memory_bytes), format_bytes(estimate.usable_memory_bytes)
            each = f" on each of {estimate.gpus} GPUs" if estimate.gpus > 1 else ""
            reason = f"It needs {need}{each} at batch {estimate.batch}, and the device has {have} usable."
        elif missed := self.wanted.missed(estimate):
            name, limit = next(iter(missed.items()))
            time = f"{format_number(getattr(self.wanted.held(estimate), name))} ms"
            if self.wanted.for_tokens:
                time += f" for {_TIMES[name]}"
            if self.wanted.hold_at == "top":
                time += " at the top of its range"
            reason = f"Even batch {estimate.batch}{where} takes {time}, which is over {limit:g} ms."
        elif self.wanted.requests_per_s:
            copies = f"{format_number(estimate.transfer_ms)} ms"
            reason = f"Even batch {estimate.batch}{where} misses the target once its copies, of {copies}, are added."
        elif refusal:
            does = "meets the target" if self.wanted.limits_ms else "fits"
            reason = f"The largest batch is unknown, though batch {estimate.batch:,} {does}."
        else:
            return None
        return f"{reason} {refusal}" if refusal else reason


def _is_language_model(opened: Opened, case: Case) -> bool:
    decodes = opened.decodes if isinstance(opened, Pipeline) else opened.network.decodes
    return decodes or bool(case.prompt_tokens or case.output_tokens)


def _found(search: DeploymentSearch | FleetSearch, runs: Mapping[Deployment, AnyRun]) -> Found:
    if isinstance(search, DeploymentSearch):
        return Found(runs[search.best()])
    if not (best := search.best(search.targets.hold_at)):
        return Found(runs[search.nearest()])
    deployment, fleet = best
    refused = search.refusal(deployment.gpus) if fleet.replicas > 1 else None
    refusal = refused and f"Batch {refused[0]:,} could not be estimated. {refused[1]}"
    return Found(runs[deployment], refusal, fleet=fleet, replicas_at_top=search.replicas_at_top(deployment.gpus))


def _fleet_figures(held: Estimate, fleet: Fleet, replicas_at_top: int | None) -> dict[str, float | None]:
    wait_ms = fleet.wait_ms
    return {
        "replicas": fleet.replicas,
        "replicas_at_top": replicas_at_top,
        "p95_ms": round(wait_ms + fleet.service_ms, 6),
        "ttft_p95_ms": held.ttft_ms and round(wait_ms + held.ttft_ms + held.transfer_ms, 6),
        "fill_ms": round(fleet.fill_ms, 6),
        "utilisation": round(fleet.utilisation, 6),
    }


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
