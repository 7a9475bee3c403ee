"""Lower a task to a runnable TIR function, through TOPI wherever it has the operator."""

from collections.abc import Callable
from math import prod
from typing import Any

from tvm import te, tirx, topi

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.lowering.pointwise import broadcast_read, lower_pointwise
from cdmpp.e2e.lowering.resize import lower_resize
from cdmpp.e2e.lowering.routines import ROUTINE_LOWERINGS

Expr = Any
Lowering = Callable[[Node, list[te.Tensor], Tensor], te.Tensor | list[te.Tensor]]

_CHANNELS_FIRST = {1: "NCW", 2: "NCHW", 3: "NCDHW"}


def lower(task: Task) -> tirx.PrimFunc:
    """The function takes the task's inputs, then its outputs."""
    values = {
        name: te.placeholder(task.tensors[name].shape, task.tensors[name].dtype, f"input{i}")
        for i, name in enumerate(task.inputs)
    }
    for node in task.nodes:
        results = LOWERINGS[node.op](node, [values[x] for x in node.inputs], task.tensors[node.output])
        values.update(zip(node.outputs, results if isinstance(results, list) else [results], strict=True))
    return te.create_prim_func([values[name] for name in (*task.inputs, *task.outputs)])


def _shape(tensor: te.Tensor) -> tuple[int, ...]:
    return tuple(int(size) for size in tensor.shape)


def _with_bias(y: te.Tensor, inputs: list[te.Tensor]) -> te.Tensor:
    return y if len(inputs) < 3 else te.compute(y.shape, lambda *i: y(*i) + inputs[2][i[1]], "bias")


def _conv(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    a = node.attrs
    layout = _CHANNELS_FIRST[len(a["kernel"])]
    y = topi.nn.conv(*inputs[:2], a["strides"], a["pads"], a["dilations"], a["groups"], layout)
    return _with_bias(y, inputs)


def _conv_transpose(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """TOPI's own takes no dilation."""
    (x, weight, *_), a = inputs, node.attrs
    channels, filters = _shape(x)[1] // a["groups"], _shape(weight)[1]
    c, *taps = (te.reduce_axis((0, size)) for size in (channels, *a["kernel"]))

    def point(n: Expr, f: Expr, *pixel: Expr) -> Expr:
        channel, source, inside = f // filters * channels + c, [], []
        for i, size in enumerate(_shape(x)[2:]):
            at, stride = pixel[i] + a["pads"][i] - taps[i] * a["dilations"][i], a["strides"][i]
            source.append(at // stride)
            inside += [at >= 0, at < size * stride, tirx.EQ(at % stride, tirx.const(0, at.ty.dtype))]
        value = te.if_then_else(te.all(*inside), x(n, channel, *source), tirx.const(0, out.dtype))
        return te.sum(value * weight(channel, f % filters, *taps), [c, *taps])

    return _with_bias(te.compute(out.shape, lambda *i: point(*i), "conv_transpose"), inputs)


def _matmul(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """TOPI's own takes two matrices, where ONNX broadcasts stacks of them and takes vectors too."""
    left, right = inputs
    k = te.reduce_axis((0, left.shape[-1]))

    def point(*index: Expr) -> Expr:
        stack = list(index)
        col = [stack.pop()] if right.ndim > 1 else []
        row = [stack.pop()] if left.ndim > 1 else []
        return te.sum(broadcast_read(left, [*stack, *row, k]) * broadcast_read(right, [*stack, k, *col]), k)

    return te.compute(out.shape, point, "matmul")


def _gemm(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    a = node.attrs
    y = topi.matmul(*inputs[:2], bool(a["transA"]), bool(a["transB"]))
    y = y if a["alpha"] == 1 else y * tirx.const(a["alpha"], out.dtype)
    return y if len(inputs) < 3 else y + inputs[2] * tirx.const(a["beta"], out.dtype)


def _pool(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    a = node.attrs
    pool = {1: topi.nn.pool1d, 2: topi.nn.pool2d, 3: topi.nn.pool3d}[len(a["kernel"])]
    window = (a["kernel"], a["strides"], a["dilations"], a["pads"], "max" if node.op == "MaxPool" else "avg")
    y = pool(inputs[0], *window, bool(a["ceil_mode"]), count_include_pad=bool(a["count_include_pad"]))
    # ONNX drops a last window that starts in the padding.
    return y if _shape(y) == out.shape else te.compute(out.shape, lambda *i: y(*i), "crop")


def _pool_indices(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x, maxima), a = inputs, node.attrs
    sizes, taps = _shape(x)[2:], [te.reduce_axis((0, size)) for size in a["kernel"]]

    def point(n: Expr, c: Expr, *pixel: Expr) -> Expr:
        at = [pixel[i] * a["strides"][i] + tap * a["dilations"][i] - a["pads"][i] for i, tap in enumerate(taps)]
        inside = te.all(*(te.all(i >= 0, i < size) for i, size in zip(at, sizes, strict=True)))
        found = te.if_then_else(inside, tirx.EQ(x(n, c, *at), maxima(n, c, *pixel)), tirx.const(False))
        flat = (n * x.shape[1] + c).astype(out.dtype)
        for i, size in list(zip(at, sizes, strict=True))[:: -1 if a["column_major"] else 1]:
            flat = flat * size + i
        return te.min(tirx.Select(found, flat, te.max_value(out.dtype)), taps)

    return te.compute(out.shape, lambda *i: point(*i), "indices")


def _mean(x: te.Tensor, axes: tuple[int, ...]) -> te.Tensor:
    count = prod(_shape(x)[axis] for axis in axes)
    total = topi.sum(x, axes, True)
    return te.compute(total.shape, lambda *i: te.div(total(*i), tirx.const(count, x.dtype)), "mean")


_REDUCE: dict[str, Callable[[te.Tensor, tuple[int, ...]], te.Tensor]] = {
    "ReduceL1": lambda x, axes: topi.sum(topi.abs(x), axes, True),
    "ReduceL2": lambda x, axes: topi.sqrt(topi.sum(x * x, axes, True)),
    "ReduceMax": lambda x, axes: topi.max(x, axes, True),
    "ReduceMean": _mean,
    "ReduceMin": lambda x, axes: topi.min(x, axes, True),
    "ReduceProd": lambda x, axes: topi.prod(x, axes, True),
    "ReduceSum": lambda x, axes: topi.sum(x, axes, True),
    "ReduceSumSquare": lambda x, axes: topi.sum(x * x, axes, True),
}


def _reduce(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    if node.op in _REDUCE:
        return topi.reshape(_REDUCE[node.op](inputs[0], node.attrs["axes"]), out.shape)
    find = topi.argmax if node.op == "ArgMax" else topi.argmin
    index = find(inputs[0], node.attrs["axes"], True, bool(node.attrs["last"]))
    return topi.reshape(topi.cast(index, out.dtype), out.shape)


def _quantize_range(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    flat = topi.reshape(inputs[0], (prod(_shape(inputs[0])),))
    least, most, zero = topi.min(flat, 0, True), topi.max(flat, 0, True), tirx.const(0, out.dtype)

    def point(i: Expr) -> Expr:
        low = tirx.min(least[0], zero)
        scale = (tirx.max(most[0], zero) - low) / tirx.const(255, out.dtype)
        return tirx.Select(i < 1, scale, te.nearbyint(-low / scale))

    return te.compute(out.shape, point, "range")


def _softmax(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """TOPI's own takes one axis, where opsets before 13 take several."""
    axes = node.attrs["axes"]
    shifted = inputs[0] - topi.max(inputs[0], axes, True)
    weights = topi.exp(shifted)
    total = topi.sum(weights, axes, True)
    return weights / total if node.op == "Softmax" else shifted - topi.log(total)


def _normalise(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    """TOPI's norms neither broadcast the scale nor let the shift be absent."""
    (x, *weights), axes = inputs, node.attrs["axes"]
    if node.op == "InstanceNormalization":
        weights = [topi.expand_dims(weight, 1, len(axes)) for weight in weights]
    x = x if node.op == "RMSNormalization" else x - _mean(x, axes)
    spread = topi.sqrt(_mean(x * x, axes) + tirx.const(node.attrs["epsilon"], x.dtype))
    y = topi.cast(x / spread, out.dtype) * weights[0]
    return y + weights[1] if len(weights) > 1 else y


def _remap(x: te.Tensor, out: Tensor, source: Callable[[int, Expr], Expr], name: str) -> te.Tensor:
    """Copy from `x`, where `source` maps an axis and an index of the output to an index of the input."""
    return te.compute(out.shape, lambda *index: x(*(source(axis, i) for axis, i in enumerate(index))), name)


def _slice(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    return _remap(inputs[0], out, lambda axis, i: node.attrs["starts"][axis] + i * node.attrs["steps"][axis], "slice")


def _pad(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x, *fill), before, mode = inputs, node.attrs["before"], node.attrs["mode"]
    sizes = _shape(x)

    def source(axis: int, i: Expr) -> Expr:
        at, last = i - before[axis], sizes[axis] - 1
        if mode == "reflect":
            return last - te.abs(last - te.abs(at))
        return at % sizes[axis] if mode == "wrap" else tirx.max(tirx.min(at, last), 0)

    nearest = _remap(x, out, source, "pad")
    if mode != "constant":
        return nearest

    def point(*index: Expr) -> Expr:
        axes = zip(index, before, sizes, strict=True)
        inside = te.all(*(te.all(i >= start, i < start + size) for i, start, size in axes))
        value = fill[0]() if fill else tirx.const(node.attrs["value"]).astype(out.dtype)
        return te.if_then_else(inside, nearest(*index), value)

    return te.compute(out.shape, point, "fill")


def _gather(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    (x, given), axis = inputs, node.attrs["axis"]
    if node.op == "Gather":
        return topi.take(x, given, axis, mode="wrap")  # negative indices count from the end
    size = tirx.const(_shape(x)[axis], given.dtype)
    return topi.gather(x, axis, te.compute(given.shape, lambda *i: te.floormod(given(*i), size), "index"))


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(ops.POINTWISE, lower_pointwise),
    **dict.fromkeys(ops.REDUCTIONS, _reduce),
    **dict.fromkeys(ops.NORMALISATIONS, _normalise),
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    **dict.fromkeys(ops.POOLS, _pool),
    **dict.fromkeys(["Gather", "GatherElements"], _gather),
    **ROUTINE_LOWERINGS,
    "Concat": lambda node, inputs, out: topi.concatenate(inputs, node.attrs["axis"]),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DepthToSpace": lambda node, x, out: topi.nn.depth_to_space(x[0], node.attrs["blocksize"], mode=node.attrs["mode"]),
    "Expand": lambda node, inputs, out: topi.broadcast_to(inputs[0], out.shape),
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPoolIndices": _pool_indices,
    "Pad": _pad,
    "QuantizeRange": _quantize_range,
    "Reshape": lambda node, inputs, out: topi.reshape(inputs[0], out.shape),
    "Resize": lower_resize,
    "Slice": _slice,
    "SpaceToDepth": lambda node, inputs, out: topi.nn.space_to_depth(inputs[0], node.attrs["blocksize"]),
    "Tile": lambda node, inputs, out: _remap(inputs[0], out, lambda axis, i: i % _shape(inputs[0])[axis], "tile"),
    "Transpose": lambda node, inputs, out: topi.transpose(inputs[0], node.attrs["perm"]),
}
