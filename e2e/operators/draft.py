"""The graph under construction: its tensors, the values of its small constants, and its nodes."""

import functools
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from cdmpp.e2e.ir import limits
from cdmpp.e2e.ir.graph import Node, Tensor, format_shape
from cdmpp.e2e.operators.onnx_inference import DTYPE_NAMES, Value, dtype_name
from cdmpp.errors import ModelError

_EXTERNAL = onnx.TensorProto.EXTERNAL


class Items(NamedTuple):
    """A sequence of tensors. One that grows in a loop shares its list with those before it."""

    shared: list[str]
    length: int

    @property
    def names(self) -> list[str]:
        return self.shared[: max(self.length, 0)]


class Draft:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Value] = {}
        self.sequences: dict[str, Items] = {}
        self.nodes: list[Node] = []
        self.producer: dict[str, Node] = {}
        self.read_by_host: list[str] = []  # tensors that fix a size or a branch, so they are needed like outputs
        self.unread: dict[str, str] = {}  # a constant without values -> the stored tensor whose data the file lacks
        self.stored: set[str] = set()  # the constants that are written in the file
        self.conversions: dict[tuple[str, ...], str] = {}  # so that readers of one quantised tensor share its form
        self.margins: dict[str, int] = {}  # of known comparisons, as `loop_bounds.py` notes them
        self._small: dict[object, str] = {}
        self._folded_bytes = 0

    def add(self, name: str, shape: Sequence[int], dtype: str, *, constant: bool = False) -> str:
        """Add a tensor, and return its name: `name`, unless that is taken."""
        name = self._free(name)
        if (tensor := _possible(tuple(shape), dtype, constant)) is None:
            raise _impossible(name, tuple(map(int, shape)))
        self.tensors[name] = tensor
        if not tensor.size:
            self.values[name] = np.zeros(tensor.shape, dtype)
        return name

    def add_like(self, name: str, tensor: Tensor) -> str:
        """The same for a tensor that is known to be possible, and is not empty."""
        if name in self.tensors or name in self.sequences:
            name = self._free(name)
        self.tensors[name] = tensor
        return name

    def add_value(self, name: str, value: Value) -> str:
        self._folded_bytes += value.nbytes
        name = self.add(name, value.shape, value.dtype.name, constant=True)
        self.values[name] = value
        return name

    def literal(self, value: Value) -> str:
        key = value.dtype, value.shape, value.tobytes()
        if key not in self._small:
            self._small[key] = self.add_value("(literal)", value)
        return self._small[key]

    def add_stored(self, name: str, stored: onnx.TensorProto | onnx.SparseTensorProto) -> str:
        if isinstance(stored, onnx.SparseTensorProto):
            return self.add(name, stored.dims, dtype_name(stored.values.data_type), constant=True)
        dims, dtype = tuple(stored.dims[:]), DTYPE_NAMES.get(code := stored.data_type) or dtype_name(code)
        if (tensor := _possible(dims, dtype, True)) and tensor.size:
            name = self.add_like(name, tensor)
        else:
            tensor = self.tensors[name := self.add(name, dims, dtype, constant=True)]
        self.stored.add(name)
        if stored.data_location == _EXTERNAL:
            self.unread[name] = name
        elif tensor.size <= limits.most_values(dtype):
            try:
                self.values[name] = numpy_helper.to_array(stored)
            except (ValueError, TypeError):  # the data was stripped
                self.unread[name] = name
        return name

    def add_sequence(self, name: str, items: Items) -> str:
        name = self._free(name)
        self.sequences[name] = items
        return name

    def add_node(self, node: Node) -> None:
        if any(self.tensors[name].size for name in node.outputs):
            self.nodes.append(node)
            self.producer |= dict.fromkeys(node.outputs, node)
            if origin := next((self.unread[name] for name in node.inputs if name in self.unread), None):
                self.unread |= {name: origin for name in node.outputs if self.tensors[name].constant}

    def tensors_of(self, name: str) -> list[str]:
        """A tensor, or those in a sequence."""
        return self.sequences[name].names if name in self.sequences else [name]

    def may_fold(self, shape: tuple[int, ...], dtype: str) -> bool:
        return prod(shape) <= limits.most_values(dtype) and self._folded_bytes <= limits.MAX_FOLDED_BYTES

    def _free(self, name: str) -> str:
        while name in self.tensors or name in self.sequences:
            name = f"{name}#{len(self.tensors) + len(self.sequences)}"
        return name


@functools.lru_cache(2048)
def _possible(sizes: tuple[int, ...], dtype: str, constant: bool) -> Tensor | None:
    """Equal tensors are one object, which works out its size and its form once."""
    shape = tuple(map(int, sizes))
    if len(shape) > limits.MAX_RANK or min(shape, default=0) < 0 or prod(filter(None, shape)) > limits.MAX_ELEMENTS:
        return None
    return Tensor(shape, dtype, constant or 0 in shape)


def _impossible(name: str, shape: tuple[int, ...]) -> ModelError:
    if len(shape) > limits.MAX_RANK:
        return limits.LimitError(f"The tensor '{name}' has over {limits.MAX_RANK} dimensions, which is the limit.")
    if min(shape, default=0) < 0:
        return ModelError(f"The input is too small for the model: '{name}' would be {format_shape(shape)}.")
    return limits.LimitError(f"The tensor '{name}' would have the impossible shape {format_shape(shape)}.")
