"""DOPpler's loop: build ahead, time in waves on every bench, and time a sample alone to see what company costs."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import Generic, TypeVar

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring import controller
from cdmpp.profiler.measuring.backends.backend import Failure, RunOutcome, TimingJob
from cdmpp.profiler.measuring.bench import Bench, BenchLostError, outcomes_of
from cdmpp.profiler.measuring.host import Host
from cdmpp.profiler.measuring.timing import CAREFUL, QUICK, Budget, RunTiming

C = TypeVar("C")  # a candidate, which only its owner looks into

_AHEAD_PER_BUILDER, _WAVES_AHEAD = 4, 2
_MOST_LOST_BENCHES = 3  # before the candidate that each was running counts as the cause


@dataclass(eq=False)
class Result(Generic[C]):
    candidate: C
    job: TimingJob | None = None
    outcome: RunOutcome | None = None
    host: Host | None = None  # None if it never reached one
    degree: int = 1  # how many ran at once when the outcome was found
    contention: float | None = None  # of its round, once that has been judged
    confirmed: bool = False  # timed alone and at length
    lost_benches: int = 0


class Doppler(Generic[C]):
    """Run `serve` for each bench, and then call `measure` any number of times.

    `record` gets each result as soon as it exists, and again whenever it changes.
    """

    def __init__(
        self,
        build: Callable[[C], Awaitable[TimingJob | Failure]],
        record: Callable[[Sequence[Result[C]]], None],
        builders: int,
        parallel: int | None = None,
    ) -> None:
        self._build, self._record, self._builders, self._parallel = build, record, builders, parallel
        self._ready: deque[Result[C]] = deque()
        self._degrees: dict[Bench, controller.Degree] = {}
        self._building = self._in_rounds = 0
        self._feeding = self._confirming = False
        self._changed = asyncio.Event()
        self._random = Random(0)

    async def measure(self, candidates: AsyncIterable[C], *, confirm: bool = False) -> None:
        """With `confirm`, each runs alone and at length."""
        self._feeding, self._confirming = True, confirm
        async with asyncio.TaskGroup() as builds:
            async for candidate in candidates:
                await self._until(lambda: self._building + len(self._ready) < self._ahead)
                self._building += 1
                builds.create_task(self._prepare(candidate))
        self._feeding = False
        self._changed.set()
        await self._until(lambda: not self._ready and not self._in_rounds)

    async def serve(self, bench: Bench) -> None:
        """It ends only with a BenchLostError or a DeviceError, or when it is cancelled."""
        most = min(bench.capacity, self._parallel or bench.capacity)
        degree = self._degrees[bench] = controller.Degree(most, fixed=self._parallel is not None)
        try:
            while True:
                await self._until(lambda: bool(self._ready))
                self._in_rounds += 1
                try:
                    await (self._confirm(bench) if self._confirming else self._round(bench, degree))
                finally:
                    self._in_rounds -= 1
                    self._changed.set()
        finally:
            del self._degrees[bench]

    @property
    def _ahead(self) -> int:
        """How many candidates to build ahead: enough to keep the builders busy, and to fill the next waves."""
        return _AHEAD_PER_BUILDER * self._builders + _WAVES_AHEAD * sum(x.value for x in self._degrees.values())

    async def _prepare(self, candidate: C) -> None:
        built = await self._build(candidate)
        if isinstance(built, Failure):
            self._record([Result(candidate, outcome=built)])
        else:
            self._ready.append(Result(candidate, built))
        self._building -= 1
        self._changed.set()

    async def _confirm(self, bench: Bench) -> None:
        await self._wave(bench, await self._take(1), CAREFUL)

    async def _round(self, bench: Bench, degree: controller.Degree) -> None:
        count, failures, together = 0, 0, list[Result[C]]()
        while count < degree.round_size and (wave := await self._take(degree.value)):
            await self._wave(bench, wave, QUICK)
            count += len(wave)
            together += [result for result in wave if result.degree > 1]
            failures += sum(result.degree < len(wave) and isinstance(result.outcome, RunTiming) for result in wave)
        if together or failures or degree.value == 1:
            degree.update(await self._judge(bench, together), failures)

    async def _wave(self, bench: Bench, wave: list[Result[C]], budget: Budget) -> None:
        """What fails in company gets a second chance alone."""

        def report(place: int, outcome: RunOutcome) -> None:
            if isinstance(outcome, RunTiming) or len(wave) == 1:
                self._settle(wave[place], outcome, bench, len(wave))

        try:
            await bench.time([result.job for result in wave if result.job], budget, report)
            for result in wave:
                if result.outcome is None:
                    self._settle(result, await _alone(bench, result, budget), bench, 1)
        except (BenchLostError, DeviceError) as error:
            for result in wave:
                if isinstance(error, BenchLostError):
                    result.lost_benches += 1
                if result.outcome is None and result.lost_benches < _MOST_LOST_BENCHES:
                    (self._ready.appendleft if result.lost_benches else self._ready.append)(result)
                elif result.outcome is None:
                    self._settle(result, Failure("crash", f"every device that ran it was lost: {error}"), bench, 1)
            raise

    async def _judge(self, bench: Bench, together: list[Result[C]]) -> float:
        """No time is corrected by a formula. If company cost too much, the whole round runs again alone."""
        timings = [result.outcome for result in together if isinstance(result.outcome, RunTiming)]
        sample, alone = controller.to_time_again(timings, self._random), {}
        for index in sample:
            if timing := await self._again(bench, together[index]):
                alone[together[index]] = timings[index], timing
        contention = controller.contention(list(alone.values()))
        if contention > controller.MOST_CONTENTION:
            contention = min(contention, await self._reproduced(bench, together, alone))
        for result in together:
            result.contention = contention
        self._record(together)
        if contention > controller.MOST_CONTENTION:
            for index in sorted(set(range(len(together))) - set(sample)):
                await self._again(bench, together[index])
        return contention

    async def _reproduced(
        self, bench: Bench, together: list[Result[C]], sample: dict[Result[C], tuple[RunTiming, RunTiming]]
    ) -> float:
        """The sample's contention in new waves. What its own company caused comes back, and a stranger's does not."""
        degree, pairs = self._degrees[bench].value, []
        queue = [*sample, *(result for result in together if result not in sample)]
        for start in range(0, len(sample), degree):
            wave = (queue * degree)[start : start + degree]
            outcomes = await outcomes_of(bench, [result.job for result in wave if result.job], QUICK)
            for place, result in enumerate(wave[: len(sample) - start]):
                first, alone = sample[result]
                pairs.append((again if isinstance(again := outcomes[place], RunTiming) else first, alone))
        return controller.contention(pairs)

    async def _again(self, bench: Bench, result: Result[C]) -> RunTiming | None:
        """A disturbance only ever adds time, so the smaller of the two stays."""
        alone, earlier = await _alone(bench, result, QUICK), result.outcome
        if isinstance(alone, Failure) or (isinstance(earlier, RunTiming) and alone.latency_us < earlier.latency_us):
            self._settle(result, alone, bench, 1)
        return alone if isinstance(alone, RunTiming) else None

    def _settle(self, result: Result[C], outcome: RunOutcome, bench: Bench, degree: int) -> None:
        result.outcome, result.host, result.degree, result.confirmed = outcome, bench.host, degree, self._confirming
        self._record([result])

    async def _take(self, count: int) -> list[Result[C]]:
        """The next wave, which is short if no more are coming. A candidate that may have killed a bench runs alone."""
        await self._until(lambda: len(self._ready) >= count or not self._feeding)
        self._changed.set()
        suspect = bool(self._ready and self._ready[0].lost_benches)  # They are all at the front.
        return [self._ready.popleft() for _ in range(1 if suspect else min(count, len(self._ready)))]

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


async def _alone(bench: Bench, result: Result[C], budget: Budget) -> RunOutcome:
    return (await outcomes_of(bench, [result.job] if result.job else [], budget))[0]
