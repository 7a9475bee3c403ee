"""Hold a case against what it was, and against its limits."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from cdmpp.comparing.changes import ROUNDING, Change, changes
from cdmpp.comparing.comparison import Latency, doubts, guesswork
from cdmpp.estimating.costs import Cost
from cdmpp.gate.baseline import Entry
from cdmpp.gate.plan import Gate
from cdmpp.output.quantities import format_bytes, format_change, format_number
from cdmpp.result import Estimate, Notice


@dataclass(frozen=True)
class Verdict:
    gate: Gate
    estimate: Estimate
    new: Entry
    old: Entry | None = None
    old_warnings: tuple[Notice, ...] = ()
    difference: str | None = None  # how the model differs from that of the baseline
    updating: bool = False  # the run writes the baseline
    accepted: bool = False  # and takes this model as it is now

    @property
    def name(self) -> str:
        return replace(self.new, model=self.gate.model).name

    @property
    def stale(self) -> bool:
        return bool(self.old and not self.comparable)

    @property
    def comparable(self) -> Entry | None:
        return self.old if self.old and self.old.estimator_id == self.new.estimator_id else None

    @property
    def written(self) -> bool:
        """Once the baseline said that a model does not fit, no later check would fail for that."""
        return self.accepted and not self._stopped_fitting

    @property
    def warnings(self) -> list[Notice]:
        own = self.estimate.warnings
        return [
            *own,
            *(Notice(f"old-{x.code}", f"The old model: {x.message}") for x in self.old_warnings if x not in own),
        ]

    @property
    def change(self) -> float | None:
        """None too where it would show a gain that is in doubt."""
        change = self._growth
        return None if change is not None and change <= 0 and self._doubts else change

    @property
    def tolerance(self) -> float | None:
        return self.gate.allowed_growth if self.old and not self.accepted else None

    @functools.cached_property
    def reasons(self) -> list[str]:
        reasons, budget, result = [], self.gate.budget_ms, self.estimate
        change, tolerance = self._growth, self.tolerance
        if self.stale and self.difference and not self.accepted:
            reasons.append(f"{self.difference} Its time does not compare with the stale one.")
        if change and tolerance is not None and change > tolerance + (0 if self.changes else ROUNDING):
            reasons.append(f"It is {format_change(change)[1:]} slower, past the tolerance of {100 * tolerance:g}%.")
        elif tolerance is not None and self._doubts:
            reasons += ["It cannot be shown to be within the tolerance.", *self._doubts]
        if self._stopped_fitting or (budget is not None and not result.fits):
            need, have = format_bytes(result.peak_memory_bytes), format_bytes(result.usable_memory_bytes)
            reasons.append(f"It does not fit: it needs {need}, and the device has {have} usable.")
        if budget is not None and result.latency_ms > budget:
            over = format_number(result.latency_ms - budget)
            reasons.append(
                f"It takes {format_number(result.latency_ms)} ms, {over} ms over the budget of {budget:g} ms."
            )
        elif budget is not None and (guesses := self._guesswork):
            reasons += ["It cannot be shown to be within the budget.", *guesses, "A baseline can accept it as it is."]
        return list(dict.fromkeys(reasons))

    @property
    def status(self) -> str:
        if self.stale and not self.updating:
            return "stale"
        return "failed" if self.reasons else "updated" if self.accepted else "passed"

    @property
    def _growth(self) -> float | None:
        return self.new.latency_ms / self.comparable.latency_ms - 1 if self.comparable else None

    @property
    def _stopped_fitting(self) -> bool:
        return bool(self.old and self.old.fits and not self.new.fits)

    @property
    def _guesswork(self) -> list[str]:
        if not self.new.basis or self.accepted or (self.stale and not self.difference):
            return []
        return list(guesswork(self.new.basis, self.old.basis if self.old else None))

    @functools.cached_property
    def _doubts(self) -> list[str]:
        old, new = self.comparable, self.new
        if not old or not new.basis:
            return []
        if not old.basis:
            return list(guesswork(new.basis, None)) if self.difference else []
        return doubts(Latency(old.basis, old.latency_ms), Latency(new.basis, new.latency_ms), self.gate.allowed_growth)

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
            "warnings": [vars(notice) for notice in self.warnings],
        }
