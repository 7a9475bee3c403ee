"""Write ONNX graphs whose weights have shapes and no values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

ORT_DOMAIN = "com.microsoft"
_END = np.iinfo(np.int64).max


class Builder:
    """Every method takes the layer's name, and returns the name of its output."""

    def __init__(self, elem_type: int = TensorProto.FLOAT, opset: int = 20) -> None:
        self._graph, self._elem_type, self._opset = onnx.GraphProto(), elem_type, opset

    def input(self, name: str, shape: Sequence[int | str], elem_type: int | None = None) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, elem_type or self._elem_type, shape))
        return name

    def weight(self, name: str, *shape: int) -> str:
        tensor = self._graph.initializer.add(name=name, dims=shape, data_type=self._elem_type)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="weights.bin")
        return name

    def constant(self, name: str, value: float | Sequence[int]) -> str:
        array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
        self._graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def op(self, name: str, op_type: str, *inputs: str, more: Sequence[str] = (), **attrs: Any) -> str:
        """`more` names any further outputs."""
        self._graph.node.append(helper.make_node(op_type, inputs, [name, *more], name, **attrs))
        return name

    def reshape(self, name: str, x: str, shape: Sequence[int]) -> str:
        return self.op(name, "Reshape", x, self.constant(f"{name}.shape", shape))

    def reshape_as(self, name: str, x: str, other: str, rest: Sequence[int]) -> str:
        """To the first two sizes of `other`, such as its batch and its tokens, and then `rest`."""
        sizes = self.op(f"{name}.leading", "Shape", other, end=2), self.constant(f"{name}.rest", rest)
        return self.op(name, "Reshape", x, self.op(f"{name}.shape", "Concat", *sizes, axis=0))

    def transpose(self, name: str, x: str, *order: int) -> str:
        return self.op(name, "Transpose", x, perm=order)

    def split(self, name: str, x: str, *sizes: int) -> list[str]:
        """Along the last axis."""
        more = [f"{name}.{i}" for i in range(1, len(sizes))]
        return [self.op(name, "Split", x, self.constant(f"{name}.sizes", sizes), more=more, axis=-1), *more]

    def length(self, name: str, x: str, axis: int) -> str:
        return self.op(name, "Shape", x, start=axis, end=axis + 1)

    def if_equal(self, name: str, x: str, value: int, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """An If. Each function writes the nodes of its branch, and returns its output."""
        branches = {}
        for key, write in (("then_branch", then), ("else_branch", otherwise)):
            start = len(self._graph.node)
            output = helper.make_tensor_value_info(write(), self._elem_type, None)
            branches[key] = helper.make_graph(self._graph.node[start:], f"{name}.{key}", [], [output])
            del self._graph.node[start:]
        condition = self.op(f"{name}.condition", "Equal", x, self.constant(f"{name}.value", [value]))
        return self.op(name, "If", condition, more=(), **branches)

    def last(self, name: str, x: str, count: int, axis: int) -> str:
        """The last `count` elements along an axis, or all if there are fewer."""
        return self.slice(name, x, -count, None, axis)

    def slice(self, name: str, x: str, start: int, end: int | None, axis: int) -> str:
        bounds = {"starts": start, "ends": _END if end is None else end, "axes": axis}
        return self.op(name, "Slice", x, *(self.constant(f"{name}.{key}", [value]) for key, value in bounds.items()))

    def linear(self, name: str, x: str, inputs: int, outputs: int, *, bias: bool = True) -> str:
        y = self.op(name, "MatMul", x, self.weight(f"{name}.weight", inputs, outputs))
        return self.op(f"{name}.add", "Add", y, self.weight(f"{name}.bias", outputs)) if bias else y

    def layer_norm(self, name: str, x: str, width: int) -> str:
        weights = (self.weight(f"{name}.{part}", width) for part in ("weight", "bias"))
        return self.op(name, "LayerNormalization", x, *weights)

    def model(self, name: str, *outputs: str) -> onnx.ModelProto:
        self._graph.name = name
        self._graph.output.extend(helper.make_tensor_value_info(output, self._elem_type, None) for output in outputs)
        opsets = [helper.make_opsetid("", self._opset)]
        if any(node.domain == ORT_DOMAIN for node in self._graph.node):
            opsets.append(helper.make_opsetid(ORT_DOMAIN, 1))
        return helper.make_model(self._graph, opset_imports=opsets, ir_version=9)
