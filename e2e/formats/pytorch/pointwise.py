"""Translations of pointwise operators and reductions."""

import math

import torch

from cdmpp.e2e.formats.pytorch.writer import Arguments, Translation, UntranslatedError, Writer, type_code
from cdmpp.e2e.ir.ops import names

_UNARY = {name.lower(): name for name in names("""
    Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Floor HardSwish Log Mish Neg Reciprocal Relu Round Selu
    Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh
""")}  # fmt: skip
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "maximum": "Max", "minimum": "Min", "fmax": "Max"}
_ARITHMETIC |= {"fmin": "Min", "bitwise_and": "BitwiseAnd", "bitwise_or": "BitwiseOr", "bitwise_xor": "BitwiseXor"}
_LOGICAL = {"logical_and": "And", "logical_or": "Or", "logical_xor": "Xor"}
_ON_BOOLEANS = {"Add": "Or", "Max": "Or", "Mul": "And", "Min": "And"}
_ON_BOOLEANS |= {"BitwiseAnd": "And", "BitwiseOr": "Or", "BitwiseXor": "Xor"}
_COMPARISONS = {"eq": "Equal", "ne": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater"}
_COMPARISONS |= {"ge": "GreaterOrEqual"}
_REDUCTIONS = {"sum": "ReduceSum", "mean": "ReduceMean", "prod": "ReduceProd", "amax": "ReduceMax", "max": "ReduceMax"}
_REDUCTIONS |= {"amin": "ReduceMin", "min": "ReduceMin", "any": "ReduceMax", "all": "ReduceMin"}
_REDUCTIONS |= {"logsumexp": "ReduceLogSumExp"}
_LOSS_REDUCTIONS = ("none", "mean", "sum")  # by PyTorch's numbers for them


def _input(w: Writer, a: Arguments) -> str:
    return w.cast(a.self, a.result.dtype)


def _number(w: Writer, a: Arguments, value: float) -> str:
    return w.literal(value, a.result.dtype)


def _unary(w: Writer, a: Arguments) -> str:
    if a.aten in ("ceil", "floor", "round") and not a.result.is_floating_point():
        return w.name(a.self)
    return w.op(_UNARY[a.aten], _input(w, a))


def _arithmetic(w: Writer, a: Arguments) -> str:
    dtype, op = a.result.dtype, _ARITHMETIC.get(a.aten, "Sub")
    left, right = (a.other, a.self) if a.aten == "rsub" else (a.self, a.other)
    second = w.cast(right, dtype)
    if getattr(a, "alpha", 1) != 1:
        second = w.op("Mul", second, _number(w, a, a.alpha))
    return w.op(_ON_BOOLEANS[op] if dtype == torch.bool else op, w.cast(left, dtype), second)


def _divide(w: Writer, a: Arguments) -> str:
    quotient = w.op("Div", _input(w, a), w.cast(a.other, a.result.dtype))
    rounds = a.aten == "floor_divide" or getattr(a, "rounding_mode", None)
    return w.op("Floor", quotient) if rounds and a.result.is_floating_point() else quotient


def _remainder(w: Writer, a: Arguments) -> str:
    truncates = a.aten == "fmod" or a.result.is_floating_point()
    return w.op("Mod", _input(w, a), w.cast(a.other, a.result.dtype), fmod=int(truncates))


def _compare(w: Writer, a: Arguments) -> str:
    dtype = torch.result_type(a.self, a.other)
    dtype = torch.int32 if dtype == torch.bool else dtype
    result = w.op(_COMPARISONS[a.aten], w.cast(a.self, dtype), w.cast(a.other, dtype))
    return _from_boolean(w, a, w.op("Not", result) if a.aten == "ne" else result)


def _from_boolean(w: Writer, a: Arguments, name: str) -> str:
    """A comparison in place keeps its tensor's dtype."""
    return name if a.result.dtype == torch.bool else w.op("Cast", name, to=type_code(a.result.dtype))


def _clamp(w: Writer, a: Arguments) -> str:
    bounds = (a.min_val, a.max_val) if a.aten == "hardtanh" else (getattr(a, "min", None), getattr(a, "max", None))
    x, (low, high) = _input(w, a), (None if bound is None else w.cast(bound, a.result.dtype) for bound in bounds)
    if not any(isinstance(bound, torch.Tensor) for bound in bounds):
        return w.op("Clip", x, low, high)
    x = w.op("Max", x, low) if low else x
    return w.op("Min", x, high) if high else x


def _gated(w: Writer, a: Arguments) -> str:
    half = a.result.shape[a.dim]
    return w.op("Mul", w.slice(a.self, a.dim, 0, half), w.op("Sigmoid", w.slice(a.self, a.dim, half, 2 * half)))


def _add_scaled(w: Writer, a: Arguments) -> str:
    operands = (w.cast(x, a.result.dtype) for x in (a.tensor1, a.tensor2))
    term = w.op("Mul" if a.aten == "addcmul" else "Div", *operands)
    return w.op("Add", _input(w, a), term if a.value == 1 else w.op("Mul", term, _number(w, a, a.value)))


def _interpolate(w: Writer, a: Arguments) -> str:
    step = w.op("Mul", w.op("Sub", w.cast(a.end, a.result.dtype), _input(w, a)), w.cast(a.weight, a.result.dtype))
    return w.op("Add", _input(w, a), step)


def _axes(a: Arguments) -> list[int]:
    dim = getattr(a, "dim", None)
    return [dim] if isinstance(dim, int) else list(dim or range(a.self.dim()))


def _keeps(a: Arguments) -> int:
    return int(getattr(a, "keepdim", False))


def _reduce(w: Writer, a: Arguments) -> str | list[str]:
    if hasattr(a, "other"):
        return w.op(a.aten.title(), _input(w, a), w.cast(a.other, a.result.dtype))
    dtype = (a.result[0] if isinstance(a.result, tuple) else a.result).dtype
    x = w.cast(a.self, torch.int32 if dtype == torch.bool else dtype)
    values = w.op(_REDUCTIONS[a.aten], x, _axes(a), keepdims=_keeps(a)) if a.self.dim() else x
    values = w.op("Cast", values, to=type_code(dtype)) if dtype == torch.bool else values
    if not isinstance(a.result, tuple):
        return values
    return [values, w.op(f"Arg{a.aten.title()}", x, axis=a.dim, keepdims=_keeps(a))]


def _position_of(w: Writer, a: Arguments) -> str:
    op = "ArgMax" if a.aten == "argmax" else "ArgMin"
    if a.dim is None or not a.self.dim():
        return w.reshape(w.op(op, w.reshape(a.self, [a.self.numel()]), axis=0), a.result.shape)
    return w.op(op, a.self, axis=a.dim, keepdims=_keeps(a))


def _variance(w: Writer, a: Arguments) -> list[str]:
    mean = w.op("ReduceMean", a.self, _axes(a))
    centred = w.op("Sub", a.self, mean)
    spread = w.op("ReduceMean", w.op("Mul", centred, centred), _axes(a), keepdims=_keeps(a))
    spread = w.op("Sqrt", spread) if a.aten.startswith("std") else spread
    return [spread, w.reshape(mean, a.result[1].shape)] if a.aten.endswith("_mean") else [spread]


def _norm(w: Writer, a: Arguments) -> str:
    order = getattr(a, "ord", None) if a.aten == "linalg_vector_norm" else getattr(a, "p", None)
    if order not in (None, 1, 2):
        raise UntranslatedError
    return w.op("ReduceL1" if order == 1 else "ReduceL2", _input(w, a), _axes(a), keepdims=_keeps(a))


def _weight_norm(w: Writer, a: Arguments) -> str:
    axes = [axis for axis in range(a.v.dim()) if axis != a.dim]
    return w.op("Mul", a.v, w.op("Div", a.g, w.op("ReduceL2", a.v, axes)))


def _squared_error(w: Writer, a: Arguments) -> str:
    error = w.op("Sub", _input(w, a), w.cast(a.target, a.result.dtype))
    squares = w.op("Mul", error, error)
    return w.op(f"Reduce{_LOSS_REDUCTIONS[a.reduction].title()}", squares, keepdims=0) if a.reduction else squares


def _likelihood_loss(w: Writer, a: Arguments) -> list[str]:
    if a.self.dim() < 2:
        raise UntranslatedError
    loss = w.op("NegativeLogLikelihoodLoss", a.self, a.target, a.weight, reduction=_LOSS_REDUCTIONS[a.reduction])
    return [loss, w.filled((), 1, a.self.dtype)]  # with the total weight, which the gradient reads


def _finite(w: Writer, a: Arguments) -> str:
    largest = torch.finfo(a.result.dtype).max
    numbers = w.op("Where", w.op("IsNaN", a.self), _number(w, a, a.nan or 0), a.self)
    return w.op("Clip", numbers, _number(w, a, -largest), _number(w, a, largest))


def _is_special(w: Writer, a: Arguments) -> str:
    if not a.self.is_floating_point():
        return w.filled(a.result.shape, False, torch.bool)
    return w.op("IsNaN" if a.aten == "isnan" else "IsInf", a.self)


TRANSLATIONS: dict[str, Translation] = {
    **dict.fromkeys(_UNARY, _unary),
    **dict.fromkeys([*_ARITHMETIC, "rsub"], _arithmetic),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    **dict.fromkeys(_LOGICAL, lambda w, a: w.op(_LOGICAL[a.aten], *(w.cast(x, torch.bool) for x in (a.self, a.other)))),
    **dict.fromkeys(["addcdiv", "addcmul"], _add_scaled),
    **dict.fromkeys(["argmax", "argmin"], _position_of),
    **dict.fromkeys(["clamp", "clamp_max", "clamp_min", "hardtanh"], _clamp),
    **dict.fromkeys(["div", "floor_divide"], _divide),
    **dict.fromkeys(["elu", "celu"], lambda w, a: w.op("Elu", a.self, alpha=float(a.alpha))),
    **dict.fromkeys(["fmod", "remainder"], _remainder),
    **dict.fromkeys(["isinf", "isnan", "isneginf", "isposinf"], _is_special),
    **dict.fromkeys(["linalg_vector_norm", "norm"], _norm),
    **dict.fromkeys(["nll_loss_forward", "nll_loss2d_forward"], _likelihood_loss),
    **dict.fromkeys(["std", "std_mean", "var", "var_mean"], _variance),
    "_prelu_kernel": lambda w, a: w.op("PRelu", a.self, a.weight),
    "_weight_norm": _weight_norm,
    "bitwise_not": lambda w, a: w.op("Not" if a.result.dtype == torch.bool else "BitwiseNot", a.self),
    "cumsum": lambda w, a: w.op("CumSum", _input(w, a), w.literal(a.dim, torch.int64)),
    "exp2": lambda w, a: w.op("Pow", _number(w, a, 2), _input(w, a)),
    "expm1": lambda w, a: w.op("Sub", w.op("Exp", _input(w, a)), _number(w, a, 1)),
    "gelu": lambda w, a: w.op("Gelu", a.self, approximate=a.approximate),
    "glu": _gated,
    "hardsigmoid": lambda w, a: w.op("HardSigmoid", a.self, alpha=1 / 6),
    "leaky_relu": lambda w, a: w.op("LeakyRelu", a.self, alpha=float(a.negative_slope)),
    "lerp": _interpolate,
    "log10": lambda w, a: w.op("Div", w.op("Log", _input(w, a)), _number(w, a, math.log(10))),
    "log1p": lambda w, a: w.op("Log", w.op("Add", _input(w, a), _number(w, a, 1))),
    "log2": lambda w, a: w.op("Div", w.op("Log", _input(w, a)), _number(w, a, math.log(2))),
    "log_sigmoid": lambda w, a: w.op("Neg", w.op("Softplus", w.op("Neg", a.self))),
    "logical_not": lambda w, a: _from_boolean(w, a, w.op("Not", w.cast(a.self, torch.bool))),
    "masked_fill": lambda w, a: w.op("Where", a.mask, w.cast(a.value, a.result.dtype), a.self),
    "mse_loss": _squared_error,
    "nan_to_num": _finite,
    "pow": lambda w, a: w.op("Pow", _input(w, a), w.cast(a.exponent, a.result.dtype)),
    "rsqrt": lambda w, a: w.op("Reciprocal", w.op("Sqrt", _input(w, a))),
    "silu": lambda w, a: w.op("Mul", a.self, w.op("Sigmoid", a.self)),
    "threshold": lambda w, a: w.op(
        "Where", w.op("Greater", a.self, _number(w, a, a.threshold)), a.self, _number(w, a, a.value)
    ),
    "tril": lambda w, a: w.op("Trilu", a.self, w.literal(a.diagonal, torch.int64), upper=0),
    "triu": lambda w, a: w.op("Trilu", a.self, w.literal(a.diagonal, torch.int64), upper=1),
    "where": lambda w, a: w.op("Where", w.cast(a.condition, torch.bool), _input(w, a), w.cast(a.other, a.result.dtype)),
}
