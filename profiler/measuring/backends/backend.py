"""What a runtime has to offer the profiler, and the one way in which its programs are checked and timed."""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from cdmpp.e2e.ir.task import Task
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.checking import Check, sketch, tolerance
from cdmpp.profiler.measuring.host import Host, Setup, describe_machine
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.operands import Array, Operand, arrays
from cdmpp.profiler.measuring.ort.sessions import run_plainly
from cdmpp.profiler.measuring.timing import WARM_UP, Budget, RunTiming, repeat
from cdmpp.profiler.measuring.weights import WeightOrigin

_inputs = functools.lru_cache(2)(arrays)


class TimingJob(NamedTuple):
    binary: bytes
    check: Check


class Failure(NamedTuple):
    status: Literal["build", "error", "crash", "timeout", "wrong"]
    message: str


RunOutcome = RunTiming | Failure


class Executable(NamedTuple):
    run: Callable[[int], float]  # makes some calls, waits for the device, and returns their seconds
    outputs: Callable[[], list[Array]]
    is_model: bool = False  # It is warmed up, and timed by the host's clock even on a GPU, as its gaps count.


class LoadedModel(NamedTuple):
    executable: Executable
    weights: WeightOrigin
    rewritten: bool  # it runs from cdmpp's graph, and not from the model's own file


_preloaded: dict[bytes, Executable] = {}  # in this worker, by the binary, until it is timed


@dataclass(frozen=True)
class Backend(ABC):
    """A back end's file subclasses this. It imports its runtime only inside the methods that workers call.

    Only `detect_host`, and the methods that load or time, need the device.
    """

    title: ClassVar[str]
    # Whether it runs MetaSchedule's schedules. Otherwise the runtime chooses its kernels, and a task has one trial.
    has_schedules: ClassVar[bool] = False
    blocking_providers: ClassVar[tuple[str, ...]] = ()  # those under which `channel_block` may be other than 0
    rewriting_note: ClassVar[str] = ""  # for the user, where `load_model` could not run the model's own file
    # Calibration measures tasks of random networks at these batches. A larger task takes longer and teaches no more.
    pool_batches: ClassVar[tuple[int, ...]] = (1, 1, 1, 1, 2, 4, 8, 8, 16)
    pool_most_macs: ClassVar[float] = 3e9
    pool_most_bytes: ClassVar[int] = 2**27
    probes_networks: ClassVar[bool] = True  # calibration also times whole networks, each as one opaque task
    default_tf32_is_for_convolutions: ClassVar[bool] = False  # Without --dtype, matrix products then run as fp32.
    times_kernels_itself: ClassVar[bool] = False  # on a GPU, and so needs no CUPTI

    setup: Setup
    host: Host
    remote: bool = False  # programs are built on one machine and loaded on another

    @staticmethod
    @abstractmethod
    def prepare() -> None:
        """Import the runtime. It is the first call in each worker."""

    @staticmethod
    @abstractmethod
    def with_library(host: Host, setup: Setup) -> Host:
        """The host, with the runtime's version and what it adds. A provider that it lacks is a DeviceError."""

    @abstractmethod
    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        """The task in the runtime's own form, as the store keeps it."""

    @abstractmethod
    def build(self, definition: str, schedule: str) -> bytes: ...

    @abstractmethod
    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Executable: ...

    @abstractmethod
    def load_model(self, model: RunnableModel, schedules: Mapping[str, str]) -> LoadedModel:
        """A whole model, with random inputs. `schedules` has those of its tasks, by their keys."""

    @classmethod
    def detect_host(cls, setup: Setup, cores: int) -> Host:
        host = cls.with_library(describe_machine(setup, cores), setup)
        return host._replace(**nvidia.describe_gpu()) if setup.on_nvidia else host

    @staticmethod
    def runs_tf32(dtype: str | None) -> bool:
        """Whether fp32 products run as tf32 on an NVIDIA GPU, under this --dtype."""
        return False

    @property
    def channel_block(self) -> int:
        """How many channels the runtime keeps together in memory, or 0."""
        return 0

    @staticmethod
    def build_on_device_s(setup: Setup) -> float:
        """How long `preload` may take, or 0 if a job needs none."""
        return setup.engine_build_s

    def draw(self, definition: str, seed: int) -> str | None:
        """A schedule, which is the same for the same seed. None if this draw is not valid."""
        return ""

    def references(self, task: Task, definition: str, inputs: Sequence[Array]) -> list[list[Array]]:
        """The right outputs, worked out on the CPU: in one way, or in several where rounding sets them far apart."""
        return [run_plainly(task.graph, inputs)]

    def first_schedule(self, definition: str) -> str:
        return next(schedule for seed in itertools.count() if (schedule := self.draw(definition, seed)) is not None)

    def check(self, task: Task, definition: str, inputs: tuple[Operand, ...]) -> Check:
        """`task` is that of a `RunnableTask`, and so has only its own tensors."""
        outputs = tuple(Operand(task.tensors[name].shape, task.tensors[name].dtype) for name in task.outputs)
        first, *others = self.references(task, definition, arrays(inputs))
        check = Check(inputs, outputs, tuple(map(sketch, first)), tolerance(x.dtype for x in task.tensors.values()))
        return functools.reduce(Check.allowing, others, check)

    def preload(self, job: TimingJob) -> None:
        """Load the job for the next call of `time`, where loading means building an engine."""
        _preloaded.clear()
        _preloaded[job.binary] = self._loaded(job)

    def _loaded(self, job: TimingJob) -> Executable:
        return _preloaded.pop(job.binary, None) or self.load(job.binary, _inputs(job.check.inputs), job.check.outputs)

    def time(self, job: TimingJob, budget: Budget) -> RunOutcome:
        executable = self._loaded(job)
        if executable.is_model:
            repeat(executable.run, WARM_UP)
        if self.setup.on_nvidia and not executable.is_model and not self.times_kernels_itself:
            clock = nvidia.kernel_clock()
            with clock.recording():
                timing = repeat(functools.partial(clock.seconds, executable.run), budget)
        else:
            timing = repeat(executable.run, budget)
        return Failure("wrong", fault) if (fault := job.check.fault(executable.outputs())) else timing
