"""ONNX Runtime's quantised operators, in the form of `quantised.py`: a float operator between conversions.

Weights of under 8 bits get their true shape and size, but not their values, which no estimate needs.
"""

from collections.abc import Callable, Sequence
from math import prod

from cdmpp.e2e.ir.graph import is_narrow
from cdmpp.e2e.operators import quantised
from cdmpp.e2e.operators.onnx_inference import dtype_name
from cdmpp.e2e.operators.ort.floats import channels_first, channels_last, embed, expert_shapes, mixture_of_experts
from cdmpp.e2e.operators.quantised import as_bytes, dequantise, qlinear_conv, quantise, quantise_dynamically
from cdmpp.e2e.operators.recurrent import recurrent
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.predictor.workload import ceil_div
from cdmpp.zoo.dtypes import storage_of


def _unpack(s: Site, stored: Sequence[str], shape: Sequence[int], bits: int, block: int, dtype: str = "") -> str:
    """A weight from its bytes, and the scales and perhaps zero points of the blocks along its last axis.

    The bytes hold unsigned integers, unless `dtype` names another type.
    """
    (data, scales, zeros), rows, width = stored, prod(shape[:-1]), shape[-1]
    blocks = ceil_div(width, block)
    if not 1 <= bits <= 8 or s.size(data) not in (rows * ceil_div(n * bits, 8) for n in (width, blocks * block)):
        raise s.mismatch(f"the weight is not {rows} rows of {width} values at {bits} bits")
    if s.size(scales) != rows * blocks:
        raise s.mismatch(f"the scales do not suit blocks of {block}")

    def narrow(x: str, count: int) -> str:
        own = (dtype or f"uint{bits}") if s.dtype(x) == "uint8" else s.dtype(x)
        return s.primitive("Reshape", [x], (rows, blocks, count), own)

    zero = narrow(zeros, 1) if zeros else s.const(2 ** (bits - 1), "uint8")
    factors = s.reshape(as_bytes(s, scales), rows, blocks, 1), zero
    floats = s.dtype() if "float" in s.dtype() else s.dtype(scales)
    weight = s.reshape(dequantise(s, narrow(data, block), *factors, dtype=floats), rows, blocks * block)
    return s.reshape(weight if width % block == 0 else s.slice(weight, 1, 0, width), *shape)


def _matmul_n_bits(s: Site) -> str:
    if not s.size(1):  # a projection that was left out
        return s.add(s.filled([*s.shape()[:-1], s.attr("N")], 0, s.dtype()), s.input(5))
    stored, shape = [s.input(i) for i in (1, 2, 3)], (s.attr("N"), s.attr("K"))
    weight = _unpack(s, stored, shape, s.attr("bits", 4), s.attr("block_size"))
    return s.add(s.op("MatMul", s.inputs[0], s.transpose(weight, 1, 0)), s.input(5))


def _matmul_bnb4(s: Site) -> str:
    rows, cols = s.attr("N"), s.attr("K")
    weight = s.reshape(_unpack(s, [*s.inputs[1:3], ""], [rows * cols], 4, s.attr("block_size")), rows, cols)
    return s.op("MatMul", s.inputs[0], s.transpose(weight, 1, 0) if s.attr("transB", 1) else weight)


def _gather_block_quantised(s: Site) -> str:
    data, indices, scales, zeros = map(s.input, range(4))
    axis, block, bits = s.attr("quantize_axis", 1) % s.rank(), s.attr("block_size", 128), s.attr("bits", 4)
    if s.dtype() != "uint8":
        table = dequantise(s, data, scales, zeros, axis=axis, block=block)
    elif axis == s.rank() - 1:
        table = _unpack(s, [data, scales, zeros], [*s.shape()[:-1], s.shape()[-1] * 8 // bits], bits, block)
    else:
        raise UnsupportedError
    return s.op("Gather", table, indices, axis=s.attr("gather_axis", 0))


def _quantised_moe(s: Site) -> str:
    stored = [[s.input(2 + 3 * i), s.input(3 + 3 * i), s.input(11 + i)] for i in range(3)]
    fp8, default = s.attr("quant_type") == "fp8", s.attr("expert_weight_bits", 4)
    bits = [8 if fp8 else s.attr(f"fc{i}_expert_weight_bits", default) for i in (1, 2, 3)]
    dtype = storage_of("fp4") if "fp4" in s.attr("quant_type", "int") else ""
    shapes = expert_shapes(s, [s.size(x) * 8 // n if x else 0 for (x, _, _), n in zip(stored, bits, strict=True)])

    def weight(i: int) -> str:
        data, scales, _ = stored[i]
        if fp8:  # Its scales are too few to matter.
            return dequantise(s, data, s.const(1, "float32"), dtype=s.dtype())
        if not scales or not 0 < s.size(scales) <= prod(shapes[i]):
            raise s.mismatch("the experts' scales are missing, or do not suit their weights")
        return _unpack(s, stored[i], shapes[i], bits[i], prod(shapes[i]) // s.size(scales), dtype)

    return mixture_of_experts(s, [stored[i][0] and weight(i) for i in range(3)], [s.input(i) for i in (4, 7, 10)])


def _quantised_input(s: Site) -> str:
    return dequantise(s, *quantise_dynamically(s, s.inputs[0]), dtype=s.dtype())


def _dynamic_matmul(s: Site) -> str:
    weight = dequantise(s, s.inputs[1], s.inputs[2], s.input(3), axis=-1)
    return s.add(s.op("MatMul", _quantised_input(s), weight), s.input(4))


def _matmul_integer_to_float(s: Site) -> str:
    operands = (dequantise(s, s.inputs[i], s.inputs[i + 2], s.input(i + 4), axis=-1) for i in (0, 1))
    return s.add(s.op("MatMul", *operands), s.input(6))


def _matmul_integer16(s: Site) -> str:
    """No GPU has matrix units for 16-bit integers."""
    product = s.op("MatMul", *(s.cast(x, "float32") for x in s.inputs))
    return s.cast(product, "uint32" if s.dtype(0) == s.dtype(1) == "uint16" else "int32")


def _dynamic_lstm(s: Site) -> list[str]:
    def weights(index: int, factors: Sequence[str]) -> str:
        return dequantise(s, s.inputs[index], *(s.reshape(x, s.shape(index)[0], 1, -1) for x in factors))

    first = s.reshape(s.transpose(weights(1, s.inputs[8:10]), 1, 0, 2), s.shape(1)[1], -1)
    projected = s.op("MatMul", _quantised_input(s), first)
    return recurrent(s, "LSTM", projected, s.transpose(weights(2, s.inputs[10:12]), 0, 2, 1))


def _qgemm(s: Site) -> str:
    left, right = _operand(s, 0), dequantise(s, *s.inputs[3:6], axis=0 if s.attr("transB") else 1)
    scale = s.op("Mul", s.op("Mul", s.inputs[1], s.inputs[4]), s.attr("alpha", 1.0))
    bias = s.input(6) and s.op("Mul", s.cast(s.inputs[6], s.dtype(scale)), scale)
    y = s.forward("Gemm", left, right, bias)
    return _result(s, y, 7) if s.input(7) else y


def _gemm_float8(s: Site) -> str:
    dtype, one = dtype_name(s.attr("dtype", 1)), s.const(1, "float32")
    floats = "float16" if is_narrow(dtype) else dtype
    left, right = (
        dequantise(s, x, s.input(3 + i) or one, dtype=floats) if is_narrow(s.dtype(x)) else x
        for i, x in enumerate(s.inputs[:2])
    )
    bias = s.cast(s.inputs[2], s.dtype(left)) if s.input(2) and s.attr("beta") else ""
    y = s.forward("Gemm", left, right, bias)
    if activation := {"RELU": "Relu", "GELU": "Gelu"}.get(s.attr("activation")):
        y = s.op(activation, y)
    return quantise(s, y, s.input(5) or one, dtype=dtype) if is_narrow(dtype) else s.cast(y, dtype)


def _operand(s: Site, index: int) -> str:
    """Dequantise the input at this index, with the scale and zero point after it."""
    return dequantise(s, *s.inputs[index : index + 3])


def _result(s: Site, y: str, index: int, like: int = 0) -> str:
    """Quantise `y` by the scale at this index and the zero point after it, or else to the dtype of input `like`."""
    zero = s.input(index + 1)
    return quantise(s, y, s.inputs[index], zero, dtype=s.dtype(zero or like))


def _in_layout(s: Site, x: str, apply: Callable[[str], str]) -> str:
    return channels_last(s, apply(channels_first(s, x))) if s.attr("channels_last") else apply(x)


def _unary(s: Site) -> str:
    op = s.op_type.removeprefix("QLinear")
    return _result(s, _in_layout(s, _operand(s, 0), lambda x: s.forward(op, x)), 3)


def _binary(s: Site) -> str:
    return _result(s, s.op(s.op_type.removeprefix("QLinear"), _operand(s, 0), _operand(s, 3)), 6)


def _softmax(s: Site) -> str:
    x, axis = _operand(s, 0), s.axis(-1)
    rows = x if s.attr("opset") >= 13 else s.reshape(x, *s.shape()[:axis], -1)
    return _result(s, s.reshape(s.op("Softmax", rows, axis=axis), *s.shape()), 3)


def _reduce_mean(s: Site) -> str:
    return _result(s, s.op("ReduceMean", _operand(s, 0), s.attr("axes", ""), keepdims=s.attr("keepdims")), 3)


def _concat(s: Site) -> str:
    """Each part is requantised on its own, so that the kernel that makes it can write it in place."""
    return s.forward("Concat", *(_result(s, _operand(s, i), 0, like=i) for i in range(2, len(s.inputs), 3)))


def _embed(s: Site) -> list[str]:
    return embed(s, [s.input(i) and dequantise(s, s.inputs[i], s.inputs[i + 6], s.input(i + 11)) for i in range(2, 7)])


RULES: dict[str, Rule] = {
    **{op_type: quantised.RULES[op_type] for op_type in ("DequantizeLinear", "QuantizeLinear")},
    **dict.fromkeys(["QLinearAdd", "QLinearMul"], _binary),
    **dict.fromkeys(["QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearLeakyRelu", "QLinearSigmoid"], _unary),
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_block_quantised,
    "GemmFloat8": _gemm_float8,
    "MatMulBnb4": _matmul_bnb4,
    "MatMulInteger16": _matmul_integer16,
    "MatMulIntegerToFloat": _matmul_integer_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QEmbedLayerNormalization": _embed,
    "QGemm": _qgemm,
    "QLinearConcat": _concat,
    "QLinearConv": lambda s: _result(s, _in_layout(s, _operand(s, 0), lambda x: qlinear_conv(s, x)), 6),
    "QLinearReduceMean": _reduce_mean,
    "QLinearSoftmax": _softmax,
    "QLinearWhere": lambda s: _result(s, s.op("Where", s.inputs[0], _operand(s, 1), _operand(s, 4)), 7, like=1),
    "QMoE": _quantised_moe,
}
