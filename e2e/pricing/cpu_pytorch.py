"""Say which of ONNX Runtime's CPU kernels stands for one of PyTorch's. A calibration then learns how they differ."""

from dataclasses import replace

from cdmpp.e2e.fusion.pytorch import GENERATED
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.passes.pytorch.calls import COPY
from cdmpp.e2e.pricing.cpu_library import CpuLibraryPricer, call_of, convolution_function
from cdmpp.predictor.heads.cpu_library import LibraryCall
from cdmpp.predictor.workload import Attention, Conv, MatMul, Workload, ceil_div
from cdmpp.zoo.dtypes import width_of

_SOFTMAX_DEPTH = 32  # The softmax of a score takes about as many vector instructions as this many multiply-adds.
_STAND_INS = {"matmul": "matmul", "rows": "layer-norm", "pool": "average-pool", "pointwise": "arithmetic"}


def pytorch_call_of(task: Task, work: Workload) -> LibraryCall:
    shape = work.shape
    if task.kind == "routine":
        return call_of(task, work)
    if isinstance(shape, Attention):
        return _attention(shape, work)
    if task.nodes[0].op == ops.STATED:
        call = _by_shape(task, work)
    elif task.operator.name == GENERATED and len(task.nodes) > 1:
        call = _fused(task, work)
    elif task.operator.name == COPY:
        transposes = task.nodes[0].attrs.get("access") == "transposed"
        call = call_of(task, work)
        call = call._replace(function="transpose", run=1) if transposes else call._replace(function="slice")
    else:
        call = call_of(task, work)
    # oneDNN's convolutions keep channels in blocks, as ONNX Runtime's quick ones do.
    return call._replace(blocked=isinstance(shape, Conv) and call.function != "transposed-conv")


def _attention(shape: Attention, work: Workload) -> LibraryCall:
    """One product with the arithmetic of both and of the softmax. Its scores never reach memory."""
    batch, queries, _, _ = shape.nest
    keys = ceil_div(shape.scores, batch * queries)  # A causal kernel skips the hidden ones.
    product = MatMul(batch, queries, keys, shape.head_dim + shape.value_dim + _SOFTMAX_DEPTH)
    written = int(batch * queries * shape.value_dim * (width := width_of(work.dtype)))
    stand_in = Workload(product, work.dtype, epilogue_ops=ops.vector_cost("Exp"))
    return LibraryCall("matmul", False, stand_in, max(0, work.bytes - written), 0, written, keys, width=width)


def _by_shape(task: Task, work: Workload) -> LibraryCall:
    """A kernel of a training step, whose operands do not say how much of them it reads."""
    shape, written = work.shape, min(task.tensors[task.nodes[0].output].bytes, work.bytes)
    if isinstance(shape, Conv):
        function, variant = convolution_function(shape), shape.window_area > 1  # Nearly all such windows are padded.
    else:
        function, variant = _STAND_INS[shape.kind], False
    read, width = work.bytes - written, int(width_of(work.dtype))
    return LibraryCall(function, False, work, read, 0, written, shape.nest.n, variant, width=width)


def _fused(task: Task, work: Workload) -> LibraryCall:
    """One pass over the group's inputs and outputs, at the pace of its anchor or else its costliest operator."""
    arithmetic = sorted(task.having(ops.POINTWISE), key=lambda node: -ops.vector_cost(node.op))
    main = (task.having(ops.POOLS | ops.ROWWISE) or arithmetic or task.nodes)[0]
    alone = replace(task, nodes=(main,), inputs=tuple(dict.fromkeys(main.inputs)), outputs=main.outputs)
    call, written = call_of(alone, work), sum(task.tensors[name].bytes for name in task.outputs)
    if main.op in ("Erf", "Tanh"):
        call = call._replace(function="gelu" if main.op == "Erf" else "tanh-gelu")
    return call._replace(read=describe.bytes_read(task), weights=0, written=written)


class PyTorchCpuPricer(CpuLibraryPricer):
    call_of = staticmethod(pytorch_call_of)
