"""Start the workers and the devices that a profiler needs, here or on a farm, and end them whatever happens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from cdmpp.e2e.graph import Node, Tensor
from cdmpp.e2e.task import Task
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backend import Backend, Failure, Job, Outcome, backend_type
from cdmpp.profiler.measuring.bench import Bench, BenchLostError, LocalBench
from cdmpp.profiler.measuring.builders import Builders
from cdmpp.profiler.measuring.cores import holding, usable_cores
from cdmpp.profiler.measuring.farm_client import Farm, Recruiter, RemoteBench
from cdmpp.profiler.measuring.host import Host, Setup, detect_host, device_of
from cdmpp.profiler.measuring.profiler import Options, Profiler
from cdmpp.profiler.measuring.subjects import Subject, subject_of
from cdmpp.profiler.measuring.timing import QUICK
from cdmpp.profiler.measuring.workers import START_S, Worker, WorkerError
from cdmpp.profiler.store import Store
from cdmpp.zoo.catalogue import Device


@dataclass(frozen=True)
class Session:
    setup: Setup
    options: Options
    store: Store
    progress: Callable[[str, int, int], None]
    warn: Callable[[str], None]
    device: Device | None = None  # what the GPU is, where the catalogue does not tell
    farm: Farm | None = None
    backend: type[Backend] | None = None  # in place of the runtime's own

    async def profile(self, subjects: Sequence[Subject]) -> Profiler:
        async with self.profiler(subjects) as profiler:
            await profiler.profile(subjects)
        return profiler

    @contextlib.asynccontextmanager
    async def profiler(self, subjects: Sequence[Subject]) -> AsyncIterator[Profiler]:
        setup, cores, kind = self.setup, usable_cores(), self.backend or backend_type(self.setup.runtime)
        with contextlib.ExitStack() as stack:
            builders = stack.enter_context(contextlib.closing(Builders(cores, kind.prepare)))
            bench: LocalBench | RemoteBench
            if self.farm:
                recruiter = Recruiter(self.farm, setup, self.options.timeout_s, self.warn)
                bench = await stack.enter_context(contextlib.closing(recruiter)).next_bench()
            else:
                stack.enter_context(holding(cores, self.warn))
                host, _ = await asyncio.gather(_detect(builders, setup), builders.start())
                bench = LocalBench(kind(setup, host), cores, self.options.timeout_s, builders)
                stack.callback(bench.close)
            if not (device := device_of(bench.host, setup, self.device)):
                raise DeviceError(f"The catalogue has no {bench.host.gpu}. Describe it in a spec file, for --device.")
            if (self.options.parallel or 0) > bench.capacity:
                self.warn(f"{bench.host.title} has room for {bench.capacity} at once, so --parallel is that.")
            backend = kind(setup, bench.host, remote=self.farm is not None)
            profiler = Profiler(backend, builders, device, self.store, self.options, self.progress)
            if profiler.has_work(subjects):
                await _try_out(backend, builders, bench)
            async with asyncio.TaskGroup() as group:
                serve = profiler.doppler.serve
                serving = group.create_task(
                    recruiter.serve_all(bench, serve) if isinstance(bench, RemoteBench) else serve(bench)
                )
                yield profiler
                serving.cancel()


async def local_host(setup: Setup) -> Host:
    with contextlib.closing(Worker()) as worker:
        return await _detect(worker, setup)


async def _detect(workers: Worker | Builders, setup: Setup) -> Host:
    try:
        return await workers.call(detect_host, setup, len(usable_cores()), timeout_s=START_S)
    except WorkerError as error:
        raise DeviceError(f"Cannot tell what this machine is: {error}.") from None


async def _try_out(backend: Backend, builders: Builders, bench: Bench) -> None:
    """If a trivial task fails, the fault is the machine's. It must not be stored as that of every candidate."""
    outcomes: dict[int, Outcome] = {}
    try:
        job = await builders.call(_trivial_job, backend, timeout_s=START_S)
        with contextlib.suppress(BenchLostError):  # The run finds that out again, and goes on with another.
            await bench.time([job] * min(2, bench.capacity), QUICK, outcomes.__setitem__)
    except WorkerError as error:
        outcomes[0] = Failure("build", str(error))
    if (failures := [x for x in outcomes.values() if isinstance(x, Failure)]) and len(failures) == len(outcomes):
        raise DeviceError(f"Even a trivial task fails on {bench.host.title}: {failures[0].message}.")


def _trivial_job(backend: Backend) -> Job:
    tensors = dict.fromkeys("xy", Tensor((1024,), "float32"))
    subject = subject_of(Task("pointwise", (Node("y", "Relu", ("x",), ("y",)),), ("x",), ("y",), tensors), {})
    definition = backend.define(subject.task, subject.inputs)
    binary = backend.build(definition, backend.first_schedule(definition))
    return Job(binary, backend.check(subject.task, definition, subject.inputs))
