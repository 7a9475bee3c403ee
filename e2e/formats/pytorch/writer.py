"""Write the ONNX nodes that stand for PyTorch's operators."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from cdmpp.e2e.operators import pytorch as marks
from cdmpp.e2e.operators.onnx_inference import DTYPE_CODES, OPSET
from cdmpp.errors import ModelError

# A traced tensor, the name of an ONNX value, a list of int64, or None for an absent operand.
Operand = torch.Tensor | str | Sequence[int] | None
# An operator's arguments by their names in its schema. `result` is what it returned, and `aten` its name.
Arguments = SimpleNamespace
# It returns a name for each tensor of the result. Trailing ones that only a backward pass reads may be left out.
Translation = Callable[["Writer", Arguments], str | Sequence[str]]


class UntranslatedError(Exception):
    """The translation does not cover this form of its operator."""


def type_code(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPE_CODES:
        raise ModelError(f"The module has a tensor of {dtype}, which ONNX lacks.")
    return int(DTYPE_CODES[name])


def value_info(name: str, tensor: torch.Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, type_code(tensor.dtype), tensor.shape)


class Writer:
    def __init__(self, name_of: Callable[[torch.Tensor], str], *, train: bool) -> None:
        self.graph, self.name_of, self.train = onnx.GraphProto(name="module"), name_of, train
        self.marks: dict[str, str] = {}  # the metadata of the nodes that are written next
        self._literals: dict[object, str] = {}
        self._operators = 0

    def begin(self, aten: str, layer: str) -> None:
        """The nodes that follow are one call of this operator."""
        self._operators += 1
        self.marks = {marks.OPERATOR: f"{aten} {self._operators}", marks.LAYER: layer or aten}

    def op(self, op_type: str, *inputs: Operand, **attrs: Any) -> str:
        return self.ops(1, op_type, *inputs, **attrs)[0]

    def ops(self, count: int, op_type: str, /, *inputs: Operand, domain: str = "", **attrs: Any) -> list[str]:
        """An attribute of None is left out."""
        sources = [self.name(operand) for operand in inputs]
        name = f"{self.marks[marks.LAYER]}/{op_type}_{len(self.graph.node)}"
        outputs = [name, *(f"{name}.{i}" for i in range(1, count))]
        node = self.graph.node.add(name=name, op_type=op_type, domain=domain, input=sources, output=outputs)
        node.attribute.extend(helper.make_attribute(key, value) for key, value in attrs.items() if value is not None)
        for key, value in self.marks.items():
            node.metadata_props.add(key=key, value=value)
        return outputs

    def opaque(self, aten: str, inputs: Sequence[Operand], results: Sequence[torch.Tensor]) -> list[str]:
        """An operator that no rule knows, so that only its shapes are stated."""
        names = self.ops(len(results), aten, *inputs, domain=marks.UNTRANSLATED)
        self.graph.value_info.extend(map(value_info, names, results))
        return names

    def name(self, operand: Operand) -> str:
        if isinstance(operand, torch.Tensor):
            return self.name_of(operand)
        if operand is None or isinstance(operand, str):
            return operand or ""
        return self.literal(tuple(operand), torch.int64)

    def literal(self, value: Any, dtype: torch.dtype) -> str:
        if (value, dtype) not in self._literals:
            name = self._literals[value, dtype] = f"(literal {len(self._literals)})"
            with np.errstate(all="ignore"):
                array = np.asarray(value).astype(helper.tensor_dtype_to_np_dtype(type_code(dtype)))
            self.graph.initializer.append(numpy_helper.from_array(array, name))
        return self._literals[value, dtype]

    def cast(self, x: torch.Tensor | float, dtype: torch.dtype) -> str:
        """A tensor or a number, in this dtype."""
        if not isinstance(x, torch.Tensor):
            return self.literal(x, dtype)
        return self.name(x) if x.dtype == dtype else self.op("Cast", x, to=type_code(dtype))

    def reshape(self, x: Operand, shape: Sequence[int]) -> str:
        return self.op("Reshape", x, shape, allowzero=1)

    def filled(self, shape: Sequence[int], value: torch.Tensor | float, dtype: torch.dtype) -> str:
        return self.op("Expand", self.cast(value, dtype), shape)

    def slice(self, x: Operand, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.op("Slice", x, [start], [stop], [axis], [step])

    def model(self) -> onnx.ModelProto:
        versions = {"": OPSET, marks.DOMAIN: 1, marks.UNTRANSLATED: 1}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        return helper.make_model(self.graph, opset_imports=opsets, producer_name=marks.PRODUCER)
