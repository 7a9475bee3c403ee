"""One node of a model while it is read: what a rule may ask about it, and what the rule may put in its place."""

import functools
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import onnx
from onnx import helper

from cdmpp.e2e.ir.graph import Node, Operator, format_shape
from cdmpp.e2e.ir.limits import NodeCount
from cdmpp.e2e.ir.records import cached
from cdmpp.e2e.operators.draft import Draft
from cdmpp.e2e.operators.onnx_inference import DTYPE_CODES, OPSET, Oracle, Signature, Type, Value
from cdmpp.errors import ModelError

if TYPE_CHECKING:
    from cdmpp.e2e.operators.data_dependent import Guesses

# A tensor's name, "" for none, a list of int64, or a number in the dtype of the node's first named operand.
Operand = str | Sequence[int] | float
# A rule returns the tensors that stand for the node's outputs. Trailing ones that nothing reads may be left out.
Rule = Callable[["Site"], str | Sequence[str]]


# What a rule raises on attributes and operands that are not as its operator defines them.
MISREADINGS = (ArithmeticError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
_MOST_LISTED = 12  # shapes in a message


class UnsupportedError(Exception):
    """The rule does not cover this form of its operator, which then gets a fallback price."""


class MismatchError(ModelError):
    def __init__(self, message: str, sizes: Sequence[int] = ()) -> None:
        super().__init__(message)
        self.sizes = sizes  # of the operands' axes


class ReshapeError(MismatchError):
    def __init__(self, error: MismatchError, shape: tuple[int, ...], given: int) -> None:
        super().__init__(str(error), error.sizes)
        self.shape, self.given = shape, given  # what it reshapes to, and how many elements it has for that


class SourceNode(NamedTuple):
    """The model's node, as the user knows it."""

    name: str
    op: str
    operator: Operator
    layer: str = ""  # the path of the PyTorch module that it is in

    def __str__(self) -> str:
        return f"'{self.name}' ({self.op})"


@dataclass(frozen=True)
class Frame:
    """One run of a graph or a function."""

    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)  # from the model's names of tensors to the draft's
    needed: Mapping[str, None] = field(default_factory=dict)
    stated: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # that the function was called with
    prefix: str = ""  # of the names of its nodes
    origin: SourceNode | None = None  # in the definition of a standard operator, the node that it stands for
    depth: int = 0


class Tracer(Protocol):
    """What walks the model, as a rule sees it. `loading/tracer.py` implements it."""

    draft: Draft
    oracle: Oracle
    guesses: "Guesses"
    visits: NodeCount
    resized: bool

    def run(self, body: onnx.GraphProto, outer: Frame, inputs: Mapping[str, str]) -> list[str]: ...
    def apply(self, site: "Site") -> list[str]: ...
    def output_types(self, site: "Site") -> list[Type]: ...
    def unknown_shape(self, site: "Site", index: int) -> ModelError: ...


class Site:
    def __init__(
        self,
        tracer: Tracer,
        origin: SourceNode,
        operator: tuple[str, str, int],
        inputs: Sequence[str],
        outputs: Sequence[str],
        attributes: Sequence[onnx.AttributeProto],
        frame: Frame | None = None,
    ) -> None:
        self.tracer, self.origin, self.frame = tracer, origin, frame
        self.draft: Draft = tracer.draft
        self.domain, self.op_type, self.opset = operator
        self.inputs: list[str] = list(inputs)  # "" marks an absent one
        self.outputs: list[str] = list(outputs)
        self.attributes = {attribute.name: attribute for attribute in attributes}

    # Questions. A tensor is given by its name, or by its index among the inputs.

    def input(self, index: int) -> str:
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def present(self) -> list[str]:
        return [name for name in self.inputs if name]

    def wants(self, index: int) -> bool:
        """Whether anything reads this output."""
        name = self.outputs[index] if index < len(self.outputs) else ""
        return bool(name) and (self.frame is None or name in self.frame.needed)

    def shape(self, tensor: str | int = 0) -> tuple[int, ...]:
        return self.draft.tensors[self._name(tensor)].shape

    def rank(self, tensor: str | int = 0) -> int:
        return len(self.shape(tensor))

    def size(self, tensor: str | int = 0) -> int:
        return prod(self.shape(tensor))

    def dtype(self, tensor: str | int = 0) -> str:
        return self.draft.tensors[self._name(tensor)].dtype

    def value(self, tensor: str | int) -> Value | None:
        return self.draft.values.get(self._name(tensor))

    def attr(self, name: str, default: Any = None) -> Any:
        if name not in self.attributes:
            return default
        value = helper.get_attribute_value(self.attributes[name])
        return [_text(item) for item in value] if isinstance(value, list) else _text(value)

    def axis(self, default: int) -> int:
        axis, rank = int(self.attr("axis", default)), max(self.rank(), 1)
        if not -rank <= axis < rank:
            raise self.mismatch(f"it has no axis {axis}")
        return axis % rank

    def operand(self, index: int, name: str = "", default: Any = None) -> Any:
        """A constant, as a list. Older opsets give some as the attribute `name`, and newer ones as an input."""
        if not self.input(index):
            return self.attr(name, default)
        if (value := self.value(index)) is None:
            raise UnsupportedError
        return value.reshape(-1).tolist()

    @cached
    def signature(self) -> Signature:
        attributes = tuple(attribute.SerializeToString() for attribute in self.attributes.values())
        present = tuple(map(bool, self.inputs)), tuple(map(bool, self.outputs))
        return Signature(self.domain, self.op_type, self.opset, attributes, *present)

    @cached
    def types(self) -> list[Type]:
        """Of the outputs, as far as ONNX's inference or the file gives them."""
        return self.tracer.output_types(self)

    @property
    def out(self) -> tuple[int, ...]:
        return self.out_shape(0)

    def out_shape(self, index: int) -> tuple[int, ...]:
        if (shape := self.types[index].static) is None:
            raise self.tracer.unknown_shape(self, index)
        return shape

    def mismatch(self, reason: str) -> MismatchError:
        shapes = [self.shape(name) for name in self.inputs if name in self.draft.tensors]
        listed = ", ".join(map(format_shape, shapes[:_MOST_LISTED])) or "no tensors"
        message = f"The node {self.origin} cannot take inputs of {listed}: {reason}."
        return MismatchError(message, [size for shape in shapes for size in shape])

    # Standard ONNX operators. They are checked, folded and rewritten like the model's own.

    def op(self, op_type: str, *inputs: Operand, **attrs: Any) -> str:
        """An attribute of None is left out. One that ONNX declares as a float must be given as a float."""
        return self.ops(1, op_type, *inputs, **attrs)[0]

    def ops(self, count: int, op_type: str, *inputs: Operand, **attrs: Any) -> list[str]:
        attributes = [_attribute(name, value) for name, value in attrs.items() if value is not None]
        return self._apply(op_type, self._operands(inputs), count, attributes)

    def forward(self, op_type: str, *inputs: str) -> str:
        """Another operator with this node's attributes, as far as it has them."""
        known = onnx.defs.get_schema(op_type, OPSET).attributes
        return self._apply(op_type, inputs, 1, [a for name, a in self.attributes.items() if name in known])[0]

    def const(self, value: Any, dtype: str = "int64") -> str:
        with np.errstate(all="ignore"):
            return self.draft.literal(np.asarray(value).astype(dtype))

    def filled(self, shape: Sequence[int], value: float, dtype: str) -> str:
        return self.op("Expand", self.const(value, dtype), list(shape))

    def cast(self, x: str, dtype: str) -> str:
        return x if self.dtype(x) == dtype else self.op("Cast", x, to=DTYPE_CODES[dtype])

    def reshape(self, x: str, *shape: int) -> str:
        """One size may be -1. A 0 is a size, and copies nothing."""
        return x if self.shape(x) == shape else self.op("Reshape", x, shape, allowzero=int(-1 not in shape))

    def transpose(self, x: str, *perm: int) -> str:
        return x if perm == tuple(range(self.rank(x))) else self.op("Transpose", x, perm=perm)

    def move_axis(self, x: str, source: int, target: int) -> str:
        axes = list(range(self.rank(x)))
        moved = axes.pop(source)
        axes.insert(target % self.rank(x), moved)
        return self.transpose(x, *axes)

    def slice(self, x: str, axis: int, start: int, stop: int) -> str:
        return self.op("Slice", x, [start], [stop], [axis])

    def along(self, x: str, axis: int, rank: int) -> str:
        """A vector, shaped to broadcast along one axis of a tensor of this rank."""
        return self.reshape(x, self.size(x), *[1] * (rank - 1 - axis % rank))

    def add(self, x: str, *terms: str) -> str:
        """`x` plus those of the terms that are present."""
        return functools.reduce(lambda total, term: self.op("Add", total, term), filter(None, terms), x)

    # The graph's own operators.

    def node(self, op: str = "", inputs: Sequence[str] = (), /, **attrs: Any) -> str:
        """The node that writes this one's first output."""
        typed = [(self.outputs[0], self.out, self.types[0].dtype)]
        return self.write(op or self.op_type, inputs or self.present, typed, attrs)[0]

    def view(self) -> str:
        return self.node("Reshape", self.inputs[:1])

    def primitive(self, op: str, inputs: Sequence[str], shape: Sequence[int], dtype: str, /, **attrs: Any) -> str:
        return self.write(op, inputs, [(self._part(op), shape, dtype)], attrs)[0]

    def write(
        self,
        op: str,
        inputs: Sequence[str],
        outputs: Sequence[tuple[str, Sequence[int], str]],
        attrs: dict[str, Any],
    ) -> list[str]:
        constant = not attrs.get("varies") and all(self.draft.tensors[name].constant for name in inputs)
        names = [self.draft.add(*output, constant=constant) for output in outputs]
        name, source_op, operator, layer = self.origin
        self.draft.add_node(Node(layer or name, op, tuple(inputs), tuple(names), attrs, source_op, operator, name))
        return names

    def _name(self, tensor: str | int) -> str:
        return tensor if isinstance(tensor, str) else self.input(tensor)

    def _part(self, op: str) -> str:
        return f"{next(filter(None, self.outputs), '')} ({op})"

    def _operands(self, inputs: Sequence[Operand]) -> list[str]:
        def name(operand: Operand) -> str:
            if isinstance(operand, int | float):
                typed = (x for x in inputs if isinstance(x, str) and x and self.dtype(x) != "bool")
                return self.const(operand, self.dtype(next(typed)))
            return operand if isinstance(operand, str) else self.const(list(operand))

        return [name(operand) for operand in inputs]

    def _apply(
        self, op_type: str, inputs: Sequence[str], count: int, attributes: Sequence[onnx.AttributeProto]
    ) -> list[str]:
        site = Site(self.tracer, self.origin, ("", op_type, OPSET), inputs, [self._part(op_type)] * count, attributes)
        return self.tracer.apply(site)


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _attribute(name: str, value: Any) -> onnx.AttributeProto:
    empty = isinstance(value, list | tuple) and not value
    return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS if empty else None)
