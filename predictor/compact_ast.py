"""CDMPP's compact AST: one vector for each leaf of a program's loop tree, and the leaf's place in that tree."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

COLUMNS = 164
# Raise this when a reference program or any input of the network changes.
# It retires cached ASTs and trained predictors.
PROGRAM_VERSION = 1

Floats = NDArray[np.float32]


@dataclass(frozen=True, eq=False)
class CompactAst:
    leaves: Floats  # leaves by COLUMNS
    positions: tuple[int, ...]  # of each leaf in the pre-order listing, where every node writes its id and an end mark

    def to_bytes(self) -> bytes:
        return np.column_stack([self.positions, self.leaves]).astype("<f4").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "CompactAst":
        table = np.frombuffer(data, "<f4").reshape(-1, 1 + COLUMNS)
        if not table.size or not np.isfinite(table).all():
            raise ValueError("not a compact AST")
        return cls(table[:, 1:], tuple(int(position) for position in table[:, 0]))
