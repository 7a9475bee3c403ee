"""`cdmpp advise`."""

from typing import Any

import click

from cdmpp.commands.common import (
    device_option,
    dtype_option,
    format_option,
    setting_options,
    size_options,
    warn,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.output.render import show


@click.command(short_help="Show what would make a model quicker on a device.")
@click.argument("model", shell_complete=complete_model)
@device_option
@size_options
@dtype_option
@setting_options
@format_option
def advise(model: str, format_name: str, **options: Any) -> None:
    """List the changes that would make MODEL quicker on a device, the largest gain first.

    Each is made and estimated by itself: another dtype, runtime, batch or layout, widths that are rounded up, fused
    attention, and smaller copies. The model's quality is not checked.
    """
    from cdmpp import api
    from cdmpp.advising.advice import advice_report

    with without_torch():
        advice = api.advise(model, **options)
    show(advice_report(advice), format_name)
    for notice in advice.warnings:
        warn(notice.message)
