"""The profiler's workers and DOPpler's waves as a MetaSchedule runner."""

import asyncio
import contextlib
import io
import tarfile
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from cdmpp.profiler.measuring.backends.backend import Failure, RunOutcome, TimingJob
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.bench import LocalBench
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.doppler import Doppler, Result
from cdmpp.profiler.measuring.host import Setup, provider_name
from cdmpp.profiler.measuring.operands import Operand
from cdmpp.profiler.measuring.profiler import streamed
from cdmpp.profiler.measuring.session import host_of
from cdmpp.profiler.measuring.timing import RunTiming
from cdmpp.profiler.measuring.workers import process
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.zoo.cpus import usable_cores


@derived_object
class Runner(ms.runner.PyRunner):  # type: ignore[misc]
    """Times what MetaSchedule's builder made, on this machine. A program that crashes or hangs costs only itself.

    `threads` is the target's `num-cores`; by default all. Programs that leave cores free are timed side by side, for
    as long as that moves no time. The builder hands over no workload, so outputs are not checked.
    """

    def __init__(self, *, threads: int | None = None, timeout_s: float = 30) -> None:
        super().__init__()
        self._threads, self._timeout_s, self._benches = threads, timeout_s, dict[str, LocalBench]()
        weakref.finalize(self, _close, self._benches)

    def run(self, runner_inputs: Sequence[Any]) -> list[Any]:
        outcomes = process.run(self._measure(list(runner_inputs))) if runner_inputs else []
        return [
            LocalRunnerFuture(res=[time / 1e6 for time in outcome.repeats_us])
            if isinstance(outcome, RunTiming)
            else LocalRunnerFuture(error_message=f"{outcome.status}: {outcome.message}")
            for outcome in outcomes
        ]

    async def _measure(self, inputs: list[Any]) -> list[RunOutcome]:
        bench, outcomes = await self._bench(provider_name(str(inputs[0].device_type))), dict[int, RunOutcome]()

        async def build(number: int) -> TimingJob | Failure:
            return _job(inputs[number])

        def record(results: Sequence[Result[int]]) -> None:
            outcomes.update((result.candidate, result.outcome) for result in results if result.outcome)

        doppler = Doppler(build, record, builders=1)
        async with holding(usable_cores(), lambda message: None), asyncio.TaskGroup() as group:
            serving = group.create_task(doppler.serve(bench))
            await doppler.measure(streamed(range(len(inputs))))
            serving.cancel()
        return [outcomes[number] for number in range(len(inputs))]

    async def _bench(self, provider: str) -> LocalBench:
        if provider not in self._benches:
            cores = usable_cores()
            setup = Setup("tvm", provider, self._threads or (len(cores) if provider == "cpu" else 1))
            backend = TvmBackend(setup, await host_of(setup), remote=True)
            self._benches[provider] = LocalBench(backend, cores, self._timeout_s)
        return self._benches[provider]


def _job(given: Any) -> TimingJob | Failure:
    """The builder leaves a tar archive of object files. Integers may be indices, so they are zeros."""
    packed = io.BytesIO()
    try:
        with tarfile.open(str(given.artifact_path)) as objects, zipfile.ZipFile(packed, "w") as archive:
            for member in objects:
                if file := objects.extractfile(member):
                    archive.writestr(Path(member.name).name, file.read())
    except (OSError, tarfile.TarError) as error:
        return Failure("build", f"{given.artifact_path} is not the tar archive that LocalBuilder makes: {error}")
    types = [(tuple(map(int, info.shape)), str(info.dtype)) for info in given.args_info]
    operands = tuple(Operand(shape, dtype, *((0.1, 1) if "float" in dtype else (0, 0))) for shape, dtype in types)
    return TimingJob(packed.getvalue(), Check(operands, (), (), 0))


def _close(benches: dict[str, LocalBench]) -> None:
    for bench in benches.values():
        with contextlib.suppress(RuntimeError):  # At exit, no thread can be given the last of the work.
            bench.close()
