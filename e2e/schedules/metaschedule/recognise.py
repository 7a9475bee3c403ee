"""Say what work a TIR function does, from its blocks and buffers alone. Names and layouts differ between pipelines."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

import tvm
from tvm import ir, tirx

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import FLOAT_DTYPES
from cdmpp.e2e.schedules.metaschedule.stages import Access, Axis, Buffer, Dataflow, Stage, read_dataflow
from cdmpp.predictor.workload import Conv, MatMul, Pair, Pointwise, Pool, Rows, Workload, canonical, ceil_div
from cdmpp.zoo.dtypes import width_of


class _Slide(NamedTuple):
    """One axis of a sliding window."""

    dimension: int  # of the buffer that it slides over
    pixel: Axis
    tap: Axis
    stride: int
    dilation: int  # below zero in a transposed convolution


def workload_of(module: tvm.IRModule) -> Workload | None:
    """The workload, in canonical form. None if no shape describes the function."""
    (function,) = module.functions.values()
    if (flow := read_dataflow(function)) is None:
        return None
    reductions = [stage for stage in flow.stages if stage.reduces]
    if products := [stage for stage in reductions if _is_product(stage)]:
        return _contraction(flow, products, [stage for stage in reductions if stage not in products])
    floats = (FLOAT_DTYPES.get(buffer.dtype) for buffer in (*flow.outputs, *flow.inputs))
    dtype = next(filter(None, floats), "fp32")
    written = ceil_div(sum(buffer.size * buffer.width for buffer in flow.outputs), width_of(dtype))
    traffic = Pointwise(written, ceil_div(_bytes_read(flow), width_of(dtype)))
    if not reductions:
        return Workload(traffic, dtype)
    if pool := _pool(flow, reductions[0]):
        return Workload(pool, dtype)
    rows = _rows(flow, reductions, traffic.reads)
    return Workload(rows, dtype, extra_traffic=traffic.traffic - rows.traffic)


def _is_product(stage: Stage) -> bool:
    """A sum over the product of two operands. A variance multiplies one by itself, after taking off the mean."""
    if len(stage.reads) != 2 or not isinstance(stage.value, tirx.Add):
        return False
    summed = all(any(axis.reduces for axis in read.axes) for read in stage.reads)
    return (summed or stage.points(reduces=True) == 1) and isinstance(_uncast(stage.value.b), tirx.Mul)


def _contraction(flow: Dataflow, products: list[Stage], others: list[Stage]) -> Workload | None:
    first, last = products[0], products[-1]
    shape: Conv | MatMul | None
    if others:
        shape, last = _winograd(flow, first, others) if len(products) == 1 else None, others[-1]
    elif len(products) == 1:
        shape = _conv(flow, first) or _matmul(first)
    else:
        shape = _side_by_side(flow, products)
    if shape is None or (dtype := _product_dtype(flow, first)) is None:
        return None
    epilogue = _after(flow, [last] if others else products)
    size, row = prod(shape.nest[:3]) // len(products), shape.nest.n // len(products)
    # With a single row, a bias is as large as the output too.
    operands = {read.buffer for stage in epilogue for read in stage.reads if read.buffer in flow.inputs}
    residuals = sum(buffer.size == size != row for buffer in operands)
    return canonical(Workload(replace(shape, residuals=residuals), dtype, sum(map(_cost, epilogue)) // len(products)))


def _matmul(stage: Stage) -> MatMul:
    left, right = ({axis for axis in read.axes if not axis.reduces} for read in stage.reads)
    rows, cols, k = sorted(left - right), sorted(right - left), stage.points(reduces=True)
    stack = _points(left & right) * _points(cols[:-1])
    if stack == 1 or len(stage.reads[0].buffer.shape) <= 2:  # One matrix serves all of the other's.
        return MatMul(_points(left & right), _points(rows), _points(cols), k)
    return MatMul(stack * _points(rows[:-1]), _points(rows[-1:]), _points(cols[-1:]), k)


def _side_by_side(flow: Dataflow, products: list[Stage]) -> MatMul | None:
    """Products of one input with several weights, such as Q, K and V, are one wider product."""
    parts = [_matmul(stage) for stage in products]
    sources = {_source(flow, stage.reads[0].buffer) for stage in products}
    chained = any(stage in products for stage in _after(flow, products))
    if chained or len(sources) > 1 or len({(part.batch, part.m, part.k) for part in parts}) > 1:
        return None
    return replace(parts[0], n=sum(part.n for part in parts))


def _conv(flow: Dataflow, stage: Stage) -> Conv | None:
    for data, weight in (stage.reads, stage.reads[::-1]):
        if slides := _slides(data, weight.axes):
            break
    else:
        return None
    batch = _points(data.axes - weight.axes - {slide.pixel for slide in slides} - {slide.tap for slide in slides})
    filters = _points(axis for axis in weight.axes if not axis.reduces)
    channels = data.buffer.size // (batch * prod(data.buffer.shape[slide.dimension] for slide in slides))
    size, out, kernel, stride = _window(flow, data, slides)
    groups = max(1, channels * prod(kernel) // stage.points(reduces=True))
    if slides[0].dilation > 0:
        dilation = _pair([slide.dilation for slide in slides])
        return Conv(batch, channels, size, out, kernel, stride, filters, groups, dilation)
    # A transposed convolution is an ordinary one for each phase of its stride.
    stride = _pair([data.indices[slide.dimension].divisor for slide in slides])
    taps = ceil_div(kernel[0], stride[0]), ceil_div(kernel[1], stride[1])
    return Conv(batch, channels, size, size, taps, (1, 1), filters * prod(stride), groups)


def _winograd(flow: Dataflow, product: Stage, transforms: list[Stage]) -> Conv | None:
    """The convolution behind Winograd's stages. Tiles of m + r - 1 points give m outputs of a kernel r wide."""
    inverse = transforms[-1]
    gather = next(iter(_after(flow, [inverse])), None)
    if gather is None or len(gather.axes) != 4 or any(len(stage.reads) != 3 for stage in transforms):
        return None
    tiled = gather.reads[0].indices
    pixels = sorted(axis for index in tiled if index.wraps for axis in index.steps)
    filters = [axis for index in tiled if len(index.steps) == 1 and not index.wraps for axis in index.steps]
    matrices = [read.buffer.shape for read in inverse.reads if len(read.buffer.shape) == 2]
    data = min(_source(flow, read.buffer) for read in product.reads)
    if (len(pixels), len(filters), len(matrices), len(data.shape)) != (2, 1, 2, 4):
        return None
    batch = _points(set(gather.axes) - {*pixels, *filters})
    size, out = _pair([data.shape[axis.position] for axis in pixels]), _pair([axis.extent for axis in pixels])
    kernel = _pair([max(shape) - min(shape) + 1 for shape in matrices])
    return Conv(batch, product.points(reduces=True), size, out, kernel, (1, 1), filters[0].extent)


def _pool(flow: Dataflow, stage: Stage) -> Pool | None:
    """None for global pooling too, which reduces rows."""
    slides = _slides(stage.reads[0], set()) if stage.reads else []
    if (pixels := _points(slide.pixel for slide in slides)) == 1:
        return None
    batch = 1 if stage.axes[0] in [slide.pixel for slide in slides] else stage.axes[0].extent
    return Pool(batch, stage.points(reduces=False) // (batch * pixels), *_window(flow, stage.reads[0], slides))


def _rows(flow: Dataflow, reductions: list[Stage], reads: int) -> Rows:
    rows, cols = reductions[0].points(reduces=False), reductions[0].points(reduces=True)
    # Two results of one stage are two sums, unless one is the position of the other.
    passes = sum(max(1, sum("float" in write.buffer.dtype for write in stage.writes)) for stage in reductions)
    inputs = max(1, round(reads / (rows * cols) - 0.01))
    return Rows(rows, cols, min(passes, 2), inputs, flow.outputs[0].size < rows * cols)


def _slides(data: Access, weight_axes: set[Axis]) -> list[_Slide]:
    """The indices that add a tap to a pixel. A grouped convolution's channel looks alike, but moves with the filter."""
    slides = []
    for dimension, index in enumerate(data.indices):
        match sorted(index.steps, key=lambda axis: axis.reduces):
            case [pixel, tap] if tap.reduces and not pixel.reduces and pixel not in weight_axes:
                slides.append(_Slide(dimension, pixel, tap, index.steps[pixel], index.steps[tap]))
    return slides


def _window(flow: Dataflow, data: Access, slides: list[_Slide]) -> tuple[Pair, Pair, Pair, Pair]:
    return (
        _pair([_unpadded(flow, data.buffer, slide.dimension) for slide in slides]),
        _pair([slide.pixel.extent for slide in slides]),
        _pair([slide.tap.extent for slide in slides]),
        _pair([slide.stride for slide in slides]),
    )


def _unpadded(flow: Dataflow, buffer: Buffer, dimension: int) -> int:
    """The extent of a dimension before the stages that pad or transpose it."""
    for stage in reversed(flow.stages):
        if stage.writes[0].buffer == buffer and stage.reads:
            read, axes = _main_read(stage), stage.writes[0].indices[dimension].steps.keys()
            same = [i for i, index in enumerate(read.indices) if index.steps.keys() == axes]
            if len(same) != 1:
                break
            buffer, dimension = read.buffer, same[0]
    return buffer.shape[dimension]


def _source(flow: Dataflow, buffer: Buffer) -> Buffer:
    """The input that a buffer was made from."""
    for stage in reversed(flow.stages):
        if stage.writes[0].buffer == buffer and stage.reads:
            buffer = _main_read(stage).buffer
    return buffer


def _main_read(stage: Stage) -> Access:
    return max(stage.reads, key=lambda read: read.buffer.size)


def _after(flow: Dataflow, anchors: list[Stage]) -> list[Stage]:
    """The stages that depend on what the anchors write."""
    fed, later = {write.buffer for stage in anchors for write in stage.writes}, []
    for stage in flow.stages:
        if any(read.buffer in fed for read in stage.reads):
            later.append(stage)
            fed |= {write.buffer for write in stage.writes}
    return later


def _cost(stage: Stage) -> int:
    """As for a task, a bias, a residual's add and a batch norm are free, and so is a copy."""
    if isinstance(_uncast(stage.value), tirx.Add | ir.TensorLoad):
        return 0
    return max(1, sum(ops.vector_cost(call.capitalize()) for call in stage.calls))


def _product_dtype(flow: Dataflow, stage: Stage) -> str | None:
    sources = [_source(flow, read.buffer) for read in stage.reads]
    if all(source.width == 1 for source in sources):
        return "fp8" if "float" in sources[0].dtype else "int8"
    return FLOAT_DTYPES.get(stage.reads[0].buffer.dtype)


def _bytes_read(flow: Dataflow) -> int:
    """A slice or a gather reads no more than it keeps."""
    wanted = {buffer: buffer.size for buffer in flow.outputs}
    for stage in reversed(flow.stages):
        points = sum(wanted.get(write.buffer, 0) for write in stage.writes) * stage.points(reduces=True)
        for read in stage.reads:
            wanted[read.buffer] = min(read.buffer.size, wanted.get(read.buffer, 0) + points)
    return sum(wanted.get(buffer, 0) * buffer.width for buffer in flow.inputs)


def _uncast(value: ir.Expr) -> ir.Expr:
    return _uncast(value.value) if isinstance(value, tirx.Cast) else value


def _points(axes: Iterable[Axis]) -> int:
    return prod(axis.extent for axis in axes)


def _pair(sizes: Sequence[int]) -> Pair:
    return prod(sizes[:-1]), sizes[-1]
