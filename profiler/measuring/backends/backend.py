"""What a runtime has to offer the profiler, and the one way in which its programs are checked and timed."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from cdmpp.e2e.ir.task import Task
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.checking import Check, sketch, tolerance
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.operands import Array, Operand, arrays
from cdmpp.profiler.measuring.timing import WARM_UP, Budget, Timing, repeat

_inputs = functools.lru_cache(2)(arrays)


class Job(NamedTuple):
    binary: bytes
    check: Check


class Failure(NamedTuple):
    status: Literal["build", "error", "crash", "timeout", "wrong"]
    message: str


Outcome = Timing | Failure


class Program(NamedTuple):
    run: Callable[[int], float]  # makes some calls, waits for the device, and returns their seconds
    outputs: Callable[[], list[Array]]
    is_model: bool = False  # It is warmed up, and timed by the host's clock even on a GPU, as its gaps count.


_preloaded: dict[bytes, Program] = {}  # in this worker, by the binary, until it is timed


@dataclass(frozen=True)
class Backend(ABC):
    """The methods run in workers, which import the runtime. All but `load`, `preload` and `time` need no device."""

    setup: Setup
    host: Host
    remote: bool = False  # programs are built on one machine and loaded on another

    @staticmethod
    @abstractmethod
    def prepare() -> None:
        """Import what the other methods need."""

    @abstractmethod
    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        """The task in the runtime's own form, as the store keeps it."""

    @abstractmethod
    def draw(self, definition: str, seed: int) -> str | None:
        """A schedule, which is the same for the same seed. None if this draw is not valid."""

    @abstractmethod
    def build(self, definition: str, schedule: str) -> bytes: ...

    @abstractmethod
    def references(self, task: Task, definition: str, inputs: Sequence[Array]) -> list[list[Array]]:
        """The right outputs, worked out on the CPU: in one way, or in several where rounding sets them far apart."""

    @abstractmethod
    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Program: ...

    def first_schedule(self, definition: str) -> str:
        return next(schedule for seed in itertools.count() if (schedule := self.draw(definition, seed)) is not None)

    def check(self, task: Task, definition: str, inputs: tuple[Operand, ...]) -> Check:
        outputs = tuple(Operand(task.tensors[name].shape, task.tensors[name].dtype) for name in task.outputs)
        names = [*task.inputs, *(name for node in task.nodes for name in node.outputs)]
        first, *others = self.references(task, definition, arrays(inputs))
        check = Check(inputs, outputs, tuple(map(sketch, first)), tolerance(task.tensors[name].dtype for name in names))
        return functools.reduce(Check.allowing, others, check)

    def preload(self, job: Job) -> None:
        """Load the job for the next call of `time`, where loading means building an engine."""
        _preloaded.clear()
        _preloaded[job.binary] = self._loaded(job)

    def _loaded(self, job: Job) -> Program:
        return _preloaded.pop(job.binary, None) or self.load(job.binary, _inputs(job.check.inputs), job.check.outputs)

    def time(self, job: Job, budget: Budget) -> Outcome:
        program = self._loaded(job)
        if program.is_model:
            repeat(program.run, WARM_UP)
        if self.setup.on_nvidia and not program.is_model:
            clock = nvidia.kernel_clock()
            with clock.recording():
                timing = repeat(functools.partial(clock.seconds, program.run), budget)
        else:
            timing = repeat(program.run, budget)
        return Failure("wrong", fault) if (fault := job.check.fault(program.outputs())) else timing


def backend_type(runtime: str) -> type[Backend]:
    from cdmpp.profiler.measuring.backends.onnxruntime import OnnxRuntimeBackend
    from cdmpp.profiler.measuring.backends.tvm import TvmBackend

    return TvmBackend if runtime == "tvm" else OnnxRuntimeBackend
