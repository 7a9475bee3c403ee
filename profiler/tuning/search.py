"""MetaSchedule's evolutionary search for each task in turn, scored by a cost model and measured by the profiler."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from cdmpp.e2e.programs.program import seeded_programs
from cdmpp.e2e.schedules.metaschedule import sampling
from cdmpp.e2e.schedules.metaschedule.traces import load_workload
from cdmpp.errors import DataError
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.profiler import Candidate, Profiler, streamed
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.workers.process import WorkerError
from cdmpp.profiler.training.featurise import Progress
from cdmpp.zoo.cpus import usable_cores

BATCH = 16  # candidates between two updates of the cost model

# Making a candidate costs a twentieth of measuring it, so MetaSchedule's 512 for each generation would take longest.
_STRATEGY = {"population_size": 48, "init_min_unmeasured": 16, "init_measured_ratio": 0.4, "genetic_num_iters": 3}
_SEEDED = 6  # of the schedules that an estimate picks among, the best few open the search on a CPU
_FAILED_S = 1e10  # MetaSchedule's time for a run that failed
_SEEDS = range(20)  # to try for one valid schedule of a sketch


class TaskSearch:
    def __init__(
        self, runnable: RunnableTask, definition: str, profiler: Profiler, database: Any, cost_model: Any
    ) -> None:
        """The database's own records of the task count as trials, and teach the cost model."""
        assert isinstance(profiler.backend, TvmBackend)
        self.runnable, self._definition, self._profiler, self._cost_model = runnable, definition, profiler, cost_model
        self._database, self._target = database, profiler.backend.target
        self._workload = database.commit_workload(module := load_workload(definition))
        self._arguments = ms.arg_info.ArgInfo.from_entry_func(module, remove_preproc=True)
        self.best_us: float | None = None
        self.first_us: float | None = None
        self.exhausted, self.new, self.failed = False, 0, 0
        self._context: Any = None
        self._bare = sampling.tune_context(module, self._target, None)  # for the cost model, until a search needs more
        records = [record for record in database.get_all_tuning_records() if record.workload.same_as(self._workload)]
        stored = [record.as_measure_candidate() for record in records]
        self._tried = {sampling.trace_text(candidate.sch) for candidate in stored}
        self.trials = len(records)
        seconds = [fmean(map(float, record.run_secs or [_FAILED_S])) for record in records]
        self.learn_from(stored, [time * 1e6 if time < _FAILED_S else None for time in seconds])

    async def advance(self, most: int) -> None:
        """Measure one batch."""
        found = self._seeded() or self._evolved()
        fresh = {text: x for x in found if (text := sampling.trace_text(x.sch)) not in self._tried}
        fresh, runnable = dict(list(fresh.items())[:most]), self.runnable
        self._tried |= fresh.keys()
        await self._profiler.doppler.measure(streamed(Candidate(runnable, self._definition, trace) for trace in fresh))
        await self._profiler.confirm([runnable])
        self.exhausted = not fresh or runnable in self._profiler.skipped
        trials = {trial.schedule: trial for trial in self._profiler.trials(runnable)}
        fresh = {trace: candidate for trace, candidate in fresh.items() if trace in trials}
        times = [trials[trace].latency_us for trace in fresh]
        for candidate, latency in zip(fresh.values(), times, strict=True):
            seconds, target = [latency / 1e6 if latency else _FAILED_S], tvm.target.Target(self._target)
            record = ms.database.TuningRecord(candidate.sch.trace, self._workload, seconds, target, self._arguments)
            self._database.commit_tuning_record(record)
        self.trials += len(times)
        self.new += len(times)
        self.failed += times.count(None)
        self.learn_from(list(fresh.values()), times)

    def learn_from(self, candidates: Sequence[Any], times: Sequence[float | None]) -> None:
        timed = [(latency, candidate) for latency, candidate in zip(times, candidates, strict=True) if latency]
        if not timed:
            return
        self.first_us = self.first_us or timed[0][0]
        self.best_us = min(self.best_us or math.inf, *(latency for latency, _ in timed))
        results = [ms.runner.RunnerResult([latency / 1e6], None) for latency, _ in timed]
        self._cost_model.update(self._bare, [candidate for _, candidate in timed], results)

    def _seeded(self) -> list[Any]:
        if self._tried or not self._profiler.device.is_cpu:
            return []
        try:
            schedules = [
                program.tir() for program in seeded_programs(self.runnable.task, self._profiler.device.sm_count)
            ]
        except DataError:
            return []
        candidates = [ms.MeasureCandidate(schedule, self._arguments) for schedule in schedules]
        rates = self._cost_model.predict(self._bare, candidates)
        return [candidates[i] for i in (-rates).argsort(kind="stable")[:_SEEDED]]

    def _evolved(self) -> list[Any]:
        sketches, postprocs = sampling.design_space(self._definition, self._target)
        if not any(inst.kind.name.startswith("Sample") for sketch in sketches for inst in sketch.insts):
            schedules = (sampling.applied(self._definition, sketch, postprocs, 0) for sketch in sketches)
            return [ms.MeasureCandidate(schedule, self._arguments) for schedule in schedules if schedule is not None]
        if self._context is None:
            self._context = self._start(sketches)
        found = list(self._context.generate_measure_candidates() or ())
        self._context.notify_runner_results(found, [ms.runner.RunnerResult(None, "")] * len(found))
        return found

    def _start(self, sketches: Sequence[s_tir.Trace]) -> Any:
        strategy, module = ms.search_strategy.EvolutionarySearch(**_STRATEGY), load_workload(self._definition)
        generator = sampling.space_generator(self._target)
        context = sampling.tune_context(module, self._target, generator, strategy, len(usable_cores()))
        drawn = ((sampling.applied(self._definition, sketch, (), seed) for seed in _SEEDS) for sketch in sketches)
        spaces = [space for draws in drawn if (space := next(filter(None, draws), None))]
        context.pre_tuning(2**30, BATCH, spaces, self._database, self._cost_model)
        return context


async def tune(
    runnables: Sequence[RunnableTask],
    profiler: Profiler,
    database: Any,
    cost_model: Any,
    trials: int,
    progress: Progress,
) -> list[TaskSearch]:
    """Each task gets a batch in turn, so a run that is stopped has improved them all."""
    searches = []
    for runnable in runnables:
        try:
            definition = await profiler.prepare(profiler.backend.define, runnable.task, runnable.inputs)
            await profiler.prepare(profiler.backend.draw, definition, 0)  # If the task crashes TVM, then not here.
        except WorkerError as error:
            profiler.skipped[runnable] = str(error)
        else:
            searches.append(TaskSearch(runnable, definition, profiler, database, cost_model))
    while open_ones := [search for search in searches if search.trials < trials and not search.exhausted]:
        for search in open_ones:
            done = sum(trials if x.exhausted else min(x.trials, trials) for x in searches)
            progress("Tuning", done, trials * len(searches))
            await search.advance(min(BATCH, trials - search.trials))
    progress("Tuning", trials * len(searches), trials * len(searches))
    return searches
