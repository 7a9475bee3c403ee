"""Write ONNX graphs whose weights have shapes and no values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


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

    def last(self, name: str, x: str, count: int, axis: int) -> str:
        """The last `count` elements along an axis, or all if there are fewer."""
        bounds = {"starts": -count, "ends": np.iinfo(np.int64).max, "axes": axis}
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
        return helper.make_model(self._graph, opset_imports=[helper.make_opsetid("", self._opset)], ir_version=9)
