"""Tell a machine's faults from a candidate's: if a trivial task fails, nothing may be stored as a failure."""

import contextlib

from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, Failure, Job, Outcome
from cdmpp.profiler.measuring.bench import Bench, BenchLostError
from cdmpp.profiler.measuring.subjects import subject_of
from cdmpp.profiler.measuring.timing import QUICK
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.measuring.workers.process import START_S, WorkerError

# ONNX Runtime's CUDA provider looks for cuDNN only when it meets a convolution.
_CONVOLUTION = {"strides": (1, 1), "dilations": (1, 1), "pads": (0, 0, 0, 0), "groups": 1, "kernel": (1, 1)}


async def trivial_job(backend: Backend, builders: Builders) -> Job:
    try:
        return await builders.call(_build, backend, timeout_s=START_S)
    except WorkerError as error:
        raise DeviceError(f"Even a trivial task does not build for {backend.host.title}: {error}.") from None


async def try_out(bench: Bench, job: Job) -> None:
    outcomes: dict[int, Outcome] = {}
    with contextlib.suppress(BenchLostError):  # The run finds that out again, and goes on with another.
        await bench.time([job] * min(2, bench.capacity), QUICK, outcomes.__setitem__)
    if (failures := [x for x in outcomes.values() if isinstance(x, Failure)]) and len(failures) == len(outcomes):
        raise DeviceError(f"Even a trivial task fails on {bench.host.title}: {failures[0].message}.")


def _build(backend: Backend) -> Job:
    tensors = dict.fromkeys("xy", Tensor((1, 4, 4, 4), "float32")) | {"w": Tensor((4, 4, 1, 1), "float32")}
    node = Node("y", "Conv", ("x", "w"), ("y",), _CONVOLUTION)
    subject = subject_of(Task("conv", (node,), ("x", "w"), ("y",), tensors), {})
    definition = backend.define(subject.task, subject.inputs)
    binary = backend.build(definition, backend.first_schedule(definition))
    return Job(binary, backend.check(subject.task, definition, subject.inputs))
