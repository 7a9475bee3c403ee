"""The graph that every loader produces: static shapes, no weights, and only the nodes that run."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil, prod
from typing import Any

from cdmpp.e2e.ir.records import cached, record

FLOAT_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_BITS = re.compile("[0-9]+")


@functools.cache
def bits_of(dtype: str) -> int:
    return int(match[0]) if (match := _BITS.search(dtype)) else 8


def is_narrow(dtype: str) -> bool:
    """Whether this is a dtype that values are quantised to."""
    return bits_of(dtype) <= 8 and dtype not in ("bool", "object")


@dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str  # NumPy's name for it
    constant: bool = False  # a weight, or computed from weights and shapes alone
    storage: str = field(default="", compare=False)  # the weight that this one merely rearranges
    packed: str = ""  # the narrow dtype that it is kept in, if kernels dequantise it as they read it
    packed_bits: float = 0  # of one packed element, with its share of the scales

    @cached
    def size(self) -> int:
        return prod(self.shape)

    def extent(self, axes: Iterable[int]) -> int:
        """The number of elements along these axes together, such as those that a reduction folds into one."""
        return prod(self.shape[axis] for axis in axes)

    @cached
    def bytes(self) -> int:
        return ceil(self.size * (self.packed_bits or bits_of(self.dtype)) / 8)

    @cached
    def form(self) -> str:
        """Equal for equal tensors. The keys of tasks in stores hash this text, so it must never change."""
        return (
            f"Tensor(shape={self.shape}, dtype='{self.dtype}', constant={self.constant},"
            f" packed='{self.packed}', packed_bits={self.packed_bits})"
        )


@record
class Operator:
    """One call of a framework's operator. The nodes that it became share this object."""

    name: str = ""  # as PyTorch dispatches it, such as "addmm". Empty where the model does not say.
    phase: str | None = None  # in a training step: forward, backward or optimizer
    within: "Operator | None" = None  # the call that launches this as a further kernel, such as a hidden copy


@record
class Node:
    """An operator of `ops.py`. Operands that only fix a shape have become attributes, or the output's shape.

    The attribute `varies` marks one whose output is no constant even if its inputs are.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    source_op: str = ""  # the operator as the model spells it
    operator: Operator = field(default_factory=Operator)
    source_name: str = ""  # the model's own name for it. `name` is a module's path where the model gives that.

    @property
    def output(self) -> str:
        return self.outputs[0]


@dataclass(frozen=True)
class Graph:
    nodes: tuple[Node, ...]  # in topological order
    tensors: Mapping[str, Tensor]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached
    def producer(self) -> dict[str, Node]:
        return {name: node for node in self.nodes for name in node.outputs}

    @cached
    def consumers(self) -> dict[str, list[Node]]:
        consumers: dict[str, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for name in node.inputs:
                if name not in consumers:
                    consumers[name] = [node]
                elif consumers[name][-1] is not node:
                    consumers[name].append(node)
        return consumers

    @property
    def leaves(self) -> list[str]:
        """The inputs, and then every other tensor that is used and that no node writes."""
        used = [*self.inputs, *(name for node in self.nodes for name in node.inputs), *self.outputs]
        return [name for name in dict.fromkeys(used) if name not in self.producer]

    def pruned(self) -> "Graph":
        """The graph without the nodes that no output needs."""
        needed, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs):
                live.append(node)
                needed.update(node.inputs)
        return Graph(tuple(reversed(live)), self.tensors, self.inputs, self.outputs)


def reorders(node: Node, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the node is a transpose that changes the order of the elements. Moving only axes of 1 does not."""
    if node.op != "Transpose":
        return False
    moved = [axis for axis in node.attrs["perm"] if tensors[node.inputs[0]].shape[axis] > 1]
    return moved != sorted(moved)


def format_shape(shape: tuple[int | str, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


Declared = tuple[int | str, ...] | None  # an open dimension is its name, or "" if it has none; None: no stated rank
