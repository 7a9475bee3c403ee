"""Time a whole model on this machine, in a worker."""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cdmpp.errors import ModelError
from cdmpp.profiler.measuring.backends.backend import Backend
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.timing import WARM_UP, Budget, RunTiming, repeat
from cdmpp.profiler.measuring.weights import WeightOrigin
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.measuring.workers.process import Worker, WorkerError
from cdmpp.zoo.cpus import usable_cores

_MOST_OVERRUN = 5  # times the seconds that were asked for, while the median is still uncertain


class MeasuredModel(NamedTuple):
    timing: RunTiming
    weights: WeightOrigin
    rewritten: bool


async def time_model(
    backend: Backend, model: RunnableModel, schedules: Mapping[str, str], seconds: float, warn: Callable[[str], None]
) -> MeasuredModel:
    cores = usable_cores()
    async with holding(cores, warn):
        try:
            with contextlib.closing(Worker(cores[: backend.setup.threads], backend.prepare)) as worker:
                return await worker.call(_time, backend, model, schedules, seconds, timeout_s=math.inf)
        except WorkerError as error:
            raise ModelError(f"{model.label} does not run under {backend.setup.runtime}: {error}.") from None


def _time(backend: Backend, model: RunnableModel, schedules: Mapping[str, str], seconds: float) -> MeasuredModel:
    """By the host's clock even on a GPU, since the gaps between its kernels are part of a model's latency."""
    executable, origin, rewritten = backend.load_model(model, schedules)
    repeat(executable.run, WARM_UP)
    budget = Budget(repeat_s=0.001, least_repeats=10, precision=0.005, most_s=_MOST_OVERRUN * seconds, least_s=seconds)
    return MeasuredModel(repeat(executable.run, budget), origin, rewritten)
