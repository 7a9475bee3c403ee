"""The predictor as a MetaSchedule cost model."""

import functools
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from cdmpp.e2e.estimator import choose_estimator
from cdmpp.errors import DataError, Error
from cdmpp.files.writing import replacing
from cdmpp.predictor.ast.compact import COLUMNS, CPU_NAMES, NAMES, PROGRAM_VERSION, CompactAst
from cdmpp.predictor.ast.cpu_leaves import cpu_ast
from cdmpp.predictor.ast.from_tir import loop_tree
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.predictor.heads import CPU_SCHEDULE, GPU_SCHEDULE
from cdmpp.predictor.metrics import Times
from cdmpp.predictor.settings import METHODS
from cdmpp.predictor.trained import format_1_features
from cdmpp.profiler.tuning.learning import OnlinePredictor
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.lookup import find_device

_FORMAT_VERSION = 1
_FAILED_S = 1e9  # MetaSchedule's time for a run that failed is beyond this


@derived_object
class CostModel(ms.cost_model.PyCostModel):  # type: ignore[misc]
    """Scores schedules for a device, and adapts to each batch of results. `device` is named as in `cdmpp.estimate`."""

    def __init__(self, device: str | os.PathLike[str] | Device = "cpu", *, method: str = "moses") -> None:
        super().__init__()
        if method not in METHODS:
            raise Error(f"Unknown method '{method}'. Choose from {', '.join(METHODS)}.")
        found = device if isinstance(device, Device) else find_device(device)
        predictor = choose_estimator(found, "tvm").predictor
        self._head, self._columns = (CPU_SCHEDULE, CPU_NAMES) if found.is_cpu else (GPU_SCHEDULE, NAMES)
        self._needed_columns = set(predictor.features[self._head].leaves)
        self._fresh = functools.partial(OnlinePredictor, predictor, found, method)
        self._online = self._fresh()

    def predict(self, context: Any, candidates: Sequence[Any]) -> Times:
        """The predicted rate of runs. A schedule that cannot be read, as with a tensor intrinsic, gets the median."""
        asts = [self._ast(candidate.sch) for candidate in candidates]
        read = [ast for ast in asts if ast]
        rates = iter(known := 1 / self._online.predict(read) if read else np.ones(1))
        return np.array([next(rates) if ast else np.median(known) for ast in asts], np.float64)

    def update(self, context: Any, candidates: Sequence[Any], results: Sequence[Any]) -> None:
        asts, times = [], []
        for candidate, result in zip(candidates, results, strict=True):
            seconds = median(map(float, result.run_secs)) if result.run_secs else 0
            if 0 < seconds < _FAILED_S and (ast := self._ast(candidate.sch)):
                asts.append(ast)
                times.append(seconds * 1e6)
        self._online.learn(asts, times)

    def save(self, path: str) -> None:
        """What it has seen measured, as plain arrays. `load` learns from them again."""
        blobs = [np.frombuffer(ast.to_bytes(), np.uint8) for ast in self._online.asts]
        about = np.array([_FORMAT_VERSION, PROGRAM_VERSION, self._online.device.is_cpu])
        with replacing(Path(path)) as file:
            arrays = {"about": about, "latency_us": np.array(self._online.latencies_us)}
            arrays["columns"] = np.array([*self._columns, *[""] * (COLUMNS - len(self._columns))])
            np.savez_compressed(file, allow_pickle=False, **arrays, **{f"ast{i}": x for i, x in enumerate(blobs)})

    def load(self, path: str) -> None:
        try:
            with np.load(path) as file:
                about, times = file["about"].tolist(), file["latency_us"].tolist()
                columns = file["columns"].tolist() if "columns" in file else format_1_features()[self._head]["leaves"]
                asts = [CompactAst.from_bytes(file[f"ast{i}"].tobytes(), len(columns)) for i in range(len(times))]
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            raise DataError(f"{path} cannot be read, or is not a saved cost model of cdmpp.") from None
        if about != [_FORMAT_VERSION, PROGRAM_VERSION, self._online.device.is_cpu] or self._needed_columns - {*columns}:
            raise DataError(f"{path} is from another version of cdmpp, or for another kind of device.")
        self._online = self._fresh()
        self._online.learn([ast.rearranged(columns, self._columns) for ast in asts], times)

    def _ast(self, schedule: Any) -> CompactAst | None:
        try:
            return (cpu_ast if self._online.device.is_cpu else compact_ast)(loop_tree(schedule))
        except DataError:
            return None
