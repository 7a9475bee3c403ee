"""Carry out a check, for the command and for `cdmpp.check` alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from cdmpp.comparing.changes import Change
from cdmpp.errors import Error, some_of
from cdmpp.estimating.model import OpenModel
from cdmpp.gate.baseline import Baseline
from cdmpp.gate.config import Config, Values
from cdmpp.gate.judge import accepting, judge
from cdmpp.gate.outputs import check_report
from cdmpp.gate.plan import Gate, plan
from cdmpp.gate.verdicts import Verdict
from cdmpp.output.html import html
from cdmpp.output.render import Report
from cdmpp.result import Notice, json_of


@dataclass(frozen=True)
class CheckedCase:
    """The main fields of one of the JSON's `cases`."""

    name: str
    model: str
    device: str
    status: str
    latency_ms: float
    old_latency_ms: float | None
    change: float | None
    reasons: tuple[str, ...]
    kernels: tuple[Change, ...] = field(repr=False)
    warnings: tuple[Notice, ...]


@dataclass(frozen=True)
class Check:
    """It is true if it passed, so that `assert cdmpp.check(...)` is a gate."""

    status: str
    passed: bool
    cases: tuple[CheckedCase, ...]
    _report: Report = field(repr=False, compare=False)

    @classmethod
    def of(cls, verdicts: Sequence[Verdict], notes: Sequence[str]) -> "Check":
        report = check_report(verdicts, notes)
        cases = []
        for verdict, data in zip(verdicts, report.data["cases"], strict=True):
            lists: dict[str, Sequence[object]] = {
                "reasons": verdict.reasons,
                "kernels": verdict.changes,
                "warnings": verdict.warnings,
            }
            values = data | {name: tuple(items) for name, items in lists.items()}
            cases.append(CheckedCase(**{x.name: values[x.name] for x in fields(CheckedCase)}))
        return cls(report.data["status"], report.data["passed"], tuple(cases), report)

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """What `--format json` prints."""
        return json_of(self._report.data)

    def _repr_html_(self) -> str:
        return html(self._report, (notice for case in self.cases for notice in case.warnings))


class Checked(NamedTuple):
    verdicts: list[Verdict]
    notes: list[str]
    unchecked: list[str]  # the names of the baseline's other cases


@dataclass(frozen=True)
class Checker:
    """A check that is planned, and has read and written nothing yet but its config."""

    gates: Sequence[Gate]
    baseline: Path | None
    against: str | None
    update: bool
    accept_changes: bool
    prune: bool

    @classmethod
    def of(
        cls,
        models: Sequence[str],
        options: Values,
        config: Config,
        *,
        baseline: Path | None,
        against: str | None,
        update: bool,
        accept_changes: bool,
        prune: bool,
    ) -> "Checker":
        if against is not None and (baseline or update):
            raise Error("--against compares with a model, and so goes with neither --baseline nor --update.")
        if (prune or accept_changes) and not update:
            raise Error(f"{'--prune' if prune else '--accept-changes'} needs --update.")
        flags = {name: value for name, value in options.items() if value or type(value) in (int, float)}
        gates, baseline = plan(models, flags, config), None if against is not None else baseline or config.baseline
        if not baseline and update:
            raise Error("--update needs --baseline FILE, or name a baseline in the config.")
        if not baseline and against is None and any(not x.budget_ms or x.tolerance is not None for x in gates):
            raise Error(
                "There is nothing to compare with. Add --baseline FILE or --against OLD, or name a baseline in the"
                " config."
            )
        return cls(gates, baseline, against, update, accept_changes, prune)

    def run(self, opened: Mapping[str, OpenModel] | None = None) -> Checked:
        """`opened` has the models, new or old, that are objects and no files."""
        stored = Baseline(self.baseline, may_be_new=self.update) if self.baseline else None
        verdicts = judge(self.gates, stored, self.against, opened or {}, update=self.update)
        if not stored:
            return Checked(verdicts, [], [])
        if self.update:
            verdicts = accepting(verdicts, changes_too=self.accept_changes)
            return Checked(verdicts, _update(stored, verdicts, prune=self.prune), [])
        notes = []
        if any(x.change and x.tolerance and x.change < -x.tolerance for x in verdicts):
            notes.append(
                "A case has become faster than its baseline by more than the tolerance. --update keeps that gain."
            )
        others = [entry.name for entry in stored.entries if all(entry != verdict.old for verdict in verdicts)]
        return Checked(verdicts, notes, others)


def _update(baseline: Baseline, verdicts: Sequence[Verdict], *, prune: bool) -> list[str]:
    """Write the baseline, and say what became of its cases."""
    written, left = [x.new for x in verdicts if x.written], [x for x in verdicts if not x.written]
    others = baseline.update(written, [verdict.old for verdict in left if verdict.old], prune=prune)
    notes = [f"Wrote {baseline.path}."] if written else []
    if others:
        notes.append(f"Other cases {'dropped' if prune else 'kept'}: {others}.")
    notes = [" ".join(notes)] if notes else []
    if left:
        notes.append(f"Left as they were in the baseline: {some_of([f'({x.name})' for x in left], 3)}.")
    if any(not verdict.accepted for verdict in left):
        notes.append(
            "A refresh takes no changed model. Check the change with --against git:REV in place of the baseline, and"
            " then take it with --update --accept-changes."
        )
    return notes
