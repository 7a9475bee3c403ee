"""Choose the schedule that each task of a whole model runs, under a back end that has schedules."""

from pathlib import Path

from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.programs.program import Scheduled, Seeded, definition_of
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.errors import ModelError, some_of
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.runnable_tasks import runnable_task
from cdmpp.profiler.store import Store
from cdmpp.zoo.catalogue import Device


def model_schedules(
    model: RunnableModel, setup: Setup, host: Host, store: Store | None, database: str | None, picker: Device | None
) -> tuple[dict[str, str], str | None]:
    """The schedules by the tasks' keys, and a warning if some are not tuned.

    Each is the database's fastest, else the store's, else the one that an estimate on `picker`, a CPU, scores.
    """
    from cdmpp.e2e.schedules.metaschedule.sampling import trace_text

    tasks = {task.key: task for task in find_runtime(setup.runtime).fuse(model.graph) if task.kind != "view"}
    if unknown := [op for task in tasks.values() if task.kind == "opaque" for op in task.ops]:
        raise ModelError(
            f"{model.label} does not run under {setup.runtime}: cdmpp cannot lower {some_of(sorted(set(unknown)), 3)}."
        )
    records = Database(Path(database), for_cpu=not host.gpu) if database else None
    traces = {}
    for key, task in tasks.items():
        trials = store.trials(runnable_task(task, {}).series(setup, host)) if store else ()
        if records and (record := records.exact(definition_of(task))):
            traces[key] = record.trace
        elif timed := [(trial.latency_us, trial.schedule) for trial in trials if trial.latency_us]:
            traces[key] = min(timed)[1]
    untuned = [task for key, task in tasks.items() if key not in traces]
    if picker:
        pricer = choose_estimator(picker, setup.runtime).pricer(picker)
        for task in untuned:
            for pick in pricer.score([(task, describe.workload(task, "fp32"))], picker)[0]:
                traces[task.key] = (
                    trace_text(pick.program.tir()) if isinstance(pick.program, Scheduled | Seeded) else ""
                )
    what = "the predictor's pick among seeded schedules" if picker else "a random schedule"
    warning = (
        f"{len(untuned)} of {len(tasks)} tasks run {what}, which may be several times slower than a tuned one."
        f" Run `cdmpp tune --threads {setup.threads}` on this machine, and give its --database."
    )
    return traces, warning if untuned else None
