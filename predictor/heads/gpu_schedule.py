"""The physical base under `tvm`: how long each part of a device needs for the very program that a schedule makes.

Everything comes from the compact AST and the spec sheet, for many programs at once. Times are in microseconds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.compact import NAMES, Floats
from cdmpp.predictor.ast.footprint import SECTOR_BYTES, WARP
from cdmpp.predictor.roofline import L2_GAIN, LAUNCH_CYCLES
from cdmpp.zoo.catalogue import Device

Table = NDArray[np.float64]

# An SM's limits. Spec sheets rarely give them, and they have hardly changed since Maxwell and GCN.
_THREADS, _BLOCKS, _REGISTERS, _REGISTERS_PER_THREAD = 2048, 32, 65536, 255
_LANES = {"nvidia": 32, "amd": 64, "cpu": 1}  # threads that run in lockstep
_ADDRESS_REGISTERS = {"nvidia": 24, "amd": 10, "cpu": 24}  # AMD keeps most addresses in scalar registers
_MOST_UNITS = 128  # that four warp schedulers keep busy, though Kepler has 192
_MOST_LIVE_REGISTERS = 64  # for operands that an unrolled body loads ahead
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
    features: dict[str, Table]  # The shares of the base that the Limits and the launch have must lead.

    @property
    def roofline(self) -> Table:
        return self.launch + np.hypot(self.compute, self.memory)


def schedule_costs(leaves: Floats, device: Device) -> ScheduleCosts:
    """`leaves` is programs by leaves by columns, padded with zeros."""

    def column(name: str) -> Table:
        return np.asarray(np.exp2(leaves[..., NAMES.index(name)], dtype=np.float64) - 1)

    def count(name: str) -> Table:
        return np.maximum(column(name).round(), 1)

    cycle, lanes, addresses = 1 / device.boost_mhz, _LANES[device.vendor], _ADDRESS_REGISTERS[device.vendor]
    units = device.peak_tflops["fp32"] * 1e6 * cycle / (2 * device.sm_count)  # multiply-adds an SM starts each cycle
    blocks, threads, trips = count("blocks"), count("threads"), column("trips")
    starts, warps = column("starts_kernel").round(), np.ceil(threads / lanes)

    totals = column("kernel_local_bytes") / 4
    allowed = np.minimum(_REGISTERS_PER_THREAD, _REGISTERS / (warps * lanes))
    wanted = addresses + totals + np.minimum(column("live_bytes").max(1, keepdims=True) / 4, _MOST_LIVE_REGISTERS)
    spilt = np.clip((addresses + totals - allowed) / np.maximum(totals, 1), 0, 1)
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
    chain = stalls + instructions * np.maximum(1, _ALU_CYCLES / count("independent"))
    turns = per_sm * np.ceil(threads / WARP) * cycle
    bytes_per_us = device.bandwidth_gbs * 1e3
    by_leaf = Limits(
        issue=per_sm * warps * lanes * instructions / min(units, _MOST_UNITS) * cycle,
        shared=turns * column("shared_turns"),
        l1=turns * np.maximum(loads, column("warp_sectors") / _L1_SECTORS_PER_CYCLE),
        l2=per_sm * column("block_sectors") * SECTOR_BYTES / _L2_BYTES_PER_CYCLE * cycle,
        dram=column("wave_bytes") / bytes_per_us,
        waiting=waves * chain * cycle,
        spills=turns * arithmetic * spilt * _SPILL_CYCLES,
        dispatch=np.hypot(blocks * _DISPATCH_CYCLES, per_sm * _BLOCK_CYCLES) * starts * cycle,
    )
    limits = Limits(*(time.sum(1) for time in by_leaf))
    launch = starts.sum(1) * LAUNCH_CYCLES * cycle
    work = blocks * threads * trips * column("operations") / (1 + column("padding"))
    compute = work.sum(1) / (device.peak_tflops["fp32"] * 1e6)
    memory = column("unique_bytes").sum(1) / bytes_per_us
    base = launch + np.linalg.norm(limits, axis=0)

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
    times = limits._asdict() | {"launch": launch, "compute": compute, "memory": memory}
    stages = column("write.shared") > 0.5  # the leaves that copy operands into shared memory
    parts = {f"staging_{name}": (getattr(by_leaf, name) * stages).sum(1) for name in ("issue", "l1", "waiting")}
    parts["rolled_shared"] = (turns * column("rolled_turns")).sum(1)
    main_leaf = leaves[main]
    features = {
        **{f"share.{name}": time / base for name, time in times.items()},
        **{f"log_share.{name}": np.log(0.01 + time / base) for name, time in (times | parts).items()},
        **{f"log_{name}": np.log(figure[main]) for name, figure in of_main.items()},
        "log_l2_filled": np.log(np.clip(memory * bytes_per_us / (device.l2_mb * 2**20), 1 / 8, 8)),
        **{f"main.{name}": main_leaf[:, NAMES.index(name)] for name in _DIRECT},
    }
    floor = np.maximum.reduce([launch / 2, compute / 2, memory / L2_GAIN])
    return ScheduleCosts(launch, compute, memory, base, floor, features)
