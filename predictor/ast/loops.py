"""A scheduled program as a loop tree, with just enough of its indices to say which elements a set of loops touches.

A fused loop moves along several dimensions of a tensor, like the digits of a number. Where a split does not fall
between two digits, it cuts one into parts with fractional extents. Whole footprints then stay exact, and the
footprint of a part is an average.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

CALL_OPERATIONS = 4  # an exponential and the like run at a quarter of the rate
SLACK = 1.000001

_AnyLoop = TypeVar("_AnyLoop")


@dataclass(eq=False, slots=True)
class Loop:
    extent: int
    kind: str = "serial"  # or unrolled, vector, parallel, vthread, or a binding such as threadIdx.x


class Digit(NamedTuple):
    """Each time the loop has made `period` trips, an index moves by `stride`. It takes `extent` values."""

    stride: float
    extent: float
    loop: Loop
    period: float = 1


Index = Sequence[Digit]  # their sum


@dataclass(eq=False, slots=True)
class Buffer:
    name: str
    scope: str  # global, shared or local
    shape: Sequence[int]
    width: int  # of an element, in bytes


class Access(NamedTuple):
    buffer: Buffer
    indices: Sequence[Index]


class Leaf(NamedTuple):
    """A store. Filling with a constant is none, and `reads` leaves out the running total of a reduction."""

    loops: Sequence[Loop]  # outermost first; leaves under one loop share the object
    write: Access
    reads: Sequence[Access]
    operations: int  # on values, for each store; a multiply-add is two
    selects: bool  # it reads under a condition, as padding does
    unroll: int  # the most steps that TVM may unroll
    calls: int = 0  # of the maths library, such as `exp`, among the operations
    divisions: int = 0


def divided(index: Index, divisor: float) -> tuple[list[Digit], list[Digit]]:
    """The quotient and the remainder."""
    quotient, remainder = [], []
    for digit in index:
        stride, extent, loop, period = digit
        if stride * SLACK >= divisor:
            quotient.append(Digit(stride / divisor, extent, loop, period))
        elif stride * extent <= divisor * SLACK:
            remainder.append(digit)
        else:
            low = divisor / stride
            remainder.append(Digit(stride, low, loop, period))
            quotient.append(Digit(1, extent / low, loop, period * low))
    return quotient, remainder


def scaled(index: Index, factor: float) -> Index:
    return index if factor == 1 else [Digit(s * factor, extent, loop, period) for s, extent, loop, period in index]


def span(index: Iterable[Digit]) -> float:
    return 1 + sum([(digit.extent - 1) * digit.stride for digit in index])


def common_loops(nests: Sequence[Sequence[_AnyLoop]]) -> Sequence[_AnyLoop]:
    """The outer loops that all the nests have."""
    first = nests[0]
    for depth, loops in enumerate(zip(*nests, strict=False)):
        if loops.count(loops[0]) < len(loops):
            return first[:depth]
    return min(nests, key=len)


def is_shared_out(loop: Loop) -> bool:
    """Whether the loop's trips share one copy of a thread block's memory."""
    return loop.kind == "vthread" or loop.kind.startswith("threadIdx")
