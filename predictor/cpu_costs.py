"""The physical base under `tvm` on a CPU, from the compact AST alone. Times are in microseconds."""

import numpy as np

from cdmpp.predictor.compact_ast import Floats
from cdmpp.predictor.cpu_leaves import CPU_NAMES
from cdmpp.predictor.schedule_costs import ScheduleCosts, Table
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.cpus import lanes_of

_PORTS = 2  # for arithmetic, and as many for loads
_CALL_CYCLES, _FORK_CYCLES, _ADD_CYCLES, _SELECT_CYCLES, _DIVISION_CYCLES = 300, 1500, 3, 1, 2
_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 32, 16
_REGISTERS = 28  # for running totals, with 16 lanes. Narrower vectors have half as many.
_FASTEST = 4  # times the nominal peak, which no prediction exceeds


def cpu_costs(leaves: Floats, device: Device) -> ScheduleCosts:
    """`leaves` is programs by leaves by columns, padded with zeros."""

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
    pieces = np.ceil(width / lanes)
    vectors, totals, reduces = trips / width * pieces, count("totals") / width * pieces, count("reduction") > 1
    held = reduces * (1 - flag("rolled_totals")) * np.minimum(1, _REGISTERS / (1 + (lanes < 16)) / totals)
    steps = trips / count("totals")
    per_cycle = np.ceil(parallel / device.sm_count) / parallel * cycle
    arithmetic = np.maximum(vectors * np.ceil(column("operations") / 2) / _PORTS, reduces * steps * _ADD_CYCLES)
    loads = steps * column("tile_loads") * pieces / _PORTS
    scalars = column("gathered_reads") + _SELECT_CYCLES * flag("selects") + _DIVISION_CYCLES * flag("ragged_reads")
    by_leaf = per_cycle * np.stack(
        [
            arithmetic,
            loads,
            trips * scalars / np.where(reduces, count("totals") / count("inner"), 1).clip(min=1),
            vectors * (1 - held + held / count("chain")),
            column("l1_bytes") / _L2_BYTES_PER_CYCLE + column("l2_bytes") / _L3_BYTES_PER_CYCLE,
        ]
    )
    programs, times = np.arange(len(leaves)), by_leaf.sum(0)
    order = np.argsort(-np.pad(times, [(0, 0), (0, 1)]), axis=1, kind="stable")
    main, second = (programs, order[:, 0]), (programs, order[:, 1])
    second_time = np.pad(times, [(0, 0), (0, 1)])[second]
    memory = column("unique_bytes").sum(1) / (device.bandwidth_gbs * 1e3)
    forks = (flag("starts_nest") * (parallel > 1)).sum(1) * (device.sm_count > 1)
    launch = (_CALL_CYCLES + _FORK_CYCLES * forks) * cycle
    others = np.maximum(times.sum(1) - times[main] - second_time, 0)
    parts = [*(time[main] for time in by_leaf), second_time, others, memory / 2, launch]
    base = np.sum(parts, axis=0)
    compute = (trips * column("operations")).sum(1) / (device.peak_tflops["fp32"] * 1e6)
    of_main = (width, pieces * lanes / width, totals, 0.1 + held, per_cycle / cycle * device.sm_count)
    features = [
        *(part / base for part in parts),
        *(np.log(0.01 + part / base) for part in (*parts, compute)),
        *(np.log(figure[main]) for figure in of_main),
        np.log((trips > 0).sum(1)),
        np.log(1024 + column("unique_bytes").sum(1)),
    ]
    columns = np.column_stack([*features, leaves[main], np.pad(leaves, [(0, 0), (0, 1), (0, 0)])[second]])
    return ScheduleCosts(launch, compute, memory, base, compute / _FASTEST, columns)
