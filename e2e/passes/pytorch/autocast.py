"""Mixed precision as `torch.autocast` runs it on a GPU: weights stay in fp32, and each call casts what it needs."""

from dataclasses import dataclass, replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Operator, bits_of
from cdmpp.e2e.passes.pytorch.calls import COPY, Call, Writer, calls_of, is_float

_WIDE = "float32"
_NARROW_KINDS = ("conv", "matmul", "attention")
# The first are given fp32 inputs. The others widen as they read.
_CAST_TO_FP32 = ops.names("layer_norm group_norm pow exp log softplus rsqrt reciprocal upsample")
_WRITE_FP32 = ops.names("Softmax LogSoftmax ReduceSum ReduceProd ReduceL1 ReduceL2 CumSum CumProd")


@dataclass(frozen=True)
class Autocast:
    narrow: str  # NumPy's name for the 16-bit type
    keeps_weights: bool  # Eager PyTorch keeps each weight's cast until the step ends.

    def __call__(self, graph: Graph) -> Graph:
        writer, cast_weights, held = Writer(graph), dict[str, str](), []
        tensors = writer.tensors
        for call in calls_of(graph):
            floats, layer = [name for name in call.inputs if is_float(tensors[name])], call.main.name
            wanted = self._operand_dtype(call)
            for name in floats:
                if not wanted or tensors[name].dtype == wanted or (tensors[name].constant and tensors[name].size == 1):
                    continue
                if not (cast := cast_weights.get(name)):
                    cast = writer.node(
                        layer, Operator("_to_copy"), "Cast", [name], replace(tensors[name], dtype=wanted)
                    )
                    if tensors[name].constant:
                        cast_weights[name] = cast
                call = call.reading(name, cast)
            if dtype := wanted or _result_dtype(call, [tensors[name].dtype for name in floats], writer):
                for name in (name for node in call.nodes for name in node.outputs if is_float(tensors[name])):
                    tensors[name] = replace(tensors[name], dtype=dtype)
            writer.keep(call)
        if self.keeps_weights:
            held = [writer.held(name, cast, None) for name, cast in cast_weights.items()]
        return writer.graph(held)

    def _operand_dtype(self, call: Call) -> str | None:
        if call.kind in _NARROW_KINDS or call.main.op in ("PRelu", "Recurrence"):
            return self.narrow
        name = call.operator.name
        return _WIDE if name in _CAST_TO_FP32 or name.startswith("upsample") else None


def _result_dtype(call: Call, dtypes: list[str], writer: Writer) -> str | None:
    """By PyTorch's promotion, in which a single number does not count. None leaves it as the model has it."""
    main = call.main
    if not dtypes or (main.op == "Cast" and call.operator.name != COPY):
        return None
    if main.op in _WRITE_FP32:
        return _WIDE
    if main.op in ("BatchNormalization", "InstanceNormalization", "Clip") or call.kind == "view":
        return dtypes[0]
    operands = [tensor for name in call.inputs if is_float(tensor := writer.tensors[name])]
    return max((x.dtype for x in operands if x.size > 1 or not x.constant), key=bits_of, default=dtypes[0])
