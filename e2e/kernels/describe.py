"""Say what work a task is, in the terms that measured kernels share."""

from collections.abc import Mapping, Sequence
from math import prod

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Node, Tensor, bits_of, is_narrow
from cdmpp.e2e.ir.task import Task, per_structure
from cdmpp.e2e.kernels.arithmetic import USUAL_INSTRUCTIONS
from cdmpp.e2e.kernels.attention import attention_shape, attention_traffic
from cdmpp.predictor.llm_kernels.shapes import Collective, Experts
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pair, Pointwise, Pool, Rows, Shape, Workload, ceil_div
from cdmpp.zoo.dtypes import DTYPES, width_of


@per_structure
def macs(task: Task) -> int:
    if task.kind == "experts":
        return shape_of(task).flops // 2
    return sum(node_macs(task.tensors, node) for node in task.nodes)


def node_macs(tensors: Mapping[str, Tensor], node: Node) -> int:
    """The multiply-accumulates of convolutions, matrix products and recurrent layers, without bias adds."""
    if node.op in ops.PRODUCTS:
        return prod(_product(tensors, node).nest)
    if node.op in ops.CONVOLUTIONS:
        # Every weight meets each pixel of the output, or of the input if the convolution is transposed.
        batch, _, *pixels = tensors[node.output if node.op == "Conv" else node.inputs[0]].shape
        return batch * prod(pixels) * tensors[node.inputs[1]].size
    if node.op == "Recurrence":
        return tensors[node.inputs[0]].size * tensors[node.output].shape[-1]
    return int(node.attrs.get("macs", 0))


@per_structure
def workload(task: Task, dtype: str) -> Workload:
    shape, extra, packing = shape_of(task), 0, 1.0
    if task.nodes[0].op == ops.STATED:
        return Workload(shape, dtype)
    if isinstance(shape, Attention):
        extra = (
            attention_traffic(task, _traffic_only(task).traffic, width_of(own_dtype(task) or "fp32")) - shape.traffic
        )
    elif isinstance(shape, Rows):
        extra = _traffic_only(task).traffic - shape.traffic
    elif isinstance(shape, Experts):
        weights = [task.tensors[node.inputs[1]] for node in task.having(ops.PRODUCTS)]
        if any(tensor.packed for tensor in weights):
            packing = sum(x.bytes for x in weights) / sum(x.size * width_of(dtype) for x in weights)
        extra = int((packing - 1) * shape.weights_read)
    elif not isinstance(shape, Pointwise | Collective):
        extra, packing = _quantised_traffic(task, shape, width_of(dtype))
    return Workload(shape, dtype, _epilogue_ops(task), extra, packing)


@per_structure
def own_dtype(task: Task) -> str | None:
    """The dtype that the model gives the task's arithmetic. None: a convolution or product in no supported type."""
    if anchors := task.having(ops.CONTRACTIONS):
        operands = [task.tensors[name] for name in anchors[0].inputs[:2]]
        narrow = {_arithmetic_of(x.packed) for x in operands}
        if narrow == {"fp4", "fp8"}:  # A kernel widens the 4-bit operand as it reads it.
            narrow = {"fp8"}
        quantised = narrow.pop() if len(narrow) == 1 and task.kind != "attention" else None
        return quantised or FLOAT_DTYPES.get(operands[0].dtype)
    floats = (FLOAT_DTYPES.get(task.tensors[name].dtype) for name in (*task.outputs, *task.inputs))
    return next(filter(None, floats), "fp32")


def _arithmetic_of(packed: str) -> str | None:
    """The dtype in which two operands that are packed in this type are multiplied."""
    if "float" in packed:
        return "fp4" if bits_of(packed) == DTYPES["fp4"].bits else "fp8"
    return "int8" if "int" in packed else None


def _quantised_traffic(task: Task, shape: Shape, width: float) -> tuple[int, float]:
    """The elements to add because tensors are narrower or wider than the arithmetic, and the weights' own ratio."""
    operands = [task.tensors[name] for node in task.having(ops.CONTRACTIONS) for name in node.inputs[:2]]
    weights = [tensor for tensor in operands if tensor.constant]
    others = [tensor for name in (*task.inputs, *task.outputs) if not (tensor := task.tensors[name]).constant]

    def ratio(tensors: list[Tensor]) -> float:
        quantised = any(tensor.packed or is_narrow(tensor.dtype) for tensor in tensors)
        return sum(x.bytes for x in tensors) / sum(x.size * width for x in tensors) if quantised else 1.0

    traffic, packing = shape.traffic, ratio(weights)
    stored = min(sum(tensor.size for tensor in weights), traffic)
    return int((packing - 1) * stored + (ratio(others) - 1) * (traffic - stored)), packing


def _epilogue_ops(task: Task) -> int:
    """Batch norm is folded into the weights, and libraries' timings already hold a bias and a residual's add."""
    if task.kind not in ("conv", "matmul"):
        return 0
    costs = (ops.vector_cost(node.op) for node in task.nodes if node.op not in ("Add", "BatchNormalization"))
    return min(sum(costs) // len(task.having(ops.CONTRACTIONS)), USUAL_INSTRUCTIONS)


@per_structure
def shape_of(task: Task) -> Shape:
    if task.nodes[0].op == ops.STATED:
        stated: Shape = task.nodes[0].attrs["shape"]
        return stated
    match task.kind:
        case "conv":
            (node,) = task.having(ops.CONVOLUTIONS)
            return _conv(task, node, _residuals(task, node))
        case "matmul":
            anchors = task.having(ops.PRODUCTS)
            parts = [_product(task.tensors, node) for node in anchors]
            return MatMul(parts[0].batch, parts[0].m, sum(p.n for p in parts), parts[0].k, _residuals(task, anchors[0]))
        case "attention":
            return attention_shape(task)
        case "pool":
            (node,) = task.having(ops.POOLS)
            return Pool(*_window(task, node))
        case "rows":
            return _rows(task)
        case "experts":
            return _experts(task)
        case "collective":
            (node,) = task.having(ops.COLLECTIVES)
            return Collective(task.tensors[node.output].size, node.attrs["gpus"], reduces=node.op == "AllReduce")
    return _traffic_only(task)


@per_structure
def _traffic_only(task: Task) -> Pointwise:
    """A pass over the task's inputs and outputs. Tensors of other widths count as that many bytes of its own dtype."""
    width = width_of(own_dtype(task) or "fp32")
    written = sum(task.tensors[name].bytes for name in task.outputs)
    return Pointwise(max(1, ceil_div(written, width)), ceil_div(bytes_read(task), width))


def _pair(sizes: Sequence[int]) -> Pair:
    return prod(sizes[:-1]), sizes[-1]


def _window(task: Task, node: Node) -> tuple[int, int, Pair, Pair, Pair, Pair]:
    (batch, channels, *size), out = task.tensors[node.inputs[0]].shape, task.tensors[node.output].shape[2:]
    return batch, channels, _pair(size), _pair(out), _pair(node.attrs["kernel"]), _pair(node.attrs["strides"])


def _conv(task: Task, node: Node, residuals: int) -> Conv:
    batch, channels, size, out, kernel, stride = _window(task, node)
    filters, groups = task.tensors[node.output].shape[1], node.attrs["groups"]
    if node.op == "Conv":
        return Conv(
            batch, channels, size, out, kernel, stride, filters, groups, _pair(node.attrs["dilations"]), residuals
        )
    # A transposed convolution is an ordinary one for each phase of its stride, with that phase's share of the taps.
    taps = ceil_div(kernel[0], stride[0]), ceil_div(kernel[1], stride[1])
    return Conv(batch, channels, size, size, taps, (1, 1), filters * prod(stride), groups, (1, 1), residuals)


def _product(tensors: Mapping[str, Tensor], node: Node) -> MatMul:
    left, right, out = (tensors[name] for name in (*node.inputs[:2], node.output))
    k = left.shape[0 if node.attrs.get("transA") else -1]
    if left.constant and len(left.shape) == 2:  # A weight on the left is read as one on the right is.
        return MatMul(1, right.size // k, left.size // k, k)
    n = out.shape[-1] if len(right.shape) > 1 else 1
    # One right matrix serves all of the left's, so those are further rows of a single product.
    batch = 1 if prod(right.shape[:-2]) == 1 else out.size // (n * (left.shape[-2] if len(left.shape) > 1 else 1))
    return MatMul(batch, out.size // (batch * n), n, max(k, 1))


def _experts(task: Task) -> Experts:
    (choice,) = task.having(ops.names("TopK"))
    (tokens, experts), chosen = task.tensors[choice.inputs[0]].shape, task.tensors[choice.output].shape[-1]
    *first, last = (task.tensors[node.inputs[1]].shape for node in task.having(ops.PRODUCTS))
    return Experts(tokens, experts, chosen, hidden=last[-1], up=sum(shape[-1] for shape in first), inner=last[-2])


def _residuals(task: Task, anchor: Node) -> int:
    """The activations as large as the output that the epilogue reads."""
    operands = {name for node in task.nodes if node.op in ops.POINTWISE for name in node.inputs} | {*anchor.inputs[2:]}
    tensors = [task.tensors[name] for name in task.inputs if name in operands]
    return sum(not tensor.constant and tensor.size == task.tensors[anchor.output].size for tensor in tensors)


def _rows(task: Task) -> Rows:
    anchors = task.having(ops.ROWWISE)
    source = task.tensors[anchors[0].inputs[0]]
    size, cols = max(source.size, 1), max(source.extent(anchors[0].attrs["axes"]), 1)
    passes = sum(1 if node.op in ops.REDUCTIONS or node.op == "RMSNormalization" else 2 for node in anchors)
    inputs = max(1, round(_traffic_only(task).reads / size - 0.01))
    reduced = task.tensors[task.outputs[0]].size < size
    return Rows(max(size // cols, 1), cols, min(passes, 2), inputs, reduced)


def bytes_read(task: Task) -> int:
    """Slices and gathers read only what they keep. The weights of a normalisation are small enough to stay in cache."""
    wanted = {name: task.tensors[name].size for name in task.outputs}
    for node in reversed(task.nodes):
        for i, name in enumerate(node.inputs):
            size = task.tensors[name].size
            selects = i == 0 and node.op in ("Slice", "Gather", "GatherElements", "Reshape", "Transpose")
            small = i > 0 and node.op in ops.NORMALISATIONS
            wanted[name] = min(size, wanted.get(name, 0) + (wanted[node.output] if selects else 0 if small else size))
    return sum(task.tensors[name].bytes * wanted[name] // max(task.tensors[name].size, 1) for name in task.inputs)
