"""`gpu_leaves.py` for many programs of one kernel at once. A test holds the two to the same bits."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.batch_footprint import bank_turns, common_power, cover, sectors
from cdmpp.predictor.ast.batch_loops import Access, Each, Leaf, Loop, box
from cdmpp.predictor.ast.compact import ACCESS_COLUMNS, ACCESSES, CompactAst, leaves_of
from cdmpp.predictor.ast.footprint import SECTOR_BYTES, WARP
from cdmpp.predictor.ast.gpu_leaves import (
    BODY,
    GRID,
    OUTER,
    PERHAPS_UNROLLED,
    STAGE,
    SURELY_UNROLLED,
    THREADS,
    UNROLLED,
    VECTOR,
    WAVE,
    WIDEST_LOAD,
)
from cdmpp.predictor.ast.loops import Buffer, common_loops

_LEVELS = {"vector": VECTOR, "vthread": UNROLLED, "threadIdx.x": THREADS, "blockIdx.x": GRID}
_NO_LEVEL = GRID + 1  # of a loop that the leaf does not run


class _Storage(NamedTuple):
    scope: str
    strides: Sequence[Each]
    fixed: frozenset[Loop]
    bytes: Each
    row_bytes: NDArray[np.int64]


class _Part(NamedTuple):
    """The loops up to a level, and the `first` few threads or blocks of the next."""

    level: int
    first: int = 0
    whole_sectors: bool = False


# In the order in which `_access` takes their covers.
_PARTS = (
    *(_Part(level) for level in (GRID, THREADS, STAGE, BODY, UNROLLED)),
    _Part(THREADS, whole_sectors=True),
    _Part(VECTOR, WARP),
    _Part(VECTOR, WARP, whole_sectors=True),
    _Part(OUTER, WAVE, whole_sectors=True),
)
_TOPS, _COUNTS, _WHOLE_SECTORS = np.array(_PARTS, np.float64).T[..., None]
_BOUND = np.where(_TOPS == OUTER, GRID, THREADS)


def batch_asts(kernel: Sequence[Leaf]) -> list[CompactAst]:
    ones = np.ones_like(kernel[0].unroll)
    storage = _storage_of(kernel, ones)
    sizes = [sum((s.bytes for s in storage.values() if s.scope == scope), 0 * ones) for scope in ("shared", "local")]
    figures = np.array([[(i == 0) * ones, *_describe(leaf, storage, sizes)] for i, leaf in enumerate(kernel)])
    leaves = leaves_of(np.ascontiguousarray(figures.transpose(2, 0, 1)))
    return list(map(CompactAst, leaves, map(tuple, _positions(kernel).T.tolist())))


def _positions(kernel: Sequence[Leaf]) -> NDArray[np.int64]:
    moves = []
    for before, loops in pairwise([[], *(leaf.loops for leaf in kernel)]):
        moves.append(sum([loop.extent > 1 for loop in {*before} ^ {*loops}], np.full(len(kernel[0].unroll), 2)))
    return np.cumsum(moves, axis=0) - 1


def _storage_of(kernel: Sequence[Leaf], ones: Each) -> dict[Buffer, _Storage]:
    written = {leaf.write.buffer: leaf for leaf in kernel}
    readers: dict[Buffer, list[Sequence[Loop]]] = {buffer: [] for buffer in written}
    for leaf in kernel:
        for read in leaf.reads:
            readers.setdefault(read.buffer, []).append(leaf.loops)
    storage = {}
    for buffer, nests in readers.items():
        scope, shape, fixed, size = "global", [extent * ones for extent in buffer.shape], frozenset[Loop](), 0 * ones
        if nests and buffer in written:
            leaf, scope = written[buffer], "shared" if buffer.scope == "shared" else "local"
            kept = ("vthread", "threadIdx.x") if scope == "shared" else ("vthread",)
            fixed = frozenset(loop for loop in common_loops([leaf.loops, *nests]) if loop.kind not in kept)
            shape = box(buffer.shape, leaf.write.indices, fixed, len(ones))
            moving = [digit.extent for index in leaf.write.indices for digit in index if digit.loop not in fixed]
            size = prod(shape if scope == "shared" else moving, start=ones)
        strides, row = [prod(shape[i + 1 :], start=ones) for i in range(len(shape))], ones
        for extent in shape:
            row = np.where(extent > 1, extent, row)
        storage[buffer] = _Storage(scope, strides, fixed, size * buffer.width, row.astype(np.int64) * buffer.width)
    return storage


class _Nest:
    """Tables of the loops that a leaf may run, innermost first, by programs."""

    def __init__(self, leaf: Leaf, storage: dict[Buffer, _Storage]) -> None:
        accesses = leaf.write, *leaf.reads
        used = {digit.loop for access in accesses for index in access.indices for digit in index}
        barrier = frozenset().union(*(s.fixed for a in accesses if (s := storage[a.buffer]).scope == "shared"))
        loops: list[Loop] = []
        for loop in reversed(leaf.loops):
            rebound = "Idx" in loop.kind and any(loop.kind == inner.kind for inner in loops)
            if not rebound and (loop.kind != "vthread" or loop in used):
                loops.append(loop)
        self.place = {loop: i for i, loop in enumerate(loops)}
        self.extents = extents = np.array([loop.extent for loop in loops])
        kinds = np.array([[loop.kind] for loop in loops])
        self.serial = (kinds == "serial") & (extents > 1)
        self.vthreads = self.trips_of(kinds == "vthread")
        self.steps = steps = self.vthreads * np.where(self.serial, extents, 1).cumprod(0)
        self.unrolled = np.where(steps <= leaf.unroll, steps, self.vthreads).max(0)
        by_steps = np.where(steps <= PERHAPS_UNROLLED, BODY, STAGE)
        by_steps[steps <= np.maximum(self.unrolled, SURELY_UNROLLED)] = UNROLLED
        by_steps[[loop in barrier for loop in loops]] = OUTER
        by_kind = np.array([[_LEVELS.get(loop.kind, _NO_LEVEL)] for loop in loops])
        self.levels = np.where(self.serial, by_steps, np.where(extents > 1, by_kind, _NO_LEVEL))
        self.trips = [self.trips_of(self.levels == level) for level in range(GRID + 1)]

    def trips_of(self, chosen: NDArray[np.bool]) -> Each:
        return np.asarray(np.where(chosen, self.extents, 1).prod(0))

    def moves(self, accesses: Iterable[Access]) -> tuple[NDArray[np.bool], Each]:
        """Which loops move the accesses, and the product of their digits' extents."""
        digits = [digit for access in accesses for index in access.indices for digit in index]
        present = np.array([digit.extent for digit in digits]) > 1
        values = np.ones_like(self.extents)
        first = np.full(values.shape, len(digits))
        for digit in digits:
            values[self.place[digit.loop]] *= digit.extent
        for i, digit in reversed(list(enumerate(digits))):
            first[self.place[digit.loop], present[i]] = i
        # Extents are not whole, so the order of the factors shows in the last bit.
        return values > 1, np.take_along_axis(values, first.argsort(0), 0).cumprod(0)[-1]


def _describe(leaf: Leaf, storage: dict[Buffer, _Storage], kernel_bytes: Sequence[Each]) -> list[Each]:
    nest, ones = _Nest(leaf, storage), np.ones_like(leaf.unroll)
    trips, extents, levels = nest.trips, nest.extents, nest.levels
    write, traffic = _access(leaf.write, storage[leaf.write.buffer], nest, writes=True)
    reads = [_access(read, storage[read.buffer], nest, writes=False) for read in leaf.reads]
    order = np.argsort([-np.rint(unique_bytes) for _, (_, unique_bytes, *_) in reads], axis=0, kind="stable")
    largest = np.take_along_axis(np.array([figures for figures, _ in reads]), order[: len(ACCESSES) - 1, None], 0)

    moves, written = nest.moves([leaf.write])
    reduction = nest.trips_of(~moves & (levels != THREADS) & (levels != VECTOR))
    reduction_threads = nest.trips_of(~moves & (levels == THREADS) & nest.moves(leaf.reads)[0])
    totals = nest.serial & moves & (levels != OUTER)
    independent = nest.vthreads * nest.trips_of(totals & ~np.logical_or.accumulate(nest.serial & ~totals))
    innermost = np.take_along_axis(np.where(nest.serial, extents, 1), nest.serial.argmax(0)[None], 0)[0]
    return [
        trips[GRID],
        trips[THREADS],
        nest.vthreads,
        trips[VECTOR],
        prod(trips[:THREADS], start=ones) * trips[OUTER],
        innermost,
        nest.serial.sum(0),
        leaf.unroll,
        nest.unrolled,
        leaf.operations * ones,
        leaf.selects * ones,
        np.maximum(0, prod(trips, start=ones) / (written * reduction * reduction_threads) - 1),
        reduction,
        reduction_threads,
        independent * trips[VECTOR],
        np.where(totals, nest.steps, nest.vthreads).max(0),
        nest.trips_of(totals & (nest.steps > nest.unrolled)),
        trips[OUTER],
        *kernel_bytes,
        *sum((read_traffic for _, read_traffic in reads), traffic),
        *write,
        *largest.reshape(-1, len(ones)),
        *[0 * ones] * (len(ACCESS_COLUMNS) * (len(ACCESSES) - 1 - len(largest))),
    ]


def _steps(access: Access, storage: _Storage, nest: _Nest) -> Each:
    """Strides, extents, levels and periods, by rising stride. A program with fewer steps ends in strides of 0."""
    digits = [
        (stride * scale, extent, nest.levels[nest.place[loop]], period)
        for index, scale in zip(access.indices, storage.strides, strict=True)
        for stride, extent, loop, period in index
        if loop in nest.place and loop not in storage.fixed
    ]
    table = np.array(list(zip(*digits, strict=True)))
    strides, extents, levels, _ = table
    present = (extents > 1) & (levels != _NO_LEVEL)
    order = np.where(present, strides, np.inf).argsort(0, kind="stable")[: present.sum(0).max()]
    strides *= present
    return np.asarray(table[:, order, np.arange(table.shape[-1])])


def _access(access: Access, storage: _Storage, nest: _Nest, *, writes: bool) -> tuple[Each, Each]:
    """The access's columns, and its traffic."""
    scope, width, trips = storage.scope, access.buffer.width, nest.trips
    strides, extents, levels, periods = _steps(access, storage, nest)[:, :, None]
    inside = levels <= _TOPS
    taken = inside | ((levels == _BOUND) & (periods < _COUNTS))
    gaps = _WHOLE_SECTORS * (SECTOR_BYTES / width - 1)
    counts, runs = cover(strides * taken, np.where(inside, extents, np.minimum(extents, _COUNTS / periods)), gaps)
    whole, block, thread, body, unrolled, in_sectors, warp, warp_in_sectors, wave = counts
    _, _, _, run, _, run_in_sectors, _, warp_run, _ = runs

    unique, zero = np.minimum(whole, prod(access.buffer.shape)), np.zeros_like(whole)
    block_sectors, block_run, alignment = sectors(in_sectors, run_in_sectors, width, storage.row_bytes)
    requests = (thread if writes else body * trips[STAGE]) * trips[OUTER]
    live, cost, traffic = zero if writes else unrolled * width, zero, [zero] * 9
    if scope == "global":
        cost = sectors(warp_in_sectors, warp_run, width, storage.row_bytes)[0]
        requests = requests / trips[VECTOR]
        wave_bytes = np.minimum(unique, wave) * np.maximum(1, trips[GRID] / WAVE) * width
        traffic[:6] = live, unique * width, wave_bytes, block_sectors * trips[OUTER], cost * requests, requests
    elif scope == "shared":
        lanes = (strides * ((levels == THREADS) & (periods < WARP)))[:, 0]
        sizes = np.rint([run, *lanes]).astype(np.int64) * width
        cost = bank_turns(lanes, extents[:, 0], periods[:, 0], width)
        requests = requests * (width / common_power(WIDEST_LOAD | np.bitwise_or.reduce(sizes)))
        rolled = requests if writes else unrolled * trips[BODY] * trips[STAGE] * trips[OUTER]
        traffic[0], traffic[6:] = live, (requests, cost * requests, cost * rolled)
    flags = [zero + figure for figure in (scope == "global", scope == "shared", scope == "local", width)]
    figures = [*flags, unique, block, thread, body, requests, warp, cost, run, block_run, alignment]
    return np.array(figures), np.array(traffic)
