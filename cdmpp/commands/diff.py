"""`cdmpp diff`."""

import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands.common import (
    device_option,
    dtype_option,
    format_option,
    report_option,
    setting_options,
    size_options,
    warn_once,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.e2e.case import case_of
from cdmpp.e2e.runtimes import runtime_for
from cdmpp.files.writing import write_text
from cdmpp.output.quantities import format_bytes, format_change, format_count, format_number
from cdmpp.output.render import Report, show
from cdmpp.result import FORMAT_VERSION, Estimate, json_of, transfer_matters

if TYPE_CHECKING:
    from cdmpp.comparing.changes import Change

_SIDE_FIELDS = (
    "model",
    "dtype",
    "batch",
    "inputs",
    "latency_ms",
    "interval_ms",
    "interval_widened_by",
    "macs",
    "transfer_ms",
    "peak_memory_bytes",
    "usable_memory_bytes",
    "fits",
    "fallback_share",
    "warnings",
)
_COST_FIELDS = ("kernel", "layer", "ops", "shape", "dtype", "latency_us", "runs")


@click.command(short_help="Show which kernels differ between two models.")
@click.argument("old", shell_complete=complete_model)
@click.argument("new", shell_complete=complete_model)
@device_option
@size_options
@dtype_option
@setting_options
@click.option("--top", type=click.IntRange(0), default=10, metavar="N", help="Kernels to list.  [default: 10]")
@report_option
@format_option
def diff(old: str, new: str, top: int, report: Path | None, format_name: str, **options: Any) -> None:
    """List the kernels that were added, removed or changed from OLD to NEW, the largest difference first.

    Kernels are matched by what they compute, so renamed nodes are no change.
    """
    from cdmpp.comparing.changes import changes
    from cdmpp.comparing.comparison import Latency, Side, at_same_sizes, doubts
    from cdmpp.e2e.loading.shared_flags import refuse_strays
    from cdmpp.estimating.model import OpenModel, target_of

    with without_torch():
        target = target_of(options["device"], runtime_for(options), options["predictor"])
        both = [OpenModel(old), OpenModel(new)]
        sides = [Side(opened, target, case_of(options), strict=options["strict"]) for opened in both]
        at_same_sizes(*sides)
        before, after = (side.study() for side in sides)
    refuse_strays(opened.strays for opened in both)
    found = changes(before.costs, after.costs)
    times = [Latency(side.basis, study.estimate.latency_ms) for side, study in zip(sides, (before, after), strict=True)]
    is_slower = after.estimate.latency_ms > before.estimate.latency_ms
    unsure = [] if is_slower else doubts(times[0], times[1], tolerance=0)
    summary = functools.partial(_report, before.estimate, after.estimate, found, unsure)
    if report:
        from cdmpp.reports.pages import diff_page

        write_text(report, diff_page(before, after, summary(len(found))))
    show(summary(top), format_name)
    warn_once((study.estimate.model, notice) for study in (before, after) for notice in study.estimate.warnings)


def _report(old: Estimate, new: Estimate, found: Sequence["Change"], doubts: Sequence[str], top: int) -> Report:
    """`doubts` say why the new model is not shown to be as quick as it looks."""
    from cdmpp.comparing.change_table import change_section, signed
    from cdmpp.comparing.changes import repeated_changes

    counts = Counter(change.status for change in found)
    counts["unchanged"] = len(new.kernels) - counts["added"] - counts["changed"]
    delta_ms, change = round(new.latency_ms - old.latency_ms, 6), new.latency_ms / old.latency_ms - 1
    between_us = round(delta_ms * 1e3 - sum(x.delta_us for x in found), 2) + 0.0
    head = {"device": new.device, "runtime": new.runtime, "estimator_id": new.estimator_id}
    totals = {"delta_ms": delta_ms, "change": None if doubts else round(change, 6), "between_kernels_us": between_us}
    verdict = "not comparable" if doubts else format_change(change)
    sides = {name: {key: getattr(side, key) for key in _SIDE_FIELDS} for name, side in (("old", old), ("new", new))}
    tally = {name: counts[name] for name in ("added", "removed", "changed", "unchanged")}
    whole = {"old_model": old.model, "new_model": new.model, **head, "old_ms": old.latency_ms, "new_ms": new.latency_ms}

    sizes = {f"{side}_{key}": sides[side][key] for key in ("transfer_ms", "peak_memory_bytes") for side in sides}
    sizes["usable_memory_bytes"] = new.usable_memory_bytes

    def both(text: Any, name: str) -> str:
        return " to ".join(dict.fromkeys(text(getattr(side, name)) for side in (old, new)))

    memory = f"{both(format_bytes, 'peak_memory_bytes')} of {format_bytes(new.usable_memory_bytes)} usable"
    transfer = f"{both(format_number, 'transfer_ms')} ms more to copy inputs and outputs"
    facts = [
        ("Latency", f"{format_number(old.latency_ms)} to {format_number(new.latency_ms)} ms ({verdict})"),
        *(("Doubt", doubt) for doubt in doubts),
        *([("Transfer", transfer)] if transfer_matters(old) or transfer_matters(new) else []),
        ("Kernels", ", ".join(f"{count} {name}" for name, count in tally.items() if count)),
        *(
            [("Between kernels", f"{signed(between_us)} us, in launch gaps and overlap")]
            if found and between_us
            else []
        ),
        ("Work", f"{both(format_count, 'macs')} multiply-accumulates"),
        ("Memory", memory if new.fits else f"{memory}: does not fit"),
        ("Batch", both(str, "batch")),
        ("Dtype", both(str, "dtype")),
    ]
    groups = repeated_changes(found)
    caption = f"The {top} largest of {len(groups)} differences" if len(groups) > top else "Differences"
    return Report(
        data=json_of(
            {
                "format_version": FORMAT_VERSION,
                **head,
                **sides,
                **totals,
                **tally,
                "doubts": doubts,
                "kernels": [x.to_dict() for x in found],
            }
        ),
        records=[
            whole | _record(change) | sizes | {"doubts": " ".join(doubts)} for change in ([*found] if found else [None])
        ],
        title=f"{old.model} to {new.model} on {new.device_title} ({new.device})",
        facts=facts,
        sections=[change_section(caption, groups[:top])],
        notes=_assumptions(old, new) if found else ["No kernel differs.", *_assumptions(old, new)],
    )


def _assumptions(old: Estimate, new: Estimate) -> list[str]:
    """One that holds for only one of the models, such as a default size, may be the cause of the difference."""
    shared = [note for note in new.assumptions if note in old.assumptions]
    sides = ("Old", old), ("New", new)
    return shared + [f"{name}: {note}" for name, side in sides for note in side.assumptions if note not in shared]


def _record(change: "Change | None") -> dict[str, object]:
    """With no change there is still one row, for the models' own figures."""
    sides = zip(("old", "new"), change or (None, None), strict=True)
    return {
        "status": change.status if change else "unchanged",
        "delta_us": change.delta_us if change else 0,
        **{f"{side}_{name}": cost and getattr(cost, name) for side, cost in sides for name in _COST_FIELDS},
    }
