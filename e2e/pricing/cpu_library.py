"""Say which of ONNX Runtime's CPU kernels a task is, and what decides that kernel's speed."""

from collections.abc import Sequence
from math import prod

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.pricing.pricer import Part, Pricer, Scored
from cdmpp.predictor.heads import CPU_LIBRARY
from cdmpp.predictor.heads.cpu_library import LibraryCall
from cdmpp.predictor.inputs import call_inputs
from cdmpp.predictor.workload import Conv, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import width_of

_FUNCTIONS = {
    "arithmetic": "Add Max Mean Min Mul PRelu Sub Sum",
    "division": "Div Mod",
    "logic": "And Equal Greater GreaterOrEqual Less LessOrEqual Not Or Xor",
    "where": "Band Where",
    "cast": "Cast Dequantize Quantize",
    "simple": "Abs Ceil Floor HardSigmoid LeakyRelu Neg Reciprocal Relu Round Sign Softsign Sqrt",
    "clip": "Clip",
    "hard-swish": "HardSwish",
    "logistic": "Sigmoid Tanh",
    "erf": "Erf",
    "exponential": "Cos Exp Log Sin",
    "power": "Pow",
    "batch-norm": "BatchNormalization",
    "softmax": "LogSoftmax Softmax",
    "layer-norm": "LayerNormalization RMSNormalization",
    "instance-norm": "InstanceNormalization",
    "transpose": "DepthToSpace SpaceToDepth Transpose",
    "slice": "Reshape Slice",
    "concat": "Concat",
    "gather": "Gather GatherElements",
    "pad": "Pad",
    "expand": "Expand Tile",
    "average-pool": "AveragePool",
    "max-pool": "MaxPool MaxPoolIndices",
    "transposed-conv": "ConvTranspose",
}
_FUNCTION_OF = {op: function for function, names in _FUNCTIONS.items() for op in names.split()}
_FEWEST_BLOCKED = 8  # input channels; a convolution with fewer has a kernel of its own
_STAND_INS = {"matmul": "matmul", "rows": "softmax", "pointwise": "arithmetic"}


class CpuLibraryPricer(Pricer):
    head = CPU_LIBRARY

    @staticmethod
    def call_of(task: Task, work: Workload) -> LibraryCall:
        return call_of(task, work)

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        if not parts:
            return []
        inputs = call_inputs([self.call_of(*part) for part in parts], [device] * len(parts))
        return [[Scored(None, "library", time)] for time in self.predictor.predict(inputs).latency_us.tolist()]


def call_of(task: Task, work: Workload) -> LibraryCall:
    """`work` is the task's, or one part of a routine's."""
    if task.kind == "routine":
        nest = work.shape.nest
        written = int(prod(nest[:3]) * width_of(work.dtype))
        return LibraryCall(_STAND_INS[work.shape.kind], False, work, work.bytes - written, 0, written, nest.n)
    main = _main_node(task)
    weights = sum(task.tensors[name].bytes for name in task.inputs if task.tensors[name].constant)
    if main.op in ("Gather", "GatherElements"):  # It reads only some rows of its table.
        weights = 0
    written = sum(task.tensors[name].bytes for name in task.outputs)
    operands = [task.tensors[name] for name in main.inputs]
    return LibraryCall(
        function=_function(task, main, work),
        blocked=task.layout == "blocked",
        work=work,
        read=max(0, describe.bytes_read(task) - weights),
        weights=weights,
        written=written,
        run=_run(task, main),
        variant=_variant(task, main),
        broadcast=main.op in ops.POINTWISE and len({x.size for x in operands if x.size > 1}) > 1,
        width=task.tensors[task.outputs[0]].bytes / max(task.tensors[task.outputs[0]].size, 1),
    )


def _main_node(task: Task) -> Node:
    for operators in (ops.CONTRACTIONS | ops.POOLS, ops.ROWWISE, ops.names("Erf Gelu Sigmoid Tanh")):
        if found := task.having(operators):
            return found[0]
    return next((node for node in task.nodes if node.op != "Reshape"), task.nodes[0])


def _function(task: Task, main: Node, work: Workload) -> str:
    shape, spelt_out = work.shape, sum(node.op != "Reshape" for node in task.nodes) > 1
    if task.layout in ("to-blocks", "from-blocks"):
        return task.layout
    if main.op == "Conv" and isinstance(shape, Conv):
        return convolution_function(shape)
    if main.op in ops.PRODUCTS:
        return "packed-matmul" if task.tensors[main.inputs[1]].constant else "matmul"
    if main.op in ops.REDUCTIONS:
        return "layer-norm" if spelt_out else "global-pool" if _pools_globally(task, main) else "reduce"
    if main.op == "Gelu" or (spelt_out and main.op in ("Erf", "Tanh")):
        return "tanh-gelu" if main.op == "Tanh" or main.attrs.get("approximate") == "tanh" else "gelu"
    if main.op == "Resize":
        return "nearest" if main.attrs["mode"] == "nearest" else "interpolate"
    if task.having(ops.names("BatchNormalization")):
        return "batch-norm"
    return "silu" if spelt_out and main.op == "Sigmoid" else _FUNCTION_OF.get(main.op, "transcendental")


def convolution_function(shape: Conv) -> str:
    if shape.groups == 1 and shape.channels < _FEWEST_BLOCKED:
        return "first-conv"
    return "1x1-conv" if shape.kind == "conv" and shape.kernel == (1, 1) else shape.kind


def _pools_globally(task: Task, node: Node) -> bool:
    return len(task.tensors[node.inputs[0]].shape) == 4 and node.attrs["axes"] == (2, 3)


def _run(task: Task, node: Node) -> int:
    """How many elements the kernel's innermost loop takes in one stretch."""
    source, out = task.tensors[node.inputs[0]].shape, task.tensors[node.output].shape
    if task.layout in ("to-blocks", "from-blocks") and node.op != "Transpose":
        return prod(out[2:])
    if node.op in ops.POINTWISE:
        shapes = [(1,) * (len(out) - len(x)) + x for x in (task.tensors[name].shape for name in node.inputs)]
        shapes = [] if node.op == "BatchNormalization" else shapes
        moving = [(size, [shape[axis] > 1 for shape in shapes]) for axis, size in enumerate(out) if size > 1]
        last = next((i for i in reversed(range(len(moving))) if moving[i][1] != moving[-1][1]), -1)
        return prod(size for size, _ in moving[last + 1 :])
    if node.op == "Transpose":
        order = [axis for axis in node.attrs["perm"] if source[axis] > 1]
        moved = [axis for axis, place in zip(order, sorted(order), strict=True) if axis != place]
        return prod(source[max(moved, default=-1) + 1 :])
    if node.op in ("Slice", "Pad", "Expand", "Concat") and len(source) == len(out):
        axis = max((i for i in range(len(out)) if source[i] != out[i]), default=0)
        strided = node.op == "Slice" and node.attrs["steps"][axis:] != (1,) * (len(out) - axis)
        return prod(map(min, source[axis + strided :], out[axis + strided :]))
    if node.op == "Gather":
        return prod(source[node.attrs["axis"] + 1 :])
    if node.op in ops.ROWWISE:
        return prod(source[max(node.attrs["axes"], default=0) + 1 :])
    return out[-1] if out else 1


def _variant(task: Task, node: Node) -> bool:
    """Whether the kernel takes the second of its two ways."""
    if node.op == "Transpose":  # It has a quicker one for moving a single axis.
        perm = node.attrs["perm"]
        return not any((rest := [x for x in perm if x != axis]) == sorted(rest) for axis in perm)
    if node.op in ops.PRODUCTS:
        return bool(node.attrs.get("transB") or task.having(ops.names("Transpose")))
    if node.op in ops.POINTWISE:
        return any(task.tensors[name].size == 1 for name in node.inputs) or task.nodes[0] is not node
    if node.op in ops.POOLS | ops.CONVOLUTIONS:
        return any(node.attrs["pads"])
    return node.op in ("LogSoftmax", "RMSNormalization", "ReduceMax") or node.attrs.get("mode") == "reflect"
