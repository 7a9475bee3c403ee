"""The loop trees that `steps.py` would make of many tilings of one product, all at once."""

from collections.abc import Sequence
from math import prod

import numpy as np

from cdmpp.e2e.schedules.ansor.sketches import TiledDraw, has_product, product_of, tiled_steps
from cdmpp.e2e.schedules.ansor.steps import loop_tree
from cdmpp.e2e.schedules.computation import Term, computation
from cdmpp.predictor.ast import loops as single
from cdmpp.predictor.ast.batch_loops import Access, Digit, Each, Index, Leaf, Loop, box, quotient, scaled

_LARGEST = 2**48  # Counts up to here stay exact in floats, with room for a tile's padding.


def can_batch(key: str) -> bool:
    stages = computation(key).stages
    return has_product(stages) and all(prod(s.shape + s.reduction) < _LARGEST for s in stages)


def tiled_trees(key: str, draws: Sequence[TiledDraw]) -> list[Leaf]:
    """The fetch of each operand into shared memory, the product, and the output."""
    stages = computation(key).stages
    stage = stages[product_of(stages)]
    *fetches, product, output = loop_tree(key, tiled_steps(key, draws[0]))  # Buffers and operations are alike in all.
    tiles, unrolls = zip(*draws, strict=True)
    spatial, reduction, fetched = (np.array(part, np.float64).T for part in zip(*tiles, strict=True))
    unroll = np.array(unrolls, np.float64)

    # Each of these tables is axes by programs.
    virtual, threads, middle, inner = spatial
    own = middle * inner
    blocks = np.array(stage.shape)[:, None] / (virtual * threads * own)
    grid = [
        _fused(virtual * threads * own, blocks, "blockIdx.x"),
        _fused(threads * own, virtual, "vthread"),
        _fused(own, threads, "threadIdx.x"),
    ]
    block_loop, _, thread_loop = bound = [digits[0].loop for digits in grid]
    chunk = reduction.prod(0)
    r0 = _apart(chunk, np.array(stage.reduction)[:, None] / chunk)
    r1, r2 = _apart(reduction[1], reduction[0]), _apart(np.ones_like(chunk), reduction[1])
    s3, s4, stores = _apart(inner, middle), _apart(np.ones_like(own), inner), _apart(np.ones_like(own), own)

    points: list[Index] = list(zip(*grid, s3, s4, strict=True))
    axes = [*points, *zip(r0, r1, r2, strict=True)]
    operands = [[[d for term in terms for d in _term(term, axes)] for terms in read.indices] for read in stage.reads]
    refills = [digit.loop for digit in r0]
    fixed, tree = frozenset([block_loop, *refills]), []
    for fetch, indices, vector in zip(fetches, operands, fetched[1], strict=True):
        extents = box(fetch.write.buffer.shape, indices, fixed, len(draws))
        loops, digits = _shared_out(extents, thread_loop.extent, vector)
        copied = [[*(d for d in index if d.loop in fixed), *more] for index, more in zip(indices, digits, strict=True)]
        tree.append(_leaf(fetch, [*bound, *refills, *loops], copied, [copied], unroll))
    body = [digit.loop for digit in (*r1, *s3, *r2, *s4)]
    tree.append(_leaf(product, [*bound, *refills, *body], points, operands, unroll))
    stored: list[Index] = list(zip(*grid, stores, strict=True))
    nest = [*bound, *(digit.loop for digit in stores)]
    return [*tree, _leaf(output, nest, stored, [stored] * len(output.reads), 0 * unroll)]


def _leaf(
    like: single.Leaf, loops: Sequence[Loop], write: Sequence[Index], reads: Sequence[Sequence[Index]], unroll: Each
) -> Leaf:
    accesses = [Access(read.buffer, indices) for read, indices in zip(like.reads, reads, strict=True)]
    return Leaf(loops, Access(like.write.buffer, write), accesses, like.operations, like.selects, unroll)


def _apart(strides: Each, extents: Each) -> list[Digit]:
    """A loop for each axis."""
    period = np.ones(extents.shape[1])
    return [Digit(stride, extent, Loop(extent), period) for stride, extent in zip(strides, extents, strict=True)]


def _fused(strides: Each, extents: Each, kind: str) -> list[Digit]:
    """One loop for all axes."""
    return _digits(Loop(extents.prod(0), kind), strides, extents)


def _digits(loop: Loop, strides: Each, extents: Each) -> list[Digit]:
    digits, period = [], np.ones_like(loop.extent)
    for stride, extent in zip(strides[::-1], extents[::-1], strict=True):
        digits.append(Digit(stride, extent, loop, period))
        period = period * extent
    return digits[::-1]


def _shared_out(extents: Sequence[Each], threads: Each, vector: Each) -> tuple[list[Loop], list[Index]]:
    """The serial, thread and vector loops that copy a box, and their digits along each of its axes."""
    left = np.array(extents)
    strides, elements = np.ones_like(left), left.prod(0)
    serial = Loop(np.ceil(np.ceil(elements / vector) / threads))
    loops = [serial, Loop(threads, "threadIdx.x"), Loop(np.minimum(vector, elements), "vector")]
    levels: list[list[Digit]] = []
    for loop, trips in ((loops[2], vector), (loops[1], threads)):
        taken = np.empty_like(left)
        for axis in reversed(range(len(left))):
            taken[axis] = np.minimum(left[axis], trips)
            trips = trips / taken[axis]
        levels.insert(0, _digits(loop, strides, taken))
        strides, left = strides * taken, left / taken
    return loops, list(zip(_digits(serial, strides, left), *levels, strict=True))


def _term(term: Term, axes: Sequence[Index]) -> Index:
    index = axes[term.axis]
    return scaled(index if term.divisor == 1 else quotient(index, term.divisor), term.scale)
