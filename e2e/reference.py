"""Emit the scheduled TIR program that the predictor scores.

Programs are written already tiled, and the schedule only places stages and binds loops: splitting afterwards is
several times slower, and fusing loops that index a tensor separately ruins TVM's byte counts. A program keeps its
task's loop nest and main operands. The roofline prices its epilogue.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, te, tirx

from cdmpp.predictor.workload import Attention, Conv, MatMul, Pointwise, Pool, Rows, Shape, Tiling, Window, ceil_div

# The dtype reaches the network through the task features. Here it is fixed, so that int8 has float operations too.
_DTYPE = "float16"
# TVM describes five buffers for each store, and one of them is the output.
_MAX_INPUTS = 4

Expr = Any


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


def reference_program(shape: Shape, tiling: Tiling) -> s_tir.Schedule:
    match shape:
        case Conv():
            return _conv(shape, tiling)
        case Pool():
            return _pool(shape, tiling)
        case MatMul():
            return _matmul(shape, tiling)
        case Attention():
            return _attention(shape, tiling)
        case Rows():
            return _rows(shape, tiling)
        case Pointwise():
            return _pointwise(shape, tiling)


def _matmul(shape: MatMul, tiling: Tiling) -> s_tir.Schedule:
    axes = [_Axis.cut(shape.batch, 1), _Axis.cut(shape.m, tiling.m, 16), _Axis.cut(shape.n, tiling.n, 16)]
    left = _input("left", shape.batch, axes[1].padded, shape.k)
    right = _input("right", shape.batch, shape.k, axes[2].padded)
    k = _reduction("k", shape.k)
    return _tiled(axes, [left, right], lambda b, i, j: te.sum(left[b, i, k] * right[b, k, j], k))


def _conv(shape: Conv, tiling: Tiling) -> s_tir.Schedule:
    per_group, filters = shape.channels // shape.groups, shape.filters // shape.groups
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.filters, tiling.n, 16)]
    image = _image(shape, axes, shape.dilation, ceil_div(axes[3].padded, filters) * per_group)
    weight = _input("weight", axes[3].padded, *shape.kernel, per_group)
    ky, kx, c = _reduction("ky", shape.kernel[0]), _reduction("kx", shape.kernel[1]), _reduction("c", per_group)

    def point(n: Expr, y: Expr, x: Expr, f: Expr) -> Expr:
        row, col = y * shape.stride[0] + ky * shape.dilation[0], x * shape.stride[1] + kx * shape.dilation[1]
        channel = c if shape.groups == 1 else f // filters * per_group + c
        return te.sum(image[n, row, col, channel] * weight[f, ky, kx, c], [ky, kx, c])

    return _tiled(axes, [image, weight], point)


def _pool(shape: Pool, tiling: Tiling) -> s_tir.Schedule:
    axes = [*_pixel_axes(shape, tiling), _Axis.cut(shape.channels, tiling.n, 16)]
    image = _image(shape, axes, (1, 1), axes[3].padded)
    ky, kx = _reduction("ky", shape.kernel[0]), _reduction("kx", shape.kernel[1])
    sy, sx = shape.stride
    return _tiled(axes, [image], lambda n, y, x, c: te.sum(image[n, y * sy + ky, x * sx + kx, c], [ky, kx]))


def _pixel_axes(shape: Window, tiling: Tiling) -> list[_Axis]:
    """Fill a block's pixels with columns, then rows, then images."""
    height, width = shape.out
    cols = _Axis.cut(width, tiling.m, 16)
    return [_Axis.cut(shape.batch, tiling.m // (width * height)), _Axis.cut(height, tiling.m // width), cols]


def _image(shape: Window, axes: Sequence[_Axis], dilation: tuple[int, int], channels: int) -> te.Tensor:
    """The padded input, channels last."""
    size = [(axes[1 + i].padded - 1) * shape.stride[i] + (shape.kernel[i] - 1) * dilation[i] + 1 for i in (0, 1)]
    return _input("image", axes[0].padded, *size, channels)


def _tiled(axes: Sequence[_Axis], inputs: list[te.Tensor], point: Callable[..., Expr]) -> s_tir.Schedule:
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

    total = _stage("total", extents, lambda *loops: point(*coordinates(loops)))
    out = _stage("out", extents, lambda *loops: total(*loops))
    bindings = [*[""] * (rank - 3), "blockIdx.z", "blockIdx.y", "blockIdx.x", "threadIdx.y", "threadIdx.x"]
    return _schedule(inputs, [total], out, bindings)


def _attention(shape: Attention, tiling: Tiling) -> s_tir.Schedule:
    """Six stages at the query row. The heads that share a key head are further rows of one problem."""
    nest, dim = shape.nest, shape.head_dim
    rows = _Axis.cut(nest.m, tiling.m, tiling.m)
    query = _input("query", nest.batch, rows.padded, dim)
    key, value = _input("key", nest.batch, nest.k, dim), _input("value", nest.batch, nest.k, nest.n)
    row = [nest.batch, rows.blocks, rows.threads]
    d, j1, j2, j3 = _reduction("d", dim), *(_reduction("j", nest.k) for _ in range(3))
    score = _stage(
        "score", [*row, nest.k], lambda h, b, t, j: te.sum(query[h, b * rows.threads + t, d] * key[h, j, d], d)
    )
    top = _stage("top", row, lambda *i: te.max(score(*i, j1), j1))
    weight = _stage("weight", [*row, nest.k], lambda *i: te.exp(score(*i) - top(*i[:3])))
    norm = _stage("norm", row, lambda *i: te.sum(weight(*i, j2), j2))
    total = _stage("total", [*row, nest.n], lambda h, b, t, e: te.sum(weight[h, b, t, j3] * value[h, j3, e], j3))
    out = _stage("out", [*row, nest.n], lambda *i: total(*i) / norm(*i[:3]))
    bindings = ["blockIdx.y", "blockIdx.x", "threadIdx.x"]
    return _schedule([query, key, value], [score, top, weight, norm, total], out, bindings)


def _rows(shape: Rows, tiling: Tiling) -> s_tir.Schedule:
    """The threads of a row each reduce a strided share of it, and then scale that share."""
    rows, cols = _Axis.cut(shape.rows, tiling.m, tiling.m), _Axis.cut(shape.cols, shape.cols, 256)
    inputs = [_input(f"in{i}", rows.padded, cols.padded) for i in range(min(shape.inputs, _MAX_INPUTS - 1))]
    thread = [rows.blocks, rows.threads, cols.threads]

    def element(*index: Expr) -> Expr:
        b, r, t, i = index
        first, *others = (tensor[b * rows.threads + r, i * cols.threads + t] for tensor in inputs)
        return sum(others, first)

    i1, i2 = _reduction("i", cols.points), _reduction("i", cols.points)
    stats = [_stage("stat", thread, lambda *t: te.sum(element(*t, i1), i1))]
    if shape.passes > 1:
        stats.append(_stage("spread", thread, lambda *t: te.sum(element(*t, i2) - stats[0](*t), i2)))
    points = 1 if shape.reduced else cols.points
    out = _stage("out", [*thread, points], lambda *i: element(*i) * stats[-1](*i[:3]))
    return _schedule(inputs, stats, out, ["blockIdx.x", "threadIdx.y", "threadIdx.x"])


def _pointwise(shape: Pointwise, tiling: Tiling) -> s_tir.Schedule:
    axis = _Axis.cut(shape.elements, tiling.n, 256)
    count = min(max(round(shape.reads / shape.elements), 1), _MAX_INPUTS)
    inputs = [_input(f"in{i}", axis.padded) for i in range(count)]

    def point(b: Expr, t: Expr, i: Expr) -> Expr:
        first, *others = (tensor[(b * axis.threads + t) * axis.points + i] for tensor in inputs)
        return sum(others, first)

    out = _stage("out", [axis.blocks, axis.threads, axis.points], point)
    return _schedule(inputs, [], out, ["blockIdx.x", "threadIdx.x"])


def _schedule(inputs: list[te.Tensor], stages: list[te.Tensor], out: te.Tensor, bindings: list[str]) -> s_tir.Schedule:
    """Make one kernel: every stage runs inside the output's innermost thread loop and lives in registers."""
    schedule = s_tir.Schedule(te.create_prim_func([*inputs, out]), enable_check=False)
    loops = schedule.get_loops(schedule.get_sblock("out"))
    for stage in reversed(stages):
        block = schedule.get_sblock(stage.op.name)
        schedule.compute_at(block, loops[len(bindings) - 1], preserve_unit_loops=True)
        schedule.set_scope(block, 0, "local")
    for loop, binding in zip(loops, bindings, strict=False):
        if binding:
            schedule.bind(loop, binding)
    return schedule


def _extent(value: int) -> Expr:
    """With 32-bit extents, TVM gives no feature rows at all for a tensor of 2**32 elements."""
    return tirx.IntImm("int64", value)


def _input(name: str, *extents: int) -> te.Tensor:
    return te.placeholder([_extent(extent) for extent in extents], _DTYPE, name)


def _stage(name: str, extents: Sequence[int], body: Callable[..., Expr]) -> te.Tensor:
    return te.compute([_extent(extent) for extent in extents], body, name)


def _reduction(name: str, extent: int) -> Expr:
    return te.reduce_axis((_extent(0), _extent(extent)), name)
