"""Programs on devices, as the arrays that the network reads."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.compact import COLUMNS, CompactAst, Floats
from cdmpp.predictor.heads.cpu_library import Call, call_costs, call_features
from cdmpp.predictor.heads.cpu_schedule import cpu_costs
from cdmpp.predictor.heads.device_features import device_features
from cdmpp.predictor.heads.gpu_schedule import schedule_costs
from cdmpp.predictor.heads.library import library_costs, target_code
from cdmpp.predictor.workload import Workload
from cdmpp.zoo.catalogue import Device

INPUT_NAMES = ("leaves", "positions", "task", "device", "scales")

Rows = NDArray[np.intp] | NDArray[np.bool] | slice

_CHUNK = 4096


def head_of(runtime: str, device: Device) -> str:
    """The network's head that prices it. On a GPU, ONNX Runtime launches the vendor's libraries."""
    return (
        {"tvm": "tvm-cpu"}.get(runtime, runtime) if device.is_cpu else {"onnxruntime": "vendor"}.get(runtime, runtime)
    )


class Query(NamedTuple):
    """A library's kernel, for which a reference program stands."""

    workload: Workload
    ast: CompactAst
    device: Device
    crowding: float = 2  # the data that competes for L2, over its own; in a model, its neighbours' is there too


class Prediction(NamedTuple):
    latency_us: NDArray[np.float64]
    # About one in twenty such programs is slower still. Schedules are picked by this: the one that looks quickest is
    # often next to a cliff, such as running out of registers.
    cautious_us: NDArray[np.float64]


@dataclass(frozen=True)
class Inputs:
    runtime: str  # as `head_of` names it
    leaves: Floats  # queries by leaves by COLUMNS
    positions: Floats  # queries by leaves; 0, the root's place, marks padding
    task: Floats
    device: Floats
    base_us: NDArray[np.float64]
    roofline_us: NDArray[np.float64]  # the base as it would be if the schedule were unknown
    floor_us: NDArray[np.float64]

    def __len__(self) -> int:
        return len(self.base_us)

    @property
    def scales(self) -> Floats:
        """The logarithms of the base and of the roofline, which a label transform may need."""
        return np.log(np.stack([self.base_us, self.roofline_us], axis=1)).astype(np.float32)

    def take(self, rows: Rows) -> "Inputs":
        return replace(self, **taken(self, rows))

    def chunks(self) -> Iterator["Inputs"]:
        return (self.take(slice(start, start + _CHUNK)) for start in range(0, len(self), _CHUNK))

    def prediction(self, outputs: NDArray[np.floating]) -> Prediction:
        """From the network's outputs, a row for each query."""
        latency = np.maximum(self.base_us * np.exp(outputs[:, 0]), self.floor_us)
        return Prediction(latency, latency * np.exp(outputs[:, 1]))


def taken(arrays: object, rows: Rows) -> dict[str, Any]:
    return {name: value[rows] for name, value in vars(arrays).items() if isinstance(value, np.ndarray)}


def library_inputs(queries: Sequence[Query]) -> Inputs:
    parts, order = [], []
    for device, rows in _by_device([query.device for query in queries]):
        crowding = np.array([queries[row].crowding for row in rows])
        costs = library_costs([queries[row].workload for row in rows], crowding, device)
        code = np.tile(np.array(target_code(device), np.float32), (len(rows), 1))
        parts.append((costs.features.astype(np.float32), code, costs.base, costs.base, costs.floor))
        order += rows
    return Inputs("vendor", *_padded([query.ast for query in queries]), *_in_order(parts, order))


def call_inputs(calls: Sequence[Call], devices: Sequence[Device]) -> Inputs:
    """Each has one blank leaf."""
    costs = list(map(call_costs, calls, devices))
    task, device = list(map(call_features, calls, costs, devices)), list(map(device_features, devices))
    base, blank = np.array([cost.base for cost in costs]), np.zeros((len(calls), 1, COLUMNS), np.float32)
    arrays = blank, np.ones((len(calls), 1), np.float32), np.array(task, np.float32), np.array(device, np.float32)
    return Inputs("onnxruntime", *arrays, base, base, np.zeros(len(calls)))


def schedule_inputs(asts: Sequence[CompactAst], devices: Sequence[Device]) -> Inputs:
    """The devices are all CPUs, or all GPUs."""
    leaves, positions = _padded(asts)
    parts, order = [], []
    for device, rows in _by_device(devices):
        costs = (cpu_costs if device.is_cpu else schedule_costs)(leaves[rows], device)
        figures = np.tile(np.array(device_features(device), np.float32), (len(rows), 1))
        parts.append((costs.features.astype(np.float32), figures, costs.base, costs.roofline, costs.floor))
        order += rows
    return Inputs(head_of("tvm", devices[0]), leaves, positions, *_in_order(parts, order))


def _by_device(devices: Sequence[Device]) -> Iterator[tuple[Device, list[int]]]:
    """Each device's rows, a chunk at a time."""
    rows_of = defaultdict(list)
    for row, device in enumerate(devices):
        rows_of[device].append(row)
    for device, rows in rows_of.items():
        yield from ((device, rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK))


def _in_order(parts: Sequence[Sequence[NDArray[Any]]], order: list[int]) -> list[NDArray[Any]]:
    back = np.argsort(order)
    return [np.concatenate(column)[back] for column in zip(*parts, strict=True)]


def _padded(asts: Sequence[CompactAst]) -> tuple[Floats, Floats]:
    most = max(len(ast.positions) for ast in asts)
    leaves, positions = np.zeros((len(asts), most, COLUMNS), np.float32), np.zeros((len(asts), most), np.float32)
    for i, ast in enumerate(asts):
        leaves[i, : len(ast.positions)], positions[i, : len(ast.positions)] = ast.leaves, ast.positions
    return leaves, positions
