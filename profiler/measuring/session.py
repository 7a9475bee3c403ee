"""Start the workers and the devices that a profiler needs, here or on a farm, and end them whatever happens."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.backends.backend import Backend, Failure, TimingJob
from cdmpp.profiler.measuring.bench import Bench, BenchLostError, LocalBench, outcomes_of
from cdmpp.profiler.measuring.farm.client import Farm, Recruiter, RemoteBench
from cdmpp.profiler.measuring.host import Host, Setup, device_of
from cdmpp.profiler.measuring.profiler import ProfileOptions, Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask, runnable_task
from cdmpp.profiler.measuring.timing import QUICK
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.measuring.workers.process import START_S, Worker, WorkerError
from cdmpp.profiler.store import Store
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import usable_cores


@dataclass(frozen=True)
class Session:
    setup: Setup
    options: ProfileOptions
    store: Store
    progress: Callable[[str, int, int], None]
    warn: Callable[[str], None]
    device: Device | None = None  # what the GPU is, where the catalogue does not tell
    farm: Farm | None = None

    async def profile(self, runnables: Sequence[RunnableTask]) -> Profiler:
        async with self.profiler(runnables) as profiler:
            await profiler.profile(runnables)
        return profiler

    @contextlib.asynccontextmanager
    async def profiler(self, runnables: Sequence[RunnableTask] | None = None) -> AsyncIterator[Profiler]:
        """A profiler with its benches in service. The device is tried out, unless the store has all `runnables`."""
        setup, cores, backend_type = self.setup, usable_cores(), find_backend(self.setup.runtime)
        async with contextlib.AsyncExitStack() as stack:
            builders = stack.enter_context(contextlib.closing(Builders(cores, backend_type.prepare)))
            bench: LocalBench | RemoteBench
            if self.farm:
                recruiter = Recruiter(self.farm, setup, self.options.timeout_s, self.warn)
                bench = await stack.enter_context(contextlib.closing(recruiter)).next_bench()
            else:
                await stack.enter_async_context(holding(cores, self.warn))
                host, _ = await asyncio.gather(_detect(builders, setup), builders.start())
                bench = LocalBench(backend_type(setup, host), cores, self.options.timeout_s, builders)
                stack.callback(bench.close)
            if not (device := device_of(bench.host, setup, self.device, self.warn)):
                gpu = f"{bench.host.gpu} with {bench.host.gpu_figures}"
                raise DeviceError(f"The catalogue has no {gpu}. Describe it in a spec file, for --device.")
            if (self.options.parallel or 0) > bench.capacity:
                self.warn(f"{bench.host.title} has room for {bench.capacity} at once, so --parallel is that.")
            backend = backend_type(setup, bench.host, remote=self.farm is not None)
            profiler = Profiler(backend, builders, device, self.store, self.options, self.progress)
            busy = runnables is None or profiler.has_work(runnables)
            trivial = await _trivial_job(backend, builders) if busy else None

            async def serve(bench: Bench) -> None:
                if trivial:
                    await _try_out(bench, trivial)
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
    with contextlib.closing(Worker(prepare=find_backend(setup.runtime).prepare)) as worker:
        return await _detect(worker, setup)


async def _detect(workers: Worker | Builders, setup: Setup) -> Host:
    detect = find_backend(setup.runtime).detect_host
    try:
        return await workers.call(detect, setup, len(usable_cores()), timeout_s=START_S)
    except WorkerError as error:
        raise DeviceError(f"Cannot tell what this machine is: {error}.") from None


async def _try_out(bench: Bench, trivial: TimingJob) -> None:
    """Tell a machine's faults from a candidate's: if a trivial task fails, nothing may be stored as a failure."""
    with contextlib.suppress(BenchLostError):  # The run finds that out again, and goes on with another.
        outcomes = await outcomes_of(bench, [trivial] * min(2, bench.capacity), QUICK)
        if len(failures := [x for x in outcomes if isinstance(x, Failure)]) == len(outcomes):
            raise DeviceError(f"Even a trivial task fails on {bench.host.title}: {failures[0].message}.")


async def _trivial_job(backend: Backend, builders: Builders) -> TimingJob:
    try:
        return await builders.call(_build_trivial, backend, timeout_s=START_S)
    except WorkerError as error:
        raise DeviceError(f"Even a trivial task does not build for {backend.host.title}: {error}.") from None


def _build_trivial(backend: Backend) -> TimingJob:
    """A convolution, since ONNX Runtime's CUDA provider looks for cuDNN only when it meets one."""
    tensors = dict.fromkeys("xy", Tensor((1, 4, 4, 4), "float32")) | {"w": Tensor((4, 4, 1, 1), "float32")}
    attributes = {"strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0), "groups": 1, "kernel": (1, 1)}
    node = Node("y", "Conv", ("x", "w"), ("y",), attributes)
    runnable = runnable_task(Task("conv", (node,), ("x", "w"), ("y",), tensors), {})
    definition = backend.define(runnable.task, runnable.inputs)
    binary = backend.build(definition, backend.first_schedule(definition))
    return TimingJob(binary, backend.check(runnable.task, definition, runnable.inputs))
