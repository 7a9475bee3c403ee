"""Describe each leaf of a CPU program: its vectors, its tile of running totals, and what passes through each cache."""

from collections.abc import Collection, Sequence
from itertools import groupby, takewhile
from math import ceil, gcd, prod

from cdmpp.predictor.ast.compact import ACCESSES, CPU_ACCESS_COLUMNS, CompactAst
from cdmpp.predictor.ast.footprint import Stride, cover
from cdmpp.predictor.ast.gpu_leaves import Storage, positions_of, storage_of
from cdmpp.predictor.ast.loops import Access, Buffer, Leaf, Loop

_CACHES = (2**15, 2**19, 2**24)  # bytes that most CPUs' three levels hold at least
_LINE, _PAGE, _LANES = 64, 4096, 16
_NEARLY_ALL = 0.99  # Counts of elements are not whole, so they are compared with this margin.


def cpu_ast(tree: Sequence[Leaf]) -> CompactAst:
    rows: list[list[float]] = []
    for _, members in groupby(tree, lambda leaf: leaf.loops[0] if leaf.loops else id(leaf)):
        storage = storage_of(nest := list(members))
        rows += [[i == 0, *_describe(leaf, storage)] for i, leaf in enumerate(nest)]
    return CompactAst.of(rows, positions_of(tree))


class _Walk:
    """How one access moves through its buffer."""

    def __init__(self, access: Access, storage: Storage) -> None:
        self.width, self.local, self._size = access.buffer.width, storage.scope != "global", prod(access.buffer.shape)
        digits = [
            (digit.stride * scale, digit.extent, digit.loop)
            for index, scale in zip(access.indices, storage.strides, strict=True)
            for digit in index
            if digit.loop not in storage.fixed
        ]
        self._digits = sorted(digits, key=lambda digit: digit[0])
        self.splits = len(digits) - len({loop for *_, loop in digits})
        # A split that falls inside an axis leaves a division in the index, unless the whole tensor is read in order.
        self.ragged = any(abs(extent - round(extent)) > 1e-3 for _, extent, _ in digits)

    def steps(self, loops: Collection[Loop]) -> list[Stride]:
        return [(stride, extent) for stride, extent, loop in self._digits if loop in loops]

    def unique(self, loops: Collection[Loop]) -> float:
        return min(cover(self.steps(loops))[0], self._size)

    def stride(self, loops: Collection[Loop]) -> float:
        return next((stride for stride, _ in self.steps(loops)), 0)

    def line_bytes(self, loops: Collection[Loop]) -> float:
        count, run = cover(self.steps(loops), _LINE / self.width - 1)
        return min(count / run * ceil(run * self.width / _LINE) * _LINE, max(self._size * self.width, _LINE))


def _describe(leaf: Leaf, storage: dict[Buffer, Storage]) -> list[float]:
    loops = [loop for loop in reversed(leaf.loops) if loop.extent > 1]  # innermost first
    write, *reads = walks = [_Walk(access, storage[access.buffer]) for access in (leaf.write, *leaf.reads)]
    moves: dict[Loop, float] = {}
    for digit in (digit for index in leaf.write.indices for digit in index):
        moves[digit.loop] = moves.get(digit.loop, 1) * digit.extent
    inner, second, reducing = loops[:1], loops[1:2], [loop for loop in loops if loop not in moves]
    # The running totals are the elements written inside the innermost reduction. A chain of steps adds to each.
    tile = list(takewhile(moves.__contains__, loops)) if reducing else inner
    chain = list(takewhile(reducing.__contains__, loops[len(tile) :]))
    vector, unrolled = _trips([loop for loop in loops if loop.kind == "vector"]), 1
    for loop in (loop for loop in loops if loop.kind != "vector"):
        if loop.kind == "parallel" or unrolled * loop.extent > leaf.unroll:
            break
        unrolled *= loop.extent

    def of_access(walk: _Walk) -> list[float]:
        along = walk.stride(chain)
        return [
            *(walk.width, walk.unique(loops), walk.local, walk.stride(inner), cover(walk.steps(inner))[1]),
            *(walk.unique(inner), walk.stride(second), walk.unique(tile), walk.stride(tile[1:]), along),
            *(walk.unique(tile + chain), gcd(round(along * walk.width), _PAGE) if along else 0, walk.ragged),
        ]

    moving = [read for read in reads if read.steps(inner)]
    streamed = [read for read in moving if cover(read.steps(inner))[1] >= _NEARLY_ALL * _trips(inner)]
    footprints = [sum(walk.line_bytes(loops[:depth]) for walk in walks) for depth in range(len(loops) + 1)]
    largest = sorted(reads, key=lambda read: (read not in moving, -round(read.unique(loops))))[: len(ACCESSES) - 1]
    return [
        _trips([loop for loop in loops if loop.kind == "parallel"]),
        _trips(loops),
        vector,
        (vector % _LANES).bit_count(),
        *(figure for at in (inner, second) for figure in (_trips(at), any(loop in reducing for loop in at))),
        leaf.calls,
        leaf.unroll,
        unrolled,
        leaf.operations,
        leaf.selects,
        len(reads),
        _trips(reducing),
        max(0, _trips(loops) / (prod(moves.values()) * _trips(reducing)) - 1),
        leaf.divisions,
        _trips(tile),
        _trips(tile) > unrolled * vector,
        _trips(chain),
        sum(read.unique(tile) / (read.unique(inner) if read in streamed else 1) for read in reads),
        len(streamed),
        len(moving) - len(streamed),
        sum(read.ragged and read.unique(loops) < _NEARLY_ALL * write.unique(loops) for read in reads),
        sum(walk.splits for walk in walks),
        storage[leaf.write.buffer].bytes,
        *(_fetched(footprints, loops, capacity) for capacity in _CACHES),
        sum(walk.unique(loops) * walk.width for walk in walks if not walk.local),
        len(tile),
        _trips(reducing) / _trips(chain),
        *(figure for walk in (write, *largest) for figure in of_access(walk)),
        *[0] * (len(CPU_ACCESS_COLUMNS) * (len(ACCESSES) - 1 - len(largest))),
    ]


def _trips(loops: Sequence[Loop]) -> int:
    return prod(loop.extent for loop in loops)


def _fetched(footprints: Sequence[float], loops: Sequence[Loop], capacity: int) -> float:
    """The bytes that come into a cache. The first loop whose body does not fit still reuses what its trips share."""
    depth = next((depth for depth, size in enumerate(footprints) if size > capacity), len(loops))
    return footprints[depth] * _trips(loops[depth:])
