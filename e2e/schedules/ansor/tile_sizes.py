"""Draw tile sizes for a convolution or matrix product on a GPU, near those at which Ansor's searches end.

The fastest records have 64 to 512 threads a block, spread first along the output's last axis, and 16 to 128 outputs a
thread where both operands are reused, or 3 to 24 where one is. All of those fill their GPU many times over. A small
problem has to trade its tiles against the number of blocks, and the best trade depends on the device, so draws vary it.
"""

import functools
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from math import prod
from operator import mul
from random import Random
from typing import NamedTuple

import numpy as np

from cdmpp.e2e.schedules.computation import Read, Stage

# What every GPU allows.
MAX_BLOCKS = 2**31 - 1
MAX_THREADS = 1024
MAX_VTHREADS = 8
MAX_SHARED_BYTES = 48 * 1024

_MAX_OUTPUTS = 192  # of a thread; more would spill from its 255 registers
_MAX_INNERMOST = 64  # Ansor's own limit
_MAX_TAPS = 16  # along one axis of a window, in one fetch

# The ranges that draws come from, evenly on a log scale.
_BLOCKS = (16, 1024)  # that fill a GPU
_THREADS, _THREADS_IF_SMALL = (64, 512), (16, 128)  # of a block
_OUTPUTS, _OUTPUTS_IF_DEPTHWISE, _OUTPUTS_IF_SMALL = (12, 144), (2, 24), (1, 4)  # of a thread
_SHARED_KB, _SHARED_KB_IF_FEW_BLOCKS, _FEW_BLOCKS = (3, 28), (6, 48), 512
# The ranges of the powers in `_Shares`, drawn evenly.
_THREADS_ON_LAST, _THREADS_ON_CROSSING = (0.35, 0.85), (0.4, 1)
_OUTPUTS_ON_CROSSING, _OUTPUTS_ON_OTHER = (0.3, 0.7), (0.4, 1)
_VTHREAD_CHANCE, _VTHREAD_CHANCE_ON_LAST, _WHOLE_WINDOW_CHANCE = 0.35, 0.6, 0.85

_Shares = list[tuple[int, float]]  # axes in turn, each with the power that it takes of what is still missing
_Table = tuple[tuple[int, ...], ...]


class Tiles(NamedTuple):
    spatial: _Table  # for each axis: virtual threads, threads, and two levels within a thread
    reduction: _Table  # for each axis: the two levels within one fetch
    fetches: _Table  # for each operand: the elements of its shared tile, and the length of a vector


class TileSampler:
    def __init__(self, stage: Stage, dtype: str) -> None:
        self._stage, self._width = stage, np.dtype(dtype).itemsize
        rank = len(stage.shape)
        terms = [[term for dimension in read.indices for term in dimension] for read in stage.reads]
        left, right = ({term.axis for term in operand} for operand in terms)
        self._last = rank - 1
        # A tile reuses one operand along the last axis, and the other along the axes that the first alone has.
        crossing = left - right if self._last in right else right - left
        self._crossing = [axis for axis in reversed(range(self._last)) if axis in crossing]
        self._others = [axis for axis in reversed(range(self._last)) if axis not in crossing]
        windows = {term.axis for dimension in stage.reads[0].indices if len(dimension) > 1 for term in dimension}
        self._channel = next((i for i in range(len(stage.reduction)) if rank + i not in windows), None)
        self._thread_rest: _Shares = [(axis, 1) for axis in (self._last, *self._crossing, *self._others)]
        self._divided = [term for operand in terms for term in operand if term.divisor > 1]

    def draw(self, random: Random) -> Tiles | None:
        """None if some GPU could not run the draw."""
        shape = self._stage.shape
        points, left = prod(shape), list(shape)
        # The outputs of a block, if there are to be enough blocks for a GPU of some size.
        room = points / _between(random, *_BLOCKS)
        wanted = min(_between(random, *_THREADS), max(room, _between(random, *_THREADS_IF_SMALL)))
        threads = _spread(left, wanted, MAX_THREADS, self._thread_shares(random))
        wanted = _between(random, *(_OUTPUTS_IF_DEPTHWISE if self._channel is None else _OUTPUTS))
        wanted = min(wanted, max(room / prod(threads), _between(random, *_OUTPUTS_IF_SMALL)))
        outputs = _spread(left, wanted, _MAX_OUTPUTS, self._output_shares(random))
        block = list(map(mul, threads, outputs))
        ragged = any(block[axis] % divisor and divisor % block[axis] for axis, _, divisor in self._divided)
        if ragged or prod(left) > MAX_BLOCKS or (chunks := self._chunks(block, prod(left), random)) is None:
            return None
        reduction = [_two_levels(chunk, random) for chunk in chunks]
        fetches = [_fetch(_tile(read, block + chunks), prod(threads), random) for read in self._stage.reads]
        return Tiles(self._levels(threads, outputs, random), tuple(reduction), tuple(fetches))

    def smallest(self) -> Tiles:
        """One output a block, which fits whatever the sizes."""
        return Tiles(((1,) * 4,) * len(self._stage.shape), ((1, 1),) * len(self._stage.reduction), ((1, 1), (1, 1)))

    def _thread_shares(self, random: Random) -> _Shares:
        first = [(self._last, random.uniform(*_THREADS_ON_LAST))]
        first += [(axis, random.uniform(*_THREADS_ON_CROSSING)) for axis in self._crossing]
        first += [(axis, random.random()) for axis in self._others]
        return first + self._thread_rest

    def _output_shares(self, random: Random) -> _Shares:
        along = [self._last, *self._others]
        random.shuffle(along)
        first = [(axis, random.uniform(*_OUTPUTS_ON_CROSSING)) for axis in self._crossing]
        first.append((along[0], random.uniform(*_OUTPUTS_ON_OTHER)))
        return first + [(axis, 1) for axis in (*along[1:], along[0], *self._crossing)]

    def _levels(self, threads: Sequence[int], outputs: Sequence[int], random: Random) -> _Table:
        """Virtual threads interleave the outputs of neighbouring threads, which matters most on the last axis."""
        levels, spare = [], MAX_VTHREADS
        for axis in reversed(range(len(threads))):
            virtual, chance = 1, _VTHREAD_CHANCE_ON_LAST if axis == self._last else _VTHREAD_CHANCE
            if outputs[axis] > 1 and random.random() < chance:
                virtual = _nearest(outputs[axis], _between(random, 2, MAX_VTHREADS), spare)
                spare //= virtual
            levels.append((virtual, threads[axis], *_two_levels(outputs[axis] // virtual, random)))
        return tuple(levels[::-1])

    def _chunks(self, block: list[int], blocks: int, random: Random) -> list[int] | None:
        """How much of each reduction axis one fetch holds: mostly a whole window, and as many channels as fit."""
        extents = self._stage.reduction
        chunks = [
            _nearest(extent, _MAX_TAPS, _MAX_TAPS)
            if i != self._channel and random.random() < _WHOLE_WINDOW_CHANCE
            else 1
            for i, extent in enumerate(extents)
        ]
        size = self._width * sum(prod(_tile(read, block + chunks)) for read in self._stage.reads)
        if size > MAX_SHARED_BYTES:
            return None
        if self._channel is not None:
            # Where blocks are few, they need not share a multiprocessor's memory, and each fetch stalls it.
            budget = _between(random, *(_SHARED_KB_IF_FEW_BLOCKS if blocks < _FEW_BLOCKS else _SHARED_KB)) * 1024
            chunks[self._channel] = _nearest(extents[self._channel], budget / size, MAX_SHARED_BYTES // size)
        return chunks


def _spread(left: list[int], wanted: float, limit: int, shares: _Shares) -> list[int]:
    """Take a factor out of each extent in `left`, so that their product comes near `wanted`."""
    factors, total = [1] * len(left), 1
    for axis, share in shares:
        if left[axis] > 1 and total < wanted:
            factor = _nearest(left[axis], (wanted / total) ** share, limit // total)
            factors[axis] *= factor
            left[axis] //= factor
            total *= factor
    return factors


def _two_levels(extent: int, random: Random) -> tuple[int, int]:
    inner = _nearest(extent, extent ** random.random(), _MAX_INNERMOST) if extent > 1 else 1
    return extent // inner, inner


def _tile(read: Read, extents: Sequence[int]) -> list[int]:
    """The box that holds what the given extents of the axes read."""
    box = []
    for terms in read.indices:
        size = 1
        for axis, scale, divisor in terms:
            size += (extents[axis] - 1) // divisor * scale
        box.append(size)
    return box


def _fetch(tile: Sequence[int], threads: int, random: Random) -> tuple[int, int]:
    """A vector stays within a row of the tile, and leaves work for every thread."""
    elements, row = prod(tile), 1
    for extent in tile:
        row = extent if extent > 1 else row
    lengths = [1]
    for length in (2, 4):
        if not row % length and elements >= length * threads:
            lengths.append(length)
    return elements, random.choice(lengths)


def _nearest(extent: int, wanted: float, limit: int) -> int:
    """The divisor up to `limit` whose ratio to `wanted` is closest to 1."""
    divisors, borders = _divisors(extent)
    divisor = divisors[bisect_right(borders, wanted**2)]
    return divisor if divisor <= limit else divisors[bisect_right(divisors, limit) - 1]


@functools.lru_cache(4096)
def _divisors(extent: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The divisors, and the squares of the numbers halfway between them on a log scale.

    No level of a tile is longer than a block has threads, so nothing large is ever factorised.
    """
    divisors = tuple(divisor for divisor in range(1, min(extent, MAX_THREADS) + 1) if not extent % divisor)
    return divisors, tuple(low * high for low, high in pairwise(divisors))


def _between(random: Random, low: float, high: float) -> float:
    return float(low * (high / low) ** random.random())
