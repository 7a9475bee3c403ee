"""`cdmpp diff`."""

from pathlib import Path
from typing import Any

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
from cdmpp.output.render import show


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
    from cdmpp.comparing.diff import compare, diff_report
    from cdmpp.estimating.model import OpenModel, target_of

    with without_torch():
        target = target_of(options["device"], runtime_for(options), options["predictor"])
        found, before, after = compare(
            OpenModel(old), OpenModel(new), target, case_of(options), strict=options["strict"]
        )
    if report:
        from cdmpp.reports.pages import diff_page

        write_text(report, diff_page(before, after, diff_report(found, len(found.kernels))))
    show(diff_report(found, top), format_name)
    warn_once((side.model, notice) for side in (found.old, found.new) for notice in side.warnings)
