"""The scheduled program that stands for a library's kernel, in the terms of TVM's tensor expressions.

Programs are written already tiled, and the schedule only places stages and binds loops: splitting afterwards is
several times slower, and fusing loops that index a tensor separately ruins TVM's byte counts. A program keeps its
task's loop nest and main operands. The roofline prices its epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cdmpp.e2e.programs.reference.tree import TreeWriter
from cdmpp.predictor.ast.loops import Leaf
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pointwise, Pool, Rows, Shape, Tiling, Window, ceil_div

# TVM describes five buffers for each store, and one of them is the output.
_MAX_INPUTS = 4
_BLOCK_THREADS, _SIDE_THREADS = 256, 16  # of a block, and along one side of its tile

Expr = Any  # an index or a value, with Python's arithmetic
Tensor = Any  # subscripting it gives a value


@dataclass(frozen=True)
class _Axis:
    """An output axis, cut into blocks, the threads of a block, and the points of a thread."""

    blocks: int
    threads: int
    points: int

    @classmethod
    def cut(cls, extent: int, tile: int, max_threads: int = 1) -> "_Axis":
        tile = max(1, min(tile, extent))
        threads = min(tile, max_threads)
        points = ceil_div(tile, threads)
        return cls(ceil_div(extent, threads * points), threads, points)

    @property
    def padded(self) -> int:
        return self.blocks * self.threads * self.points


def reference_program(w: TreeWriter, shape: Shape, tiling: Tiling) -> list[Leaf]:
    match shape:
        case Conv():
            return _conv(w, shape, tiling)
        case Pool():
            return _pool(w, shape, tiling)
        case Attention():
            return _attention(w, shape, tiling)
        case Rows():
            return _rows(w, shape, tiling)
        case Pointwise():
            return _pointwise(w, shape, tiling)
    return _matmul(w, MatMul(*shape.nest), tiling)  # A product stands for any kind that has no program of its own.


def _matmul(w: TreeWriter, shape: MatMul, tiling: Tiling) -> list[Leaf]:
    rows, cols = _Axis.cut(shape.m, tiling.m, _SIDE_THREADS), _Axis.cut(shape.n, tiling.n, _SIDE_THREADS)
    axes = [_Axis.cut(shape.batch, 1), rows, cols]
    left = w.input("left", shape.batch, rows.padded, shape.k)
    right = w.input("right", shape.batch, shape.k, cols.padded)
    k = w.reduction("k", shape.k)
    return _tiled(w, axes, [left, right], lambda b, i, j: w.sum(left[b, i, k] * right[b, k, j], k))


def _conv(w: TreeWriter, shape: Conv, tiling: Tiling) -> list[Leaf]:
    per_group, filters = shape.channels // shape.groups, shape.filters // shape.groups
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.filters, tiling.n, _SIDE_THREADS)]
    image = _image(w, shape, axes, shape.dilation, ceil_div(axes[3].padded, filters) * per_group)
    weight = w.input("weight", axes[3].padded, *shape.kernel, per_group)
    ky, kx, c = w.reduction("ky", shape.kernel[0]), w.reduction("kx", shape.kernel[1]), w.reduction("c", per_group)

    def point(n: Expr, y: Expr, x: Expr, f: Expr) -> Expr:
        row, col = y * shape.stride[0] + ky * shape.dilation[0], x * shape.stride[1] + kx * shape.dilation[1]
        channel = c if shape.groups == 1 else f // filters * per_group + c
        return w.sum(image[n, row, col, channel] * weight[f, ky, kx, c], ky, kx, c)

    return _tiled(w, axes, [image, weight], point)


def _pool(w: TreeWriter, shape: Pool, tiling: Tiling) -> list[Leaf]:
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.channels, tiling.n, _SIDE_THREADS)]
    image = _image(w, shape, axes, (1, 1), axes[3].padded)
    ky, kx = w.reduction("ky", shape.kernel[0]), w.reduction("kx", shape.kernel[1])
    sy, sx = shape.stride
    return _tiled(w, axes, [image], lambda n, y, x, c: w.sum(image[n, y * sy + ky, x * sx + kx, c], ky, kx))


def _pixel_axes(shape: Window, tiling: Tiling) -> list[_Axis]:
    """Fill a block's pixels with columns, then rows, then images."""
    height, width = shape.out
    cols = _Axis.cut(width, tiling.m, _SIDE_THREADS)
    return [_Axis.cut(shape.batch, tiling.m // (width * height)), _Axis.cut(height, tiling.m // width), cols]


def _image(w: TreeWriter, shape: Window, axes: Sequence[_Axis], dilation: tuple[int, int], channels: int) -> Tensor:
    """The padded input, channels last."""
    size = [(axes[1 + i].padded - 1) * shape.stride[i] + (shape.kernel[i] - 1) * dilation[i] + 1 for i in (0, 1)]
    return w.input("image", axes[0].padded, *size, channels)


def _tiled(w: TreeWriter, axes: Sequence[_Axis], inputs: list[Tensor], point: Callable[..., Expr]) -> list[Leaf]:
    """Accumulate each thread's points in registers, and write the tile."""
    rank = len(axes)
    # A grid has three axes. Where there are four, the shortest pixel axis becomes a loop around the others.
    order = sorted(range(rank - 1), key=lambda i: axes[i].blocks) if rank > 3 else list(range(rank - 1))
    order.append(rank - 1)
    extents = [*(axes[i].blocks for i in order), axes[-2].threads, axes[-1].threads, *(axis.points for axis in axes)]

    def coordinates(loops: Sequence[Expr]) -> list[Expr]:
        threads = [*[0] * (rank - 2), *loops[rank : rank + 2]]
        return [
            (loops[order.index(i)] * axis.threads + threads[i]) * axis.points + loops[rank + 2 + i]
            for i, axis in enumerate(axes)
        ]

    total = w.stage("total", extents, lambda *loops: point(*coordinates(loops)))
    out = w.stage("out", extents, lambda *loops: total[loops])
    bindings = [*[""] * (rank - 3), "blockIdx.z", "blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"]
    return w.kernel(inputs, [total], out, bindings)


def _attention(w: TreeWriter, shape: Attention, tiling: Tiling) -> list[Leaf]:
    """Six stages at the query row. The heads that share a key head are further rows of one problem."""
    nest, dim = shape.nest, shape.head_dim
    rows = _Axis.cut(nest.m, tiling.m, tiling.m)
    query = w.input("query", nest.batch, rows.padded, dim)
    key, value = w.input("key", nest.batch, nest.k, dim), w.input("value", nest.batch, nest.k, nest.n)
    row = [nest.batch, rows.blocks, rows.threads]
    d, j1, j2, j3 = w.reduction("d", dim), *(w.reduction("j", nest.k) for _ in range(3))
    score = w.stage(
        "score", [*row, nest.k], lambda h, b, t, j: w.sum(query[h, b * rows.threads + t, d] * key[h, j, d], d)
    )
    top = w.stage("top", row, lambda *i: w.max(score[*i, j1], j1))
    weight = w.stage("weight", [*row, nest.k], lambda *i: w.exp(score[i] - top[i[:3]]))
    norm = w.stage("norm", row, lambda *i: w.sum(weight[*i, j2], j2))
    total = w.stage("total", [*row, nest.n], lambda h, b, t, e: w.sum(weight[h, b, t, j3] * value[h, j3, e], j3))
    out = w.stage("out", [*row, nest.n], lambda *i: total[i] / norm[i[:3]])
    bindings = ["blockIdx.y", "blockIdx.x", "threadIdx.x"]
    return w.kernel([query, key, value], [score, top, weight, norm, total], out, bindings)


def _rows(w: TreeWriter, shape: Rows, tiling: Tiling) -> list[Leaf]:
    """The threads of a row each reduce a strided share of it, and then scale that share."""
    rows, cols = _Axis.cut(shape.rows, tiling.m, tiling.m), _Axis.cut(shape.cols, shape.cols, _BLOCK_THREADS)
    inputs = [w.input(f"in{i}", rows.padded, cols.padded) for i in range(min(shape.inputs, _MAX_INPUTS - 1))]
    thread = [rows.blocks, rows.threads, cols.threads]

    def element(*index: Expr) -> Expr:
        b, r, t, i = index
        first, *others = (tensor[b * rows.threads + r, i * cols.threads + t] for tensor in inputs)
        return sum(others, first)

    i1, i2 = w.reduction("i", cols.points), w.reduction("i", cols.points)
    stats = [w.stage("stat", thread, lambda *t: w.sum(element(*t, i1), i1))]
    if shape.passes > 1:
        stats.append(w.stage("spread", thread, lambda *t: w.sum(element(*t, i2) - stats[0][t], i2)))
    points = 1 if shape.reduced else cols.points
    out = w.stage("out", [*thread, points], lambda *i: element(*i) * stats[-1][i[:3]])
    return w.kernel(inputs, stats, out, ["blockIdx.x", "threadIdx.y", "threadIdx.x"])


def _pointwise(w: TreeWriter, shape: Pointwise, tiling: Tiling) -> list[Leaf]:
    axis = _Axis.cut(shape.elements, tiling.n, _BLOCK_THREADS)
    count = min(max(round(shape.reads / shape.elements), 1), _MAX_INPUTS)
    inputs = [w.input(f"in{i}", axis.padded) for i in range(count)]

    def point(b: Expr, t: Expr, i: Expr) -> Expr:
        first, *others = (tensor[(b * axis.threads + t) * axis.points + i] for tensor in inputs)
        return sum(others, first)

    out = w.stage("out", [axis.blocks, axis.threads, axis.points], point)
    return w.kernel(inputs, [], out, ["blockIdx.x", "threadIdx.x"])
