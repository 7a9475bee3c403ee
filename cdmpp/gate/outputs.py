"""What a check prints, and the files that CI systems read. Nothing in them changes from run to run."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from xml.etree import ElementTree

from cdmpp.comparing.change_table import change_section, cost_section, describe
from cdmpp.comparing.changes import Change, repeated_changes, repeated_costs
from cdmpp.errors import some_of
from cdmpp.files.text import plain
from cdmpp.gate.verdicts import Verdict
from cdmpp.output.quantities import TimeUnit, format_change, time_unit
from cdmpp.output.render import Column, Report, Section
from cdmpp.output.repeats import grouped
from cdmpp.result import FORMAT_VERSION

_FAILING = ("stale", "failed")
STATUSES = (*_FAILING, "updated", "passed")  # The first that any case has is the whole check's.
_KERNELS_SHOWN = 5
_CASES_NAMED = 2
_FIGURE = re.compile(r"[0-9][0-9.,]*( [KMGT]iB)?")
_CSV_FIELDS = (
    "name",
    "model",
    "device",
    "runtime",
    "status",
    "latency_ms",
    "old_latency_ms",
    "change",
    "tolerance",
    "budget_ms",
    "fits",
    "estimator_id",
)


def status_of(verdicts: Sequence[Verdict]) -> str:
    return min((verdict.status for verdict in verdicts), key=STATUSES.index)


def check_report(verdicts: Sequence[Verdict], notes: Sequence[str]) -> Report:
    status, counts = status_of(verdicts), Counter(verdict.status for verdict in verdicts)
    cases = [verdict.to_dict(_KERNELS_SHOWN) for verdict in verdicts]
    worst_first = sorted(verdicts, key=lambda verdict: STATUSES.index(verdict.status))
    unit = time_unit(*(verdict.new.latency_ms for verdict in verdicts))
    figures = (Column(title, numeric=True) for title in (f"Was {unit.name}", f"Now {unit.name}", "Change", "Limit"))
    columns = Column("Result"), Column("Case", wraps=True), *figures
    return Report(
        data={"format_version": FORMAT_VERSION, "status": status, "passed": status not in _FAILING, "cases": cases},
        records=[
            {name: case[name] for name in _CSV_FIELDS}
            | {"reasons": " ".join(verdict.reasons), "layers": " | ".join(_causes(verdict))}
            | {name: case[name] for name in ("peak_memory_bytes", "usable_memory_bytes", "transfer_ms")}
            for verdict, case in zip(verdicts, cases, strict=True)
        ],
        title="Latency check: " + ", ".join(f"{counts[name]} {name}" for name in STATUSES if counts[name]),
        sections=[
            Section("", columns, [_row(verdict, unit) for verdict in worst_first]),
            *map(_explained_once, grouped((x for x in worst_first if x.reasons), _cause)),
        ],
        notes=notes,
    )


def _row(verdict: Verdict, unit: TimeUnit) -> list[str]:
    limits = [f"+{100 * verdict.tolerance:g}%"] if verdict.tolerance is not None else []
    limits += [f"{verdict.gate.budget_ms:g} ms"] if verdict.gate.budget_ms else []
    return [
        verdict.status.upper() if verdict.status in _FAILING else verdict.status,
        verdict.name,
        unit.number(verdict.old.latency_ms) if verdict.old else "",
        unit.number(verdict.new.latency_ms),
        "" if verdict.change is None else format_change(verdict.change),
        ", ".join(limits),
    ]


def _increases(verdict: Verdict) -> list[list[Change]]:
    return repeated_changes(change for change in verdict.changes if change.delta_us > 0)


def _causes(verdict: Verdict) -> list[str]:
    return [group[0].latest.layer for group in _increases(verdict)[:_KERNELS_SHOWN]]


def _cause(verdict: Verdict) -> Hashable:
    """The same for the cases of a model that fail for the same reasons and layers, whatever the figures."""
    layers = frozenset(change.layer for change in verdict.changes if change.delta_us > 0)
    return verdict.gate.model, layers, tuple(_FIGURE.sub("", reason) for reason in verdict.reasons)


def _explained_once(alike: Sequence[Verdict]) -> Section:
    """The table has the figures of each case, so the worst stands for the others."""
    worst = max(alike, key=lambda verdict: (verdict.change or 0, verdict.new.latency_ms))
    others = [f"({verdict.name})" for verdict in alike if verdict is not worst]
    return _explained(worst, f" The same goes for {some_of(others, _CASES_NAMED)}." if others else "")


def _explained(verdict: Verdict, others: str = "") -> Section:
    caption = f"{verdict.name}: {' '.join(verdict.reasons)}{others}"
    if slower := _increases(verdict):
        lead = f"The {_KERNELS_SHOWN} largest of {len(slower)} increases" if slower[_KERNELS_SHOWN:] else "Because of"
        return change_section(f"{caption} {lead}:", slower[:_KERNELS_SHOWN])
    return cost_section(f"{caption} Its costliest kernels:", repeated_costs(verdict.new.costs)[:_KERNELS_SHOWN])


def junit(verdicts: Sequence[Verdict], advice: str) -> str:
    """`advice` says how to refresh a stale baseline. `time` is zero: a latency there would pass for the test's."""
    counts = Counter(verdict.status for verdict in verdicts)
    totals = {
        "tests": str(len(verdicts)),
        "failures": str(counts["failed"]),
        "errors": str(counts["stale"]),
        "time": "0",
    }
    root = ElementTree.Element("testsuites", {"name": "cdmpp check", **totals})
    suite = ElementTree.SubElement(root, "testsuite", {"name": "cdmpp check", **totals, "skipped": "0"})
    for verdict in verdicts:
        case = ElementTree.SubElement(suite, "testcase", classname="cdmpp.check", name=plain(verdict.name), time="0")
        if verdict.status == "stale":
            ElementTree.SubElement(case, "error", type="stale", message=plain(" ".join([*verdict.reasons, advice])))
        elif verdict.status == "failed":
            message = plain(" ".join(verdict.reasons))
            failure = ElementTree.SubElement(case, "failure", type="latency", message=message)
            failure.text = "\n".join(map(plain, describe(_explained(verdict))))
        ElementTree.SubElement(case, "system-out").text = f"{verdict.new.latency_ms} ms, estimated"
        if verdict.warnings:
            warnings = (plain(f"Warning: {notice.message}") for notice in verdict.warnings)
            ElementTree.SubElement(case, "system-err").text = "\n".join(warnings)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def benchmark_json(verdicts: Sequence[Verdict]) -> str:
    """For github-action-benchmark's customSmallerIsBetter. It puts names between backticks, in a Markdown table."""
    entries = [
        {
            "name": plain(verdict.name).replace("`", "'").replace("|", "\N{BROKEN BAR}"),
            "unit": "ms",
            "value": verdict.new.latency_ms,
            "extra": f"Estimated, not measured. estimator_id {verdict.new.estimator_id}",
        }
        for verdict in verdicts
    ]
    return json.dumps(entries, indent=2) + "\n"
