"""What the network is told of a library's kernel beside the compact AST: each resource's time, and the kernel's form.

The network gives a factor for each resource from the form alone, which holds no bandwidth and no peak rate. So more
of either can only shorten a kernel. No feature names a dtype: int8 on an A100 looks like fp16 on a part with twice the
arithmetic for each byte, which is what it is.
"""

import functools
from collections.abc import Sequence
from math import log, prod
from typing import NamedTuple

import numpy as np

from cdmpp.predictor.roofline import STEP_BYTES, Column, Work, roofline_columns, throttling
from cdmpp.predictor.workload import KINDS, MATRIX_KINDS, Attention, Conv, Rows, Window, Workload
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
MISALIGNMENTS = 2 * len(_LOAD_BYTES)  # whether the runs that are read, and those written, rule out each size of load

_START_US = 0.8  # of a launch, that no clock shortens
_L2_BYTES_PER_CYCLE = 48  # for each SM
_L2_USABLE = 0.6  # at a working set of this share of L2, half of the bytes come from DRAM


class Resources(NamedTuple):
    """Microseconds. Where the network would otherwise have to learn a large factor, a rough one is in already."""

    launch: Column
    start: Column
    tiled: Column
    arithmetic: Column
    dram: Column
    cache: Column
    serial: Column  # one block's main loop from end to end


class LibraryCosts(NamedTuple):
    features: Column  # rows of the resources' shares of the base, the misalignments, and then the form
    base: Column
    floor: Column


def library_costs(workloads: Sequence[Workload], crowding: Column, device: Device) -> LibraryCosts:
    """`crowding` is the data that competes for L2, as a multiple of each kernel's own."""
    work = Work.of(workloads, device)
    launch, compute, tiled, memory, floor = roofline_columns(work, device)
    cycles = device.sm_count * device.boost_mhz
    steps = np.where(work.matrix, work.k * work.width / STEP_BYTES, work.k)
    filled = work.bytes * crowding / (_L2_USABLE * device.l2_mb * 2**20)
    times = Resources(
        launch=launch,
        start=np.full(len(launch), _START_US),
        tiled=1.1 * tiled,
        arithmetic=0.3 * compute * throttling(work, device),
        dram=1.15 * memory * filled**2 / (1 + filled**2),
        cache=work.bytes / cycles / _L2_BYTES_PER_CYCLE,
        serial=20 * steps / device.boost_mhz,
    )
    table = np.array(times)
    base = table[:STARTS].sum(0) + (table[STARTS:] ** OVERLAP).sum(0) ** (1 / OVERLAP)
    on_device = [
        np.log1p(np.minimum(steps, 1024)),
        work.tensor,
        np.full(len(base), device.vendor == "amd"),
    ]
    features = np.column_stack([*(table / base), np.array(list(map(_form, workloads))), *on_device])
    return LibraryCosts(features, base, floor)


def target_code(device: Device) -> list[float]:
    return [float(device.target == target) for target in TARGETS]


@functools.lru_cache(4096)
def _form(workload: Workload) -> tuple[float, ...]:
    shape, nest, width = workload.shape, workload.shape.nest, width_of(workload.dtype)
    window, (read, written) = shape if isinstance(shape, Window) else None, _contiguous(workload)
    return (
        *(float(length * width % size > 0) for length in (read, written) for size in _LOAD_BYTES),
        *(float(shape.kind == kind) for kind in KINDS),
        _bounded_log(nest.n, 1, 1024) if shape.kind != "pointwise" else 0.0,
        _bounded_log(read if shape.kind in ("conv", "grouped-conv") else 64, 1, 64),
        _bounded_log(nest.batch, 1, 4) if shape.kind == "matmul" else 0.0,
        log(prod(window.kernel)) if window else 0.0,
        log(prod(window.stride)) if window else 0.0,
        _bounded_log(shape.cols * width, 64, 2**16) if isinstance(shape, Rows) else 0.0,
        float(isinstance(shape, Attention) and shape.causal and shape.q_len > 1),
        _bounded_log(nest.m, 1, 4096) if shape.kind in MATRIX_KINDS else 0.0,
    )


def _contiguous(workload: Workload) -> tuple[int, int]:
    """The lengths of the runs that are read and written. Their alignment sets the width of a load."""
    shape, nest = workload.shape, workload.shape.nest
    if isinstance(shape, Conv) and shape.kind in MATRIX_KINDS:
        return shape.channels // shape.groups, nest.n
    if shape.kind == "pointwise":
        return 32, 32
    return (nest.k if shape.kind == "matmul" else nest.n), nest.n


def _bounded_log(value: float, low: float, high: float) -> float:
    return log(min(max(value, low), high))
