"""The scheduled program that stands for a library's kernel, written once for both of its forms.

tree.py writes it as the loop tree that the predictor scores, and tir.py as TIR.

Programs are written already tiled, and the schedule only places stages and binds loops: splitting afterwards is
several times slower, and fusing loops that index a tensor separately ruins TVM's byte counts. A program keeps its
task's loop nest and main operands. The roofline prices its epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from cdmpp.predictor.workload import Attention, Conv, MatMul, Pointwise, Pool, Rows, Shape, Tiling, Window, ceil_div

# The dtype reaches the network through the task features. Here it is fixed, so that int8 has float operations too.
DTYPE = "float16"
# TVM describes five buffers for each store, and one of them is the output.
_MAX_INPUTS = 4
_BLOCK_THREADS, _THREADS_PER_SIDE = 256, 16

Expr = Any  # an index or a value, with Python's arithmetic
Tensor = Any  # subscripting it gives a value
Written = TypeVar("Written", covariant=True)


class Writer(Protocol[Written]):
    """The part of TVM's tensor expressions that these programs use."""

    def input(self, name: str, *extents: int) -> Tensor: ...

    def stage(self, name: str, extents: Sequence[int], body: Callable[..., Expr]) -> Tensor: ...

    def reduction(self, name: str, extent: int) -> Expr: ...

    def sum(self, value: Expr, *axes: Expr) -> Expr: ...

    def max(self, value: Expr, *axes: Expr) -> Expr: ...

    def exp(self, value: Expr) -> Expr: ...

    def kernel(self, inputs: list[Tensor], stages: list[Tensor], out: Tensor, bindings: list[str]) -> Written:
        """Bind the output's outer loops. Every stage runs inside the innermost of them and lives in registers."""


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


def reference_program(w: Writer[Written], shape: Shape, tiling: Tiling) -> Written:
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


def _matmul(w: Writer[Written], shape: MatMul, tiling: Tiling) -> Written:
    axes = [
        _Axis.cut(shape.batch, 1),
        _Axis.cut(shape.m, tiling.m, _THREADS_PER_SIDE),
        _Axis.cut(shape.n, tiling.n, _THREADS_PER_SIDE),
    ]
    left = w.input("left", shape.batch, axes[1].padded, shape.k)
    right = w.input("right", shape.batch, shape.k, axes[2].padded)
    k = w.reduction("k", shape.k)
    return _tiled(w, axes, [left, right], lambda b, i, j: w.sum(left[b, i, k] * right[b, k, j], k))


def _conv(w: Writer[Written], shape: Conv, tiling: Tiling) -> Written:
    per_group, filters = shape.channels // shape.groups, shape.filters // shape.groups
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.filters, tiling.n, _THREADS_PER_SIDE)]
    image = _image(w, shape, axes, shape.dilation, ceil_div(axes[3].padded, filters) * per_group)
    weight = w.input("weight", axes[3].padded, *shape.kernel, per_group)
    ky, kx, c = w.reduction("ky", shape.kernel[0]), w.reduction("kx", shape.kernel[1]), w.reduction("c", per_group)

    def point(n: Expr, y: Expr, x: Expr, f: Expr) -> Expr:
        row, col = y * shape.stride[0] + ky * shape.dilation[0], x * shape.stride[1] + kx * shape.dilation[1]
        channel = c if shape.groups == 1 else f // filters * per_group + c
        return w.sum(image[n, row, col, channel] * weight[f, ky, kx, c], ky, kx, c)

    return _tiled(w, axes, [image, weight], point)


def _pool(w: Writer[Written], shape: Pool, tiling: Tiling) -> Written:
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.channels, tiling.n, _THREADS_PER_SIDE)]
    image = _image(w, shape, axes, (1, 1), axes[3].padded)
    ky, kx = w.reduction("ky", shape.kernel[0]), w.reduction("kx", shape.kernel[1])
    sy, sx = shape.stride
    return _tiled(w, axes, [image], lambda n, y, x, c: w.sum(image[n, y * sy + ky, x * sx + kx, c], ky, kx))


def _pixel_axes(shape: Window, tiling: Tiling) -> list[_Axis]:
    """Fill a block's pixels with columns, then rows, then images."""
    height, width = shape.out
    cols = _Axis.cut(width, tiling.m, _THREADS_PER_SIDE)
    return [_Axis.cut(shape.batch, tiling.m // (width * height)), _Axis.cut(height, tiling.m // width), cols]


def _image(
    w: Writer[Written], shape: Window, axes: Sequence[_Axis], dilation: tuple[int, int], channels: int
) -> Tensor:
    """The padded input, channels last."""
    size = [(axes[1 + i].padded - 1) * shape.stride[i] + (shape.kernel[i] - 1) * dilation[i] + 1 for i in (0, 1)]
    return w.input("image", axes[0].padded, *size, channels)


def _tiled(w: Writer[Written], axes: Sequence[_Axis], inputs: list[Tensor], point: Callable[..., Expr]) -> Written:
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


def _attention(w: Writer[Written], shape: Attention, tiling: Tiling) -> Written:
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


def _rows(w: Writer[Written], shape: Rows, tiling: Tiling) -> Written:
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


def _pointwise(w: Writer[Written], shape: Pointwise, tiling: Tiling) -> Written:
    axis = _Axis.cut(shape.elements, tiling.n, _BLOCK_THREADS)
    count = min(max(round(shape.reads / shape.elements), 1), _MAX_INPUTS)
    inputs = [w.input(f"in{i}", axis.padded) for i in range(count)]

    def point(b: Expr, t: Expr, i: Expr) -> Expr:
        first, *others = (tensor[(b * axis.threads + t) * axis.points + i] for tensor in inputs)
        return sum(others, first)

    out = w.stage("out", [axis.blocks, axis.threads, axis.points], point)
    return w.kernel(inputs, [], out, ["blockIdx.x", "threadIdx.x"])
