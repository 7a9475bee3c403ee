"""Describe each leaf of a loop tree by a vector that depends on no device.

The paper takes Ansor's 164 columns. These cover the same ground, but count what a warp and a thread block touch, and
stay right where loops are fused, as they are in every GPU schedule.
"""

from collections.abc import Sequence
from itertools import groupby
from math import gcd, prod
from operator import itemgetter
from typing import NamedTuple

from cdmpp.predictor.ast.compact import ACCESS_COLUMNS, ACCESSES, CompactAst
from cdmpp.predictor.ast.footprint import SECTOR_BYTES, WARP, bank_turns, cover, sectors
from cdmpp.predictor.ast.loops import Access, Buffer, Leaf, Loop, common_loops, is_shared_out, span

# A loop's level. Each takes in those before it: a vector, what is certainly unrolled, what the compiler may unroll,
# what a thread runs between two barriers, the block's threads, the loops around the barriers, and the grid.
VECTOR, UNROLLED, BODY, STAGE, THREADS, OUTER, GRID = range(7)
SURELY_UNROLLED, PERHAPS_UNROLLED = 32, 1024  # steps, whatever TVM leaves rolled
WAVE = 256  # blocks that run at about the same time, and so share the L2 cache
WIDEST_LOAD = 16


class Storage(NamedTuple):
    """A buffer as TVM allocates it: only what is touched inside the innermost loop around all of its uses."""

    scope: str
    strides: Sequence[float]
    fixed: frozenset[Loop]  # loops whose trips reuse the allocation
    bytes: float
    row_bytes: int


class _Traffic(NamedTuple):
    """Of one access. Bytes are for the whole grid, `block_sectors` for a block, and the others for a warp."""

    live_bytes: float = 0
    unique_bytes: float = 0
    wave_bytes: float = 0
    block_sectors: float = 0
    warp_sectors: float = 0
    global_requests: float = 0
    shared_requests: float = 0
    shared_turns: float = 0
    rolled_turns: float = 0  # the same if the compiler unrolls no further


def compact_ast(tree: Sequence[Leaf]) -> CompactAst:
    rows: list[list[float]] = []
    for _, members in groupby(tree, lambda leaf: leaf.loops[0] if leaf.loops else id(leaf)):
        kernel = list(members)
        storage = storage_of(kernel)
        sizes = [sum(s.bytes for s in storage.values() if s.scope == scope) for scope in ("shared", "local")]
        rows += [[i == 0, *_describe(leaf, storage, sizes)] for i, leaf in enumerate(kernel)]
    return CompactAst.of(rows, positions_of(tree))


def positions_of(tree: Sequence[Leaf]) -> tuple[int, ...]:
    """Loops of one trip are no nodes: lowering removes them."""
    positions, place, before = [], 0, list[Loop]()
    for leaf in tree:
        loops = [loop for loop in leaf.loops if loop.extent > 1]
        place += len(before) + len(loops) - 2 * len(common_loops([before, loops])) + 2
        positions.append(place - 1)
        before = loops
    return tuple(positions)


def storage_of(kernel: Sequence[Leaf]) -> dict[Buffer, Storage]:
    written = {leaf.write.buffer: leaf for leaf in kernel}
    readers: dict[Buffer, list[Sequence[Loop]]] = {buffer: [] for buffer in written}
    for leaf in kernel:
        for read in leaf.reads:
            readers.setdefault(read.buffer, []).append(leaf.loops)
    storage = {}
    for buffer, nests in readers.items():
        scope, shape, fixed, size = "global", list[float](buffer.shape), frozenset[Loop](), 0.0
        if nests and buffer in written:
            leaf, scope = written[buffer], "shared" if buffer.scope == "shared" else "local"
            kept = is_shared_out if scope == "shared" else lambda loop: loop.kind == "vthread"
            fixed = frozenset(loop for loop in common_loops([leaf.loops, *nests]) if not kept(loop))
            moving = [[digit for digit in index if digit.loop not in fixed] for index in leaf.write.indices]
            shape = [min(extent, round(span(index))) for extent, index in zip(shape, moving, strict=True)]
            size = prod(shape) if scope == "shared" else prod(digit.extent for index in moving for digit in index)
        strides = [prod(shape[i + 1 :]) for i in range(len(shape))]
        row = next((extent for extent in reversed(shape) if extent > 1), 1)
        storage[buffer] = Storage(scope, strides, fixed, size * buffer.width, int(row) * buffer.width)
    return storage


class _Nest:
    """The loops that a leaf really runs, by level."""

    def __init__(self, leaf: Leaf, storage: dict[Buffer, Storage]) -> None:
        used = {digit.loop for access in (leaf.write, *leaf.reads) for index in access.indices for digit in index}
        barrier = frozenset().union(
            *(s.fixed for a in (leaf.write, *leaf.reads) if (s := storage[a.buffer]).scope == "shared")
        )
        self.level: dict[Loop, int] = {}
        self.trips = [1.0] * (GRID + 1)
        self.serial: list[Loop] = []  # innermost first
        bound: dict[str, Loop] = {}
        # The statements of virtual threads are interleaved, and those that they have in common run once.
        self.vthreads = body = unrolled = prod(p.extent for p in leaf.loops if p.kind == "vthread" and p in used)
        self.unrolled = unrolled
        for loop in reversed(leaf.loops):
            kind = loop.kind
            if loop.extent == 1 or kind in bound or (kind == "vthread" and loop not in used):
                continue
            if kind in ("serial", "unrolled"):
                self.serial.append(loop)
                body *= loop.extent
                self.unrolled = body if body <= leaf.unroll or kind == "unrolled" else self.unrolled
                if loop in barrier:
                    level = OUTER
                elif body <= max(self.unrolled, SURELY_UNROLLED):
                    level = UNROLLED
                else:
                    level = BODY if body <= PERHAPS_UNROLLED else STAGE
            elif kind in ("vector", "vthread"):
                level = VECTOR if kind == "vector" else UNROLLED
            else:
                level = THREADS if kind.startswith("threadIdx") else GRID
                bound[kind] = loop
            self.level[loop] = level
            self.trips[level] *= loop.extent
        # How many threads, or blocks, pass for each trip of a bound loop: x is the quickest.
        self.period: dict[Loop, float] = {}
        passed = {THREADS: 1, GRID: 1}
        for _, loop in sorted(bound.items()):
            self.period[loop] = passed[self.level[loop]]
            passed[self.level[loop]] *= loop.extent


def _describe(leaf: Leaf, storage: dict[Buffer, Storage], kernel_bytes: Sequence[float]) -> list[float]:
    nest = _Nest(leaf, storage)
    trips = nest.trips
    write = _access(leaf.write, storage[leaf.write.buffer], nest, writes=True)
    reads = [_access(read, storage[read.buffer], nest, writes=False) for read in leaf.reads]
    traffic = [sum(column) for column in zip(write[1], *(read[1] for read in reads), strict=True)]
    largest = sorted(reads, key=lambda read: -round(read[1].unique_bytes))[: len(ACCESSES) - 1]

    moves: dict[Loop, float] = {}
    for index in leaf.write.indices:
        for digit in index:
            moves[digit.loop] = moves.get(digit.loop, 1) * digit.extent
    reducing = [loop for loop in nest.level if loop not in moves]
    reduction = prod(loop.extent for loop in reducing if nest.level[loop] != THREADS and loop.kind != "vector")
    # Running totals stay in registers only if every loop that indexes them is unrolled.
    steps = independent = register_steps = nest.vthreads
    rolled_totals = 1
    for loop in nest.serial:
        steps *= loop.extent
        if loop in moves and nest.level[loop] != OUTER:
            independent *= loop.extent if independent * loop.extent == steps else 1
            rolled_totals *= loop.extent if steps > nest.unrolled else 1
            register_steps = steps
    reads_along = {digit.loop for read in leaf.reads for index in read.indices for digit in index}
    reduction_threads = prod(p.extent for p in reducing if nest.level[p] == THREADS and p in reads_along)
    return [
        trips[GRID],
        trips[THREADS],
        nest.vthreads,
        trips[VECTOR],
        prod(trips[:THREADS]) * trips[OUTER],
        nest.serial[0].extent if nest.serial else 1,
        len(nest.serial),
        leaf.unroll,
        nest.unrolled,
        leaf.operations,
        leaf.selects,
        max(0, prod(trips) / (prod(moves.values()) * reduction * reduction_threads) - 1),
        reduction,
        reduction_threads,
        independent * trips[VECTOR],
        register_steps,
        rolled_totals,
        trips[OUTER],
        *kernel_bytes,
        *traffic,
        *write[0],
        *(value for read in largest for value in read[0]),
        *[0] * (len(ACCESS_COLUMNS) * (len(ACCESSES) - 1 - len(largest))),
    ]


def _access(access: Access, storage: Storage, nest: _Nest, *, writes: bool) -> tuple[list[float], _Traffic]:
    scope, width, trips, levels = storage.scope, access.buffer.width, nest.trips, nest.level
    steps = sorted(
        [
            (stride * scale, extent, levels[loop], period * nest.period.get(loop, 1))
            for index, scale in zip(access.indices, storage.strides, strict=True)
            for stride, extent, loop, period in index
            if loop in levels and loop not in storage.fixed
        ],
        key=itemgetter(0),
    )

    def up_to(top: int) -> list[tuple[float, float]]:
        return [(stride, extent) for stride, extent, level, _ in steps if level <= top]

    def first(count: int, bound: int, inner: int) -> list[tuple[float, float]]:
        """The steps up to the level `inner`, on the first `count` threads or blocks."""
        return [
            (stride, extent if level <= inner else min(extent, count / period))
            for stride, extent, level, period in steps
            if level <= inner or (level == bound and period < count)
        ]

    unique = min(cover(up_to(GRID))[0], prod(access.buffer.shape))
    tile = up_to(THREADS)
    block, _ = cover(tile)
    thread, _ = cover(up_to(STAGE))
    body, run = cover(up_to(BODY))
    unrolled, _ = cover(up_to(UNROLLED))
    block_sectors, block_run, alignment = sectors(tile, width, storage.row_bytes)
    # A running total stays in a register. So does a value that an unrolled body reads twice.
    requests = (thread if writes else body * trips[STAGE]) * trips[OUTER]
    warp = first(WARP, THREADS, VECTOR)
    live, cost, traffic = 0 if writes else unrolled * width, 0.0, _Traffic()
    if scope == "global":
        cost = sectors(warp, width, storage.row_bytes)[0]
        requests /= trips[VECTOR]
        wave = min(unique, cover(first(WAVE, GRID, OUTER), SECTOR_BYTES / width - 1)[0])
        waves = max(1, trips[GRID] / WAVE)
        traffic = _Traffic(
            live, unique * width, wave * waves * width, block_sectors * trips[OUTER], cost * requests, requests
        )
    elif scope == "shared":
        lanes = tuple((s, e, period) for s, e, level, period in steps if level == THREADS and period < WARP)
        # The compiler joins neighbouring elements into one load, if every thread's are aligned.
        joined = gcd(WIDEST_LOAD, round(run) * width, *(round(stride) * width for stride, _, _ in lanes))
        cost = bank_turns(lanes, width)
        requests *= width / joined
        rolled = requests if writes else unrolled * trips[BODY] * trips[STAGE] * trips[OUTER]
        traffic = _Traffic(live, shared_requests=requests, shared_turns=cost * requests, rolled_turns=cost * rolled)
    scopes = scope == "global", scope == "shared", scope == "local"
    figures = [*scopes, width, unique, block, thread, body, requests, cover(warp)[0], cost, run, block_run, alignment]
    return figures, traffic
