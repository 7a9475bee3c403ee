"""The physical base under `tvm` on a CPU, from the compact AST alone. Times are in microseconds."""

import numpy as np

from cdmpp.predictor.ast.compact import Floats
from cdmpp.predictor.ast.cpu_leaves import CPU_NAMES
from cdmpp.predictor.heads.gpu_schedule import ScheduleCosts, Table
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of

SLOTS, RESOURCES = 4, 8

_LEFT_OUT = ("trips", "l1_bytes", "l2_bytes", "l3_bytes", "parallel", "write.unique", "read1.unique", "read2.unique")
_READ = [name for name in CPU_NAMES if name not in _LEFT_OUT and not name.endswith(".width")]
_PORTS = 2  # for arithmetic, and as many for loads
_CALL_CYCLES, _FORK_CYCLES, _ADD_CYCLES, _LIBRARY_CYCLES = 300, 1500, 3, 40
_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 32, 16
_REGISTERS = 28  # for running totals, with 16 lanes. Narrower vectors have half as many.


def cpu_costs(leaves: Floats, device: Device) -> ScheduleCosts:
    """`leaves` is programs by leaves by columns, padded with zeros.

    The features are those of the SLOTS longest leaves in turn. Each begins with its RESOURCES' shares of the base.
    """
    padded = np.pad(leaves, [(0, 0), (0, max(0, SLOTS - leaves.shape[1])), (0, 0)])
    times, features = _leaf_costs(padded, device)
    order = np.argsort(-times.sum(-1), axis=1, kind="stable")[..., None]
    times, features = np.take_along_axis(times, order, 1), np.take_along_axis(features, order[:, :SLOTS], 1)
    base, (compute, *_, memory, launch) = times.sum((1, 2)), times.sum(1).T
    times[:, SLOTS - 1] += times[:, SLOTS:].sum(1)
    slots = np.concatenate([times[:, :SLOTS] / base[:, None, None], features], axis=-1)
    return ScheduleCosts(launch, compute, memory, base, np.zeros(len(base)), slots.reshape(len(base), -1))


def _leaf_costs(leaves: Floats, device: Device) -> tuple[Table, Table]:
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
    held = reduces * (1 - flag("rolled_totals")) * np.minimum(1, _REGISTERS / (1 + (lanes < 16)) / totals)
    scattered = count("write.inner_run") < 0.99 * count("inner") * (1 - flag("inner_reduces"))
    scalars = column("gathered_reads") + flag("selects") + column("ragged_reads") + scattered
    reuse = np.where(reduces, count("totals") / count("inner"), 1).clip(min=1)
    operations = np.ceil(column("operations") / 2) / _PORTS + 4 * column("divisions")
    share = np.ceil(parallel / device.sm_count) / parallel
    cycles = [
        np.maximum(trips / width * registers * operations, reduces * steps * _ADD_CYCLES),
        steps * column("tile_loads") * np.where(flag("streamed_reads"), np.sqrt(pieces), 1) / _PORTS,
        trips * scalars / reuse,
        trips / width * pieces * (1 - held + held / count("chain")),
        trips * column("calls") * _LIBRARY_CYCLES / np.minimum(count("vector"), lanes),
        column("l1_bytes") / _L2_BYTES_PER_CYCLE + column("l2_bytes") / _L3_BYTES_PER_CYCLE,
    ]
    forks = (parallel > 1) * (device.sm_count > 1)
    launch = flag("starts_nest") * (_CALL_CYCLES + _FORK_CYCLES * forks) * cycle
    memory = column("unique_bytes") / (2 * device.bandwidth_gbs * 1e3)
    times = np.stack([*(part * share * cycle for part in cycles), memory, launch], axis=-1)
    figures = (
        width,
        registers * lanes / width,
        pieces,
        totals,
        0.1 + held,
        share * device.sm_count,
        reuse,
        1 + scalars,
    )
    whole = np.broadcast_to(np.log(1024 + column("unique_bytes").sum(1, keepdims=True)), trips.shape)
    shares = np.log(0.01 + times / times.sum(-1, keepdims=True).clip(min=1e-9))
    # Sizes that only say how large the task is would let the network recognise it.
    sizes = [leaves[..., CPU_NAMES.index(name)] for name in _READ]
    return times, np.concatenate([shares, np.stack([*np.log(figures), whole, *sizes], axis=-1)], axis=-1)
