"""Random inputs that a program can run on, described so briefly that any worker can make the same ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (it teaches NumPy the names of the narrow types)
import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Tensor, is_narrow

Array = NDArray[Any]

_NEED_POSITIVE = ops.names("Log Pow Reciprocal Sqrt")
_KEEP_INDICES = ops.MOVES | {"Cast"}
_MOST_KEPT_FLOATS, _MOST_KEPT_INTEGERS = 16, 4096


class Operand(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    low: float = 0
    high: float = 0  # an integer can reach it
    values: tuple[float, ...] = ()  # where they are few and known, as an exponent's are

    def array(self, seed: int) -> Array:
        random = np.random.default_rng(seed)
        if self.values:
            return np.array(self.values).astype(self.dtype).reshape(self.shape)
        if "float" not in self.dtype:
            return np.asarray(random.integers(int(self.low), int(self.high) + 1, self.shape)).astype(self.dtype)
        draws = np.asarray(random.random(self.shape, np.float32))
        draws *= self.high - self.low
        draws += self.low
        return draws.astype(self.dtype, copy=False)


def arrays(operands: Sequence[Operand]) -> list[Array]:
    return [operand.array(seed) for seed, operand in enumerate(operands)]


def random_values(graph: Graph, names: Sequence[str]) -> dict[str, Array]:
    return dict(zip(names, arrays(operands_of(graph, names, {})), strict=True))


def operands_of(graph: Graph, names: Sequence[str], known: Mapping[str, Any]) -> tuple[Operand, ...]:
    """`known` has the values of some constants."""
    bounds, positive = _index_bounds(graph), any(node.op in _NEED_POSITIVE for node in graph.nodes)

    def operand(name: str) -> Operand:
        tensor, value = graph.tensors[name], known.get(name)
        floating = "float" in tensor.dtype
        few = tensor.size <= (_MOST_KEPT_FLOATS if floating else _MOST_KEPT_INTEGERS)
        if few and isinstance(value, np.ndarray) and value.shape == tensor.shape:
            return Operand(tensor.shape, tensor.dtype, values=tuple(value.ravel().tolist()))
        if name in bounds and not floating:
            return Operand(tensor.shape, tensor.dtype, 0, max(0, bounds[name] - 1))
        if floating and not tensor.constant:
            return Operand(tensor.shape, tensor.dtype, 0.1 if positive else -1, 1)
        return weight_like(tensor)

    return tuple(map(operand, names))


def weight_like(tensor: Tensor) -> Operand:
    """At a scale that neither blows activations up nor lets them decay into denormals, which are slow."""
    shape, dtype = tensor.shape, tensor.dtype
    if "float" not in dtype:  # One is a valid mask, divisor and length.
        return Operand(shape, dtype, *((0, 7) if is_narrow(dtype) else (1, 1)))
    if sum(size > 1 for size in shape) <= 1:  # It may be a variance or a scale.
        return Operand(shape, dtype, 0.1, 0.9)
    limit = math.sqrt(3 / max(1, max(shape) if len(shape) == 2 else math.prod(shape[1:])))
    return Operand(shape, dtype, -limit, limit)


def _index_bounds(graph: Graph) -> dict[str, int]:
    """For each tensor whose values end up as indices, the size of the smallest axis that they pick from."""
    bounds: dict[str, int] = {}
    for node in reversed(graph.nodes):
        found = [(name, bounds[node.output]) for name in node.inputs if node.output in bounds]
        found = found if node.op in _KEEP_INDICES else []
        if node.op in ("Gather", "GatherElements", "ScatterElements"):
            found.append((node.inputs[1], graph.tensors[node.inputs[0]].shape[node.attrs["axis"]]))
        if node.op == "ScatterND":
            indexed = graph.tensors[node.inputs[1]].shape[-1]
            found.append((node.inputs[1], min(graph.tensors[node.inputs[0]].shape[:indexed])))
        if node.op == "RoiAlign":
            found.append((node.inputs[2], graph.tensors[node.inputs[0]].shape[0]))
        for name, size in found:
            bounds[name] = min(size, bounds.get(name, size))
    return bounds
