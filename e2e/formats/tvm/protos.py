"""The parts of an ONNX graph that stand for TVM's types, attributes and blocks."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from cdmpp.e2e.formats.tvm.syntax import TensorType
from cdmpp.e2e.operators.onnx_inference import DTYPE_CODES


def add_subgraph(node: onnx.NodeProto, name: str) -> onnx.GraphProto:
    graph: onnx.GraphProto = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
    graph.name = name
    return graph


def set_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    stated = {info.name: info for info in graph.value_info}
    graph.output.extend(stated.get(name, onnx.ValueInfoProto(name=name)) for name in names)


def value_info(name: str, typed: TensorType) -> onnx.ValueInfoProto:
    shape = None if typed.shape is None else [None if dim == "" else dim for dim in typed.shape]
    return helper.make_tensor_value_info(name, DTYPE_CODES[typed.dtype], shape)


def attribute_of(name: str, value: Any) -> onnx.AttributeProto | None:
    """None for an unset attribute, and for one that no rule reads, such as a device or an index map."""
    if value == []:
        return helper.make_attribute(name, value, attr_type=onnx.AttributeProto.INTS)
    numbers = isinstance(value, list) and all(isinstance(part, int | float) for part in value)
    scalar = isinstance(value, int | float | str) and value != ""
    return helper.make_attribute(name, value) if numbers or scalar else None
