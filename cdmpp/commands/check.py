"""`cdmpp check`."""

import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from cdmpp.commands import kinds
from cdmpp.commands.common import (
    devices_option,
    format_option,
    number_option,
    setting_options,
    sweep_options,
    warn,
    warn_once,
    without_torch,
)
from cdmpp.commands.completion import complete_model
from cdmpp.commands.outputs import Output, check_outputs
from cdmpp.errors import some_of
from cdmpp.files.text import plain
from cdmpp.files.writing import write_text
from cdmpp.gate.limits import budget_of, tolerance_of
from cdmpp.output.render import markdown, show
from cdmpp.result import first_of_each_code

_EXIT_CODES = {"failed": 1, "stale": 4}
_OUTPUTS = ("--markdown", "--junit", "--benchmark-json", "--format")
_TYPED = "cdmpp.check.arguments"


class _Check(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """What was typed, less the outputs, makes the command that refreshes a stale baseline."""
        pairs = zip(["", *args], args, strict=False)
        ctx.meta[_TYPED] = [
            arg for before, arg in pairs if before not in _OUTPUTS and arg.split("=")[0] not in _OUTPUTS
        ]
        return super().parse_args(ctx, args)


@click.command(cls=_Check, short_help="Fail if a model has become slower.")
@click.argument("models", nargs=-1, metavar="[MODEL]...", shell_complete=complete_model)
@devices_option("The devices to check on.  [default: the config's]")
@click.option(
    "--baseline", type=Output(kinds.BASELINE), metavar="FILE", help="Compare with this file.  [default: the config's]"
)
@click.option("--update", is_flag=True, help="Write these cases into the baseline.")
@click.option("--accept-changes", is_flag=True, help="With --update: in a stale baseline, take changed models too.")
@click.option("--prune", is_flag=True, help="With --update: drop its other cases.")
@click.option(
    "--against", metavar="OLD", shell_complete=complete_model, help="Compare with a model, a folder, or git:REV."
)
@number_option("--tolerance", tolerance_of, "N%", "How much slower is allowed.  [default: 5%]")
@number_option("--budget-ms", budget_of, "MS", "The highest latency that is allowed.")
@click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="[default: the nearest cdmpp.toml or pyproject.toml]",
)
@sweep_options
@setting_options
@click.option(
    "--markdown",
    "markdown_file",
    type=Output(kinds.MARKDOWN),
    metavar="FILE",
    help="Also write Markdown for a pull request.",
)
@click.option("--junit", "junit_file", type=Output(kinds.JUNIT), metavar="FILE", help="Also write JUnit XML.")
@click.option(
    "--benchmark-json",
    "benchmark_file",
    type=Output(kinds.BENCHMARK),
    metavar="FILE",
    help="Also write for github-action-benchmark.",
)
@format_option
@click.pass_context
def check(ctx: click.Context, /, models: tuple[str, ...], **options: Any) -> None:
    """Compare each MODEL's estimate with a baseline or an old model, and with a budget.

    Without a MODEL, the cases come from cdmpp.toml, or from [tool.cdmpp] in pyproject.toml. The exit code is 1 if a
    case fails, and 4 if the baseline is from another version of the estimator.
    """
    from cdmpp.gate.check import Checker
    from cdmpp.gate.config import find_config
    from cdmpp.gate.outputs import benchmark_json, check_report, junit, status_of

    files = {f"--{name}": options.pop(f"{name.split('-')[0]}_file") for name in ("markdown", "junit", "benchmark-json")}
    format_name, config = options.pop("format_name"), find_config(options.pop("config"))
    how = {name: options.pop(name) for name in ("baseline", "against", "update", "accept_changes", "prune")}
    checker = Checker.of(models, options, config, **how)
    inputs = [*(gate.model for gate in checker.gates), checker.against, config.path]
    check_outputs({"--baseline": checker.baseline, **files}, inputs)
    with without_torch():
        verdicts, notes, unchecked = checker.run()
    if unchecked and not models and not options["devices"]:
        names = some_of([f"({name})" for name in unchecked], 2)
        warn(f"The baseline has cases that the config lacks: {names}. --update --prune drops them.")
    advice = (
        f"The baseline {checker.baseline} is stale: it has another estimator_id, so cdmpp, its predictor or the"
        " device's spec has changed, and its times do not compare. Refresh the cases whose models have not changed,"
        f" with: {shlex.join(['cdmpp', 'check', '--update', *ctx.meta[_TYPED]])}"
    )
    status, report = status_of(verdicts), check_report(verdicts, notes)
    # Markdown is read without stderr.
    notices = [(verdict.gate.model, notice) for verdict in verdicts for notice in verdict.warnings]
    warnings = [f"Warning: {model}: {message}" for model, message in first_of_each_code(notices)]
    advised = replace(report, notes=[*notes, *warnings, *([advice] if status == "stale" else [])])
    for path, text in zip(
        files.values(), (markdown(advised), junit(verdicts, advice), benchmark_json(verdicts)), strict=True
    ):
        if path:
            write_text(path, text)
    show(advised if format_name == "markdown" else report, format_name)
    warn_once(notices)
    if status == "stale":
        click.echo(f"Error: {plain(advice)}", err=True)
    ctx.exit(_EXIT_CODES.get(status, 0))
