"""Give every tensor of an ONNX graph a static shape, in one pass that evaluates the small constants on the way."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from cdmpp.e2e.graph import Tensor, format_shape
from cdmpp.e2e.sizes import Declared
from cdmpp.errors import ModelError

Value = NDArray[Any]

# Constants up to the first size are evaluated. Those up to the second are offered to shape inference.
_MAX_FOLDED = 1 << 16
_MAX_OPERAND = 1 << 10
_MAX_ELEMENTS = 1 << 50
_SAME_DATA = ("Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_RANDOM = re.compile("Random.*|Bernoulli|Multinomial")


def node_name(node: onnx.NodeProto) -> str:
    return str(node.name or f"{node.op_type}:{next(filter(None, node.output), '')}")


def declared_shape(info: onnx.TypeProto) -> Declared:
    if not info.tensor_type.HasField("shape"):
        return None
    dims = info.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in dims)


def dtype_name(elem_type: int) -> str:
    try:
        return str(helper.tensor_dtype_to_np_dtype(elem_type).name)
    except KeyError:
        raise ModelError(f"The model has a tensor of the unknown element type {elem_type}.") from None


class Scope:
    """The tensors of a model, as far as its nodes have been visited."""

    def __init__(self, model: onnx.ModelProto, dims: Mapping[str, int], *, trust_stated: bool) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.values: dict[str, Value] = {}
        self.opsets = {opset.domain.removeprefix("ai.onnx"): opset.version for opset in model.opset_import}
        self._model, self._dims = model, dims
        self._stated = {info.name: info.type for info in (*model.graph.value_info, *model.graph.output) if trust_stated}
        self._types: dict[str, onnx.TypeProto] = {}
        self._external: dict[str, str] = {}  # for a constant, the tensor in an external file that it derives from
        self._evaluated: dict[tuple[Any, ...], list[Value] | None] = {}

    def add(self, name: str, shape: tuple[int, ...], elem_type: int, *, constant: bool = False) -> None:
        tensor = Tensor(shape, dtype_name(elem_type), constant)
        if min(shape, default=0) < 0 or tensor.size > _MAX_ELEMENTS:
            raise ModelError(f"The tensor '{name}' would have the impossible shape {format_shape(shape)}.")
        self.tensors[name] = tensor
        self._types[name] = helper.make_tensor_type_proto(elem_type, shape)

    def add_stored(self, name: str, stored: onnx.TensorProto) -> None:
        self.add(name, tuple(stored.dims), stored.data_type, constant=True)
        tensor = self.tensors[name]
        if stored.data_location == onnx.TensorProto.EXTERNAL:
            self._external[name] = name
        elif tensor.size <= (_MAX_OPERAND if "float" in tensor.dtype else _MAX_FOLDED):
            try:
                self.values[name] = numpy_helper.to_array(stored)
            except ValueError:  # the data was stripped
                self._external[name] = name

    def visit(self, node: onnx.NodeProto) -> None:
        inputs, outputs = [name for name in node.input if name], [name for name in node.output if name]
        standard = node.domain in ("", "ai.onnx")
        if standard and node.op_type == "Constant" and node.attribute and node.attribute[0].name == "value":
            return self.add_stored(outputs[0], node.attribute[0].t)
        if standard and node.op_type in ("Shape", "Size") and inputs:
            return self._add_value(outputs[0], _measure(node, self.tensors[inputs[0]]))
        constant = all(self.tensors[name].constant for name in inputs) and not _RANDOM.fullmatch(node.op_type)
        types = self._infer(node, inputs)
        shapes = {name: self._static(name, types.get(name)) for name in outputs}
        small = all(shape is None or prod(shape[0]) <= _MAX_FOLDED for shape in shapes.values())
        values = self._evaluate(node, inputs) if constant and small else None
        for i, name in enumerate(outputs):
            if values is not None:
                self._add_value(name, values[i])
            elif static := shapes[name]:
                self.add(name, *static, constant=constant)
            elif i == 0:
                raise self._unknown_shape(node, inputs, known_op=bool(types))
            if constant and node.op_type in _SAME_DATA and name in self.tensors:
                self.tensors[name] = replace(self.tensors[name], storage=self.tensors[inputs[0]].storage or inputs[0])
            if constant and (origin := next((self._external[x] for x in inputs if x in self._external), None)):
                self._external[name] = origin
        return None

    def mismatch(self, node: onnx.NodeProto, reason: str) -> ModelError:
        shapes = ", ".join(format_shape(self.tensors[name].shape) for name in node.input if name)
        return ModelError(f"The node '{node_name(node)}' ({node.op_type}) cannot take inputs of {shapes}: {reason}.")

    def _add_value(self, name: str, value: Value) -> None:
        self.add(name, value.shape, helper.np_dtype_to_tensor_dtype(value.dtype), constant=True)
        self.values[name] = value

    def _infer(self, node: onnx.NodeProto, inputs: list[str]) -> dict[str, onnx.TypeProto]:
        domain = "" if node.domain == "ai.onnx" else node.domain
        try:
            schema = onnx.defs.get_schema(node.op_type, self.opsets.get(domain.removeprefix("ai.onnx"), 1), domain)
        except onnx.defs.SchemaError:
            return {}
        known = {name: self.values[name] for name in inputs if name in self.values}
        data = {k: numpy_helper.from_array(v, k) for k, v in known.items() if v.ndim <= 1 and v.size <= _MAX_OPERAND}
        types = {name: self._types[name] for name in inputs}
        try:
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, data, opset_imports=list(self._model.opset_import)
            )
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, RuntimeError) as error:
            raise self.mismatch(node, re.sub(r"\[\w+\] *", "", str(error)).strip().split("\n")[0].rstrip(".")) from None

    def _static(self, name: str, inferred: onnx.TypeProto | None) -> tuple[tuple[int, ...], int] | None:
        """The inferred shape and element type, or else those that the file states."""
        if inferred is not None and any(dim.dim_value < 0 for dim in inferred.tensor_type.shape.dim):
            raise ModelError(f"The input is too small for the model: '{name}' would have a negative size.")
        for info in (inferred, self._stated.get(name)):
            if info is not None and info.tensor_type.elem_type and (shape := declared_shape(info)) is not None:
                sizes = [self._dims.get(dim) if isinstance(dim, str) else dim for dim in shape]
                if None not in sizes:
                    return tuple(size or 0 for size in sizes), info.tensor_type.elem_type
        return None

    def _evaluate(self, node: onnx.NodeProto, inputs: list[str]) -> list[Value] | None:
        if any(name not in self.values for name in inputs):
            return None
        feeds = {name: self.values[name] for name in inputs}
        operands = ((v.dtype.name, v.shape, v.tobytes()) if (v := feeds.get(x)) is not None else x for x in node.input)
        key = (node.op_type, len(node.output), *(a.SerializeToString() for a in node.attribute), *operands)
        if key not in self._evaluated:
            self._evaluated[key] = self._run(node, feeds)
        return self._evaluated[key]

    def _run(self, node: onnx.NodeProto, feeds: dict[str, Value]) -> list[Value] | None:
        from onnx.reference import ReferenceEvaluator

        # On a bare node the evaluator would take the newest opset.
        inputs, outputs = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (feeds, node.output))
        graph = helper.make_graph([node], "fold", inputs, outputs)
        try:
            with warnings.catch_warnings(action="ignore"):
                results = ReferenceEvaluator(graph, opsets=self.opsets).run(None, feeds)
        except Exception:  # It raises many kinds. The tensor stays a constant of unknown value.
            return None
        return (
            [np.asarray(x) for x in results] if all(isinstance(x, np.ndarray | np.generic) for x in results) else None
        )

    def _unknown_shape(self, node: onnx.NodeProto, inputs: list[str], known_op: bool) -> ModelError:
        who = f"The output shape of the node '{node_name(node)}' ({node.op_type})"
        for name in inputs:
            if known_op and name in self._external and len(self.tensors[name].shape) <= 1:
                return ModelError(
                    f"{who} depends on the values of '{self._external[name]}', which are not in the model file."
                    " Save the model with small tensors inline (size_threshold=1024 in onnx.save)."
                )
        if not known_op:
            return ModelError(
                f"{who} is unknown: it is not a standard ONNX operator, and the file states no shape for these inputs."
            )
        return ModelError(f"{who} depends on the data. cdmpp needs every shape to follow from the inputs' shapes.")


def _measure(node: onnx.NodeProto, tensor: Tensor) -> Value:
    if node.op_type == "Size":
        return np.array(tensor.size, np.int64)
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    return np.array(tensor.shape[bounds.get("start") : bounds.get("end")], np.int64)
