"""Calibrate the device that this process, or a farm, can run programs on."""

import contextlib
import io
import json
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from cdmpp.e2e.case import Case
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.pipeline import timeline
from cdmpp.e2e.pricing.in_model import COLD, HOST
from cdmpp.e2e.programs.ast_cache import cache_folder
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.learning.adapt import Recipe, use_one_thread
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.calibrating import saving
from cdmpp.profiler.calibrating.correction import (
    Prior,
    fit_constants,
    host_overheads,
    interval_of,
    measured_overheads,
    priced,
    summing_factor,
)
from cdmpp.profiler.calibrating.learner import Learner
from cdmpp.profiler.calibrating.rounds import Rounds
from cdmpp.profiler.importing.store_csv import write_compressed
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.farm.client import Farm
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.models import RunnableModel, runnable_tasks
from cdmpp.profiler.measuring.profiler import ProfileOptions, Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.store import Store, digest, open_store
from cdmpp.profiler.training.featurise import Progress
from cdmpp.zoo.calibrated import Calibration
from cdmpp.zoo.catalogue import Device

MEASUREMENTS_FILE = "measurements.csv.xz"

_PRIOR = Prior(noise=0.06, spreads={"all": 0.3, COLD: 1.0, HOST: 0.3}, others=0.1)
_FEWEST_PROBES = 8  # for their errors to set the interval
_GPU_SCHEDULES, _TIMEOUT_S = 3, 10


@dataclass(frozen=True)
class Calibrator:
    name: str
    folder: Path
    setup: Setup
    dtype: str | None
    method: str
    models: Sequence[RunnableModel]  # the user's own
    progress: Progress
    warn: Callable[[str], None]
    spec: Device | None = None
    farm: Farm | None = None

    async def run(self, started: float, seconds: float) -> tuple[Device, Calibration]:
        """`started` is on the monotonic clock."""
        use_one_thread()
        # One at a time: the other cores, and the caches, are as free as they will be for a model.
        options = ProfileOptions(_GPU_SCHEDULES if find_backend(self.setup.runtime).has_schedules else 1, 1, _TIMEOUT_S)

        def tick() -> None:
            self.progress("Calibrating (seconds)", min(int(time.monotonic() - started), int(seconds)), int(seconds))

        with self._unfinished() as (store, path):
            session = Session(self.setup, options, store, lambda *_: None, self.warn, self.spec, self.farm)
            async with session.profiler() as profiler:
                host, device = profiler.backend.host, self._named(profiler.device, profiler.backend.host)
                saving.kept_calibrations(self.folder, device, self.setup.runtime)
                store.drop_trials([x.id for x in store.trials() if Host(**json.loads(x.host)).kind != host.kind])
                wanted = self._wanted(profiler.backend.channel_block)
                learner = Learner(device, self.setup.runtime, Recipe(self.method), {x.task.key for x in wanted})
                rounds = Rounds(profiler, store, learner, wanted, self.dtype)
                ending = await rounds.run(started + seconds, tick)
            learner.learn(learner.ensemble_size)
            if lacking := sum(not any(trial.latency_us for trial in profiler.trials(x)) for x in wanted):
                self.warn(f"{lacking} of the {len(wanted)} tasks of --for failed, or were not reached in time.")
            about = {
                "method": self.method,
                "dtype": self.dtype,
                "measured": len(learner.trials),
                "failed": sum(trial.status != "ok" for trial in store.trials()),
                "rounds": rounds.count,
                "variations": rounds.variations,
                "stopped": ending,
                "error_before": learner.error(adapted=False),
                "calibrated_at": datetime.now(UTC).isoformat(timespec="seconds"),
            }
            calibration = Calibration(
                None,
                profiler.backend.channel_block,
                {},
                learner.interval(),
                learner.error(),
                self.setup._asdict(),
                host._asdict(),
                about,
            )
            files = learner.files()
            if not profiler.backend.probes_networks:
                calibration = _summed(calibration, learner)
            else:
                calibration = self._in_context(calibration, device, files, rounds, profiler)
            write_compressed(store, table := io.BytesIO(), preset=1)
            files[MEASUREMENTS_FILE] = table.getvalue()
            saved = saving.save(self.folder, device, self.setup.runtime, calibration, files)
        path.unlink(missing_ok=True)
        return device, saved

    @contextlib.contextmanager
    def _unfinished(self) -> Iterator[tuple[Store, Path]]:
        """A store that outlasts an interruption, for the same command to go on from."""
        key = digest(f"{self.folder.absolute()} {self.setup} {self.dtype} {self.spec} {self.farm}") % 16**12
        with contextlib.ExitStack() as stack:
            try:
                (folder := cache_folder() / "calibrating").mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except OSError:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="cdmpp-")))
            yield stack.enter_context(open_store(path := folder / f"{key:012x}.db", create=True)), path

    def _named(self, found: Device, host: Host) -> Device:
        device = replace(found, name=self.name, aliases=())
        if not device.is_cpu:
            return device
        dtypes = dict.fromkeys(filter(None, ["fp32", self.dtype]), device.peak_tflops["fp32"])
        return replace(device, memory_gb=host.memory_gb or device.memory_gb, peak_tflops=dtypes)

    def _wanted(self, block: int) -> list[RunnableTask]:
        runnables = runnable_tasks(self.models, self.setup.runtime, block)
        return [runnable for runnable in runnables if runnable.task.kind not in ("opaque", "routine")]

    def _in_context(
        self, calibration: Calibration, device: Device, files: dict[str, bytes], rounds: Rounds, profiler: Profiler
    ) -> Calibration:
        """With the constants that turn the times of kernels alone into that of a model."""

        def time_of(runnable: RunnableTask) -> float | None:
            return next((trial.latency_us for trial in profiler.trials(runnable)), None)

        chains = {length: time for length, runnable in rounds.chains.items() if (time := time_of(runnable))}
        if len(chains) < 2:
            return calibration
        constants = measured_overheads(chains, kernels_hold_call=not self.setup.on_nvidia)
        estimator = Estimator(find_runtime(self.setup.runtime), Predictor(self.folder, files), None, calibration)
        precision = estimator.runtime.precision(Case(dtype=self.dtype), device)
        passes = estimator.runtime.passes(Case())

        def timeline_of(graph: Graph) -> Timeline:
            return timeline(Cutter(graph), precision, estimator, 1, passes)

        timed = [(timeline_of(x.graph), time) for x in rounds.probes if (time := time_of(x.runnable))]
        if estimator.runtime.is_pytorch and self.setup.on_nvidia:
            longest, _ = priced(timeline_of(rounds.chains[max(chains)].task.graph), estimator, chains[max(chains)])
            learned = _learned_terms(estimator, [run for run, _ in timed])
            constants = host_overheads(chains, longest, device.launch_gap_us) | learned
            estimator = replace(estimator, calibration=replace(calibration, correction=learned))
        models = [priced(run, estimator, time)[0] for run, time in timed]
        if not models:
            return replace(calibration, correction=constants)
        cold = {COLD: 2**20 / device.bandwidth_gbs / 2e3} if device.is_cpu else {}
        fit, measured = fit_constants(models, constants | cold, _PRIOR), np.array([x.measured_us for x in models])
        about: dict[str, Any] = {**calibration.about, "network_error": error_summary(fit.left_out_us, measured)}
        interval = interval_of(fit.left_out_us, measured) if len(models) >= _FEWEST_PROBES else calibration.interval
        return replace(calibration, correction=fit.constants, interval=interval, about=about)


def _learned_terms(estimator: Estimator, runs: Sequence[Timeline]) -> dict[str, float]:
    """Zero for each of the runtime's terms that such kernels have: the adapted predictor holds their cost already."""
    kernels = [kernel.alone for run in runs for kernel in run.kernels]
    terms = estimator.runtime.terms.items()
    return {name: 0.0 for name, term in terms if not term.on_host and any(map(term.of, kernels))}


def _summed(calibration: Calibration, learner: Learner) -> Calibration:
    estimated, measured = learner.predict(learner.held_back.inputs).latency_us, learner.held_back.latency_us
    factor = summing_factor(estimated, measured)
    correction = {"all": round(math.log(factor), 5)}
    return replace(calibration, correction=correction, interval=interval_of(estimated * factor, measured))
