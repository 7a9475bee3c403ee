"""Read a binary ONNX file without its weights: walk protobuf's wire format, and seek past the large tensors' data."""

import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators.onnx_inference import DTYPE_NAMES

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
# For each kind of message, the fields that can lead to a tensor, and their kinds.
_CHILDREN = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_TENSOR_TYPE, _TENSOR_DATA = 2, (4, 5, 6, 7, 9, 10, 11)
_WIDEST_VALUE = 10  # bytes, as a varint
_SMALL = limits.MAX_OTHER_VALUES * 5  # a message up to this size is kept whole, and one of floats is no larger
_LEVELS_PER_GRAPH = 3  # a graph, a node and an attribute


class _Field(NamedTuple):
    number: int
    start: int
    payload: int  # where its bytes begin, after the key and any length
    end: int
    delimited: bool


def read_binary(file: BinaryIO) -> onnx.ModelProto:
    """Raises DecodeError if the file is no ONNX model, or a damaged one."""
    return onnx.ModelProto.FromString(_strip(file, "model", 0, file.seek(0, io.SEEK_END), 0))


def _strip(file: BinaryIO, kind: str, start: int, end: int, depth: int) -> bytes:
    limits.check_nesting(depth // _LEVELS_PER_GRAPH)
    if kind == "tensor":
        return _strip_tensor(file, start, end)
    parts, copied = [], start
    for field in _fields(file, start, end):
        child = _CHILDREN[kind].get(field.number) if field.delimited else None
        if child and field.end - field.payload > _SMALL:
            payload = _strip(file, child, field.payload, field.end, depth + 1)
            parts += [_read(file, copied, field.start), _encode(field.number << 3 | _DELIMITED)]
            parts += [_encode(len(payload)), payload]
            copied = field.end
    return b"".join([*parts, _read(file, copied, end)])


def _strip_tensor(file: BinaryIO, start: int, end: int) -> bytes:
    kept, dtype = [], ""
    for field in _fields(file, start, end):
        if field.number == _TENSOR_TYPE and not field.delimited:
            file.seek(field.payload)
            dtype = DTYPE_NAMES.get(_varint(file), "")
        if field.number not in _TENSOR_DATA:
            kept.append(_read(file, field.start, field.end))
    may_be_sizes = (most := limits.most_values(dtype)) > limits.MAX_OTHER_VALUES and end - start <= most * _WIDEST_VALUE
    return _read(file, start, end) if may_be_sizes else b"".join(kept)


def _fields(file: BinaryIO, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        file.seek(position)
        number, wire = divmod(_varint(file), 8)
        if not number or wire not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise DecodeError
        length = _varint(file) if wire == _DELIMITED else {_FIXED64: 8, _FIXED32: 4}.get(wire, 0)
        payload = file.tell()
        if wire == _VARINT:
            _varint(file)
        field = _Field(number, position, payload, file.tell() + length, wire == _DELIMITED)
        if (position := field.end) > end:
            raise DecodeError
        yield field


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 7 * _WIDEST_VALUE, 7):
        if not (byte := file.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _encode(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode(value >> 7)


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)
