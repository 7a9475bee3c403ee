"""Estimate each case, and hold it against what it was and against its limits."""

import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cdmpp.changes import ROUNDING, Change, changes
from cdmpp.costs import Cost
from cdmpp.e2e.strays import refuse_strays
from cdmpp.errors import DataError, ModelError, some_of
from cdmpp.gate.baseline import Baseline, Entry, entry_of
from cdmpp.gate.limits import DEFAULT_TOLERANCE
from cdmpp.gate.plan import Gate, place_of
from cdmpp.result import Estimate
from cdmpp.subject import Subject
from cdmpp.units import format_bytes, format_change, format_number


@dataclass(frozen=True)
class Verdict:
    gate: Gate
    estimate: Estimate
    new: Entry
    old: Entry | None = None
    updated: bool = False

    @property
    def name(self) -> str:
        return replace(self.new, model=self.gate.model).name

    @property
    def stale(self) -> bool:
        return bool(self.old and self.old.estimator_id != self.new.estimator_id and not self.updated)

    @property
    def comparable(self) -> Entry | None:
        return self.old if self.old and self.old.estimator_id == self.new.estimator_id else None

    @property
    def change(self) -> float | None:
        return self.new.latency_ms / self.comparable.latency_ms - 1 if self.comparable else None

    @property
    def tolerance(self) -> float | None:
        if self.updated or not self.old:
            return None
        return DEFAULT_TOLERANCE if self.gate.tolerance is None else self.gate.tolerance

    @functools.cached_property
    def reasons(self) -> list[str]:
        reasons, budget, result = [], self.gate.budget_ms, self.estimate
        change, tolerance = self.change, self.tolerance
        if change and tolerance is not None and change > tolerance + (0 if self.changes else ROUNDING):
            reasons.append(f"It is {format_change(change)[1:]} slower, past the tolerance of {100 * tolerance:g}%.")
        if not result.fits and (budget is not None or (self.tolerance is not None and self.old and self.old.fits)):
            need, have = format_bytes(result.peak_memory_bytes), format_bytes(result.usable_memory_bytes)
            reasons.append(f"It does not fit: it needs {need}, and the device has {have} usable.")
        if budget is not None and result.latency_ms > budget:
            over = format_number(result.latency_ms - budget)
            reasons.append(
                f"It takes {format_number(result.latency_ms)} ms, {over} ms over the budget of {budget:g} ms."
            )
        return reasons

    @property
    def status(self) -> str:
        return "stale" if self.stale else "failed" if self.reasons else "updated" if self.updated else "passed"

    @functools.cached_property
    def changes(self) -> list[Change]:
        return changes(self.comparable.costs, self.new.costs) if self.comparable else []

    def costliest(self, count: int) -> list[Cost]:
        return sorted(self.new.costs, key=lambda cost: -cost.total_us)[:count]

    def to_dict(self, costliest: int) -> dict[str, Any]:
        top = self.costliest(costliest) if self.status == "failed" else []
        return {
            "name": self.name,
            "model": self.gate.model,
            "device": self.estimate.device,
            "runtime": self.new.runtime,
            "settings": self.new.case.settings(),
            "status": self.status,
            "latency_ms": self.new.latency_ms,
            "old_latency_ms": self.old and self.old.latency_ms,
            "change": None if self.change is None else round(self.change, 6),
            "tolerance": self.tolerance,
            "budget_ms": self.gate.budget_ms,
            "fits": self.new.fits,
            "peak_memory_bytes": self.estimate.peak_memory_bytes,
            "usable_memory_bytes": self.estimate.usable_memory_bytes,
            "transfer_ms": self.estimate.transfer_ms,
            "estimator_id": self.new.estimator_id,
            "old_estimator_id": self.old and self.old.estimator_id,
            "reasons": self.reasons,
            "kernels": [change.to_dict() for change in self.changes],
            "costliest": [cost.to_dict() for cost in top],
            "warnings": [vars(notice) for notice in self.estimate.warnings],
        }


def judge(gates: Sequence[Gate], baseline: Baseline | None, against: str | None, *, update: bool) -> list[Verdict]:
    opened, strays = functools.lru_cache(2)(Subject), {}
    verdicts: dict[tuple[str, Entry], Verdict] = {}
    first = {model: i for i, model in enumerate(dict.fromkeys(gate.model for gate in gates))}
    for gate in sorted(gates, key=lambda gate: first[gate.model]):
        subject = opened(gate.model)
        run = subject.run_among_others(gate.target, gate.case, strict=gate.strict)
        strays[gate.model] = subject.strays
        for flag in (flag for flag in gate.own_flags if flag in subject.strays):
            raise ModelError(f"{gate.model}: {subject.strays[flag]}")
        study = run.study()
        new = entry_of(baseline.written(gate.model) if baseline else gate.model, run.case, study)
        old = baseline.find(new, gate.model) if baseline else None
        if against is not None:
            before = opened(_old_model(against, gate.model, list(first)))
            old_run = before.run_among_others(gate.target, gate.case, strict=False)
            old = entry_of(before.label, run.case, old_run.study())
            strays[before.label] = before.strays
        if earlier := verdicts.get(
            key := (place_of(gate.model), new)
        ):  # A case that is listed twice keeps both limits.
            gate = _tighter(gate, earlier.gate)
        verdicts[key] = Verdict(gate, study.estimate, new, old, update)
    refuse_strays(strays.values())
    if baseline and not update and (missing := [verdict for verdict in verdicts.values() if not verdict.old]):
        held = [entry.name for entry in baseline.entries if entry.model == missing[0].new.model] or [
            entry.name for entry in baseline.entries
        ]
        has = f" It has {some_of([f'({name})' for name in held], 3)}." if held else ""
        raise DataError(f"The baseline {baseline.path} has no case for {missing[0].name}.{has} Add it with --update.")
    return list(verdicts.values())


def _tighter(*gates: Gate) -> Gate:
    tolerance = min(DEFAULT_TOLERANCE if gate.tolerance is None else gate.tolerance for gate in gates)
    return replace(
        gates[0], tolerance=tolerance, budget_ms=min((x.budget_ms for x in gates if x.budget_ms), default=None)
    )


def _old_model(against: str, model: str, models: Sequence[str]) -> str:
    """A folder holds the old models at the paths that the new ones have from here, or else by names that are unique."""
    if not os.path.isdir(against):  # noqa: PTH112
        return against
    if model.lower().startswith("zoo:"):
        return model
    own = Path(place_of(model))
    unique = {place_of(x) for x in models if Path(x).name == own.name} == {str(own)}
    for path in (Path(against, os.path.relpath(own)), *[Path(against, own.name)] * unique):
        if path.exists() and path.resolve() != own.resolve():
            return os.path.normpath(path)
    if Path(against, "config.json").is_file():
        return against
    raise ModelError(f"--against: the folder {against} has no old version of {model}.")
