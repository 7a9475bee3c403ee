"""Programs on devices, as the arrays that the network reads."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.errors import Error
from cdmpp.predictor.ast.compact import COLUMNS, CPU_NAMES, NAMES, CompactAst, Floats
from cdmpp.predictor.heads import CPU_LIBRARY, CPU_SCHEDULE, GPU_LIBRARY, GPU_SCHEDULE
from cdmpp.predictor.heads.cpu_library import LibraryCall, call_costs, call_features
from cdmpp.predictor.heads.cpu_schedule import cpu_costs
from cdmpp.predictor.heads.device_features import device_features
from cdmpp.predictor.heads.gpu_schedule import schedule_costs
from cdmpp.predictor.heads.library import library_costs, target_features
from cdmpp.predictor.workload import Workload
from cdmpp.zoo.catalogue import Device

INPUT_NAMES = ("leaves", "positions", "task", "device", "scales")

Selection = NDArray[np.intp] | NDArray[np.bool] | slice  # of rows

NO_PROGRAM = CompactAst(np.zeros((1, COLUMNS), np.float32), (1,))

_CHUNK = 4096


class FeatureNames(NamedTuple):
    """The name of each column of three of the network's inputs. Columns after the named ones hold zeros."""

    leaves: tuple[str, ...]
    task: tuple[str, ...]
    device: tuple[str, ...]


class Query(NamedTuple):
    """A library's kernel. `ast` is that of its reference program, or NO_PROGRAM for a network that reads none."""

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
    head: str
    names: FeatureNames
    leaves: Floats  # queries by leaves by COLUMNS
    positions: Floats  # queries by leaves; 0, the root's place, marks padding
    task: Floats
    device: Floats
    base_us: NDArray[np.float64]
    roofline_us: NDArray[np.float64]  # the base as it would be if the schedule were unknown
    floor_us: NDArray[np.float64]
    caution: NDArray[np.float64] | float = 1.0  # a factor on the cautious latency

    def __len__(self) -> int:
        return len(self.base_us)

    @property
    def scales(self) -> Floats:
        """The logarithms of the base and of the roofline, which a label transform may need."""
        return np.log(np.stack([self.base_us, self.roofline_us], axis=1)).astype(np.float32)

    def take(self, rows: Selection) -> "Inputs":
        return replace(self, **taken(self, rows))

    def select(self, names: FeatureNames) -> "Inputs":
        """With just the columns that a network was trained on, in its order."""
        if names == self.names:
            return self
        leaves, task, device = map(_pick_columns, (self.leaves, self.task, self.device), self.names, names)
        return replace(self, names=names, leaves=leaves, task=task, device=device)

    def chunks(self) -> Iterator["Inputs"]:
        return (self.take(slice(start, start + _CHUNK)) for start in range(0, len(self), _CHUNK))

    def prediction(self, outputs: NDArray[np.floating]) -> Prediction:
        """From the network's outputs, a row for each query."""
        latency = np.maximum(self.base_us * np.exp(outputs[:, 0]), self.floor_us)
        return Prediction(latency, latency * np.exp(outputs[:, 1]) * self.caution)


def taken(arrays: object, rows: Selection) -> dict[str, Any]:
    return {name: value[rows] for name, value in vars(arrays).items() if isinstance(value, np.ndarray)}


def _pick_columns(table: Floats, names: Sequence[str], wanted: Sequence[str]) -> Floats:
    places = {name: place for place, name in enumerate(names)}
    if unknown := [name for name in wanted if name not in places]:
        # Not a DataError: pricers take that for one bad program, and go on without it.
        raise Error(
            f"The predictor reads the feature '{unknown[0]}', which this version of cdmpp lacks."
            " Upgrade cdmpp, or train or calibrate again."
        )
    return table.take([places[name] for name in wanted], axis=-1)


def library_inputs(queries: Sequence[Query]) -> Inputs:
    parts, order = [], []
    for device, rows in _by_device([query.device for query in queries]):
        crowding = np.array([queries[row].crowding for row in rows])
        costs, figures = (
            library_costs([queries[row].workload for row in rows], crowding, device),
            target_features(device),
        )
        parts.append((*_tables(costs.features, figures), costs.base, costs.base, costs.floor))
        order += rows
    names = FeatureNames(() if queries[0].ast is NO_PROGRAM else NAMES, tuple(costs.features), tuple(figures))
    return Inputs(GPU_LIBRARY, names, *_padded([query.ast for query in queries]), *_in_order(parts, order))


def call_inputs(calls: Sequence[LibraryCall], devices: Sequence[Device]) -> Inputs:
    """Each has one blank leaf."""
    costs = list(map(call_costs, calls, devices))
    task, device = list(map(call_features, calls, costs, devices)), list(map(device_features, devices))
    task_table, device_table = (np.array([[*x.values()] for x in rows], np.float32) for rows in (task, device))
    blank = np.zeros((len(calls), 1, COLUMNS), np.float32), np.ones((len(calls), 1), np.float32)
    names, base = FeatureNames((), tuple(task[0]), tuple(device[0])), np.array([cost.base for cost in costs])
    return Inputs(CPU_LIBRARY, names, *blank, task_table, device_table, base, base, np.zeros(len(calls)))


def schedule_inputs(asts: Sequence[CompactAst], devices: Sequence[Device]) -> Inputs:
    """The devices are all CPUs, or all GPUs."""
    head, columns = (CPU_SCHEDULE, CPU_NAMES) if devices[0].is_cpu else (GPU_SCHEDULE, NAMES)
    leaves, positions = _padded(asts)
    parts, order = [], []
    for device, rows in _by_device(devices):
        costs, figures = (cpu_costs if device.is_cpu else schedule_costs)(leaves[rows], device), device_features(device)
        parts.append((*_tables(costs.features, figures), costs.base, costs.roofline, costs.floor, costs.caution))
        order += rows
    names = FeatureNames(columns, tuple(costs.features), tuple(figures))
    return Inputs(head, names, leaves, positions, *_in_order(parts, order))


def _tables(task: Mapping[str, NDArray[Any]], device: Mapping[str, float]) -> tuple[Floats, Floats]:
    """Of queries on one device."""
    table = np.column_stack(list(task.values())).astype(np.float32)
    return table, np.tile(np.array(list(device.values()), np.float32), (len(table), 1))


def _by_device(devices: Sequence[Device]) -> Iterator[tuple[Device, list[int]]]:
    """Each device's rows, a chunk at a time."""
    rows_of: dict[Device, list[int]] = defaultdict(list)
    rows: list[int] = []
    for row, device in enumerate(devices):
        if not row or device is not devices[row - 1]:  # A device is slow to hash.
            rows = rows_of[device]
        rows.append(row)
    for device, rows in rows_of.items():
        yield from ((device, rows[start : start + _CHUNK]) for start in range(0, len(rows), _CHUNK))


def _in_order(parts: Sequence[Sequence[NDArray[Any]]], order: list[int]) -> list[NDArray[Any]]:
    back = np.argsort(order)
    return [np.concatenate(column)[back] for column in zip(*parts, strict=True)]


def _padded(asts: Sequence[CompactAst]) -> tuple[Floats, Floats]:
    if all(ast is NO_PROGRAM for ast in asts):
        return np.zeros((len(asts), 1, COLUMNS), np.float32), np.ones((len(asts), 1), np.float32)
    most = max(len(ast.positions) for ast in asts)
    leaves, positions = np.zeros((len(asts), most, COLUMNS), np.float32), np.zeros((len(asts), most), np.float32)
    for i, ast in enumerate(asts):
        leaves[i, : len(ast.positions)], positions[i, : len(ast.positions)] = ast.leaves, ast.positions
    return leaves, positions
