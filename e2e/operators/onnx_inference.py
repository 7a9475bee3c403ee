"""Ask ONNX about one node at a time: the shapes of its outputs, their values, or its definition in other operators."""

import contextlib
import functools
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from cdmpp.e2e.ir import limits
from cdmpp.e2e.ir.graph import Declared, Tensor
from cdmpp.errors import ModelError

Value = NDArray[Any]

OPSET = 23  # of the operators that rules write
DTYPE_NAMES: dict[int, str] = {
    code: helper.tensor_dtype_to_np_dtype(code).name for code in helper.get_all_tensor_dtypes()
}
DTYPE_CODES = {name: code for code, name in DTYPE_NAMES.items()}
_REMEMBERED_OPERAND = 64  # elements
_REMEMBERED_ATTRIBUTES = 1024  # bytes
_ONNX_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError)
_NO_NAME = ("?", "*", "-1", "None")  # Two dimensions that are both called so need not be equal.


class Type(NamedTuple):
    dtype: str = ""  # empty if unknown
    shape: Declared = None

    @property
    def static(self) -> tuple[int, ...] | None:
        sizes = tuple([size for size in self.shape or () if isinstance(size, int)])
        return sizes if self.dtype and sizes == self.shape else None


def dtype_name(code: int) -> str:
    if code not in DTYPE_NAMES:
        raise ModelError(f"The model has a tensor of the unknown element type {code}.")
    return DTYPE_NAMES[code]


def read_type(info: onnx.TypeProto, *, negative_is_open: bool = True) -> Type:
    def size(dim: onnx.TensorShapeProto.Dimension) -> int | str:
        fixed = dim.HasField("dim_value") and (dim.dim_value >= 0 or not negative_is_open)
        return dim.dim_value if fixed else "" if dim.dim_param in _NO_NAME else dim.dim_param

    tensor = info.tensor_type
    shape = tuple(map(size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Type(dtype_name(tensor.elem_type) if tensor.elem_type else "", shape)


@functools.cache
def find_schema(domain: str, op_type: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        schema = onnx.defs.get_schema(op_type, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None
    return None if schema.deprecated else schema


@dataclass(frozen=True)
class Signature:
    """A node without its names. Nodes with equal signatures get equal answers, so each is worked out once."""

    domain: str
    op_type: str
    opset: int
    attributes: tuple[bytes, ...]
    inputs: tuple[bool, ...]  # which are present
    outputs: tuple[bool, ...]

    @property
    def schema(self) -> onnx.defs.OpSchema | None:
        return find_schema(self.domain, self.op_type, self.opset)

    def node(self) -> onnx.NodeProto:
        return onnx.NodeProto(
            domain=self.domain,
            op_type=self.op_type,
            input=[f"x{i}" if present else "" for i, present in enumerate(self.inputs)],
            output=[f"y{i}" if present else "" for i, present in enumerate(self.outputs)],
            attribute=map(onnx.AttributeProto.FromString, self.attributes),
        )


class Oracle:
    """ONNX's answers, cached. Each sequence of operands has an entry for every input that is present."""

    def __init__(self) -> None:
        self._types: dict[object, list[Type]] = {}
        self._values: dict[object, list[Value] | None] = {}
        self._evaluators: dict[Signature, Any] = {}

    def types(self, sig: Signature, tensors: Sequence[Tensor], values: Sequence[Value | None]) -> list[Type]:
        """Raises ValueError, with ONNX's reason, if the operator cannot take these operands."""
        values = [v if v is not None and v.ndim <= 1 and v.size <= limits.MAX_INTEGERS else None for v in values]
        key = sig, *((t.shape, t.dtype) for t in tensors), *(v if v is None else v.tobytes() for v in values)
        if key not in self._types:
            brief = all(v is None for v in values) and sum(map(len, sig.attributes)) <= _REMEMBERED_ATTRIBUTES
            self._types[key] = _infer_by_shapes(sig, *tensors) if brief else _infer(sig, tensors, values)
        return self._types[key]

    def values(self, sig: Signature, values: Sequence[Value]) -> list[Value] | None:
        """The outputs that are present, or None if the reference implementation fails."""
        if any(value.size > _REMEMBERED_OPERAND for value in values):
            return self._run(sig, values)
        key = sig, *((value.dtype, value.shape, value.tobytes()) for value in values)
        if key not in self._values:
            self._values[key] = self._run(sig, values)
        return self._values[key]

    def _run(self, sig: Signature, values: Sequence[Value]) -> list[Value] | None:
        try:
            if sig not in self._evaluators:
                self._evaluators[sig] = _evaluator(sig)
            evaluator = self._evaluators[sig]
            with warnings.catch_warnings(action="ignore"):
                results = evaluator.run(None, dict(zip(evaluator.input_names, values, strict=True)))
        except Exception:  # It raises many kinds. The tensor stays a constant of unknown value.
            return None
        plain = all(isinstance(x, np.ndarray | np.generic) and x.dtype.name in DTYPE_CODES for x in results)
        return [np.asarray(x) for x in results] if plain else None


def _evaluator(sig: Signature) -> Any:
    from onnx.reference import ReferenceEvaluator

    # On a bare node the evaluator would take the newest opset.
    node = sig.node()
    inputs, outputs = ([onnx.ValueInfoProto(name=x) for x in names if x] for names in (node.input, node.output))
    # It lacks the early versions of the quantising operators.
    opset = max(sig.opset, OPSET) if "uantize" in sig.op_type else sig.opset
    return ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets={sig.domain: opset})


@functools.lru_cache(256)
def _type_proto(tensor: Tensor) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(DTYPE_CODES[tensor.dtype], tensor.shape)


@functools.lru_cache(4096)
def _infer_by_shapes(sig: Signature, *tensors: Tensor) -> list[Type]:
    """These answers outlast a model, since the variants in a search have most of their layers in common."""
    return _infer(sig, tensors, [None] * len(tensors))


def _infer(sig: Signature, tensors: Sequence[Tensor], values: Sequence[Value | None]) -> list[Type]:
    if sig.schema is None:
        return [Type()] * len(sig.outputs)
    # Some early versions infer nothing. Early pools count a last window in the padding, which runtimes drop.
    if sig.opset < OPSET and (sig.op_type.endswith("Pool") or not sig.schema.has_type_and_shape_inference_function):
        with contextlib.suppress(ValueError):
            return _infer(replace(sig, opset=OPSET), tensors, values)
    lacks_bf16 = sig.opset < OPSET or sig.op_type == "TopK"  # which got it only after OPSET
    if lacks_bf16 and {"bfloat16", "float16"} & {tensor.dtype for tensor in tensors} == {"bfloat16"}:
        # Exporters write bf16 wherever fp16 may stand, though early opsets do not allow that.
        halves = [replace(tensor, dtype="float16") if tensor.dtype == "bfloat16" else tensor for tensor in tensors]
        if not sig.op_type.startswith("Cast"):
            found = _infer(sig, halves, [None if v is None or v.dtype.name == "bfloat16" else v for v in values])
            return [Type("bfloat16", typed.shape) if typed.dtype == "float16" else typed for typed in found]
    return _ask(sig.schema, sig, tensors, values)


def _ask(
    schema: onnx.defs.OpSchema, sig: Signature, tensors: Sequence[Tensor], values: Sequence[Value | None]
) -> list[Type]:
    node = sig.node()
    names = [name for name in node.input if name]
    types = {name: _type_proto(tensor) for name, tensor in zip(names, tensors, strict=True)}
    data = {name: numpy_helper.from_array(v, name) for name, v in zip(names, values, strict=True) if v is not None}
    opsets = [helper.make_opsetid(sig.domain, sig.opset)]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
    except _ONNX_ERRORS as error:
        raise ValueError(re.sub(r"\[\w+\] *", "", str(error)).strip().split("\n")[0].rstrip(".")) from None
    return [read_type(found[name], negative_is_open=False) if name in found else Type() for name in node.output]


def definition(sig: Signature, tensors: Sequence[Tensor]) -> onnx.FunctionProto | None:
    """The operator in terms of simpler ones, where the standard defines it so."""
    schema: Any = sig.schema
    if schema is None:
        return None
    if schema.has_context_dependent_function:
        present = iter(tensors)
        types = [_type_proto(next(present)).SerializeToString() if given else b"" for given in sig.inputs]
        version, node = min(schema.context_dependent_function_opset_versions), sig.node().SerializeToString()
        try:
            body = schema.get_context_dependent_function_with_opset_version(version, node, types)
        except _ONNX_ERRORS:
            return None
    else:
        body = schema.has_function and schema.get_function_with_opset_version(min(schema.function_opset_versions))
    if not body:
        return None
    function = onnx.FunctionProto.FromString(body)
    del function.output[len(sig.outputs) :]
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function
