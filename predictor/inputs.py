"""Programs on devices, as the arrays that the network reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.compact_ast import COLUMNS, CompactAst, Floats
from cdmpp.predictor.features import device_features, task_features
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.workload import Tiling, Workload
from cdmpp.zoo.catalogue import Device

INPUT_NAMES = ("leaves", "positions", "task", "device")


class Query(NamedTuple):
    workload: Workload
    tiling: Tiling
    ast: CompactAst
    device: Device
    runtime: str = "vendor"


@dataclass(frozen=True)
class Inputs:
    leaves: Floats  # queries by leaves by COLUMNS
    positions: Floats  # queries by leaves; 0, the root's place, marks padding
    task: Floats
    device: Floats
    base_us: NDArray[np.float64]
    floor_us: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.base_us)

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool] | slice) -> "Inputs":
        return Inputs(*(array[rows] for array in vars(self).values()))

    def latency_us(self, log_ratio: Floats) -> NDArray[np.float64]:
        return np.maximum(self.base_us * np.exp(log_ratio), self.floor_us)


def to_inputs(queries: Sequence[Query]) -> Inputs:
    most = max(len(query.ast.positions) for query in queries)
    leaves, positions = np.zeros((len(queries), most, COLUMNS), np.float32), np.zeros((len(queries), most), np.float32)
    task, device, base, floor = [], [], [], []
    for i, query in enumerate(queries):
        count = len(query.ast.positions)
        leaves[i, :count], positions[i, :count] = query.ast.leaves, query.ast.positions
        roof = roofline(query.workload, query.device)
        task.append(task_features(query.workload, query.tiling, query.device, roof, query.runtime))
        device.append(device_features(query.device))
        base.append(roof.base)
        floor.append(roof.floor)
    return Inputs(
        leaves, positions, np.array(task, np.float32), np.array(device, np.float32), np.array(base), np.array(floor)
    )
