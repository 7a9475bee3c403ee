"""CDMPP's compact AST: one vector for each leaf of a program's loop tree, and the leaf's place in that tree."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Raise this when a reference program, a physical base or the meaning of a feature changes. It retires cached ASTs and
# trained predictors. A new feature or column needs no new version, since predictors are fed by name.
PROGRAM_VERSION = 4

# docs/training.md says what each means. A leaf describes its store, then its largest reads.
STORE_COLUMNS = (
    *("starts_kernel", "blocks", "threads", "vthreads", "vector", "trips", "innermost", "depth", "unroll_limit"),
    *("unrolled", "operations", "selects", "padding", "reduction", "reduction_threads", "independent"),
    *("register_steps", "rolled_totals", "barriers"),
    *("kernel_shared_bytes", "kernel_local_bytes", "live_bytes", "unique_bytes", "wave_bytes", "block_sectors"),
    *("warp_sectors", "global_requests", "shared_requests", "shared_turns", "rolled_turns"),
)
ACCESS_COLUMNS = (
    *("global", "shared", "local", "width", "unique", "block_unique", "thread_unique", "body_unique", "requests"),
    *("warp_unique", "warp_cost", "thread_run", "block_run", "alignment"),
)
ACCESSES = ("write", "read1", "read2")
NAMES = (*STORE_COLUMNS, *(f"{access}.{column}" for access in ACCESSES for column in ACCESS_COLUMNS))

# Among a CPU's columns, `inner` and `second` are the innermost loops.
# The tile is the running `totals` inside the innermost reduction, and `chain` the steps that add to one tile in a row.
# A read is streamed if it is contiguous in the innermost loop, gathered if strided, ragged if its index has a division.
# `l1_bytes` to `l3_bytes` are fetched into each cache. `conflict` is the power of two in the chain's stride.
_CPU_STORE_COLUMNS = (
    *("starts_nest", "parallel", "trips", "vector", "vector_pieces", "inner", "inner_reduces", "second"),
    *("second_reduces", "calls", "unroll_limit", "unrolled", "operations", "selects", "reads", "reduction", "padding"),
    *("divisions", "totals", "rolled_totals", "chain", "tile_loads", "streamed_reads", "gathered_reads"),
    *("ragged_reads", "split_loops", "local_bytes", "l1_bytes", "l2_bytes", "l3_bytes", "unique_bytes", "tile_depth"),
    "outer_reduction",
)
CPU_ACCESS_COLUMNS = (
    *("width", "unique", "local", "inner_stride", "inner_run", "inner_unique", "second_stride", "tile_unique"),
    *("tile_stride", "chain_stride", "chain_unique", "conflict", "ragged"),
)
CPU_NAMES = (*_CPU_STORE_COLUMNS, *(f"{access}.{column}" for access in ACCESSES for column in CPU_ACCESS_COLUMNS))
# One transformer reads both kinds of leaf, so the shorter ends in zeros.
COLUMNS = max(len(NAMES), len(CPU_NAMES))

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class CompactAst:
    leaves: Floats  # leaves by COLUMNS, each as log2(1 + figure)
    positions: tuple[int, ...]  # of each leaf in the pre-order listing, where every node writes its id and an end mark

    @classmethod
    def of(cls, figures: Sequence[Sequence[float]], positions: tuple[int, ...]) -> "CompactAst":
        return cls(leaves_of(np.array(figures, np.float64)), positions)

    def rearranged(self, stored: Sequence[str], names: Sequence[str]) -> "CompactAst":
        """From the columns that it was stored with to these. One that was added since holds zeros."""
        places = [stored.index(name) if name in stored else len(stored) for name in names]
        return CompactAst(to_width(to_width(self.leaves, len(stored) + 1)[:, places], COLUMNS), self.positions)

    def to_bytes(self) -> bytes:
        return np.column_stack([self.positions, self.leaves]).astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes, columns: int = COLUMNS) -> "CompactAst":
        table = np.frombuffer(data, "<f4").reshape(-1, 1 + columns)
        if not table.size or not np.isfinite(table).all():
            raise ValueError("not a compact AST")
        return cls(table[:, 1:], tuple(map(int, table[:, 0].tolist())))


def leaves_of(figures: NDArray[np.float64]) -> Floats:
    return to_width(np.log2(1 + figures).astype(np.float32), COLUMNS)


def to_width(table: Floats, width: int) -> Floats:
    """Add columns of zeros to the end of the last axis, or drop them from it."""
    if (missing := width - table.shape[-1]) <= 0:
        return table[..., :width]
    return np.concatenate([table, np.zeros((*table.shape[:-1], missing), np.float32)], axis=-1)
