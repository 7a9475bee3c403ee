"""Pairs of a library's kernels, of which the second has more work. They have no times, and teach only that order.

Measured shapes leave gaps, such as a deep convolution of a 1x1 image. There a larger kernel could look quicker.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from math import gcd
from random import Random

from cdmpp.predictor.inputs import NO_PROGRAM, Inputs, Query, library_inputs
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pair, Pool, Rows, Shape, Workload
from cdmpp.zoo.catalogue import catalogue
from cdmpp.zoo.dtypes import width_of

# What makes a shape, and the range of each size. One that starts at 1 has no alignment to keep.
_Family = tuple[Callable[..., Shape], Mapping[str, tuple[int, int]]]

_MOST_PAIRS = 60_000
_WIDEST_LOAD = 32
_VECTOR_DTYPES = ("fp32", "fp16")  # those that kernels off the matrix units were measured in


def growing_pairs(count: int) -> tuple[Inputs, Inputs]:
    """The smaller kernels and the larger, each pair on a random device of the catalogue. None has a program."""
    return _pairs(min(count, _MOST_PAIRS))


@functools.lru_cache(1)
def _pairs(count: int) -> tuple[Inputs, Inputs]:
    draw = Random(0)
    smaller, larger = zip(*(_pair(draw) for _ in range(count)), strict=True)
    return library_inputs(smaller), library_inputs(larger)


def _pair(draw: Random) -> list[Query]:
    (make, ranges), device = draw.choice(_families(draw)), draw.choice(catalogue())
    alignment, sizes = draw.choice((1, 4, _WIDEST_LOAD, _WIDEST_LOAD)), {}
    for name, (low, high) in ranges.items():
        size = round(low * (high / low) ** draw.random())
        sizes[name] = size if low == 1 else size + -size % alignment
    name = draw.choice(list(sizes))
    step = 1 if ranges[name][0] == 1 else min(2 * gcd(sizes[name], _WIDEST_LOAD), _WIDEST_LOAD)
    raised = sizes[name] + step * max(1, round(3 * draw.random() ** 2 * sizes[name] / step))
    shapes = make(**sizes), make(**sizes | {name: raised})
    dtypes = [x for x in device.dtypes if width_of(x) >= 1]  # Formulas price the narrower ones.
    dtype = draw.choice([x for x in dtypes if shapes[0].on_matrix_units or x in _VECTOR_DTYPES])
    return [Query(Workload(shape, dtype), NO_PROGRAM, device) for shape in shapes]


def _families(draw: Random) -> list[_Family]:
    kernel, stride = draw.choice((3, 3, 5, 7)), draw.choice((1, 1, 2))
    groups, passes = draw.choice((2, 4, 32)), draw.choice((1, 2))

    def window(batch: int, side: int, channels: int) -> tuple[int, int, Pair, Pair, Pair, Pair]:
        return batch, channels, (side * stride, side * stride), (side, side), (kernel, kernel), (stride, stride)

    def depthwise(batch: int, side: int, c: int, reach: int) -> Conv:
        return replace(Conv(*window(batch, side, c), c, c), kernel=(2 * reach + 1, 2 * reach + 1))

    image, heads = {"batch": (1, 128), "side": (1, 112)}, {"batch": (1, 64), "size": (8, 256)}
    usual: list[_Family] = [
        (lambda m, n, k: MatMul(1, m, n, k), {"m": (1, 8192), "n": (8, 8192), "k": (8, 8192)}),
        (lambda m, n, k: MatMul(1, m, n, k), {"m": (1, 128), "n": (512, 16384), "k": (512, 16384)}),
        (lambda batch, side, c, f: Conv(*window(batch, side, c), f), image | {"c": (3, 1024), "f": (8, 1024)}),
    ]
    return [
        *usual * 3,
        (MatMul, {"batch": (1, 256), "m": (1, 1024), "n": (8, 1024), "k": (8, 1024)}),
        (depthwise, image | {"c": (8, 2048), "reach": (1, 8)}),
        (lambda batch, side, c: Conv(*window(batch, side, c * groups), c * groups, groups), image | {"c": (2, 128)}),
        (lambda batch, side, c: Pool(*window(batch, side, c)), image | {"c": (8, 2048)}),
        (lambda batch, size, n: Attention(batch, 8, 8, n, n, size, size), heads | {"n": (1, 2048)}),
        (lambda batch, size, n: Attention(batch, 8, 8, 1, n, size, size), heads | {"n": (1, 8192)}),
        (lambda rows, cols: Rows(rows, cols, passes, 1, passes == 1), {"rows": (1, 65536), "cols": (8, 16384)}),
    ]
