"""Tune tasks on this machine or on a farm, into a MetaSchedule database."""

import contextlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from cdmpp.predictor.learning.adapt import use_one_thread
from cdmpp.profiler.calibrating.matching import calibrated_for
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.farm.client import Farm
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.profiler import ProfileOptions, Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.store import open_store
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.tuning.cost_model import CostModel
from cdmpp.profiler.tuning.records import open_database
from cdmpp.profiler.tuning.search import TaskSearch, tune
from cdmpp.zoo.catalogue import Device


@dataclass(frozen=True)
class Tuned:
    searches: list[TaskSearch]
    profiler: Profiler
    device: Device  # that the cost model began from


@dataclass(frozen=True)
class Tuner:
    setup: Setup
    options: ProfileOptions
    method: str
    progress: Progress
    warn: Callable[[str], None]
    device: Device | None = None  # a calibrated one, or what the GPU is
    farm: Farm | None = None

    async def run(self, runnables: Sequence[RunnableTask], folder: Path) -> Tuned:
        use_one_thread()
        gpu = self.device if self.device and not self.device.is_cpu else None
        with contextlib.ExitStack() as stack:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="cdmpp-"))
            store = stack.enter_context(open_store(Path(scratch, "trials.db"), create=True))
            session = Session(self.setup, self.options, store, lambda *_: None, self.warn, gpu, self.farm)
            async with session.profiler() as profiler:
                host = profiler.backend.host
                database = open_database(folder, TvmBackend(self.setup, host).target)
                device = self.device or calibrated_for(host, self.setup) or profiler.device
                model = CostModel(device, method=self.method)
                searches = await tune(runnables, profiler, database, model, self.options.trials, self.progress)
        return Tuned(searches, profiler, device)
