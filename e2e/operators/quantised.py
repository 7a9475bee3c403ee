"""Quantised operators, all in one form: a float operator between Dequantize and Quantize, which fusion folds."""

from cdmpp.e2e.operators.onnx_inference import dtype_name
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.predictor.workload import ceil_div


def dequantise(s: Site, x: str, scale: str, zero: str = "", *, axis: int = 1, block: int = 0, dtype: str = "") -> str:
    """`scale` and `zero` are scalars, vectors along `axis`, or have the rank of `x` with a value for each block."""
    floats = dtype or (s.dtype(scale) if s.dtype(scale) in ("float16", "bfloat16") else "float32")
    return _scaled(s, "Dequantize", x, [scale, zero], axis, block, floats)


def quantise(s: Site, x: str, scale: str, zero: str = "", *, axis: int = 1, block: int = 0, dtype: str = "") -> str:
    return _scaled(s, "Quantize", x, [scale, zero], axis, block, dtype or (s.dtype(zero) if zero else "uint8"))


def quantise_dynamically(s: Site, x: str) -> list[str]:
    """The tensor in uint8, its scale and its zero point."""
    both = s.primitive("QuantizeRange", [x], (2,), s.dtype(x), axes=tuple(range(s.rank(x))))
    scale, zero = (s.reshape(s.slice(both, 0, i, i + 1)) for i in (0, 1))
    zero = s.cast(zero, "uint8")
    return [quantise(s, x, scale, zero), scale, zero]


def _scaled(s: Site, op: str, x: str, factors: list[str], axis: int, block: int, dtype: str) -> str:
    shape, factors = s.shape(x), [as_bytes(s, _uncast(s, name)) for name in factors if name]
    if block and shape[axis] % block == 0:
        axis %= len(shape)
        blocks = s.reshape(x, *shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
        factors = [s.op("Unsqueeze", name, [axis + 1]) for name in factors]
        return s.reshape(_scaled(s, op, blocks, factors, axis, 0, dtype), *shape)
    if block:
        if s.shape(factors[0])[axis] != ceil_div(shape[axis], block):
            raise s.mismatch("the scales do not suit the blocks")
        padded = s.op("Pad", x, [0, -shape[axis] % block], "", [axis])
        return s.slice(_scaled(s, op, padded, factors, axis, block, dtype), axis, 0, shape[axis])
    factors = [
        s.reshape(y) if s.size(y) == 1 else s.along(y, axis, len(shape)) if s.rank(y) == 1 else y for y in factors
    ]
    for name in factors:
        sizes = zip(s.shape(name)[::-1], shape[::-1], strict=False)
        if s.rank(name) > len(shape) or any(n not in (1, m) for n, m in sizes):
            raise s.mismatch("the scale or the zero point does not suit the data")
    key = op, x, *factors, dtype
    if key not in s.draft.conversions:
        s.draft.conversions[key] = s.primitive(op, [x, *factors], shape, dtype)
    return s.draft.conversions[key]


def as_bytes(s: Site, scale: str) -> str:
    """An e8m0 scale is a bare exponent, which the operators that rearrange it take only as a byte."""
    return s.primitive("Reshape", [scale], s.shape(scale), "uint8") if "e8m0" in s.dtype(scale) else scale


def _uncast(s: Site, name: str) -> str:
    """A zero point that is found at run time stays a float, so that its cast needs no kernel."""
    node = s.draft.producer.get(name)
    return node.inputs[0] if node and node.op == "Cast" and node.source_op.startswith("Dynamic") else name


def linear(s: Site) -> str:
    convert = quantise if s.op_type == "QuantizeLinear" else dequantise
    dtype = dtype_name(code) if (code := s.attr("output_dtype")) else ""
    options = {"axis": s.attr("axis", 1), "block": s.attr("block_size", 0), "dtype": dtype}
    return convert(s, s.inputs[0], s.inputs[1], s.input(2), **options)


def qlinear_conv(s: Site, x: str) -> str:
    """The float result of a node with the operands of QLinearConv. `x` is its input: float, with channels first."""
    _, x_scale, _, w, w_scale, w_zero = s.inputs[:6]
    bias = s.input(8) and dequantise(s, s.inputs[8], s.op("Mul", x_scale, w_scale), axis=0)
    return s.forward("Conv", x, dequantise(s, w, w_scale, w_zero, axis=0), bias)


def _qlinear_matmul(s: Site) -> str:
    left, right = dequantise(s, *s.inputs[:3], axis=-2), dequantise(s, *s.inputs[3:6], axis=-1)
    return quantise(s, s.op("MatMul", left, right), *s.inputs[6:8], axis=-2)


def _integer(s: Site) -> str:
    op, axes = ("Conv", (1, 0)) if s.op_type == "ConvInteger" else ("MatMul", (-2, -1))
    operands = (dequantise(s, s.inputs[i], s.const(1, "float32"), s.input(i + 2), axis=axes[i]) for i in (0, 1))
    return s.cast(s.forward(op, *operands), "int32")


RULES: dict[str, Rule] = {
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], linear),
    **dict.fromkeys(["ConvInteger", "MatMulInteger"], _integer),
    "DynamicQuantizeLinear": lambda s: quantise_dynamically(s, s.inputs[0]),
    "QLinearConv": lambda s: quantise(s, qlinear_conv(s, dequantise(s, *s.inputs[:3])), *s.inputs[6:8]),
    "QLinearMatMul": _qlinear_matmul,
}
