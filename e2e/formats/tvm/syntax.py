"""The expressions that Relay and Relax have in common. Both readers build these, and `writer.py` inlines them."""

import base64
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators.onnx_inference import DTYPE_CODES

_ARRAY_MAGIC = 0xDD5E40F096B4A13F
_ARRAY_HEADER = struct.Struct("<Q16xiBB2x")  # magic, rank, kind of element, bits
_ELEMENTS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
_DTYPE_ALIASES = {"uint1": "bool", "e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}


class TensorType(NamedTuple):
    dtype: str
    shape: tuple[int | str, ...] | None  # an open dimension is its name, or ""

    @property
    def static(self) -> bool:
        return self.shape is not None and all(isinstance(dim, int) for dim in self.shape)

    @property
    def is_small(self) -> bool:
        """Whether a constant of this type keeps its values."""
        return self.static and prod(map(int, self.shape or ())) <= limits.most_values(self.dtype)


# A list is the type of a tuple. None is any other type, or an unknown one.
Type = TensorType | list["Type"] | None


class Expr:
    pass


@dataclass(eq=False)
class Input(Expr):
    """A function's parameter, or a free variable."""

    name: str
    type: Type
    line: int = 0
    is_weight: bool = False


@dataclass(eq=False)
class Var(Expr):
    name: str
    line: int = 0


@dataclass(eq=False)
class Reference(Expr):
    """A global function, or an entry of Relay's metadata. It is read only if the model needs it."""

    name: str
    type: Type = None
    line: int = 0


@dataclass(eq=False)
class Literal(Expr):
    value: float
    dtype: str


@dataclass(eq=False)
class Constant(Expr):
    name: str
    type: TensorType
    data: bytes | None = None


@dataclass(eq=False)
class Tuple(Expr):
    fields: Sequence[Expr]


@dataclass(eq=False)
class Item(Expr):
    source: Expr
    index: int
    line: int = 0


@dataclass(eq=False)
class Call(Expr):
    callee: str | Expr  # an operator's name, or a function
    args: Sequence[Expr]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    type: Type = None
    span: str = ""  # the name in the framework that the model came from
    line: int = 0


@dataclass(eq=False)
class Block(Expr):
    bindings: Sequence[tuple[str, Expr]]
    result: Expr


@dataclass(eq=False)
class If(Expr):
    condition: Expr
    then: Block
    otherwise: Block
    line: int = 0


@dataclass(eq=False)
class Function(Expr):
    params: Sequence[Input]
    body: Block


def tensor_type(dtype: str, shape: Sequence[int | str] | None) -> TensorType | None:
    """None, if ONNX has no such element type. TVM writes an open dimension as -1 in places."""
    dtype = _DTYPE_ALIASES.get(dtype, dtype)
    dims = None if shape is None else tuple("" if isinstance(dim, int) and dim < 0 else dim for dim in shape)
    return TensorType(dtype, dims) if dtype in DTYPE_CODES else None


def read_array(name: str, text: str, start: int, stop: int) -> Constant:
    """TVM's array in base64, of which a large one has only its header decoded. Raises ValueError if damaged."""

    def decoded(size: int) -> bytes:
        data = base64.b64decode(text[start : min(stop, start + (size + 2) // 3 * 4)])
        if len(data) < size:
            raise ValueError
        return data[:size]

    magic, rank, kind, bits = _ARRAY_HEADER.unpack(decoded(_ARRAY_HEADER.size))
    if magic != _ARRAY_MAGIC or not 0 <= rank <= limits.MAX_RANK:
        raise ValueError
    header = _ARRAY_HEADER.size + 8 * rank + 8
    shape = struct.unpack_from(f"<{rank}q", decoded(header), _ARRAY_HEADER.size)
    typed = tensor_type(_ELEMENTS.get(kind, "").format(bits), shape)
    if typed is None or not typed.static:
        raise ValueError
    if not typed.is_small or (bits < 8 and typed.dtype != "bool"):
        return Constant(name, typed)
    return Constant(name, typed, decoded(header + prod(shape) * np.dtype(typed.dtype).itemsize)[header:])
