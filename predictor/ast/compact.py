"""CDMPP's compact AST: one vector for each leaf of a program's loop tree, and the leaf's place in that tree."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Raise this when a reference program or any input of the network changes.
# It retires cached ASTs and trained predictors.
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
COLUMNS = len(NAMES)

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class CompactAst:
    leaves: Floats  # leaves by COLUMNS, each as log2(1 + figure)
    positions: tuple[int, ...]  # of each leaf in the pre-order listing, where every node writes its id and an end mark

    def to_bytes(self) -> bytes:
        return np.column_stack([self.positions, self.leaves]).astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "CompactAst":
        table = np.frombuffer(data, "<f4").reshape(-1, 1 + COLUMNS)
        if not table.size or not np.isfinite(table).all():
            raise ValueError("not a compact AST")
        return cls(table[:, 1:], tuple(map(int, table[:, 0].tolist())))
