"""The types that kernels compute in. A new one is an entry of `DTYPES`, and a peak in each device spec that has it."""

from typing import NamedTuple


class DType(NamedTuple):
    bits: int
    storage: str  # NumPy's name for the type of its tensors
    measured_as: str  # the dtype whose measurements stand for it, because the two run on the same units
    quantised: bool = False  # only convolutions and matrix products run in it, and the rest in 16 bits


DTYPES = {
    "fp32": DType(32, "float32", measured_as="fp32"),
    "tf32": DType(32, "float32", measured_as="tf32"),
    "fp16": DType(16, "float16", measured_as="fp16"),
    "bf16": DType(16, "bfloat16", measured_as="fp16"),
    "int8": DType(8, "int8", measured_as="int8", quantised=True),
    "fp8": DType(8, "float8_e4m3fn", measured_as="fp8", quantised=True),
    "fp4": DType(4, "float4_e2m1fn", measured_as="fp4", quantised=True),
}

# The two kinds of fp4 run on the same units, and differ in their scales.
_KINDS = {"nvfp4": "fp4", "mxfp4": "fp4"}
# The elements that share an 8-bit scale. Plain fp4 is NVFP4.
SCALED_BLOCKS = {"fp4": 16, "nvfp4": 16, "mxfp4": 32}
BLOCK_SCALE_BITS = 8


def dtype_names() -> tuple[str, ...]:
    """What a user may call a dtype."""
    return *DTYPES, *_KINDS


def computed_as(name: str) -> str:
    """The entry of `DTYPES` for one of `dtype_names`."""
    return _KINDS.get(name, name)


def stored_bits(name: str) -> float:
    """Of an element in memory, with its share of the scales."""
    scales = BLOCK_SCALE_BITS / SCALED_BLOCKS[name] if name in SCALED_BLOCKS else 0.0
    return DTYPES[computed_as(name)].bits + scales


def storage_of(name: str) -> str:
    return DTYPES[computed_as(name)].storage


class WeightDType(NamedTuple):
    bits: float  # of an element, with its share of the scales
    storage: str


def weight_dtypes() -> dict[str, WeightDType]:
    """What weights can be quantised to. No kernel computes in int4, which has an fp16 scale for each 128 elements."""
    own = {name: WeightDType(stored_bits(name), storage_of(name)) for name in dtype_names() if is_quantised(name)}
    return dict(sorted({"int4": WeightDType(4 + 16 / 128, "int4"), **own}.items()))


def width_of(dtype: str) -> float:
    """The bytes of an element."""
    bits = DTYPES[dtype].bits
    return bits / 8 if bits % 8 else bits // 8


def is_quantised(dtype: str) -> bool:
    return DTYPES[computed_as(dtype)].quantised


def measured_as(dtype: str) -> str:
    return DTYPES[dtype].measured_as if dtype in DTYPES else dtype
