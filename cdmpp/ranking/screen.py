"""All the rows of one model. This is what a worker process does."""

import traceback
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.shared_flags import Flag
from cdmpp.errors import Error, ModelError
from cdmpp.estimating.model import OpenModel, PathLike, Run, Study, Target, target_of
from cdmpp.output.quantities import format_bytes, format_number
from cdmpp.ranking.batches import BOUND_BY_MEMORY, MOST_BATCH
from cdmpp.ranking.search import Found, search
from cdmpp.result import Estimate, Notice, Row
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.usable_memory import usable_memory_bytes

_SHARED_FIELDS = (
    *("runtime", "dtype", "batch", "latency_ms", "interval_ms", "throughput_per_s", "ttft_ms", "tpot_ms"),
    *("peak_memory_bytes", "fits", "estimator_id", "fallback_share", "interval_widened_by", "transfer_ms"),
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

        def run(batch: int | None) -> Run:
            return opened.run(target, replace(case, batch=batch), strict=self.strict, shared=True)

        try:
            if self.limit_ms is None:
                return Found(run(case.batch))
            return search(run, self.limit_ms, usable_memory_bytes(target.device), self.batches)
        except Exception as error:  # Even a fault of ours on one model must not cost the others their rows.
            return error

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
        if not estimate.fits:
            need, have = format_bytes(estimate.peak_memory_bytes), format_bytes(estimate.usable_memory_bytes)
            reason = f"It needs {need} at batch {estimate.batch}, and the device has {have} usable."
        elif self.limit_ms and estimate.latency_ms > self.limit_ms:
            time = format_number(estimate.latency_ms)
            reason = f"Even batch {estimate.batch} takes {time} ms, which is over {self.limit_ms:g} ms."
        elif refusal:
            reason = f"The largest batch is unknown, though batch {estimate.batch:,} meets the target."
        else:
            return None
        return f"{reason} {refusal}" if refusal else reason


def _blank(label: str, case: Case, device: Device, target: Target | Error) -> Row:
    estimator = None if isinstance(target, Error) else target.estimator
    return Row(
        model=label,
        device=device.name,
        device_title=device.title,
        runtime=estimator.runtime.name if estimator else None,
        dtype=case.dtype,
        batch=case.batch,
        dims=dict(case.dims),
        case=", ".join(case.words()),
        evidence=estimator.evidence(device) if estimator else None,
        device_memory_bytes=device.memory_bytes,
        usable_memory_bytes=usable_memory_bytes(device),
    )


def _portable(error: Exception) -> Exception:
    """Not every exception can leave a worker."""
    return error if isinstance(error, Error) else RuntimeError("".join(traceback.format_exception(error)))


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"A fault in cdmpp, which `cdmpp estimate` shows: {error!r}"
