"""Fill a store with trials of tasks: sample what it lacks, have DOPpler time it, and confirm each task's best."""

import asyncio
import itertools
import json
import math
import shutil
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, Failure, TimingJob
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.doppler import Doppler, Result
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.timing import RunTiming
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.measuring.workers.process import WorkerError
from cdmpp.profiler.store import Store, Trial, digest
from cdmpp.zoo.catalogue import Device

T = TypeVar("T")

_REPEATS_TO_END = 32  # draws in a row that bring no new schedule, after which a design space counts as exhausted
_REJECTIONS_TO_END = 1000
# The fastest of a task's trials are timed again at length: this share, at least so many, within this of the best.
_FINALISTS, _LEAST_FINALISTS, _FINALIST_MARGIN = 0.01, 3, 1.1
_PREPARING_TIMEOUTS = 10  # how many of a candidate's timeouts a task's design space or reference may take
_LEAST_SCRATCH_BYTES = 2**23


@dataclass(frozen=True)
class ProfileOptions:
    trials: int
    parallel: int | None  # None adapts
    timeout_s: float
    retry: bool = False


class Candidate(NamedTuple):
    runnable: RunnableTask
    definition: str
    schedule: str


class Profiler:
    def __init__(
        self,
        backend: Backend,
        builders: Builders,
        device: Device,
        store: Store,
        options: ProfileOptions,
        progress: Callable[[str, int, int], None],
    ) -> None:
        self.doppler = Doppler(self._build, self._record, len(builders), options.parallel)
        self.measured: set[int] = set()  # the ids of the trials that this run made
        self.skipped: dict[RunnableTask, str] = {}  # why a task has no schedule, or no reference
        self.backend, self.device = backend, device
        self._builders, self._store, self._options, self._progress = builders, store, options, progress
        self._finalist_count = max(_LEAST_FINALISTS, math.ceil(_FINALISTS * options.trials))
        self._checks: dict[RunnableTask, asyncio.Task[Check]] = {}
        # The jobs of each task's fastest schedules, so that confirming them needs no second build.
        self._fastest: dict[RunnableTask, dict[str, tuple[float, TimingJob]]] = defaultdict(dict)
        self._unrecorded: set[int] = set()  # the ids of failures that were not stored
        self._stage, self._done, self._expected = "Measuring", self.measured, 0

    def trials(self, runnable: RunnableTask) -> list[Trial]:
        return list(self._store.trials(self._series(runnable)))

    def has_work(self, runnables: Sequence[RunnableTask]) -> bool:
        return any(self._lacking(runnable) or self._finalists(runnable) for runnable in runnables)

    async def profile(self, runnables: Sequence[RunnableTask]) -> None:
        self._expected = sum(map(self._lacking, runnables))
        self._show_progress()
        await self.doppler.measure(self.candidates(runnables))
        await self.confirm(runnables)

    async def confirm(self, runnables: Sequence[RunnableTask]) -> None:
        """A confirmed time may be longer than the first, which leaves another candidate in the lead to confirm."""
        self._stage, self._done, self._expected = "Confirming the best", set(), 0
        while finalists := [candidate for runnable in runnables for candidate in self._finalists(runnable)]:
            self._expected += len(finalists)
            self._show_progress()
            await self.doppler.measure(streamed(finalists), confirm=True)

    async def candidates(self, runnables: Iterable[RunnableTask]) -> AsyncIterator[Candidate]:
        for runnable in runnables:
            stored, lacking = self.trials(runnable), self._lacking(runnable)
            for trial in stored:
                if self._options.retry and trial.status != "ok":
                    lacking -= 1
                    yield Candidate(runnable, trial.workload, trial.schedule)
            if not lacking:
                continue
            try:
                definition = await self.prepare(self.backend.define, runnable.task, runnable.inputs)
                async for schedule in self._draws(definition, {trial.schedule for trial in stored}, lacking):
                    if runnable in self.skipped:
                        break
                    lacking -= 1
                    # Another run on this store may have got here first.
                    if self._store.has_trial(self._id(runnable, schedule)):
                        self._expected -= 1
                    else:
                        yield Candidate(runnable, definition, schedule)
            except WorkerError as error:
                _require_scratch()
                self.skipped[runnable] = str(error)
            self._expected -= lacking
            self._show_progress()

    async def _draws(self, definition: str, stored: set[str], wanted: int) -> AsyncIterator[str]:
        """New schedules, in an order that is the same in every run."""
        seeds, seen, repeats, rejections = itertools.count(), set(), 0, 0
        while wanted:
            batch = itertools.islice(seeds, min(wanted, 2 * len(self._builders)))
            draws = [self.prepare(self.backend.draw, definition, seed) for seed in batch]
            for schedule in await asyncio.gather(*draws, return_exceptions=True):
                if isinstance(schedule, BaseException):
                    raise schedule
                if schedule is None:
                    rejections += 1
                elif schedule in seen:
                    repeats, rejections = repeats + 1, 0
                else:
                    repeats = rejections = 0
                    seen.add(schedule)
                    if schedule not in stored:
                        wanted -= 1
                        yield schedule
                if repeats >= _REPEATS_TO_END or rejections >= _REJECTIONS_TO_END:
                    return

    def _lacking(self, runnable: RunnableTask) -> int:
        stored = self.trials(runnable)
        to_retry = sum(trial.status != "ok" for trial in stored) if self._options.retry else 0
        return max(0, self._options.trials - len(stored)) + to_retry

    def _finalists(self, runnable: RunnableTask) -> list[Candidate]:
        timed = sorted((trial.latency_us, trial.id, trial) for trial in self.trials(runnable) if trial.latency_us)
        done = self._unrecorded | {trial.id for *_, trial in timed if trial.confirmed}
        if len(timed) < 2 or timed[0][2].id in done:
            return []
        close = [
            trial for latency, _, trial in timed[: self._finalist_count] if latency <= _FINALIST_MARGIN * timed[0][0]
        ]
        return [Candidate(runnable, trial.workload, trial.schedule) for trial in close if trial.id not in done]

    async def _build(self, candidate: Candidate) -> TimingJob | Failure:
        runnable, definition, schedule = candidate
        if kept := self._fastest[runnable].get(schedule):
            return kept[1]
        if runnable not in self._checks:
            check = self.prepare(self.backend.check, runnable.task, definition, runnable.inputs)
            self._checks[runnable] = asyncio.create_task(check)
        try:
            binary = await self._builders.call(
                self.backend.build, definition, schedule, timeout_s=self._options.timeout_s
            )
        except WorkerError as error:
            return Failure("build", f"it does not build: {error}")
        try:
            return TimingJob(binary, await self._checks[runnable])
        except WorkerError as error:
            self.skipped[runnable] = f"it has no reference to check its outputs against: {error}"
            return Failure("build", self.skipped[runnable])

    async def prepare(self, function: Callable[..., T], *arguments: object) -> T:
        return await self._builders.call(function, *arguments, timeout_s=_PREPARING_TIMEOUTS * self._options.timeout_s)

    def _record(self, results: Sequence[Result[Candidate]]) -> None:
        results = list(filter(self._is_to_be_stored, results))
        trials = list(map(self._trial, results))
        self._store.add_trials(trials, replace=True)
        for result, trial in zip(results, trials, strict=True):
            if result.job and trial.latency_us:
                fastest = self._fastest[result.candidate.runnable]
                fastest[trial.schedule] = trial.latency_us, result.job
                if len(fastest) > self._finalist_count:
                    del fastest[max(fastest, key=lambda schedule: fastest[schedule][0])]
        self._done.update(trial.id for trial in trials)
        self._show_progress()

    def _is_to_be_stored(self, result: Result[Candidate]) -> bool:
        """A failure is stored only if it is the candidate's own. Only wrong outputs replace a stored time."""
        if not isinstance(result.outcome, Failure) or result.outcome.status == "wrong":
            return True
        _require_scratch()
        runnable, _, schedule = result.candidate
        key = self._id(runnable, schedule)
        if runnable not in self.skipped and not self._store.has_trial(key, timed=True):
            return True
        if key not in self._done:
            self._expected -= 1
        self._unrecorded.add(key)
        return False

    def _trial(self, result: Result[Candidate]) -> Trial:
        (runnable, definition, schedule), outcome, setup = result.candidate, result.outcome, self.backend.setup
        timing = outcome if isinstance(outcome, RunTiming) else None
        status, error = outcome if isinstance(outcome, Failure) else ("ok", "")
        return Trial(
            id=self._id(runnable, schedule),
            series=self._series(runnable),
            device=self.device,
            host=json.dumps((result.host or self.backend.host)._asdict()),
            workload=definition,
            schedule=schedule,
            repeats_us=timing.repeats_us if timing else (),
            runtime=setup.runtime,
            provider=setup.provider,
            threads=setup.threads,
            tf32=setup.runs_tf32(runnable.task.kind),
            task=runnable.task.key,
            description=runnable.description,
            status=status,
            error=error,
            latency_us=timing.latency_us if timing else None,
            degree=result.degree,
            contention=result.contention,
            confirmed=result.confirmed,
            measured_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )

    def _series(self, runnable: RunnableTask) -> int:
        return runnable.series(self.backend.setup, self.backend.host)

    def _id(self, runnable: RunnableTask, schedule: str) -> int:
        return digest(f"{self._series(runnable)} {schedule}")

    def _show_progress(self) -> None:
        if self._expected:
            self._progress(self._stage, len(self._done), self._expected)


def _require_scratch() -> None:
    """LLVM aborts when it cannot write a file, which looks like the fault of a candidate."""
    if shutil.disk_usage(folder := tempfile.gettempdir()).free < _LEAST_SCRATCH_BYTES:
        raise DeviceError(f"The disk of {folder} is full, and programs are built there. Make room, or set TMPDIR.")


async def streamed(items: Iterable[T]) -> AsyncIterator[T]:
    for item in items:
        yield item
