"""Estimate two models at the same sizes, and say how they differ."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from cdmpp.comparing.change_table import change_section, signed_time
from cdmpp.comparing.changes import Change, changes, repeated_changes
from cdmpp.comparing.comparison import Latency, Side, at_same_sizes, doubts
from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.shared_flags import refuse_strays
from cdmpp.estimating.model import OpenModel, Study, Target
from cdmpp.output.html import html
from cdmpp.output.quantities import format_bytes, format_change, format_count, format_time, time_unit
from cdmpp.output.render import Report
from cdmpp.result import FORMAT_VERSION, Estimate, json_of, transfer_matters

_SIDE_FIELDS = (
    *("model", "dtype", "batch", "inputs", "latency_ms", "interval_ms", "interval_widened_by", "macs", "transfer_ms"),
    *("peak_memory_bytes", "usable_memory_bytes", "fits", "fallback_share", "warnings"),
)
_COST_FIELDS = ("kernel", "layer", "ops", "shape", "dtype", "latency_us", "runs")
_STATUSES = ("added", "removed", "changed", "unchanged")
_SHOWN_IN_A_NOTEBOOK = 20


@dataclass(frozen=True)
class Diff:
    """Its fields are those of the JSON, which has only the main ones of `old` and `new`."""

    format_version: int
    device: str
    runtime: str
    estimator_id: str
    old: Estimate = field(repr=False)
    new: Estimate = field(repr=False)
    delta_ms: float
    change: float | None  # None if the new model looks quicker, and `doubts` say why that is not shown
    between_kernels_us: float
    added: int
    removed: int
    changed: int
    unchanged: int
    doubts: tuple[str, ...]
    kernels: tuple[Change, ...] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        sides = {name: {key: getattr(vars(self)[name], key) for key in _SIDE_FIELDS} for name in ("old", "new")}
        return json_of(vars(self) | sides | {"kernels": [change.to_dict() for change in self.kernels]})

    def _repr_html_(self) -> str:
        return html(diff_report(self, _SHOWN_IN_A_NOTEBOOK), (*self.old.warnings, *self.new.warnings))


class Compared(NamedTuple):
    diff: Diff
    old: Study
    new: Study


def compare(old: OpenModel, new: OpenModel, target: Target, case: Case, *, strict: bool) -> Compared:
    sides = [Side(opened, target, case, strict=strict) for opened in (old, new)]
    at_same_sizes(*sides)
    studies = [side.study() for side in sides]
    refuse_strays((old.strays, new.strays))
    found, (before, after) = changes(studies[0].costs, studies[1].costs), (study.estimate for study in studies)
    times = Latency(sides[0].basis, before.latency_ms), Latency(sides[1].basis, after.latency_ms)
    unsure = [] if after.latency_ms > before.latency_ms else doubts(*times, tolerance=0)
    counts, delta_ms = Counter(change.status for change in found), round(after.latency_ms - before.latency_ms, 6)
    diff = Diff(
        format_version=FORMAT_VERSION,
        device=after.device,
        runtime=after.runtime,
        estimator_id=after.estimator_id,
        old=before,
        new=after,
        delta_ms=delta_ms,
        change=None if unsure else round(after.latency_ms / before.latency_ms - 1, 6),
        between_kernels_us=round(delta_ms * 1e3 - sum(change.delta_us for change in found), 2) + 0.0,
        added=counts["added"],
        removed=counts["removed"],
        changed=counts["changed"],
        unchanged=len(after.kernels) - counts["added"] - counts["changed"],
        doubts=tuple(unsure),
        kernels=tuple(found),
    )
    return Compared(diff, *studies)


def diff_report(diff: Diff, top: int) -> Report:
    old, new = diff.old, diff.new

    def both(text: Any, name: str) -> str:
        return " to ".join(dict.fromkeys(text(getattr(side, name)) for side in (old, new)))

    verdict = "not comparable" if diff.doubts else format_change(new.latency_ms / old.latency_ms - 1)
    unit = time_unit(old.latency_ms, new.latency_ms)
    facts = [("Latency", f"{unit.number(old.latency_ms)} to {unit.text(new.latency_ms)} ({verdict})")]
    facts += [("Doubt", doubt) for doubt in diff.doubts]
    if transfer_matters(old) or transfer_matters(new):
        facts.append(("Transfer", f"{both(format_time, 'transfer_ms')} more to copy inputs and outputs"))
    facts.append(("Kernels", ", ".join(f"{count} {name}" for name in _STATUSES if (count := getattr(diff, name)))))
    if diff.kernels and diff.between_kernels_us:
        facts.append(("Between kernels", f"{signed_time(diff.between_kernels_us)}, in launch gaps and overlap"))
    memory = f"{both(format_bytes, 'peak_memory_bytes')} of {format_bytes(new.usable_memory_bytes)} usable"
    facts += [
        ("Work", f"{both(format_count, 'macs')} multiply-accumulates"),
        ("Memory", memory if new.fits else f"{memory}: does not fit"),
        ("Batch", both(str, "batch")),
        ("Dtype", both(str, "dtype")),
    ]
    groups = repeated_changes(diff.kernels)
    caption = f"The {top} largest of {len(groups)} differences" if len(groups) > top else "Differences"
    return Report(
        data=diff.to_dict(),
        records=_records(diff),
        title=f"{old.model} to {new.model} on {new.device_title} ({new.device})",
        facts=facts,
        sections=[change_section(caption, groups[:top])],
        notes=_assumptions(old, new) if diff.kernels else ["No kernel differs.", *_assumptions(old, new)],
    )


def _assumptions(old: Estimate, new: Estimate) -> list[str]:
    """One that holds for only one of the models, such as a default size, may be the cause of the difference."""
    shared = [note for note in new.assumptions if note in old.assumptions]
    sides = ("Old", old), ("New", new)
    return shared + [f"{name}: {note}" for name, side in sides for note in side.assumptions if note not in shared]


def _records(diff: Diff) -> Sequence[dict[str, object]]:
    """With no change there is still one row, for the models' own figures."""
    sides = {"old": diff.old, "new": diff.new}
    head: dict[str, object] = {f"{name}_model": side.model for name, side in sides.items()}
    head |= {name: getattr(diff, name) for name in ("device", "runtime", "estimator_id")}
    head |= {f"{name}_ms": side.latency_ms for name, side in sides.items()}
    tail = {
        f"{name}_{key}": getattr(sides[name], key) for key in ("transfer_ms", "peak_memory_bytes") for name in sides
    }
    tail |= {"usable_memory_bytes": diff.new.usable_memory_bytes, "doubts": " ".join(diff.doubts)}
    return [head | _record(change) | tail for change in diff.kernels or [None]]


def _record(change: Change | None) -> dict[str, object]:
    sides = zip(("old", "new"), change or (None, None), strict=True)
    return {
        "status": change.status if change else "unchanged",
        "delta_us": change.delta_us if change else 0,
        **{f"{side}_{name}": cost and getattr(cost, name) for side, cost in sides for name in _COST_FIELDS},
    }
