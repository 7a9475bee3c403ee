"""TensorRT's own quantising operators, as Model Optimizer and Transformer Engine export them.

Their files call an fp8 tensor uint8, and may keep a weight in floats until the engine is built.
"""

from functools import partial

from cdmpp.e2e.ir.graph import is_narrow
from cdmpp.e2e.operators.onnx_inference import dtype_name
from cdmpp.e2e.operators.quantised import dequantise, linear, quantise
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.zoo.dtypes import SCALED_BLOCKS, storage_of

_FP8 = "float8_e4m3fn"
_FP8_LARGEST = 448.0
_MX_BLOCK = 32
_FP4 = storage_of("fp4")
_FP4_LARGEST = 6.0


def _scales(s: Site, block: int) -> tuple[str, int, int]:
    """The scale, its axis and its block. A weight in floats may have one scale, in place of one for each block."""
    shape, scale = list(s.shape()), s.inputs[1]
    axis, block = s.attr("axis", -1 if block else 1), s.attr("block_size", block)
    if block and shape[axis] % block == 0:
        shape[axis] //= block
        scale = s.filled(shape, 1, "uint8") if s.size(scale) == 1 else s.reshape(scale, *shape)
    return scale, axis, block


def _quantise(dtype: str, s: Site) -> str:
    scale, axis, block = _scales(s, 0)
    return quantise(s, s.inputs[0], scale, axis=axis, block=block, dtype=dtype)


def _dequantise(dtype: str, s: Site, block: int = 0) -> str:
    x, (scale, axis, block) = s.inputs[0], _scales(s, block)
    floats = dtype_name(code) if (code := s.attr("output_dtype")) else ""
    if is_narrow(s.dtype()):
        return dequantise(s, s.cast(x, dtype), scale, axis=axis, block=block, dtype=floats)
    x = quantise(s, x, scale, axis=axis, block=block, dtype=dtype)
    return dequantise(s, x, scale, axis=axis, block=block, dtype=floats or s.dtype())


def _standard_dequantise(s: Site) -> str:
    """On floats, DequantizeLinear stands for int4, which PyTorch cannot write."""
    return _dequantise("int4", s) if "float" in s.dtype() and not is_narrow(s.dtype()) else linear(s)


def _quantise_blocks(s: Site, dtype: str, largest: float, block: int, scale_dtype: str) -> list[str]:
    """Each block gets a scale of one byte from its largest value."""
    shape, axis, block = s.shape(), s.axis(-1), s.attr("block_size", block)
    blocks = s.reshape(s.inputs[0], *shape[:axis], shape[axis] // block, block, *shape[axis + 1 :])
    scale = s.op("Div", s.op("ReduceMax", s.op("Abs", blocks), [axis + 1], keepdims=0), largest)
    return [quantise(s, s.inputs[0], scale, axis=axis, block=block, dtype=dtype), s.cast(scale, scale_dtype)]


_to_mxfp8 = partial(_quantise_blocks, dtype=_FP8, largest=_FP8_LARGEST, block=_MX_BLOCK, scale_dtype="uint8")
_to_nvfp4 = partial(_quantise_blocks, dtype=_FP4, largest=_FP4_LARGEST, block=SCALED_BLOCKS["nvfp4"], scale_dtype=_FP8)


def _through_nvfp4(s: Site) -> str:
    """It marks a weight that is still in floats."""
    values, scales = _to_nvfp4(s)
    return dequantise(s, values, scales, axis=-1, block=s.attr("block_size", SCALED_BLOCKS["nvfp4"]), dtype=s.dtype())


RULES: dict[str, Rule] = {
    "DequantizeLinear": _standard_dequantise,
    "QuantizeLinear": linear,
    "TRT_FP4DynamicQuantize": _to_nvfp4,
    "TRT_FP4QDQ": _through_nvfp4,
    "TRT_FP8DequantizeLinear": partial(_dequantise, _FP8),
    "TRT_FP8QuantizeLinear": partial(_quantise, _FP8),
    "TRT_INT4DequantizeLinear": partial(_dequantise, "int4"),
    "TRT_INT4QuantizeLinear": partial(_quantise, "int4"),
    "TRT_INT8DequantizeLinear": partial(_dequantise, "int8"),
    "TRT_INT8QuantizeLinear": partial(_quantise, "int8"),
    "TRT_MXFP8DequantizeLinear": partial(_dequantise, _FP8, block=_MX_BLOCK),
    **dict.fromkeys(["TRT_MXFP8DynamicQuantize", "TRT_MXFP8QuantizeLinear"], _to_mxfp8),
}
