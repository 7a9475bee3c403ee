"""TVM's elementwise operators and reductions."""

import functools
import math
from collections.abc import Callable

import numpy as np

from cdmpp.e2e.ir.ops import names
from cdmpp.e2e.operators.quantised import dequantise
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.e2e.operators.tvm.layouts import elementwise, first_axis, is_put_back, move_axis

_Formula = Callable[..., str]

_SAME_NAMED = names("acos acosh asin asinh atan atanh cos cosh erf exp log sigmoid sin sinh sqrt tan tanh")
_FLOAT_FUNCTIONS = {
    **{name: name.title() for name in _SAME_NAMED},
    **{f"fast_{name}": name.title() for name in ("erf", "exp", "tanh")},
    "isinf": "IsInf",
    "isnan": "IsNaN",
    "nn.gelu": "Gelu",
    "nn.selu": "Selu",
}
_SAME_TYPED = {
    **{name: name.title() for name in names("abs add equal greater less sign")},
    "divide": "Div",
    "greater_equal": "GreaterOrEqual",
    "less_equal": "LessOrEqual",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "subtract": "Sub",
}
_RECENT = 8  # nodes that are searched for an equal reduction
_LOGIC = ("and", "not", "or", "xor")
_REDUCTIONS = {"max": "ReduceMax", "mean": "ReduceMean", "min": "ReduceMin", "prod": "ReduceProd", "sum": "ReduceSum"}


def is_float(s: Site, x: str) -> bool:
    return "float" in s.dtype(x)


def floating(s: Site, x: str) -> str:
    return x if is_float(s, x) else s.cast(x, "float32")


def alike(s: Site, *operands: str) -> list[str]:
    """The operands in one dtype. They differ where a literal has no suffix, or a quantised sum stays a float."""
    lead = max(operands, key=lambda x: (is_float(s, x), s.value(x) is None, np.dtype(s.dtype(x)).itemsize))
    return [s.cast(x, s.dtype(lead)) for x in operands]


def cast(s: Site, x: str, dtype: str) -> str:
    return x if s.dtype(x) == dtype else elementwise(s, lambda y: s.cast(y, dtype), x)


def arithmetic(s: Site, op: str, *operands: str) -> str:
    return elementwise(s, lambda *xs: s.op(op, *alike(s, *xs)), *operands)


def formula(build: _Formula) -> Rule:
    """The rule for `build(site, *operands)`, which works on each element apart."""
    return lambda s: elementwise(s, functools.partial(build, s), *s.inputs)


def _same_typed(op: str) -> Rule:
    return lambda s: arithmetic(s, op, *s.inputs)


def _on_floats(op: str) -> Rule:
    return formula(lambda s, x: s.op(op, floating(s, x)))


def _rounding(op: str) -> Rule:
    return formula(lambda s, x: s.op(op, x) if is_float(s, x) else x)


def _logical(op: str) -> Rule:
    return formula(lambda s, *xs: s.op(op, *(s.cast(x, "bool") for x in xs)))


def _bitwise(op: str) -> Rule:
    return formula(lambda s, *xs: s.op(op if s.dtype(xs[0]) == "bool" else f"Bitwise{op}", *alike(s, *xs)))


def _truncate(s: Site, x: str) -> str:
    return s.op("Mul", s.op("Sign", x), s.op("Floor", s.op("Abs", x))) if is_float(s, x) else x


def _floor_divide(s: Site, *operands: str) -> str:
    a, b = alike(s, *operands)
    return s.op("Floor", s.op("Div", a, b)) if is_float(s, a) else s.op("Div", s.op("Sub", a, s.op("Mod", a, b)), b)


def _floor_mod(s: Site, *operands: str) -> str:
    a, b = alike(s, *operands)
    return s.op("Sub", a, s.op("Mul", _floor_divide(s, a, b), b)) if is_float(s, a) else s.op("Mod", a, b)


def _shift(s: Site, x: str, bits: str) -> str:
    """ONNX shifts only unsigned integers."""
    factor = s.cast(s.op("Pow", s.const(2), s.cast(bits, "int64")), s.dtype(x))
    return s.op("Mul" if s.op_type == "left_shift" else "Div", x, factor)


def _clip(s: Site, x: str, *bounds: str) -> str:
    if not bounds:
        limit = math.inf if is_float(s, x) else 2**31 - 1
        values = (max(-limit, min(s.attr(name), limit)) for name in ("a_min", "a_max"))
        bounds = tuple(s.const(value, "float32" if is_float(s, x) else "int64") for value in values)
    return s.op("Clip", x, *(s.cast(bound, s.dtype(x)) for bound in bounds))


def _relu(s: Site, x: str) -> str:
    return x if s.dtype(x).startswith("uint") else s.op("Relu", x)


def _softplus(s: Site, x: str) -> str:
    beta = s.attr("beta", 1.0)
    return s.op("Softplus", x) if beta == 1 else s.op("Div", s.op("Softplus", s.op("Mul", x, beta)), beta)


def _per_channel(op: str) -> Rule:
    def rule(s: Site) -> str:
        x, vector = s.inputs
        if is_float(s, x) and not is_float(s, vector):  # the bias of a quantised sum
            vector = dequantise(s, vector, s.const(1, "float32"))
        return arithmetic(s, op, x, s.along(vector, s.axis(1), s.rank()))

    return rule


def reduced_axes(s: Site) -> list[int]:
    given, every = s.attr("axis"), range(s.rank())
    named = {every[axis] for axis in ([given] if isinstance(given, int) else given or ())}
    return [axis for axis in every if not named or (axis in named) != bool(s.attr("exclude"))]


def reduce(s: Site, op: str, x: str, *, keep: bool | None = None) -> str:
    axes, rank = reduced_axes(s), s.rank(x)
    keep = bool(s.attr("keepdims")) if keep is None else keep
    if not axes:
        return x
    if is_put_back(s, x) and axes == list(range(1, rank - 1)):
        pooled = s.op(op, move_axis(s, x, -1, 1), [first_axis(axis, rank) for axis in axes], keepdims=int(keep))
        return move_axis(s, pooled, 1, -1)
    for node in s.draft.nodes[-_RECENT:]:  # A variance repeats the mean that a normalisation also takes by itself.
        same = (node.op, node.inputs, node.attrs) == (op, (x,), {"axes": tuple(axes)})
        if same and keep == (s.rank(node.output) == rank):
            return node.output
    return s.op(op, x, axes, keepdims=int(keep))


def _reduction(op: str) -> Rule:
    def rule(s: Site) -> str:
        narrow = np.dtype(s.dtype()).itemsize < 4 and not is_float(s, s.inputs[0])  # ONNX reduces few of these
        return cast(s, reduce(s, op, cast(s, s.inputs[0], "int32") if narrow else s.inputs[0]), s.dtype())

    return rule


def _variance(s: Site) -> str:
    """Relay passes the mean as an operand."""
    x = s.inputs[0]
    centred = s.op("Sub", x, s.input(1) or reduce(s, "ReduceMean", x, keep=True))
    variance = reduce(s, "ReduceMean", s.op("Mul", centred, centred))
    count = s.size() // max(s.size(variance), 1)
    return s.op("Mul", variance, count / max(count - 1, 1)) if s.attr("unbiased") else variance


def arg_reduce(s: Site, dtype: str) -> str:
    axes, shape = reduced_axes(s), s.shape()
    kept = [axis for axis in range(s.rank()) if axis not in axes]
    x, axis = s.inputs[0], axes[0]
    if len(axes) > 1:
        x, axis = s.reshape(s.transpose(x, *kept, *axes), *(shape[i] for i in kept), -1), -1
    op = "ArgMax" if s.op_type == "argmax" else "ArgMin"
    index = s.op(op, x, axis=axis, keepdims=0, select_last_index=s.attr("select_last_index"))
    if s.attr("keepdims"):
        index = s.reshape(index, *(size if i in kept else 1 for i, size in enumerate(shape)))
    return s.cast(index, dtype)


def _cumulate(s: Site) -> str:
    x = s.cast(s.inputs[0], s.attr("dtype", s.dtype()))
    x, axis = (x, s.axis(0)) if "axis" in s.attributes else (s.reshape(x, -1), 0)
    op = "CumSum" if s.op_type == "cumsum" else "CumProd"
    return s.primitive(op, [x], s.shape(x), s.dtype(x), axis=axis, exclusive=s.attr("exclusive", 0))


_FORMULAS: dict[str, _Formula] = {
    "clip": _clip,
    "ewise_fma": lambda s, a, b, c: s.op("Add", s.op("Mul", a, b), c),
    "fixed_point_multiply": lambda s, x: s.op("Mul", x, s.attr("multiplier")),
    "floor_divide": _floor_divide,
    "floor_mod": _floor_mod,
    "isfinite": lambda s, x: s.op("Less", s.op("Abs", floating(s, x)), math.inf),
    "left_shift": _shift,
    "log10": lambda s, x: s.op("Div", s.op("Log", x), math.log(10)),
    "log2": lambda s, x: s.op("Div", s.op("Log", x), math.log(2)),
    "log_add_exp": lambda s, a, b: s.op("Log", s.op("Add", s.op("Exp", a), s.op("Exp", b))),
    "mod": lambda s, *xs: s.op("Mod", *alike(s, *xs), fmod=1),
    "nn.gelu_tanh": lambda s, x: s.op("Gelu", x, approximate="tanh"),
    "nn.leaky_relu": lambda s, x: s.op("LeakyRelu", x, alpha=float(s.attr("alpha", 0.25))),
    "nn.relu": _relu,
    "nn.silu": lambda s, x: s.op("Mul", x, s.op("Sigmoid", x)),
    "nn.softplus": _softplus,
    "not_equal": lambda s, *xs: s.op("Not", s.op("Equal", *alike(s, *xs))),
    "power": lambda s, *xs: s.op("Pow", *alike(s, *xs)),
    "right_shift": _shift,
    "rsqrt": lambda s, x: s.op("Reciprocal", s.op("Sqrt", x)),
    "square": lambda s, x: s.op("Mul", x, x),
    "trunc": _truncate,
    "trunc_divide": lambda s, *xs: _truncate(s, s.op("Div", *alike(s, *xs))),
    "trunc_mod": lambda s, *xs: s.op("Mod", *alike(s, *xs), fmod=1),
    "where": lambda s, condition, *xs: s.op("Where", s.cast(condition, "bool"), *alike(s, *xs)),
}
RULES: dict[str, Rule] = {
    **{name: formula(build) for name, build in _FORMULAS.items()},
    **{name: _on_floats(op) for name, op in _FLOAT_FUNCTIONS.items()},
    **{name: _same_typed(op) for name, op in _SAME_TYPED.items()},
    **{name: _rounding(name.title()) for name in ("ceil", "floor", "round")},
    **{f"logical_{name}": _logical(name.title()) for name in _LOGIC},
    **{f"bitwise_{name}": _bitwise(name.title()) for name in _LOGIC},
    **{name: _reduction(op) for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(["argmax", "argmin"], lambda s: arg_reduce(s, "int32")),
    **dict.fromkeys(["cumprod", "cumsum"], _cumulate),
    "all": _reduction("ReduceMin"),
    "any": _reduction("ReduceMax"),
    "cast": lambda s: cast(s, s.inputs[0], s.attr("dtype")),
    "cast_like": lambda s: cast(s, s.inputs[0], s.dtype(1)),
    "nn.bias_add": _per_channel("Add"),
    "nn.prelu": _per_channel("PRelu"),
    "std": lambda s: s.op("Sqrt", _variance(s)),
    "variance": _variance,
}
