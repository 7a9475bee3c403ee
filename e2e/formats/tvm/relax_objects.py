"""One view of TVM's objects, whether they are live or rows of the JSON that `tvm.ir.save_json` writes.

TVM's own loader trusts the file, and crashes the process on a damaged one. Here damage raises a Python exception.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from cdmpp.e2e.formats.tvm.syntax import read_array
from cdmpp.e2e.ir.ops import names

# In the JSON, an integer field is the index of another row unless it is one of these.
_PLAIN_INTEGERS = names("""
    axis batch_axis batch_dims channel_axis coord_start cubic_exclude depth device_type groups id_index ignore_index
    index k max_output_size ndim num_groups num_workers repeats sample_ratio score_index seq_axis top_k upscale_factor
""")
_LINKED_AXIS = ("ArgmaxArgmin", "Concat", "ExpandDims", "Repeat", "Scanop", "Squeeze", "Stack", "Statistical", "Take")
_EXCEPTIONS = {(f"relax.attrs.{name}Attrs", "axis") for name in _LINKED_AXIS} | {("relax.attrs.TileAttrs", "repeats")}
# Rows may share rows, so a small file can stand for an exponentially large tree.
_READS_PER_ROW = 200


@dataclass(unsafe_hash=True)
class Object(ABC):
    """A field is None, a number, a string, a list, a dict or another object."""

    kind: str
    key: int  # its row in the JSON, or its address

    @abstractmethod
    def __getitem__(self, field: str) -> Any: ...

    @abstractmethod
    def fields(self) -> Sequence[str]: ...

    @abstractmethod
    def data(self) -> bytes | None:
        """The bytes of a small array."""


def is_link(kind: str, field: str) -> bool:
    return field not in _PLAIN_INTEGERS or (kind, field) in _EXCEPTIONS


class Table:
    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._rows, self._reads = rows, _READS_PER_ROW * len(rows)

    def read(self, index: int, reader: int) -> Any:
        """A row refers only to earlier ones, which rules cycles out."""
        self._reads -= 1
        if not 0 <= index < reader or self._reads < 0:
            raise ValueError
        kind, data = self._rows[index]["type"], self._rows[index].get("data")
        if kind == "ffi.Array":
            return [self.read(item, index) for item in data or ()]
        if kind == "ffi.Map":
            items = [self.read(item, index) for item in data or ()]
            return dict(zip(items[::2], items[1::2], strict=True))
        if kind == "ir.Op":
            return _Saved(self, kind, index, {"name": data})
        return _Saved(self, kind, index, data) if isinstance(data, dict) or kind == "ffi.Tensor" else _checked(data)


def _checked(value: Any) -> Any:
    if isinstance(value, list | dict) or (isinstance(value, int) and not -(2**63) <= value < 2**63):
        raise ValueError
    return value.encode().decode() if isinstance(value, str) else value  # JSON can spell half a character.


class _Saved(Object):
    def __init__(self, table: Table, kind: str, index: int, content: Any) -> None:
        super().__init__(kind, index)
        self._table, self._content = table, content

    def __getitem__(self, field: str) -> Any:
        value = self._content[field]
        linked = type(value) is int and is_link(self.kind, field)
        return self._table.read(value, self.key) if linked else _checked(value)

    def fields(self) -> Sequence[str]:
        return list(self._content)

    def data(self) -> bytes | None:
        return read_array("", self._content, 0, len(self._content)).data


def view(value: Any) -> Any:
    """A live TVM value as an `Object`, or as the plain value, list or dict that it holds."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Mapping) and _info(value).type_key != "ir.DictAttrs":
        return {view(key): view(item) for key, item in value.items()}
    if _info(value) is None:
        return None
    return [view(item) for item in value] if _info(value).type_key in ("ffi.Array", "ffi.Shape") else _Live(value)


def _info(value: Any) -> Any:
    return getattr(type(value), "__tvm_ffi_type_info__", None)


class _Live(Object):
    def __init__(self, value: Any) -> None:
        super().__init__(_info(value).type_key, value.__chandle__())
        self._value, self._getters, info = value, dict[str, Any](), _info(value)
        while info is not None:
            self._getters |= {field.name: field.getter for field in info.fields}
            info = info.parent_type_info

    def __getitem__(self, field: str) -> Any:
        return view(self._getters[field](self._value))

    def fields(self) -> Sequence[str]:
        return list(self._getters)

    def data(self) -> bytes | None:
        return bytes(self._value.numpy().tobytes())
