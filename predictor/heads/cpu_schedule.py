"""The physical base under `tvm` on a CPU, from the compact AST alone. Times are in microseconds."""

import numpy as np

from cdmpp.predictor.ast.compact import CPU_NAMES, Floats
from cdmpp.predictor.heads.gpu_schedule import ScheduleCosts, Table
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of

SLOTS = 4  # leaves that the network reads
_RESOURCES = ("arithmetic", "loads", "scalar_loads", "stores", "calls", "caches", "memory", "launch")
RESOURCES = len(_RESOURCES)

# Sizes that only say how large the task is would let the network recognise it.
_LEFT_OUT = ("trips", "l1_bytes", "l2_bytes", "l3_bytes", "parallel", "write.unique", "read1.unique", "read2.unique")
_READ = [name for name in CPU_NAMES if name not in _LEFT_OUT and not name.endswith(".width")]
_PORTS = 2  # for arithmetic, and as many for loads
_CALL_CYCLES, _FORK_CYCLES, _ADD_CYCLES, _DIVISION_CYCLES, _LIBRARY_CYCLES = 300, 1500, 3, 4, 40
_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 32, 16
_REGISTERS = 28  # for running totals, with 16 lanes. Narrower vectors have half as many.


def cpu_costs(leaves: Floats, device: Device) -> ScheduleCosts:
    """`leaves` is programs by leaves by columns, padded with zeros.

    The features are those of the SLOTS longest leaves in turn. Each begins with its RESOURCES' shares of the base.
    """
    padded = np.pad(leaves, [(0, 0), (0, max(0, SLOTS - leaves.shape[1])), (0, 0)])
    times, features = _leaf_costs(padded, device)
    order = np.argsort(-times.sum(-1), axis=1, kind="stable")[..., None]
    times = np.take_along_axis(times, order, 1)
    figures = np.take_along_axis(np.stack(list(features.values()), axis=-1), order[:, :SLOTS], 1)
    base, (compute, *_, memory, launch) = times.sum((1, 2)), times.sum(1).T
    times[:, SLOTS - 1] += times[:, SLOTS:].sum(1)
    slots = np.concatenate([times[:, :SLOTS] / base[:, None, None], figures], axis=-1)
    per_slot = (*(f"share.{name}" for name in _RESOURCES), *features)
    names = (f"leaf{slot}.{name}" for slot in range(SLOTS) for name in per_slot)
    columns = dict(zip(names, slots.reshape(len(base), -1).T, strict=True))
    return ScheduleCosts(launch, compute, memory, base, np.zeros(len(base)), np.ones(len(base)), columns)


def _leaf_costs(leaves: Floats, device: Device) -> tuple[Table, dict[str, Table]]:
    """For each program and leaf: the time of each resource, and the features."""

    def column(name: str) -> Table:
        return np.asarray(np.exp2(leaves[..., CPU_NAMES.index(name)], dtype=np.float64) - 1)

    def count(name: str) -> Table:
        return np.maximum(column(name).round(), 1)

    def flag(name: str) -> Table:
        return column(name).round().clip(max=1)

    lanes, cycle, trips, parallel = lanes_of(device), 1 / device.boost_mhz, column("trips"), count("parallel")
    # TVM gives up a vector under a predicate. LLVM makes one of a plain inner loop by itself.
    by_llvm = (1 - flag("inner_reduces")) * (1 - flag("gathered_reads")) * (count("inner") >= lanes)
    width = np.where(count("vector") > 1, count("vector"), np.where(by_llvm, count("inner"), 1))
    width = np.where(column("padding") > 1e-3, np.minimum(width, lanes // 4), width).clip(min=1)
    registers, reduces = np.ceil(width / lanes), count("reduction") > 1
    # A vector that fills no register is loaded and stored in halves, quarters and so on.
    pieces = width // lanes + np.bitwise_count(width.astype(np.int64) % lanes)
    totals, steps = count("totals") / width * registers, trips / count("totals")
    held = (
        reduces * (1 - flag("rolled_totals")) * np.minimum(1, (_REGISTERS if lanes >= 16 else _REGISTERS / 2) / totals)
    )
    scattered = count("write.inner_run") < 0.99 * count("inner") * (1 - flag("inner_reduces"))
    scalars = column("gathered_reads") + flag("selects") + column("ragged_reads") + scattered
    reuse = np.where(reduces, count("totals") / count("inner"), 1).clip(min=1)
    operations = np.ceil(column("operations") / 2) / _PORTS + _DIVISION_CYCLES * column("divisions")
    share = np.ceil(parallel / device.sm_count) / parallel
    cycles = [
        np.maximum(trips / width * registers * operations, reduces * steps * _ADD_CYCLES),
        steps * column("tile_loads") * np.where(flag("streamed_reads"), np.sqrt(pieces), 1) / _PORTS,
        trips * scalars / reuse,
        trips / width * pieces * (1 - held + held / count("chain")),
        trips * column("calls") * _LIBRARY_CYCLES / np.minimum(count("vector"), lanes),
        column("l1_bytes") / _L2_BYTES_PER_CYCLE + column("l2_bytes") / _L3_BYTES_PER_CYCLE,
    ]
    forks = (parallel > 1) & (device.sm_count > 1)
    launch = flag("starts_nest") * (_CALL_CYCLES + _FORK_CYCLES * forks) * cycle
    memory = column("unique_bytes") / (2 * device.bandwidth_gbs * 1e3)
    times = np.stack([*(part * share * cycle for part in cycles), memory, launch], axis=-1)
    shares = np.log(0.01 + times / times.sum(-1, keepdims=True).clip(min=1e-9))
    whole = np.log(1024 + column("unique_bytes").sum(1, keepdims=True))
    return times, {
        **{f"log_share.{name}": shares[..., i] for i, name in enumerate(_RESOURCES)},
        "log_width": np.log(width),
        "log_vector_padding": np.log(registers * lanes / width),
        "log_pieces": np.log(pieces),
        "log_total_registers": np.log(totals),
        "log_held": np.log(0.1 + held),
        "log_imbalance": np.log(share * device.sm_count),
        "log_reuse": np.log(reuse),
        "log_scalars": np.log(1 + scalars),
        "log_program_bytes": np.broadcast_to(whole, trips.shape),
        **{name: leaves[..., CPU_NAMES.index(name)] for name in _READ},
    }
