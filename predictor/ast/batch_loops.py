"""The loop trees of many programs of one form, as one tree whose numbers are arrays with an entry for each program.

The names are those of `loops.py`. Where a program lacks a loop or a digit, its extent is 1.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.loops import SLACK, Buffer

Each = NDArray[np.float64]  # The last axis is that of the programs.


@dataclass(eq=False, slots=True)
class Loop:
    extent: Each
    kind: str = "serial"  # or vector, vthread, blockIdx.x or threadIdx.x. Loops with one binding have one extent.


class Digit(NamedTuple):
    stride: Each
    extent: Each
    loop: Loop
    period: Each


Index = Sequence[Digit]


class Access(NamedTuple):
    buffer: Buffer
    indices: Sequence[Index]


class Leaf(NamedTuple):
    loops: Sequence[Loop]
    write: Access
    reads: Sequence[Access]
    operations: int
    selects: bool
    unroll: Each


def quotient(index: Index, divisor: int) -> Index:
    digits = []
    for stride, extent, loop, period in index:
        above, below = stride * SLACK >= divisor, stride * extent <= divisor * SLACK
        low = np.where(above, 1, divisor / stride)
        kept = np.where(below & ~above, 1, extent / low)
        digits.append(Digit(np.where(above, stride / divisor, 1), kept, loop, period * low))
    return digits


def scaled(index: Index, factor: int) -> Index:
    return index if factor == 1 else [digit._replace(stride=digit.stride * factor) for digit in index]


def box(shape: Sequence[int], indices: Iterable[Index], fixed: frozenset[Loop], programs: int) -> list[Each]:
    """The extents of what the indices reach while the fixed loops stand still."""
    spans = (
        1 + sum([(d.extent - 1) * d.stride for d in index if d.loop not in fixed], np.zeros(programs))
        for index in indices
    )
    return [np.minimum(size, np.rint(span)) for size, span in zip(shape, spans, strict=True)]
