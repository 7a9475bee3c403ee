"""MetaSchedule's LocalBuilder and LocalRunner with their default settings, but without their start-up."""

import math
import os
import sys
import tempfile
import time
import types
from collections.abc import Sequence
from statistics import fmean
from typing import Any
from unittest import mock

import tvm
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder import local_builder
from tvm.support.popen_pool import PopenPoolExecutor

from cdmpp.e2e.schedules.metaschedule import sampling

BATCH = 64  # MetaSchedule's
_START = "import sys, types; sys.modules['torch'] = None; sys.modules['tvm.s_tir.tensor_intrin'] = types.ModuleType('')"


class Stock:
    def __init__(self, target: str, workers: int, first: Any, threads: int = 1) -> None:
        os.environ["TVM_NUM_THREADS"] = str(threads)
        sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType(""))
        self._target, self._text, self._workers = tvm.target.Target(target), target, workers
        # LocalBuilder starts new workers for each batch, and each imports every intrinsic. Here one warm pool serves.
        self._pool = PopenPoolExecutor(workers, timeout=30, initializer=exec, initargs=(_START,))
        self._kept = mock.patch.object(local_builder, "PopenPoolExecutor", lambda **_: self._pool)
        self._pool.shutdown = lambda **_: None
        with self._kept:
            self._builder = ms.builder.LocalBuilder(max_workers=workers)
        self._runner = ms.runner.LocalRunner()
        if any(map(math.isnan, self.run(self.build([first] * 2 * workers)))):
            raise RuntimeError("MetaSchedule cannot time the first candidate.")

    def build(self, modules: Sequence[Any]) -> list[Any]:
        """None for a module that does not build."""
        with self._kept:
            results = self._builder.build([ms.builder.BuilderInput(module, self._target) for module in modules])
        return [
            result.artifact_path
            and ms.runner.RunnerInput(result.artifact_path, "cpu", ms.arg_info.ArgInfo.from_prim_func(module["main"]))
            for module, result in zip(modules, results, strict=True)
        ]

    def run(self, built: Sequence[Any]) -> list[float]:
        """Microseconds, or NaN."""
        seconds = [entry and self._runner.run([entry])[0].result().run_secs for entry in built]
        return [fmean(map(float, costs)) * 1e6 if costs else math.nan for costs in seconds]

    def tune(self, modules: Sequence[Any], trials: int) -> list[tuple[float, int, float, str]]:
        """Its default search, scheduler and XGBoost. Each result is its second, task, microseconds and trace."""
        runner, moments, results = self._runner, dict[str, float](), list[tuple[float, int, float, str]]()

        @derived_object
        class Clocked(ms.runner.PyRunner):  # type: ignore[misc]
            def run(self, inputs: Sequence[Any]) -> list[Any]:
                futures = []
                for one in inputs:
                    futures += runner.run([one])
                    moments[str(one.artifact_path)] = time.monotonic() - start
                return futures

        @derived_object
        class Noted(ms.measure_callback.PyMeasureCallback):  # type: ignore[misc]
            def apply(self, scheduler: Any, task: int, candidates: Any, builds: Any, runs: Any) -> None:
                for candidate, build, run in zip(candidates, builds, runs, strict=True):
                    if run.run_secs:
                        latency, trace = fmean(map(float, run.run_secs)) * 1e6, sampling.trace_text(candidate.sch)
                        results.append((moments[str(build.artifact_path)], int(task), latency, trace))

        def context(module: Any) -> Any:
            generator, strategy = sampling.space_generator(self._text), ms.search_strategy.EvolutionarySearch()
            return sampling.tune_context(module, self._text, generator, strategy, self._workers)

        start = time.monotonic()
        with self._kept, tempfile.TemporaryDirectory() as folder:
            ms.tune_tasks(
                tasks=list(map(context, modules)),
                task_weights=[1.0] * len(modules),
                work_dir=folder,
                max_trials_global=trials * len(modules),
                max_trials_per_task=trials,
                builder=self._builder,
                runner=Clocked(),
                measure_callbacks=[Noted(), *ms.MeasureCallback.create("default")],
            )
        return sorted(results)
