"""Start the workers and the devices that a profiler needs, here or on a farm, and end them whatever happens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, backend_type
from cdmpp.profiler.measuring.bench import Bench, LocalBench
from cdmpp.profiler.measuring.farm.client import Farm, Recruiter, RemoteBench
from cdmpp.profiler.measuring.host import Host, Setup, detect_host, device_of
from cdmpp.profiler.measuring.profiler import Options, Profiler
from cdmpp.profiler.measuring.subjects import Subject
from cdmpp.profiler.measuring.try_out import trivial_job, try_out
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.measuring.workers.process import START_S, Worker, WorkerError
from cdmpp.profiler.store import Store
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import usable_cores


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
    async def profiler(self, subjects: Sequence[Subject] | None = None) -> AsyncIterator[Profiler]:
        """If the subjects are known and the store has them all, the device is not tried out."""
        setup, cores, kind = self.setup, usable_cores(), self.backend or backend_type(self.setup.runtime)
        async with contextlib.AsyncExitStack() as stack:
            builders = stack.enter_context(contextlib.closing(Builders(cores, kind.prepare)))
            bench: LocalBench | RemoteBench
            if self.farm:
                recruiter = Recruiter(self.farm, setup, self.options.timeout_s, self.warn)
                bench = await stack.enter_context(contextlib.closing(recruiter)).next_bench()
            else:
                await stack.enter_async_context(holding(cores, self.warn))
                host, _ = await asyncio.gather(_detect(builders, setup), builders.start())
                bench = LocalBench(kind(setup, host), cores, self.options.timeout_s, builders)
                stack.callback(bench.close)
            if not (device := device_of(bench.host, setup, self.device, self.warn)):
                gpu = f"{bench.host.gpu} with {bench.host.gpu_figures}"
                raise DeviceError(f"The catalogue has no {gpu}. Describe it in a spec file, for --device.")
            if (self.options.parallel or 0) > bench.capacity:
                self.warn(f"{bench.host.title} has room for {bench.capacity} at once, so --parallel is that.")
            backend = kind(setup, bench.host, remote=self.farm is not None)
            profiler = Profiler(backend, builders, device, self.store, self.options, self.progress)
            busy = subjects is None or profiler.has_work(subjects)
            trivial = await trivial_job(backend, builders) if busy else None

            async def serve(bench: Bench) -> None:
                if trivial:
                    await try_out(bench, trivial)
                in_service.set()
                await profiler.doppler.serve(bench)

            async with asyncio.TaskGroup() as group:
                in_service = asyncio.Event()
                serving = group.create_task(
                    recruiter.serve_all(bench, serve) if isinstance(bench, RemoteBench) else serve(bench)
                )
                await in_service.wait()
                yield profiler
                serving.cancel()


async def host_of(setup: Setup, farm: Farm | None = None, warn: Callable[[str], None] = print) -> Host:
    if farm:
        with contextlib.closing(Recruiter(farm, setup, START_S, warn)) as recruiter:
            return (await recruiter.next_bench()).host
    with contextlib.closing(Worker()) as worker:
        return await _detect(worker, setup)


async def _detect(workers: Worker | Builders, setup: Setup) -> Host:
    try:
        return await workers.call(detect_host, setup, len(usable_cores()), timeout_s=START_S)
    except WorkerError as error:
        raise DeviceError(f"Cannot tell what this machine is: {error}.") from None
