"""`cdmpp tune`."""

import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands import kinds, running
from cdmpp.commands.common import format_option, progress_bars, size_options, warn
from cdmpp.commands.outputs import Output
from cdmpp.commands.training_flags import require_extra
from cdmpp.errors import DataError, Error, ModelError, counted
from cdmpp.output.quantities import format_duration, format_number
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.predictor.settings import METHODS
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
    from cdmpp.profiler.tuning.session import Tuned

_COLUMNS = (Column("Task", wraps=True), *(Column(title, True) for title in ("Uses", "Trials", "First us", "Best us")))


@click.command(short_help="Search for fast TVM schedules, into a database.")
@click.argument("model")
@click.option(
    "--database",
    "folder",
    type=Output(kinds.DATABASE),
    required=True,
    metavar="DIR",
    help="A MetaSchedule database, new or not.",
)
@click.option("--trials", type=click.IntRange(1, 10**6), default=64, metavar="N", help="For each task.  [default: 64]")
@click.option("--threads", type=click.IntRange(1), metavar="N", help="Cores to run on.  [default: all]")
@click.option("--provider", default="cpu", metavar="P", show_default=True, help="cpu or cuda.")
@size_options
@click.option("--dtype", type=click.Choice(DTYPES, case_sensitive=False), help="Convert the model to it.")
@click.option("--device", metavar="D", help="A calibrated device to start from, or what the GPU is.")
@click.option(
    "--method",
    type=click.Choice(METHODS, case_sensitive=False),
    default="moses",
    show_default=True,
    help="How the predictor adapts.",
)
@running.farm_options
@running.timeout_option
@click.option("--strict", is_flag=True, help="Fail if a task has to be left out.")
@format_option
def tune(model: str, folder: Path, format_name: str, **flags: Any) -> None:
    """Run MetaSchedule's search on each task of MODEL, with cdmpp's predictor as its cost model.

    Each batch of results is stored as it comes. The same command goes on where it was stopped.
    """
    running.require_posix()
    require_extra("train", "Tuning")
    from cdmpp.e2e.loading.sizes import Sizes
    from cdmpp.e2e.runtimes import find_runtime
    from cdmpp.profiler.measuring.models import read_models, runnable_tasks
    from cdmpp.profiler.measuring.profiler import ProfileOptions
    from cdmpp.profiler.tuning.session import Tuner

    start, farm = time.monotonic(), running.farm_of(flags)
    device = find_device(flags["device"]) if flags["device"] else None
    setup = running.setup_on_all_cores("tvm", running.as_calibrated(flags, device, "tvm"), farm)
    if device and device.is_cpu and setup.on_nvidia:
        raise Error(
            f"--device {device.name} cannot apply: it is a CPU, and this runs on the provider {setup.provider}."
        )
    (read,) = read_models([model], Sizes(flags["batch"], flags["dims"], flags["shapes"]), flags["dtype"], setup)
    runnables, skipped = running.lowerable(runnable_tasks([read], setup.runtime), flags["strict"])
    with progress_bars() as progress:
        tuner = Tuner(
            setup,
            ProfileOptions(flags["trials"], None, flags["timeout"]),
            flags["method"],
            progress,
            warn,
            device,
            farm,
        )
        tuned = running.run(tuner.run(runnables, folder))
    skipped |= tuned.profiler.skipped
    for failed in (search.runnable for search in tuned.searches if not search.best_us):
        skipped.setdefault(failed, "every candidate failed")
    problems = [f"{runnable.description} is left out: {reason}." for runnable, reason in skipped.items()]
    if not any(search.best_us for search in tuned.searches):
        raise DataError(f"Nothing could be measured. {problems[0]}")
    if flags["strict"] and skipped:
        raise ModelError(f"{problems[0]} --strict leaves no task out.")
    uses = Counter(task.key for task in find_runtime(setup.runtime).fuse(read.graph))
    show(_report(read.label, folder, tuned, uses, skipped, time.monotonic() - start), format_name)
    for message in (*(text for _, text in read.warnings), *problems):
        warn(message)
    if read.quantised:
        warn(f"The quantised tasks of {read.label} are tuned in floating point.")


def _report(
    label: str, folder: Path, tuned: "Tuned", uses: Counter[str], skipped: dict["RunnableTask", str], seconds: float
) -> Report:
    tasks: list[dict[str, Any]] = [
        {"task": x.runnable.task.key, "description": x.runnable.description, "uses": uses[x.runnable.task.key]}
        | {"trials": x.trials, "first_us": round(x.first_us, 4), "best_us": round(x.best_us, 4)}
        for x in tuned.searches
        if x.first_us and x.best_us
    ]
    tasks.sort(key=lambda task: -task["uses"] * task["best_us"])
    first, best = (sum(task["uses"] * task[key] for task in tasks) / 1e3 for key in ("first_us", "best_us"))
    new, failed = sum(x.new for x in tuned.searches), sum(x.failed for x in tuned.searches)
    setup, host = tuned.profiler.backend.setup, tuned.profiler.backend.host
    data = {"format_version": FORMAT_VERSION, "model": label, "database": str(folder), "device": tuned.device.name}
    data |= {**running.setup_fields(setup, host), "measured": new, "failed": failed, "seconds": round(seconds, 3)}
    data |= {"first_ms": round(first, 6), "best_ms": round(best, 6), "tasks": tasks}
    data["skipped"] = [{"description": runnable.description, "reason": why} for runnable, why in skipped.items()]
    facts = [
        ("Kernels", f"{format_number(best)} ms in all, from {format_number(first)} ms with the first schedules"),
        ("Trials", f"{new:,} new, of which {failed:,} failed"),
        *running.setup_facts(setup, host),
        ("Started from", tuned.device.name),
    ]
    rows = [
        [x["description"], str(x["uses"]), f"{x['trials']:,}", *map(format_number, (x["first_us"], x["best_us"]))]
        for x in tasks
    ]
    return Report(
        data=data,
        records=tasks,
        title=f"Tuned {counted(len(tasks), 'task')} in {format_duration(seconds)}, into {folder}",
        facts=facts,
        sections=[Section("", _COLUMNS, rows)],
        notes=[f"Run the whole model with: cdmpp measure MODEL --runtime tvm --database {folder}"],
    )
