"""MetaSchedule's LocalBuilder and LocalRunner with their default settings, but without their start-up."""

import math
import os
import sys
import types
from collections.abc import Sequence
from statistics import fmean
from typing import Any
from unittest import mock

import tvm
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.builder import local_builder
from tvm.support.popen_pool import PopenPoolExecutor

BATCH = 64  # MetaSchedule's
_START = "import sys, types; sys.modules['torch'] = None; sys.modules['tvm.s_tir.tensor_intrin'] = types.ModuleType('')"


class Stock:
    def __init__(self, target: str, workers: int, first: Any) -> None:
        os.environ["TVM_NUM_THREADS"] = "1"
        sys.modules.setdefault("tvm.s_tir.tensor_intrin", types.ModuleType(""))
        self._target = tvm.target.Target(target)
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
