"""Pointwise operators as scalar TIR expressions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
from tvm import te, tirx

from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.ir.ops import names

Expr = Any


def lower_pointwise(node: Node, inputs: list[te.Tensor], out: Tensor) -> te.Tensor:
    per_channel = node.op == "BatchNormalization"

    def point(*index: Expr) -> Expr:
        values = [x[index[1]] if per_channel and i else broadcast_read(x, index) for i, x in enumerate(inputs)]
        if node.op == "Band":
            return _band(values[0], index[-1] - index[-2], **node.attrs)
        if node.op in ("Quantize", "Dequantize"):
            return (_quantize if node.op == "Quantize" else _dequantize)(out.dtype, *values).astype(out.dtype)
        return SCALAR[node.op](*values, **node.attrs).astype(out.dtype)

    return te.compute(out.shape, point, node.op.lower())


def broadcast_read(tensor: te.Tensor, index: Sequence[Expr]) -> Expr:
    trailing = index[len(index) - len(tensor.shape) :]
    return tensor(*(0 if int(size) == 1 else i for size, i in zip(tensor.shape, trailing, strict=True)))


def _like(x: Expr, value: float) -> Expr:
    return tirx.const(value, _dtype(x))


def _dtype(x: Expr) -> str:
    return str(x.ty.dtype)


def _clip(x: Expr, *values: Expr, operands: tuple[str, ...] = (), **attrs: float | None) -> Expr:
    bounds = {name: _like(x, value) for name, value in attrs.items() if value is not None}
    bounds |= dict(zip(operands, values, strict=True))
    x = tirx.max(x, bounds["min"]) if "min" in bounds else x
    return tirx.min(x, bounds["max"]) if "max" in bounds else x


def _hard_sigmoid(x: Expr, alpha: float, beta: float) -> Expr:
    return _clip(x * _like(x, alpha) + _like(x, beta), min=0, max=1)


def _softplus(x: Expr) -> Expr:
    return tirx.max(x, _like(x, 0)) + te.log(_like(x, 1) + te.exp(-te.abs(x)))


def _elu(x: Expr, alpha: float) -> Expr:
    return tirx.Select(x > _like(x, 0), x, _like(x, alpha) * (te.exp(x) - _like(x, 1)))


def _prelu(x: Expr, slope: Expr) -> Expr:
    return tirx.Select(x < _like(x, 0), x * slope, x)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        gate = te.tanh(_like(x, math.sqrt(2 / math.pi)) * (x + _like(x, 0.044715) * x * x * x))
    else:
        gate = te.erf(x * _like(x, math.sqrt(0.5)))
    return _like(x, 0.5) * x * (_like(x, 1) + gate)


def _power(x: Expr, exponent: Expr) -> Expr:
    dtype = _dtype(x) if "float" in _dtype(x) else "float64"
    return te.power(x.astype(dtype), exponent.astype(dtype))


def _mod(x: Expr, y: Expr, fmod: int) -> Expr:
    if "float" in _dtype(x):
        return x - te.trunc(x / y) * y
    return te.truncmod(x, y) if fmod else te.floormod(x, y)


def _batch_norm(x: Expr, *statistics: Expr, epsilon: float) -> Expr:
    scale, shift, mean, variance = (value.astype(_dtype(x)) for value in statistics)
    return (x - mean) / te.sqrt(variance + _like(x, epsilon)) * scale + shift


def _band(x: Expr, distance: Expr, low: int | None, high: int | None, fill: float) -> Expr:
    inside = ([] if low is None else [distance >= low]) + ([] if high is None else [distance <= high])
    return tirx.Select(te.all(*inside), x, _like(x, fill))


def _quantize(dtype: str, x: Expr, scale: Expr, zero: Expr = None) -> Expr:
    y = x.astype("float32") / scale.astype("float32")
    if "float" not in dtype:
        y = te.nearbyint(y) if zero is None else te.nearbyint(y) + zero.astype("float32")
    limits = (ml_dtypes.finfo if "float" in dtype else ml_dtypes.iinfo)(dtype)
    return _clip(y, min=float(limits.min), max=float(limits.max))


def _dequantize(dtype: str, x: Expr, scale: Expr, zero: Expr = None) -> Expr:
    return (x.astype(dtype) if zero is None else x.astype(dtype) - zero.astype(dtype)) * scale.astype(dtype)


def _is_infinite(x: Expr, detect_negative: int, detect_positive: int) -> Expr:
    wanted = tirx.Select(x < _like(x, 0), tirx.const(bool(detect_negative)), tirx.const(bool(detect_positive)))
    return tirx.And(te.isinf(x), wanted)


def _folded(combine: Callable[[Expr, Expr], Expr]) -> Callable[..., Expr]:
    return lambda *values: functools.reduce(combine, values)


_IN_TE = names("""
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Div Erf Exp Floor IsNaN Log Sigmoid Sin Sinh Sqrt Tan Tanh
""")
SCALAR: dict[str, Callable[..., Expr]] = {
    **{op: getattr(te, op.lower()) for op in _IN_TE},
    "Add": operator.add,
    "And": tirx.And,
    "BatchNormalization": _batch_norm,
    "BitShift": lambda x, y, direction: x << y if direction == "LEFT" else x >> y,
    "BitwiseAnd": operator.and_,
    "BitwiseNot": operator.invert,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "Cast": lambda x: x,
    "Clip": _clip,
    "Elu": _elu,
    "Equal": tirx.EQ,
    "Gelu": _gelu,
    "Greater": tirx.GT,
    "GreaterOrEqual": tirx.GE,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": lambda x: x * _hard_sigmoid(x, 1 / 6, 0.5),
    "IsInf": _is_infinite,
    "LeakyRelu": lambda x, alpha: _prelu(x, _like(x, alpha)),
    "Less": tirx.LT,
    "LessOrEqual": tirx.LE,
    "Max": _folded(tirx.max),
    "Mean": lambda *values: _folded(operator.add)(*values) / _like(values[0], len(values)),
    "Min": _folded(tirx.min),
    "Mish": lambda x: x * te.tanh(_softplus(x)),
    "Mod": _mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": tirx.Not,
    "Or": tirx.Or,
    "Pow": _power,
    "PRelu": _prelu,
    "Reciprocal": lambda x: _like(x, 1) / x,
    "Relu": lambda x: tirx.max(x, _like(x, 0)),
    "Round": te.nearbyint,
    "Selu": lambda x, alpha, gamma: _like(x, gamma) * _elu(x, alpha),
    "Sign": lambda x: (x > _like(x, 0)).astype(_dtype(x)) - (x < _like(x, 0)).astype(_dtype(x)),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (_like(x, 1) + te.abs(x)),
    "Sub": operator.sub,
    "Sum": _folded(operator.add),
    "Where": tirx.Select,
    "Xor": lambda x, y: tirx.NE(x.astype("int8"), y.astype("int8")),
}
