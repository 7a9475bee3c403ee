"""`cdmpp rank`."""

from pathlib import Path
from typing import Any

import click

from cdmpp.commands.common import (
    devices_option,
    format_option,
    gpu_counts_option,
    number_option,
    progress_bars,
    report_option,
    setting_options_but,
    sweep_options,
    warn,
    warn_once,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.files.writing import write_text
from cdmpp.gate.limits import budget_of, rate_of
from cdmpp.output.render import show
from cdmpp.ranking.order import SORTS
from cdmpp.ranking.tables import rank_report
from cdmpp.ranking.targets import HOLD_AT

_STUDIES = 16  # rows whose kernels a report shows
_WORTH_A_BAR = 10  # models


def _items_of(ctx: click.Context, param: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"'{text}' is not a list of whole numbers, such as 1,20.") from None


@click.command(short_help="Rank devices for models.")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...", shell_complete=complete_model)
@devices_option("Names, spec files, or `all`.  [default: current, distinct parts]")
@sweep_options
@number_option("--max-batch-under-ms", budget_of, "MS", "Give each row the largest batch that is this quick.")
@number_option("--max-ttft-ms", budget_of, "MS", "Find the cheapest GPUs and batch whose first token is this quick.")
@number_option("--max-tpot-ms", budget_of, "MS", "The same for each further token.")
@number_option(
    "--requests-per-s", rate_of, "R", "Find the replicas for this load. Targets then hold for 95% of requests."
)
@click.option("--largest-batch", is_flag=True, help="Give each row the largest batch that fits in memory.")
@click.option(
    "--hold-at",
    type=click.Choice(HOLD_AT, case_sensitive=False),
    help="The part of the 80% range that must meet the targets.  [default: middle]",
)
@click.option("--pipeline", is_flag=True, help="A request goes through all the models in turn, on one device.")
@click.option(
    "--items-per-request",
    callback=_items_of,
    metavar="N,N...",
    help="For each model, the items of its batch that one request makes.  [default: 1]",
)
@click.option("--prices", type=click.Path(dir_okay=False), metavar="FILE", help="A CSV of device and price per hour.")
@click.option(
    "--sort",
    type=click.Choice(SORTS, case_sensitive=False),
    help="[default: latency; throughput under a target; cost for a load or tokens with --prices]",
)
@gpu_counts_option
@setting_options_but("dtype", "gpus")
@click.option("--jobs", type=click.IntRange(1), default=1, metavar="N", help="Processes to share the models among.")
@report_option
@format_option
def rank(models: tuple[str, ...], devices: list[str], report: Path | None, format_name: str, **options: Any) -> None:
    """Estimate each MODEL on each device, fastest first.

    MODEL is what `cdmpp estimate` takes, or a folder of models. A case that cannot run gets a reason in its row.
    A language model gets the fewest GPUs that it fits, or under a target for its tokens the cheapest GPUs and batch.
    With --requests-per-s, each row is the smallest fleet of that device that carries the load.
    """
    from cdmpp.ranking.survey import survey

    with without_torch(), progress_bars() as update:

        def progress(done: int, total: int) -> None:
            if total >= _WORTH_A_BAR:
                update("Ranking", done, total)

        studies = _STUDIES if report else 0
        ranking, kept = survey(list(models), devices or None, studies=studies, progress=progress, **options)
    page = rank_report(ranking)
    if report:
        from cdmpp.reports.pages import rank_page

        write_text(report, rank_page(ranking, kept, page))
    show(page, format_name)
    for notice in ranking.warnings:
        warn(notice.message)
    warn_once((row.model, notice) for row in ranking for notice in row.warnings if notice.code != "does-not-fit")
