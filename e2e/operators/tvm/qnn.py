"""Relay's quantised operators, as float operators between Dequantize and Quantize, which fusion folds.

The int32 sums of a convolution or a product stay floats, in real units, until `qnn.requantize` reads them.
"""

from collections.abc import Callable, Sequence

from cdmpp.e2e.operators.quantised import dequantise, quantise
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.e2e.operators.tvm import layers
from cdmpp.e2e.operators.tvm.elementwise import arithmetic, is_float
from cdmpp.e2e.operators.tvm.layouts import elementwise, on_image
from cdmpp.e2e.operators.tvm.tensors import concatenate

_UNARY = {"abs": "Abs", "erf": "Erf", "exp": "Exp", "hardswish": "HardSwish", "leaky_relu": "LeakyRelu", "log": "Log"}
_UNARY |= {"sigmoid": "Sigmoid", "sqrt": "Sqrt", "tanh": "Tanh"}


def _factors(s: Site, x: str, scale: str, zero: str) -> list[str]:
    """Shaped to broadcast against `x`."""
    return [y if s.size(y) == 1 else s.along(y, s.attr("axis", -1), s.rank(x)) for y in (scale, zero)]


def _converted(s: Site, convert: Callable[..., str], x: str, scale: str, zero: str, integers: str) -> str:
    def build(y: str, *factors: str) -> str:
        scales, zeros = (s.reshape(z, *[1] * (s.rank(y) - s.rank(z)), *s.shape(z)) for z in factors)
        return convert(s, y, scales, s.cast(zeros, integers))

    return elementwise(s, build, x, *_factors(s, x, scale, zero))


def _real(s: Site, x: str, scale: str, zero: str) -> str:
    return x if is_float(s, x) else _converted(s, dequantise, x, scale, zero, s.dtype(x))


def _stored(s: Site, x: str, factors: Sequence[str], dtype: str) -> str:
    scale, zero = factors
    return _converted(s, quantise, x, scale, zero, dtype)


def _operands(s: Site, first: int, side: str) -> list[str]:
    """A scale and a zero point. TVM 0.6 has them as attributes."""
    named = s.attr(f"{side}_scale", 1.0), s.attr(f"{side}_zero_point", 0)
    return s.inputs[first : first + 2] or [s.const(named[0], "float32"), s.const(named[1], "int32")]


def _prepare(s: Site, index: int, x: str, axis: int) -> str:
    zero, scale = s.input(2 + index) or s.const(0), s.input(4 + index) or s.const(1, "float32")
    return dequantise(s, x, scale, s.cast(zero, s.dtype(x)), axis=axis)


def _requantise(s: Site) -> str:
    x = _real(s, s.inputs[0], *_operands(s, 1, "input"))
    return _stored(s, x, _operands(s, 3, "output"), s.attr("out_dtype", "int8"))


def _binary(op: str) -> Rule:
    def rule(s: Site) -> str:
        left, right = _real(s, s.inputs[0], *_operands(s, 2, "lhs")), _real(s, s.inputs[1], *_operands(s, 4, "rhs"))
        return _stored(s, arithmetic(s, op, left, right), _operands(s, 6, "output"), s.dtype())

    return rule


def _unary(build: Callable[[Site, str], str]) -> Rule:
    return lambda s: _stored(s, build(s, _real(s, *s.inputs[:3])), s.inputs[3:5], s.dtype())


def _function(op: str) -> Rule:
    return _unary(lambda s, x: arithmetic(s, op, x))


def _pool(s: Site) -> str:
    def build(x: str) -> str:
        return _stored(s, layers.pool(s, _real(s, x, *s.inputs[1:3])), s.inputs[3:5], s.dtype())

    return on_image(s, build)


def _concatenate(s: Site) -> str:
    """The operands are the parts, their scales, their zero points, and the result's scale and zero point."""
    count = (len(s.inputs) - 2) // 3
    if "input_scales" in s.attributes:
        return concatenate(s, s.inputs)
    parts = [_real(s, *s.inputs[i : 3 * count : count]) for i in range(count)]
    return _stored(s, concatenate(s, parts), s.inputs[-2:], s.dtype())


def quantize(s: Site) -> str:
    return _stored(s, s.inputs[0], _operands(s, 1, "output"), s.attr("out_dtype", "int8"))


def dequantize(s: Site) -> str:
    real = _real(s, s.inputs[0], *_operands(s, 1, "input"))
    return elementwise(s, lambda x: s.cast(x, s.attr("out_dtype", "float32")), real)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["qnn.conv2d", "qnn.conv2d_transpose"], lambda s: layers.convolution(s, _prepare)),
    **{f"qnn.{name}": _function(op) for name, op in _UNARY.items()},
    "qnn.add": _binary("Add"),
    "qnn.avg_pool2d": _pool,
    "qnn.batch_matmul": lambda s: layers.batch_matmul(s, _prepare),
    "qnn.concatenate": _concatenate,
    "qnn.dense": lambda s: layers.dense(s, _prepare),
    "qnn.dequantize": dequantize,
    "qnn.mul": _binary("Mul"),
    "qnn.quantize": quantize,
    "qnn.requantize": _requantise,
    "qnn.rsqrt": _unary(lambda s, x: s.op("Reciprocal", s.op("Sqrt", x))),
    "qnn.softmax": _unary(lambda s, x: s.op("Softmax", x, axis=s.axis(-1))),
    "qnn.subtract": _binary("Sub"),
}
