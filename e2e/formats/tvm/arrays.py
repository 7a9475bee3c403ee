"""TVM writes each constant into its text and JSON as one base64 string. Read such a file without the weights."""

import base64
import re
from typing import BinaryIO

from cdmpp.e2e.ir import limits

_CHUNK = 1 << 20
# The magic number, and the rest of the header up to the element type.
_HEADER = re.compile(rb"P6G0lvBAXt[A-Za-z0-9+/]{30}")
_ROOM_FOR_SHAPE = 512


def read_without_weights(file: BinaryIO) -> bytes:
    """A large array is cut off after its shape. All else is kept."""
    kept, string = bytearray(), b""
    while chunk := file.read(_CHUNK):
        *closed, string = (string + chunk).split(b'"')
        for part in closed:
            kept += _shortened(part) + b'"'
        string = _shortened(string)
    return bytes(kept + string)


def _shortened(string: bytes) -> bytes:
    if not (header := _HEADER.match(string)):
        return string
    kind, bits = base64.b64decode(header[0])[-2:]
    # TVM's kinds are 0 for an integer, 1 for an unsigned one, and 6 for a boolean, which once was an unsigned bit.
    dtype = "bool" if kind == 6 or bits == 1 else f"int{bits}" if kind == 0 else "other"
    return string[: (limits.most_values(dtype) * max(bits // 8, 1) + _ROOM_FOR_SHAPE) // 3 * 4]
