"""PyTorch's call for each single node. A rule runs once, on proxies, so only its calls of PyTorch cost time later."""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.lowering.to_onnx import UnwritableError
from cdmpp.e2e.operators.resize import line

Proxy = Any  # stands for a tensor, and records what is done to it

_ONNX_HARD_SIGMOID = {"alpha": 0.2, "beta": 0.5}
_LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
_SCATTER_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


class Operands(NamedTuple):
    """What a rule knows of its node."""

    node: Node
    tensors: Mapping[str, Tensor]
    proxy: Callable[[str], Proxy]
    number: Callable[[str], float | None]  # of a constant that is a single number, and is not trained
    constant: Callable[[torch.Tensor], Proxy]  # keeps a further tensor in the module
    training: bool

    @property
    def x(self) -> Proxy:
        return self.proxy(self.node.inputs[0])

    @property
    def all(self) -> list[Proxy]:
        return [self.proxy(name) for name in self.node.inputs]

    @property
    def attrs(self) -> Mapping[str, Any]:
        return self.node.attrs

    @property
    def source(self) -> Tensor:
        return self.tensors[self.node.inputs[0]]

    @property
    def out(self) -> Tensor:
        return self.tensors[self.node.output]

    def plain(self, name: str) -> Proxy:
        """A Python number where it is one, as people write it. PyTorch has quicker kernels for those."""
        return self.proxy(name) if (number := self.number(name)) is None else number

    def refusal(self, what: str = "") -> UnwritableError:
        return UnwritableError(f"cdmpp has no PyTorch call for {what or self.node.op} at '{self.node.name}'")


Rule = Callable[[Operands], Proxy]


def _unary(function: Callable[..., Proxy], *attributes: str) -> Rule:
    return lambda o: function(o.x, *(o.attrs[name] for name in attributes))


def _folded(function: Callable[[Proxy, Proxy], Proxy]) -> Rule:
    return lambda o: functools.reduce(function, o.all)


def _arithmetic(function: Callable[[Proxy, Proxy], Proxy]) -> Rule:
    def rule(o: Operands) -> Proxy:
        left, right = o.node.inputs
        if o.number(right) is not None and o.source.shape == o.out.shape:
            return function(o.x, o.plain(right))
        commutes = function in (operator.add, operator.mul)
        if commutes and o.number(left) is not None and o.tensors[right].shape == o.out.shape:
            return function(o.proxy(right), o.plain(left))
        return function(*o.all)

    return rule


def _divide(o: Operands) -> Proxy:
    whole = functools.partial(torch.div, rounding_mode="trunc")
    return _arithmetic(operator.truediv if "float" in o.out.dtype else whole)(o)


def _clip(o: Operands) -> Proxy:
    bounds: dict[str, Any] = {name: o.attrs.get(name) for name in ("min", "max")}
    given = dict(zip(o.attrs.get("operands", ()), o.node.inputs[1:], strict=True))
    are_numbers = all(o.number(name) is not None for name in given.values())  # PyTorch takes no mixture.
    bounds |= {bound: o.number(name) if are_numbers else o.proxy(name) for bound, name in given.items()}
    return torch.clamp(o.x, **bounds)


def _hard_sigmoid(o: Operands) -> Proxy:
    """PyTorch's has a slope of 1/6. Another slope takes a multiplication first."""
    alpha, beta = (o.attrs.get(name, default) for name, default in _ONNX_HARD_SIGMOID.items())
    x = o.x if math.isclose(6 * alpha, 1, rel_tol=1e-3) else o.x * (6 * alpha)
    return functional.hardsigmoid(x if beta == 0.5 else x + (6 * beta - 3))


def _prelu(o: Operands) -> Proxy:
    x, slope = o.all
    shape = o.tensors[o.node.inputs[1]].shape
    aligned = (1,) * (len(o.out.shape) - len(shape)) + shape
    if len(aligned) > 1 and math.prod(aligned) == aligned[1]:
        return functional.prelu(x, slope.reshape(-1))
    return torch.where(x > 0, x, x * slope)


def _band(o: Operands) -> Proxy:
    return o.x.masked_fill(o.constant(~band_mask(o.node, o.out)), o.attrs["fill"])


def band_mask(node: Node, out: Tensor) -> torch.Tensor:
    """True for the elements that a Band keeps."""
    (rows, columns), low, high = out.shape[-2:], node.attrs["low"], node.attrs["high"]
    inside = torch.ones(rows, columns, dtype=torch.bool).triu(-rows if low is None else low)
    return inside.tril(columns if high is None else high)


def _batch_norm(o: Operands) -> Proxy:
    x, scale, shift, mean, variance = o.all
    if o.training:  # The module counts its batches.
        o.constant(torch.zeros((), dtype=torch.int64)).add_(1)
    return functional.batch_norm(x, mean, variance, scale, shift, o.training, eps=o.attrs["epsilon"])


def _normalise(o: Operands) -> Proxy:
    (x, *affine), axes, shape = o.all, o.attrs["axes"], o.out.shape
    is_trailing = axes == tuple(range(axes[0], len(shape)))
    fits = all(o.tensors[name].shape == shape[axes[0] :] for name in o.node.inputs[1:])
    direct = affine if is_trailing and fits else []
    ends = tuple(range(len(shape) - len(axes), len(shape)))
    x, sizes = x if is_trailing else x.movedim(axes, ends), [shape[axis] for axis in axes]
    scale, shift = [*direct, None, None][:2]
    if o.node.op == "LayerNormalization":
        y, used = functional.layer_norm(x, sizes, scale, shift, o.attrs["epsilon"]), len(direct)
    else:
        y, used = functional.rms_norm(x, sizes, scale, o.attrs["epsilon"]), len(direct[:1])
    y = y if is_trailing else y.movedim(ends, axes)
    for function, operand in list(zip((operator.mul, operator.add), affine, strict=False))[used:]:
        y = function(y, operand)
    return y


def _softmax(function: Callable[..., Proxy]) -> Rule:
    def rule(o: Operands) -> Proxy:
        first, *more = o.attrs["axes"]
        return function(o.x.flatten(first, more[-1]), first).reshape(o.out.shape) if more else function(o.x, first)

    return rule


def _reduce(function: Callable[[Proxy, tuple[int, ...], bool], Proxy]) -> Rule:
    def rule(o: Operands) -> Proxy:
        axes = o.attrs["axes"]
        return function(o.x, axes, len(o.out.shape) == len(o.source.shape)) if axes else o.x

    return rule


def _padded(o: Operands, fill: float, most: Sequence[float]) -> tuple[Proxy, Sequence[int]]:
    """The input and its padding. PyTorch's windows take only a padding that is even, and at `most` so long."""
    pads, count = o.attrs["pads"], len(o.attrs["kernel"])
    before, after = pads[:count], pads[count:]
    if before == after and all(map(operator.le, before, most)):
        return o.x, before
    return functional.pad(o.x, _last_axis_first(before, after), value=fill), (0,) * count


def _last_axis_first(before: Sequence[int], after: Sequence[int]) -> list[int]:
    return [size for pair in reversed(list(zip(before, after, strict=True))) for size in pair]


def _convolution(o: Operands) -> Proxy:
    (_, weight, *bias), a, count = o.all, o.attrs, len(o.attrs["kernel"])
    x, padding = _padded(o, 0, [math.inf] * count)
    function = getattr(functional, f"conv{count}d")
    return function(x, weight, bias[0] if bias else None, a["strides"], padding, a["dilations"], a["groups"])


def _transposed_convolution(o: Operands) -> Proxy:
    (x, weight, *bias), a, count = o.all, o.attrs, len(o.attrs["kernel"])
    padding, further = a["pads"][:count], []
    for i in range(count):
        span = (o.source.shape[2 + i] - 1) * a["strides"][i] + (a["kernel"][i] - 1) * a["dilations"][i] + 1
        further.append(o.out.shape[2 + i] - span + 2 * padding[i])
    function, grown = getattr(functional, f"conv_transpose{count}d"), [max(size, 0) for size in further]
    y = function(x, weight, bias[0] if bias else None, a["strides"], padding, grown, a["groups"], a["dilations"])
    return y if grown == further else y[(..., *map(slice, o.out.shape[2:]))]


def _pool(o: Operands) -> Proxy:
    a, count, is_max = o.attrs, len(o.attrs["kernel"]), o.node.op == "MaxPool"
    x, padding = _padded(o, -math.inf if is_max else 0, [size // 2 for size in a["kernel"]])
    window, ceil_mode = (a["kernel"], a["strides"], padding), bool(a["ceil_mode"])
    if is_max:
        return getattr(functional, f"max_pool{count}d")(x, *window, a["dilations"], ceil_mode)
    is_padded_apart = any(a["pads"]) and not any(padding)
    if max(a["dilations"]) > 1 or (is_padded_apart and not a["count_include_pad"]):
        raise o.refusal("an average pool that is dilated or unevenly padded")
    return getattr(functional, f"avg_pool{count}d")(x, *window, ceil_mode, bool(a["count_include_pad"]))


def _gemm(o: Operands) -> Proxy:
    (left, right, *bias), a = o.all, o.attrs
    left, alpha, beta = left.t() if a.get("transA") else left, a.get("alpha", 1), a.get("beta", 1)
    right = right.t() if a.get("transB") else right
    if bias:
        return torch.addmm(bias[0], left, right, beta=beta, alpha=alpha)
    return left @ right if alpha == 1 else left @ right * alpha


def _slice(o: Operands) -> Proxy:
    x, index = o.x, []
    for axis, (start, step, size) in enumerate(zip(o.attrs["starts"], o.attrs["steps"], o.out.shape, strict=True)):
        first = start
        if step < 0:
            x, first = x.flip(axis), o.source.shape[axis] - 1 - start
        is_whole = size == o.source.shape[axis]
        index.append(slice(None) if is_whole else slice(first, first + size * abs(step), abs(step)))
    return x[tuple(index)]


def _gather(o: Operands) -> Proxy:
    (x, indices), axis = o.all, o.attrs["axis"]
    if (number := o.number(o.node.inputs[1])) is not None:
        return x.select(axis, int(number)).reshape(o.out.shape)
    if axis == 0 and o.source.constant and len(o.source.shape) == 2:
        return functional.embedding(indices, x)
    return x[(*[slice(None)] * axis, indices)]


def _pad(o: Operands) -> Proxy:
    before = o.attrs["before"]
    after = [new - old - start for new, old, start in zip(o.out.shape, o.source.shape, before, strict=True)]
    first = next((axis for axis, pair in enumerate(zip(before, after, strict=True)) if any(pair)), len(before))
    if (mode := _PAD_MODES[o.attrs["mode"]]) != "constant":  # These take a batch, channels, and the padded axes.
        first = min(first, 2, len(before) - 1)
        return functional.pad(o.x, _last_axis_first(before[first:], after[first:]), mode)
    if (fill := o.number(o.node.inputs[1]) if o.node.inputs[1:] else o.attrs["value"]) is None:
        raise o.refusal("a pad with a computed value")
    return functional.pad(o.x, _last_axis_first(before[first:], after[first:]), value=fill)


def _resize(o: Operands) -> Proxy:
    """Pixels are taken where PyTorch takes them. Another framework's may lie half a pixel off, at the same cost."""
    old, new, mode = o.source.shape, o.out.shape, o.attrs["mode"]
    if old[:2] != new[:2]:
        raise o.refusal("a resize of the batch or the channels")

    def has(coordinates: str) -> bool:
        return all(np.allclose(line(coordinates, old[i], new[i], new[i] / old[i]), own) for i, *own in o.attrs["lines"])

    if mode == "nearest":
        return functional.interpolate(o.x, new[2:], mode="nearest" if has("asymmetric") else "nearest-exact")
    mode = "bicubic" if mode == "cubic" else _LINEAR_MODES[len(new) - 2]
    return functional.interpolate(o.x, new[2:], mode=mode, align_corners=has("align_corners"))


def _depth_to_space(o: Operands) -> Proxy:
    (batch, _, height, width), block = o.source.shape, o.attrs["blocksize"]
    if o.attrs.get("mode") == "CRD":
        return functional.pixel_shuffle(o.x, block)
    return o.x.reshape(batch, block, block, -1, height, width).permute(0, 3, 4, 1, 5, 2).reshape(o.out.shape)


def _space_to_depth(o: Operands) -> Proxy:
    (batch, _, height, width), block = o.out.shape, o.attrs["blocksize"]
    return o.x.reshape(batch, -1, height, block, width, block).permute(0, 3, 5, 1, 2, 4).reshape(o.out.shape)


def _cumulate(o: Operands) -> Proxy:
    sums = torch.cumsum(o.x, o.attrs["axis"])
    return sums - o.x if o.attrs["exclusive"] else sums


def _scatter(o: Operands) -> Proxy:
    x, indices, updates = o.all
    if reduction := _SCATTER_REDUCTIONS.get(o.attrs["reduction"]):
        return x.scatter_reduce(o.attrs["axis"], indices, updates, reduction)
    return x.scatter(o.attrs["axis"], indices, updates)


def _grid_sample(o: Operands) -> Proxy:
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(o.attrs["mode"], o.attrs["mode"])
    x, grid = o.all
    return functional.grid_sample(x, grid, mode, o.attrs["padding"], bool(o.attrs["corners"]))


def _tile(o: Operands) -> Proxy:
    return o.x.repeat([new // max(old, 1) for new, old in zip(o.out.shape, o.source.shape, strict=True)])


_IN_TORCH = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor IsInf IsNaN Log Neg Reciprocal Relu
    Round Selu Sigmoid Sign Sin Sinh Sqrt Tan Tanh"""
_ARITHMETIC = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Pow": operator.pow, "Equal": operator.eq}
_ARITHMETIC |= {"Greater": operator.gt, "GreaterOrEqual": operator.ge, "Less": operator.lt, "LessOrEqual": operator.le}

RULES: dict[str, Rule] = {
    **{op: _unary(getattr(torch, op.lower())) for op in ops.names(_IN_TORCH)},
    **{op: _unary(getattr(functional, op.lower())) for op in ops.names("HardSwish Mish Softplus Softsign")},
    **{op: _arithmetic(function) for op, function in _ARITHMETIC.items()},
    **dict.fromkeys(["And", "BitwiseAnd"], _folded(operator.and_)),
    **dict.fromkeys(["Or", "BitwiseOr"], _folded(operator.or_)),
    **dict.fromkeys(["Xor", "BitwiseXor"], _folded(operator.xor)),
    **dict.fromkeys(["Not", "BitwiseNot"], _unary(operator.invert)),
    **dict.fromkeys(["LayerNormalization", "RMSNormalization"], _normalise),
    **dict.fromkeys(["AveragePool", "MaxPool"], _pool),
    "ArgMax": _reduce(lambda x, axes, keep: x.argmax(axes[0], keep)),
    "ArgMin": _reduce(lambda x, axes, keep: x.argmin(axes[0], keep)),
    "Band": _band,
    "BatchNormalization": _batch_norm,
    "Cast": lambda o: o.x.to(getattr(torch, o.out.dtype)),
    "Clip": _clip,
    "Concat": lambda o: torch.cat(o.all, o.attrs["axis"]),
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "CumSum": _cumulate,
    "DepthToSpace": _depth_to_space,
    "Div": _divide,
    "Elu": _unary(functional.elu, "alpha"),
    "Expand": lambda o: o.x.expand(o.out.shape),
    "Gather": _gather,
    "GatherElements": lambda o: o.x.gather(o.attrs["axis"], o.all[1]),
    "Gelu": lambda o: functional.gelu(o.x, approximate=o.attrs.get("approximate", "none")),
    "Gemm": _gemm,
    "GridSample": _grid_sample,
    "HardSigmoid": _hard_sigmoid,
    "InstanceNormalization": lambda o: functional.instance_norm(
        o.x, weight=o.all[1], bias=o.all[2], eps=o.attrs["epsilon"]
    ),
    "LeakyRelu": _unary(functional.leaky_relu, "alpha"),
    "LogSoftmax": _softmax(torch.log_softmax),
    "MatMul": _folded(operator.matmul),
    "Max": _folded(torch.maximum),
    "Mean": lambda o: functools.reduce(operator.add, o.all) / len(o.node.inputs),
    "Min": _folded(torch.minimum),
    "Mod": lambda o: _arithmetic(torch.fmod if o.attrs.get("fmod") else torch.remainder)(o),
    "Pad": _pad,
    "PRelu": _prelu,
    "ReduceL1": _reduce(lambda x, axes, keep: torch.linalg.vector_norm(x, 1, axes, keep)),
    "ReduceL2": _reduce(lambda x, axes, keep: torch.linalg.vector_norm(x, 2, axes, keep)),
    "ReduceMax": _reduce(torch.amax),
    "ReduceMean": _reduce(torch.mean),
    "ReduceMin": _reduce(torch.amin),
    "ReduceSum": _reduce(torch.sum),
    "ReduceSumSquare": _reduce(lambda x, axes, keep: x.square().sum(axes, keep)),
    "Reshape": lambda o: o.x.reshape(o.out.shape),
    "Resize": _resize,
    "ScatterElements": _scatter,
    "Slice": _slice,
    "Softmax": _softmax(torch.softmax),
    "SpaceToDepth": _space_to_depth,
    "Sum": _folded(operator.add),
    "Tile": _tile,
    "TopK": lambda o: o.x.topk(o.out.shape[o.attrs["axis"]], o.attrs["axis"], bool(o.attrs["largest"])),
    "Transpose": lambda o: o.x.permute(o.attrs["perm"]),
    "Where": lambda o: torch.where(*o.all),
}
