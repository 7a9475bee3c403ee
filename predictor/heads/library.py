"""What the network is told of a library's kernel beside the compact AST: each resource's time, and the kernel's form.

The network gives a factor for each resource from the form alone, which holds no bandwidth and no peak rate. So more
of either can only shorten a kernel. No feature names a dtype: int8 on an A100 looks like fp16 on a part with twice the
arithmetic for each byte, which is what it is.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cdmpp.predictor.roofline import STEP_BYTES, TILINGS, Column, Work, roofline_columns, throttling, tiling_times
from cdmpp.predictor.workload import KINDS, Form, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import width_of

STARTS = 2  # the first resources, whose times add to that of the others
OVERLAP = 2.5  # the norm over the others: 1 would add their times, and infinity take the longest
# Libraries have other kernels for each compiler target. One that is not listed, or was not measured, gets the average.
TARGETS = (
    *("sm_30", "sm_37", "sm_52", "sm_60", "sm_61", "sm_70", "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_90"),
    *("sm_100", "sm_120", "gfx900", "gfx906", "gfx908", "gfx90a", "gfx942", "gfx950", "gfx1030", "gfx1100"),
)

_LOAD_BYTES = (2, 4, 8, 16, 32)
# Whether the runs that are read, and those that are written, rule out each size of load.
_MISALIGNED = tuple(f"{access}_misaligned_{size}" for access in ("read", "write") for size in _LOAD_BYTES)
MISALIGNMENTS = len(_MISALIGNED)
TILING = "tiling."  # starts the names of the last features: the logarithm of each tiling's time over the best one's

_START_US = 0.8  # of a launch, that no clock shortens
_L2_BYTES_PER_CYCLE = 48  # for each SM
_L2_USABLE = 0.6  # at a working set of this share of L2, half of the bytes come from DRAM
# Rough factors on the spec sheet's times, so that the network has only small ones to learn.
_TILED_FACTOR, _ARITHMETIC_FACTOR, _DRAM_FACTOR = 1.1, 0.3, 1.15
_CYCLES_PER_STEP = 20  # of a main loop that has nothing to overlap with
# In any tiling, a depthwise convolution loads an operand for each multiply-add, and so takes this many fp32 slots.
_LOADS_PER_DEPTHWISE_STEP = 3
_MOST_STEPS = 1024  # that the network tells apart


class Resources(NamedTuple):
    """The microseconds that each would take by itself."""

    launch: Column
    start: Column
    tiled: Column
    arithmetic: Column
    dram: Column
    cache: Column
    serial: Column  # one block's main loop from end to end


class LibraryCosts(NamedTuple):
    features: dict[str, Column]  # The resources' shares of the base and the misalignments must lead.
    base: Column
    floor: Column


def library_costs(workloads: Sequence[Workload], crowding: Column, device: Device) -> LibraryCosts:
    """`crowding` is the data that competes for L2, as a multiple of each kernel's own."""
    work = Work.of(workloads, device)
    tilings = tiling_times(work, device)
    launch, compute, tiled, memory, floor = roofline_columns(work, device, tilings)
    cycles = device.sm_count * device.boost_mhz
    steps = np.where(work.matrix, work.k * work.width / STEP_BYTES, work.k)
    filled = work.bytes * crowding / (_L2_USABLE * device.l2_mb * 2**20)
    times = Resources(
        launch=launch,
        start=np.full(len(launch), _START_US),
        tiled=_TILED_FACTOR * tiled,
        arithmetic=_ARITHMETIC_FACTOR * compute * throttling(work, device),
        dram=_DRAM_FACTOR * memory * filled**2 / (1 + filled**2),
        cache=work.bytes / cycles / _L2_BYTES_PER_CYCLE,
        serial=_CYCLES_PER_STEP * steps / device.boost_mhz,
    )
    table = np.array(times)
    base = table[:STARTS].sum(0) + (table[STARTS:] ** OVERLAP).sum(0) ** (1 / OVERLAP)
    names = (*_MISALIGNED, *(f"is_{kind}" for kind in KINDS), *Form._fields)
    slower = np.log(tilings / tilings.min(axis=1, keepdims=True)) * work.matrix[:, None]
    is_depthwise = np.array([workload.shape.kind == "depthwise-conv" for workload in workloads])
    loading = np.log(_LOADS_PER_DEPTHWISE_STEP * work.peak / (device.peak_tflops["fp32"] * 1e6))
    slower += np.where(is_depthwise, np.maximum(loading, 0), 0)[:, None]
    features = {
        **{f"share.{name}": time / base for name, time in times._asdict().items()},
        **dict(zip(names, np.array(list(map(_shape_features, workloads))).T, strict=True)),
        "log_steps": np.log1p(np.minimum(steps, _MOST_STEPS)),
        "tensor_cores": work.tensor,
        "amd": np.full(len(base), device.vendor == "amd"),
        **{TILING + name: own for name, own in zip(TILINGS, slower.T, strict=True)},
    }
    return LibraryCosts(features, base, floor)


def target_features(device: Device) -> dict[str, float]:
    return {target: float(device.target == target) for target in TARGETS}


@functools.lru_cache(2048)
def _shape_features(workload: Workload) -> tuple[float, ...]:
    shape, width = workload.shape, width_of(workload.dtype)
    misaligned = (float(length * width % size > 0) for length in shape.runs for size in _LOAD_BYTES)
    return *misaligned, *(float(shape.kind == kind) for kind in KINDS), *shape.form(width)
