"""A device that times a wave of built candidates at once."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Protocol

from cdmpp.profiler.measuring.backends.backend import Backend, Failure, RunOutcome, TimingJob
from cdmpp.profiler.measuring.host import Host
from cdmpp.profiler.measuring.timing import Budget
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.measuring.workers.process import Worker, WorkerError

OnOutcome = Callable[[int, RunOutcome], None]  # takes a job's place in its wave

_GPU_BYTES_FOR_WORKER = 2**31  # Its CUDA context alone takes about a quarter of this.


class BenchLostError(Exception):
    """The device has gone. What it had not reported has to run elsewhere."""


class Bench(Protocol):
    host: Host
    capacity: int  # the most jobs in a wave

    async def time(self, jobs: Sequence[TimingJob], budget: Budget, report: OnOutcome) -> None:
        """A wave of one job has the device to itself. A DeviceError means that the device is unfit for any job."""


async def outcomes_of(bench: Bench, jobs: Sequence[TimingJob], budget: Budget) -> list[RunOutcome]:
    outcomes: dict[int, RunOutcome] = {}
    await bench.time(jobs, budget, outcomes.__setitem__)
    return [outcomes[place] for place in range(len(jobs))]


class LocalBench:
    """A worker for each place in a wave, on cores of its own."""

    def __init__(
        self, backend: Backend, cores: Sequence[int], timeout_s: float, builders: Builders | None = None
    ) -> None:
        self._backend, self._timeout_s, self._builders = backend, timeout_s, builders
        self.host, threads = backend.host, backend.setup.threads
        self.capacity = len(cores) // threads
        if backend.setup.on_nvidia:
            self.capacity = min(self.capacity, max(1, self.host.gpu_bytes // _GPU_BYTES_FOR_WORKER))
        self._workers = [Worker(cores[i * threads :][:threads], backend.prepare) for i in range(self.capacity)]

    async def start(self, count: int) -> None:
        await asyncio.gather(*(worker.start() for worker in self._workers[:count]))

    async def time(self, jobs: Sequence[TimingJob], budget: Budget, report: OnOutcome) -> None:
        await self.start(len(jobs))
        # TensorRT times kernels as it builds, so a build needs the GPU to itself.
        ready = [(place, job) for place, job in enumerate(jobs) if await self._build_engine(place, job, report)]
        async with asyncio.TaskGroup() as wave:
            for place, job in ready:
                wave.create_task(self._time(place, job, budget, report, alone=len(jobs) == 1))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    async def _build_engine(self, place: int, job: TimingJob, report: OnOutcome) -> bool:
        """Whether the job can now be timed."""
        worker = self._workers[place]
        try:
            if seconds := self._backend.build_on_device_s(self._backend.setup):
                await worker.call(self._backend.preload, job, timeout_s=seconds)
        except WorkerError as error:
            worker.close()
            report(place, Failure("build", str(error)))
            return False
        return True

    async def _time(self, place: int, job: TimingJob, budget: Budget, report: OnOutcome, *, alone: bool) -> None:
        worker = self._workers[place]
        # A builder on another core shares the last cache and the memory with a CPU's candidate, but not with a GPU's.
        quiet = None if alone and not self._backend.setup.on_nvidia else worker.cores
        outcome: RunOutcome
        try:
            with self._builders.paused(quiet) if self._builders else contextlib.nullcontext():
                outcome = await worker.call(self._backend.time, job, budget, timeout_s=self._timeout_s)
        except WorkerError as error:
            outcome = Failure(error.kind, str(error))
        if isinstance(outcome, Failure):
            worker.close()  # The candidate may have damaged its memory or its CUDA context.
        report(place, outcome)
