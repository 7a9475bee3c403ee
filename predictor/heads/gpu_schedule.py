"""The physical base under `tvm`: how long each part of a device needs for the very program that a schedule makes.

Everything comes from the compact AST and the spec sheet, for many programs at once. Times are in microseconds.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.compact import NAMES, Floats
from cdmpp.predictor.ast.footprint import SECTOR_BYTES, WARP
from cdmpp.predictor.roofline import L2_GAIN, LAUNCH_CYCLES
from cdmpp.zoo.catalogue import Device

Table = NDArray[np.float64]

# An SM's limits. Spec sheets rarely give them, and they have hardly changed since Maxwell and GCN.
_THREADS, _BLOCKS, _REGISTERS = 2048, 32, 65536
_MOST_UNITS = 128  # that four warp schedulers keep busy, though Kepler has 192
_MOST_LIVE_REGISTERS = 64  # for operands that an unrolled body loads ahead
# Whether a thread that is short of registers spills depends on the compiler, and a spill can cost thirty times. So the
# cautious latency grows if a thread holds over this share of its registers, and its operands would overfill the rest.
_CROWDED_REGISTERS, _SPILL_CAUTION = 0.6, 1.3
_L1_SECTORS_PER_CYCLE, _L2_BYTES_PER_CYCLE = 4, 16
_MEMORY_CYCLES, _SHARED_CYCLES, _ALU_CYCLES, _SPILL_CYCLES = 500, 25, 4, 24
_DISPATCH_CYCLES, _BLOCK_CYCLES = 2, 40  # for each block: of the one unit that feeds all SMs, and of its own SM
_LOADS_IN_FLIGHT = 16
_LOAD_INSTRUCTIONS, _PREDICATE_INSTRUCTIONS = 4, 6  # for a load from global memory, and for a condition on it
# The main leaf's columns that the decoder reads directly: those that do not grow with the size of the workload.
_READ_COLUMNS = ("thread_unique", "body_unique", "warp_unique", "warp_cost", "thread_run")
_DIRECT = (
    *("threads", "vthreads", "vector", "innermost", "depth", "unroll_limit", "unrolled", "selects"),
    *("reduction_threads", "independent", "register_steps", "rolled_totals", "kernel_shared_bytes"),
    *("kernel_local_bytes", "live_bytes", "write.thread_unique", "write.body_unique", "write.thread_run"),
    *(f"{read}.{column}" for read in ("read1", "read2") for column in _READ_COLUMNS),
)


class _Sm(NamedTuple):
    """How an SM runs a warp. The defaults describe a generic one, which differs by vendor only in the first two."""

    lanes: int  # threads that run in lockstep
    address_registers: int  # AMD keeps most addresses in scalar registers
    thread_registers: int = 255
    staging_registers: int = 0  # the most that hold operands on their way to shared memory
    spare_issue_slots: bool = False  # whether loads and address arithmetic issue beside the multiply-adds
    issue_cycles: int = 1  # between two instructions of one warp
    turn_lanes: int = WARP  # a block's memory accesses are padded to a multiple of this many threads
    l1_cycles: int = 1  # for the accesses of 32 threads


_GENERIC_SMS = {"nvidia": _Sm(32, 24), "amd": _Sm(64, 10), "cpu": _Sm(1, 24)}
_SMS = _GENERIC_SMS | {
    # Four schedulers issue 128 lanes a cycle, even where the SM has only 64 multiply-add units, as on V100 and A100.
    "nvidia": _GENERIC_SMS["nvidia"]._replace(staging_registers=16, spare_issue_slots=True),
    # GCN runs a wavefront on 16 lanes in four cycles, and its L1 moves 64 bytes a cycle. TVM's kernels spill beyond 64
    # registers whatever their block size, which is what a block of 1,024 threads would leave each.
    "amd": _GENERIC_SMS["amd"]._replace(
        thread_registers=64, staging_registers=16, issue_cycles=4, turn_lanes=64, l1_cycles=2
    ),
}


class Limits(NamedTuple):
    """The time that each resource would need by itself."""

    issue: Table
    shared: Table
    l1: Table
    l2: Table
    dram: Table
    waiting: Table  # one warp's chain of dependent instructions, for each wave
    spills: Table
    dispatch: Table  # of thread blocks


@dataclass(frozen=True)
class ScheduleCosts:
    launch: Table
    compute: Table  # at the peak rate
    memory: Table  # each tensor once
    base: Table
    floor: Table
    caution: Table  # a factor on the cautious latency, for a cliff that the network may miss
    features: dict[str, Table]  # The times that the network corrects, over the base, must lead.

    @property
    def roofline(self) -> Table:
        return self.launch + np.hypot(self.compute, self.memory)


class _Run(NamedTuple):
    """Programs on one kind of SM."""

    times: dict[str, Table]  # of the Limits, and then of the launch
    total: Table
    parts: dict[str, Table]  # of those times
    of_main: dict[str, Table]  # figures of the main leaf
    pressure: dict[str, Table]  # on that leaf's registers
    main_leaf: Floats


def schedule_costs(leaves: Floats, device: Device) -> ScheduleCosts:
    """`leaves` is programs by leaves by columns, padded with zeros.

    The network corrects the times on the vendor's own SM, whose features start with `sm.`. The base and the other
    features are those of a generic SM, since stored predictors were trained on them.
    """
    column, count = partial(_column, leaves), partial(_count, leaves)
    generic, own = (_run(leaves, device, sms[device.vendor]) for sms in (_GENERIC_SMS, _SMS))
    launch, bytes_per_us = generic.times["launch"], device.bandwidth_gbs * 1e3
    work = count("blocks") * count("threads") * column("trips") * column("operations") / (1 + column("padding"))
    compute = work.sum(1) / (device.peak_tflops["fp32"] * 1e6)
    memory = column("unique_bytes").sum(1) / bytes_per_us
    base, times = generic.total, generic.times | {"compute": compute, "memory": memory}
    features = {
        **{f"sm.share.{name}": time / base for name, time in own.times.items()},
        **{f"sm.log_share.{name}": np.log(0.01 + time / own.total) for name, time in (own.times | own.parts).items()},
        **{f"sm.log_{name}": np.log(figure) for name, figure in (own.of_main | own.pressure).items()},
        **{f"share.{name}": time / base for name, time in times.items()},
        **{f"log_share.{name}": np.log(0.01 + time / base) for name, time in (times | generic.parts).items()},
        **{f"log_{name}": np.log(figure) for name, figure in generic.of_main.items()},
        "log_l2_filled": np.log(np.clip(memory * bytes_per_us / (device.l2_mb * 2**20), 1 / 8, 8)),
        **{f"main.{name}": generic.main_leaf[:, NAMES.index(name)] for name in _DIRECT},
    }
    floor = np.maximum.reduce([launch / 2, compute / 2, memory / L2_GAIN])
    may_spill = (own.pressure["held_registers"] > _CROWDED_REGISTERS) & (own.pressure["peak_registers"] > 1)
    return ScheduleCosts(launch, compute, memory, base, floor, np.where(may_spill, _SPILL_CAUTION, 1), features)


def _column(leaves: Floats, name: str) -> Table:
    return np.asarray(np.exp2(leaves[..., NAMES.index(name)], dtype=np.float64) - 1)


def _count(leaves: Floats, name: str) -> Table:
    return np.maximum(_column(leaves, name).round(), 1)


def _run(leaves: Floats, device: Device, sm: _Sm) -> _Run:
    column, count = partial(_column, leaves), partial(_count, leaves)
    cycle, lanes, addresses = 1 / device.boost_mhz, sm.lanes, sm.address_registers
    units = device.peak_tflops["fp32"] * 1e6 * cycle / (2 * device.sm_count)  # multiply-adds an SM starts each cycle
    blocks, threads, trips = count("blocks"), count("threads"), column("trips")
    starts, warps = column("starts_kernel").round(), np.ceil(threads / lanes)

    stages = column("write.shared") > 0.5  # the leaves that copy operands into shared memory
    # A thread loads these elements into registers in each refill of shared memory.
    staged = (column("global_requests") / count("barriers") * stages).sum(1, keepdims=True)
    totals = column("kernel_local_bytes") / 4
    held = totals + np.minimum(staged, sm.staging_registers)
    allowed = np.minimum(sm.thread_registers, _REGISTERS / (warps * lanes))
    wanted = addresses + totals + np.minimum(column("live_bytes").max(1, keepdims=True) / 4, _MOST_LIVE_REGISTERS)
    spilt = np.clip((addresses + held - allowed) / np.maximum(held, 1), 0, 1)
    by_registers = _REGISTERS / (warps * lanes * np.minimum(wanted, allowed))
    by_shared = device.shared_kb_per_sm * 1024 / count("kernel_shared_bytes")
    fit = np.maximum(np.minimum.reduce([by_registers, by_shared, _THREADS / (warps * lanes)]).clip(max=_BLOCKS) // 1, 1)
    per_sm = np.ceil(blocks / device.sm_count)
    resident, waves = np.minimum(fit, per_sm), np.ceil(per_sm / fit)

    arithmetic = trips * np.ceil(column("operations").round() / 2)
    loads, shared_loads = column("global_requests"), column("shared_requests")
    per_load = _LOAD_INSTRUCTIONS + _PREDICATE_INSTRUCTIONS * column("selects")
    instructions = arithmetic + shared_loads + loads * per_load + addresses * starts
    in_flight = np.clip(loads / count("barriers"), 1, _LOADS_IN_FLIGHT)
    stalls = loads / in_flight * _MEMORY_CYCLES * (column("live_bytes") > 0) + _SHARED_CYCLES * column("barriers")
    chain = stalls + instructions * np.maximum(sm.issue_cycles, _ALU_CYCLES / count("independent"))
    turns = per_sm * np.ceil(threads / sm.turn_lanes) * sm.turn_lanes / WARP * cycle
    busy_units = min(units, _MOST_UNITS)
    issue_lanes = _MOST_UNITS if sm.spare_issue_slots else busy_units
    by_leaf = Limits(
        issue=per_sm * warps * lanes * np.maximum(instructions / issue_lanes, arithmetic / busy_units) * cycle,
        shared=turns * column("shared_turns"),
        l1=turns * sm.l1_cycles * np.maximum(loads, column("warp_sectors") / _L1_SECTORS_PER_CYCLE),
        l2=per_sm * column("block_sectors") * SECTOR_BYTES / _L2_BYTES_PER_CYCLE * cycle,
        dram=column("wave_bytes") / (device.bandwidth_gbs * 1e3),
        waiting=waves * chain * cycle,
        spills=turns * arithmetic * spilt * _SPILL_CYCLES,
        dispatch=np.hypot(blocks * _DISPATCH_CYCLES, per_sm * _BLOCK_CYCLES) * starts * cycle,
    )
    launch = starts.sum(1) * LAUNCH_CYCLES * cycle

    main = np.arange(len(leaves)), np.argmax(by_leaf.issue * (arithmetic + 1) * (trips > 0), axis=1)
    of_main = {
        "resident_warps": resident * warps,
        "resident_blocks": resident,
        "fitting_blocks": fit,
        "waves": waves.clip(max=64),
        "sm_padding": per_sm * device.sm_count / blocks,
        "wave_padding": waves * resident / per_sm,
        "warp_padding": warps * lanes / threads,
        "wanted_registers": wanted / allowed,
        "blocks_by_registers": by_registers.clip(max=64),
        "blocks_by_shared": by_shared.clip(max=64),
        "spilt": 0.02 + spilt,
        "trips_per_barrier": trips / count("barriers") + 1,
        "barriers": count("barriers").clip(max=256),
        "shared_loads_per_trip": 0.01 + shared_loads / (trips + 1),
        "needed_registers": (addresses + totals) / allowed,
        "has_rolled_totals": count("rolled_totals").clip(max=2),
        "rolled_steps": np.where(count("rolled_totals") > 1, count("register_steps"), 1),
    }
    parts = {f"staging_{name}": (getattr(by_leaf, name) * stages).sum(1) for name in ("issue", "l1", "waiting")}
    parts["rolled_shared"] = (turns * column("rolled_turns")).sum(1)
    pressure = {
        "staged": np.broadcast_to(1 + staged, held.shape),
        "held_registers": (addresses + held) / allowed,
        "peak_registers": (wanted + held - totals) / allowed,
    }
    limits = Limits(*(time.sum(1) for time in by_leaf))
    times, total = limits._asdict() | {"launch": launch}, launch + np.linalg.norm(limits, axis=0)
    of_main, pressure = ({name: figure[main] for name, figure in table.items()} for table in (of_main, pressure))
    return _Run(times, total, parts, of_main, pressure, leaves[main])
