"""The physical base: what a spec sheet alone says about a kernel. Times are in microseconds.

No time here grows with a device's bandwidth or peak rates, and none falls as the work grows.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from math import hypot, sqrt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.workload import Attention, Conv, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES, width_of

Column = NDArray[np.float64]

# The shortest measured kernels take about 2 us at 1.5 GHz, however little they do.
LAUNCH_CYCLES = 3000
# How far measured kernels beat the roofline: Winograd and FFT convolutions multiply less than the nominal count,
# and L2 is faster than DRAM.
WINOGRAD_GAIN = 3.0
L2_GAIN = 4.0
STEP_BYTES = 64  # of one operand's row, for each turn of a product's main loop

_LAUNCH_BOUND = 4  # a launch-bound kernel takes less than this many launches
_FEED_BYTES_PER_CYCLE = 96  # of operands into one SM
_STEP_CYCLES = 64  # the least that a turn of the main loop takes
_SPLITS: Column = np.array([1.0, 2, 4, 8, 16])[:, None, None]  # of a product's reduction among thread blocks
_MERGE_CYCLES = 4500  # to add the parts of a split reduction up
_SIDES = (16, 32, 64, 128, 256)
_AREAS = tuple(2**power for power in range(10, 16))
_TILES: Column = np.array([(m, area // m) for area in _AREAS for m in _SIDES if area // m in _SIDES], float).T
_AREA_STARTS = np.searchsorted(_TILES.prod(axis=0), _AREAS)
# The kinds of schedule that a library chooses among: a tile's area, and whether thread blocks share its reduction.
TILINGS = tuple(f"{area}.{reduction}" for reduction in ("whole", "split") for area in _AREAS)
_MOST_QUERIES = 128  # in a tile of attention
_EARLY_TENSOR_CORES = {"sm_70": (16,), "sm_72": (16, 8), "sm_75": (16, 8)}  # the bits of the dtypes that they take
_MOST_VECTOR_GAIN = 4.5  # of a narrow dtype's peak over fp32's, without tensor cores
_SUM_BYTES = 4  # of a partial sum
_VECTOR_WATTS = 1.8  # for each SM and GHz: with these, the vector units hold the boost clock


@dataclass(frozen=True)
class Roofline:
    launch: float
    compute: float  # at the peak rate
    tiled: float  # in whole tiles on whole SMs, at the clock that the power limit allows
    memory: float
    floor: float  # the hard floor: no prediction goes under it

    @property
    def base(self) -> float:
        """Compute and memory overlap, but least well where they are equal."""
        return self.launch + hypot(self.tiled, self.memory)

    def bound(self, latency: float) -> str:
        """A kernel that is too small to fill the device, and still slow, is bound by the SMs that it does use."""
        if latency < _LAUNCH_BOUND * self.launch and max(self.tiled, self.memory) < self.launch:
            return "launch"
        return "compute" if self.tiled > self.memory else "memory"


class Work(NamedTuple):
    """Workloads on one device, a row for each."""

    batch: Column
    m: Column
    n: Column
    k: Column
    flops: Column
    vector_ops: Column
    bytes: Column
    width: Column
    packing: Column
    matrix: Column  # this and the next two are 0 or 1
    attention: Column
    transformable: Column  # by Winograd or an FFT
    peak: Column  # operations per microsecond of the units that run the main loop
    tensor: Column  # 1 if those are tensor cores

    @classmethod
    def of(cls, workloads: Sequence[Workload], device: Device) -> "Work":
        units = functools.cache(functools.partial(_units, device))
        rows = [(*_sizes(work), *units(work.dtype, work.shape.on_matrix_units)) for work in workloads]
        return cls(*np.array(rows, float).reshape(-1, len(cls._fields)).T)


@functools.lru_cache(2048)
def _sizes(workload: Workload) -> tuple[float, ...]:
    shape, nest = workload.shape, workload.shape.nest
    vector_ops = workload.epilogue_ops * nest.batch * nest.m * nest.n + shape.vector_ops
    kinds = shape.on_matrix_units, isinstance(shape, Attention), isinstance(shape, Conv) and shape.window_area > 1
    return *nest, shape.flops, vector_ops, workload.bytes, width_of(workload.dtype), workload.packing, *kinds


def uses_tensor_cores(device: Device, dtype: str) -> bool:
    """For a matrix product. On a device with no known compiler target, the peaks tell."""
    peaks = device.peak_tflops
    if device.is_modern:
        return dtype != "fp32"
    if device.target.startswith(("sm_", "gfx")):
        gtx = device.target == "sm_75" and peaks.get("fp16", 0) < 2.1 * peaks["fp32"]  # Turing's GTX cards have none.
        return DTYPES[dtype].bits in _EARLY_TENSOR_CORES.get(device.target, ()) and not gtx
    return dtype != "fp32" and peaks[dtype] > _MOST_VECTOR_GAIN * peaks["fp32"]


def _units(device: Device, dtype: str, matrix: bool) -> tuple[float, bool]:
    peaks = device.peak_tflops
    if matrix:
        return device.matrix_tflops(dtype) * 1e6, uses_tensor_cores(device, dtype)
    # Vector units take two 16-bit or four 8-bit values to an instruction at best, and never outrun the dtype's peak.
    return min(peaks["fp32"] * (1 if width_of(dtype) == 4 else 2), device.matrix_tflops(dtype)) * 1e6, False


def roofline(workload: Workload, device: Device) -> Roofline:
    return rooflines([workload], device)[0]


def rooflines(workloads: Sequence[Workload], device: Device) -> list[Roofline]:
    return [Roofline(*row) for row in np.transpose(roofline_columns(Work.of(workloads, device), device)).tolist()]


def roofline_columns(
    work: Work, device: Device, tilings: Column | None = None
) -> tuple[Column, Column, Column, Column, Column]:
    """The fields of each row's Roofline. A caller that has the `tiling_times` already may pass them."""
    tilings = tiling_times(work, device) if tilings is None else tilings
    main_loop, vector = work.flops / work.peak, work.vector_ops / (device.peak_tflops["fp32"] * 1e6)
    bytes_per_us = device.bandwidth_gbs * 1e3
    launch, memory = np.full(len(main_loop), LAUNCH_CYCLES / device.boost_mhz), work.bytes / bytes_per_us
    least_compute = main_loop / np.where(work.transformable, WINOGRAD_GAIN, 1)
    floor = np.max([launch / 2, least_compute, memory / L2_GAIN, memory - device.l2_mb * 2**20 / bytes_per_us], axis=0)
    tiled = np.where(work.matrix, tilings.min(axis=1), main_loop)
    return launch, main_loop + vector, tiled + vector, memory, floor


def throttling(work: Work, device: Device) -> Column:
    """The boost clock over the one that a busy part holds.

    Tensor cores pull it about halfway down to the base clock. Vector units do so only where power is short.
    """
    tensor = sqrt(max(1, device.boost_mhz / device.base_mhz))
    vector = max(1, _VECTOR_WATTS * device.sm_count * device.boost_mhz / 1e3 / device.tdp_w)
    return np.where(work.tensor, tensor, min(tensor, vector))


def tiling_times(work: Work, device: Device) -> Column:
    """Rows by TILINGS: the main loop in the best tile of that kind, with padding, idle SMs and the feed of operands."""
    rows = Work(*(column[:, None] for column in work))
    feed = _FEED_BYTES_PER_CYCLE * device.boost_mhz
    m: Column = np.where(rows.attention, np.minimum(_TILES[0], _MOST_QUERIES), _TILES[0])
    n: Column = np.where(rows.attention, rows.n, _TILES[1])
    depth = np.ceil(rows.k * rows.width / STEP_BYTES) * STEP_BYTES / rows.width
    depth *= np.where(rows.attention, rows.flops / np.maximum(2 * rows.batch * rows.m * rows.n * rows.k, 1), 1)
    arithmetic, throttle = 2 * m * n * device.sm_count / rows.peak, throttling(rows, device)
    waiting = np.maximum((m + n * rows.packing) / feed, _STEP_CYCLES / STEP_BYTES / device.boost_mhz) * rows.width
    load = rows.batch * np.ceil(rows.m / m) * np.ceil(rows.n / np.maximum(n, 1)) * _SPLITS / device.sm_count
    waves = np.maximum(1, (load + np.ceil(load)) / 2)  # Blocks do not end together, so a last wave costs less.
    # Idle SMs draw no power, so they leave the clock of the others higher.
    step = np.maximum(waves * np.maximum(arithmetic, waiting), load * arithmetic * throttle)
    written = m * n * np.where(_SPLITS > 1, _SUM_BYTES, rows.width) / feed
    parts = _SPLITS * rows.batch * rows.m * rows.n * _SUM_BYTES / (feed / 2 * device.sm_count)
    merge = np.where(_SPLITS > 1, _MERGE_CYCLES / device.boost_mhz + parts, 0)
    times = depth / _SPLITS * step + waves * written + merge
    return np.hstack([np.minimum.reduceat(own, _AREA_STARTS, axis=1) for own in (times[0], times[1:].min(axis=0))])
