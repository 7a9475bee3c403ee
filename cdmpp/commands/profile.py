"""`cdmpp profile`."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands import running
from cdmpp.commands.common import format_option, growing_store_option, progress_bars, warn, without_torch
from cdmpp.errors import DataError, ModelError, counted, some_of
from cdmpp.output.quantities import format_duration, format_number
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.measuring.profiler import Profiler
    from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
    from cdmpp.profiler.store import Trial

_TRIALS = 16
_COLUMNS = (Column("Task", wraps=True), Column("Trials", True), Column("Failed", True), Column("Best us", True))


def _parse_parallel(ctx: click.Context, param: click.Parameter, text: str) -> int | None:
    if text.strip().lower() == "auto":
        return None
    if not (text.strip().isdecimal() and len(text) < 10 and int(text) > 0):
        raise click.BadParameter(f"'{text}' is neither auto nor a whole number above zero.")
    return int(text)


@click.command(short_help="Time a model's tasks on real hardware, into a store.")
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@growing_store_option
@click.option(
    "--trials", type=click.IntRange(1, 10**6), metavar="N", help=f"Schedules for each task.  [default: {_TRIALS}]"
)
@click.option(
    "--parallel", default="auto", callback=_parse_parallel, metavar="auto|N", help="Candidates to time at once."
)
@running.run_options("tvm", "1")
@running.gpu_option
@running.farm_options
@running.timeout_option
@click.option("--retry", is_flag=True, help="Try again the candidates that the store has as failed.")
@click.option("--strict", is_flag=True, help="Fail if a task has to be left out.")
@format_option
def profile(models: tuple[str, ...], store: Path, format_name: str, **flags: Any) -> None:
    """Sample schedules for each task of the models, build them, check and time them, and store the results.

    Each result is stored as it comes. The same command goes on where it was stopped.
    """
    running.require_posix()
    from cdmpp.e2e.loading.sizes import Sizes
    from cdmpp.profiler.measuring.models import read_models, runnable_tasks
    from cdmpp.profiler.measuring.profiler import ProfileOptions
    from cdmpp.profiler.measuring.session import Session, host_of
    from cdmpp.profiler.store import open_store

    device = find_device(flags["device"]) if flags["device"] else None
    flags = running.as_calibrated(flags, device, flags["runtime"] if running.is_given("runtime") else None)
    setup = running.setup_of(flags["runtime"], flags["provider"], flags["threads"] or 1, flags["dtype"])
    farm, backend_type = running.farm_of(flags), find_backend(setup.runtime)
    if not backend_type.has_schedules and (flags["trials"] or 1) > 1:
        warn(f"{backend_type.title} chooses its own kernels, so each task has one trial, whatever --trials says.")
    trials = (flags["trials"] or _TRIALS) if backend_type.has_schedules else 1
    options = ProfileOptions(trials, flags["parallel"], flags["timeout"], flags["retry"])
    with without_torch():
        read = read_models(models, Sizes(flags["batch"], flags["dims"], flags["shapes"]), flags["dtype"], setup)
    may_block = setup.provider in backend_type.blocking_providers
    block = backend_type(setup, running.run(host_of(setup, farm, warn))).channel_block if may_block else 0
    runnables, unknown = running.lowerable(runnable_tasks(read, setup.runtime, block), flags["strict"])

    start = time.monotonic()
    with open_store(store, create=True) as opened:
        with progress_bars() as progress:
            session = Session(setup, options, opened, progress, warn, device, farm)
            profiler = running.run(session.profile(runnables))
        stored = {runnable: profiler.trials(runnable) for runnable in runnables}
        records = len(opened)
    skipped = unknown | profiler.skipped
    problems = [*_failures(stored), *(f"{x.description} is left out: {reason}." for x, reason in skipped.items())]
    if not any(trial.latency_us for trials in stored.values() for trial in trials):
        raise DataError(f"Nothing could be measured. {problems[0]}")
    if flags["strict"] and skipped:
        raise ModelError(f"{problems[-1]} --strict leaves no task out.")
    notes = list(dict.fromkeys(note for model in read for note in model.assumptions))
    show(_report(store, records, profiler, stored, skipped, time.monotonic() - start, notes), format_name)
    for message in (*(text for model in read for _, text in model.warnings), *problems):
        warn(message)
    if quantised := [model.label for model in read if model.quantised]:
        warn(f"The quantised tasks of {some_of(quantised, 3)} are timed in floating point, and stored as such.")


def _failures(stored: dict["RunnableTask", list["Trial"]]) -> list[str]:
    failed = [trial for trials in stored.values() for trial in trials if trial.status != "ok"]
    first = {trial.status: trial for trial in reversed(failed)}
    return [
        f"{count:,} failed as '{status}', such as one of {first[status].description}: {first[status].error}."
        for status, count in Counter(trial.status for trial in failed).most_common()
    ]


def _report(
    store: Path,
    records: int,
    profiler: "Profiler",
    stored: dict["RunnableTask", list["Trial"]],
    skipped: dict["RunnableTask", str],
    seconds: float,
    notes: list[str],
) -> Report:
    tasks: list[dict[str, Any]] = [
        {
            "task": runnable.task.key,
            "description": runnable.description,
            "trials": len(trials),
            "failed": sum(trial.status != "ok" for trial in trials),
            "best_us": min((trial.latency_us for trial in trials if trial.latency_us), default=None),
        }
        for runnable, trials in stored.items()
        if trials
    ]
    every = [trial for trials in stored.values() for trial in trials]
    new, setup, host = len(profiler.measured), profiler.backend.setup, profiler.backend.host
    counts = {"measured": new, "already_stored": len(every) - new, "failed": sum(task["failed"] for task in tasks)}
    degree = max((trial.degree for trial in every if trial.id in profiler.measured), default=0)
    facts = [
        ("Trials", f"{new:,} new, {counts['already_stored']:,} already stored; {counts['failed']:,} of all failed"),
        *([("Parallel", f"up to {degree} at once")] if new else []),
        *running.setup_facts(setup, host),
        ("Device", profiler.device.name),
    ]
    rows = [
        [x["description"], f"{x['trials']:,}", f"{x['failed']:,}", format_number(x["best_us"]) if x["best_us"] else "-"]
        for x in tasks
    ]
    return Report(
        data={
            "format_version": FORMAT_VERSION,
            "store": str(store),
            "records": records,
            "device": profiler.device.name,
            **running.setup_fields(setup, host),
            **counts,
            "seconds": round(seconds, 3),
            "tasks": tasks,
            "skipped": [{"description": runnable.description, "reason": why} for runnable, why in skipped.items()],
        },
        records=tasks,
        title=f"Profiled {counted(len(tasks), 'task')} in {format_duration(seconds)}, into {store}",
        facts=facts,
        sections=[Section("", _COLUMNS, rows)],
        notes=notes,
    )
