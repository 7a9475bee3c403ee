"""The weights for a real run: those that the model's files hold, and random ones in place of the rest."""

import copy
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Literal, NamedTuple

import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from cdmpp.e2e.ir.graph import Graph, Tensor
from cdmpp.e2e.lowering.to_onnx import UnwritableError
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.operands import Array, operands_of, weight_like
from cdmpp.profiler.measuring.ort.sessions import run_plainly

WeightOrigin = Literal["stored", "random", "mixed"]

_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data", "string_data")
_LEAST_WEIGHT = 17  # elements; a model without its weights still has its small constants


class StoredWeights(NamedTuple):
    model: onnx.ModelProto
    outside: dict[str, Array]  # the initialisers whose values are not in `model`
    random: frozenset[str]  # those of them that no file has

    def origin(self, *, more_random: bool) -> WeightOrigin:
        weights = {tensor.name for tensor in self.model.graph.initializer if prod(tensor.dims) >= _LEAST_WEIGHT}
        return "stored" if not (self.random or more_random) else "mixed" if weights - self.random else "random"


def read_stored(model: RunnableModel) -> StoredWeights:
    path = Path(model.label).expanduser()
    try:
        proto = onnx.ModelProto.FromString(path.read_bytes()) if path.is_file() else model.proto
    except DecodeError:  # Of the other formats, the readers keep no large weights.
        proto = model.proto
    proto = proto if proto.graph.output else model.proto
    outside, random = {}, set()
    for seed, tensor in enumerate(proto.graph.initializer):
        external = tensor.data_location == onnx.TensorProto.EXTERNAL
        if not prod(tensor.dims) or (
            not external and any(field.name in _DATA_FIELDS for field, _ in tensor.ListFields())
        ):
            continue
        try:  # Reading external data would leave it in the tensor, and so in the model.
            outside[tensor.name] = numpy_helper.to_array(copy.deepcopy(tensor), str(path.parent))
        except (OSError, ValueError, onnx.checker.ValidationError):
            dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type).name
            outside[tensor.name] = weight_like(Tensor(tuple(tensor.dims), dtype)).array(seed)
            random.add(tensor.name)
    return StoredWeights(proto, outside, frozenset(random))


def constants_of(model: RunnableModel, stored: StoredWeights) -> tuple[dict[str, Array], WeightOrigin]:
    """The values of the constants that the model's kernels read, with the work on weights done ahead."""
    graph, unfolded = model.graph, model.unfolded
    inline = (tensor for tensor in stored.model.graph.initializer if tensor.name not in stored.outside)
    values = {**model.known, **{tensor.name: numpy_helper.to_array(tensor) for tensor in inline}, **stored.outside}
    wanted, constants, guessed = [name for name in graph.leaves if graph.tensors[name].constant], {}, False
    folded = tuple(node for node in unfolded.nodes if node.output not in graph.producer and node.output not in values)
    for seed, (name, operand) in enumerate(zip(wanted, operands_of(graph, wanted, {}), strict=True)):
        value = _worked_out(replace(unfolded, nodes=folded, inputs=(), outputs=(name,)).pruned(), values)
        if value is None or value.shape != operand.shape:
            value, guessed = operand.array(seed), True
        constants[name] = value.astype(operand.dtype, copy=False)
    return constants, stored.origin(more_random=guessed)


def _worked_out(graph: Graph, values: dict[str, Array]) -> Array | None:
    if not values.keys() >= set(graph.leaves):
        return None
    try:
        return run_plainly(graph, [values[x] for x in graph.leaves])[0] if graph.nodes else values[graph.outputs[0]]
    except UnwritableError:
        return None
