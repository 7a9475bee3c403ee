"""The terms of `in_model.py`'s formula for a compiled engine.

The constants are fitted on whole models. No term grows with a device's rates or falls with the work, and the one that
can be negative takes a share of the time alone. So the order of two of the predictor's times is kept.
"""

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, reorders
from cdmpp.e2e.ir.task import Task, per_structure
from cdmpp.e2e.pricing.in_model import Kernel, Term
from cdmpp.predictor.workload import Attention, Conv
from cdmpp.zoo.dtypes import width_of

_OLD_JETSONS = ("sm_53", "sm_62", "sm_72")
_SMALL_JETSONS = ("sm_53", "sm_62")  # the Nano and the TX2
_UNSPLIT_TOKENS = 512
_FIRST_TILES_BYTES = 32 * 2**10  # of weights, that a kernel waits for. It fetches the rest while it computes.
_MANY_GROUPS = 32  # The timed networks have this many or more, and with fewer there is less to lose.
_MOST_GROUP_LAUNCHES = 128  # The timed networks have no more.
_MOST_REARRANGEMENTS = 3  # The timed networks have no more in one kernel, and an engine merges long runs.
_REARRANGING = ops.names("DepthToSpace Pad Resize SpaceToDepth Tile")


def _copying_concatenations(task: Task) -> list[Node]:
    """One with a part that the kernel computes, as in a rotary embedding, needs no copy."""
    computed = {node.output for node in task.having(ops.POINTWISE)}
    return [node for node in task.nodes if node.op == "Concat" and computed.isdisjoint(node.inputs)]


@per_structure
def joined_parts(task: Task) -> int:
    return sum(len(node.inputs) for node in _copying_concatenations(task))


@per_structure
def _rearrangements(task: Task) -> int:
    """Its transposes, pads and resizes, and its concatenations of slices, which is how a shift is exported."""
    slices = {node.output for node in task.nodes if node.op == "Slice"}
    shifts = sum(not slices.isdisjoint(node.inputs) for node in _copying_concatenations(task))
    others = sum(node.op in _REARRANGING or reorders(node, task.tensors) for node in task.nodes)
    return min(shifts + others, _MOST_REARRANGEMENTS)


def _alone(kernel: Kernel) -> float:
    return kernel.price.latency_us


def _cold_start_us(kernel: Kernel) -> float:
    work = kernel.price.workload
    nest, width = work.shape.nest, width_of(work.dtype)
    weight_bytes = nest.batch * nest.n * nest.k * width
    return kernel.price.roof.launch * width * weight_bytes / (weight_bytes + _FIRST_TILES_BYTES)


def _by_group_us(kernel: Kernel) -> float:
    return kernel.price.latency_us * min(1, kernel.price.workload.shape.nest.batch / _MANY_GROUPS)


def _runs_by_group(kernel: Kernel) -> bool:
    """From Ampere on there are kernels for grouped windows, but not for 1x1 groups or a depth multiplier."""
    shape = kernel.price.workload.shape
    if not isinstance(shape, Conv) or shape.groups == 1:
        return False
    if shape.kind == "depthwise-conv":
        return shape.filters > shape.channels
    return kernel.before_ampere or shape.window_area == 1


def _group_launches_us(kernel: Kernel) -> float:
    shape = kernel.price.workload.shape
    assert isinstance(shape, Conv)
    return (min(shape.groups, _MOST_GROUP_LAUNCHES) - 1) * (kernel.price.roof.launch + kernel.device.launch_gap_us)


@per_structure
def _has_batch_norm(task: Task) -> bool:
    return any(node.op == "BatchNormalization" for node in task.nodes)


def _activation_pass_us(kernel: Kernel) -> float:
    written = sum(kernel.task.tensors[name].size for name in kernel.task.outputs) * width_of(
        kernel.price.workload.dtype
    )
    return 2 * written / (kernel.device.bandwidth_gbs * 1e3) + kernel.price.roof.launch + kernel.device.launch_gap_us


def _one_head_us(kernel: Kernel) -> float:
    shape, device = kernel.price.workload.shape, kernel.device
    assert isinstance(shape, Attention)
    scores = min(shape.q_len, _UNSPLIT_TOKENS) * min(shape.kv_len, _UNSPLIT_TOKENS)
    flops = 2 * scores * (shape.head_dim + shape.value_dim)
    return flops * device.sm_count / device.matrix_tflops(kernel.price.workload.dtype) / 1e6


TERMS = {
    "int8-product": Term(
        "An int8 product's time: an engine's kernel writes 8 bits, where those that were timed alone write 32",
        lambda kernel: kernel.task.kind == "matmul" and kernel.price.workload.dtype == "int8",
        _alone,
        limits=(-0.3, 0),
        size=0.2,
    ),
    "convolution": Term(
        "Up to a launch for each byte of an element: in a model, a convolution first fetches cold weights",
        lambda kernel: kernel.task.kind == "conv",
        _cold_start_us,
        size=0.5,
    ),
    "activation": Term(
        "A pass over a convolution's output, for an activation beyond ReLU: only some of an engine's kernels fuse one",
        lambda kernel: kernel.task.kind == "conv" and kernel.price.workload.epilogue_ops > 1,
        _activation_pass_us,
        limits=(0, 1),
    ),
    "rearranging": Term(
        "One more such kernel for each transpose, shift, pad or resize in it: an engine runs those as copies",
        lambda kernel: kernel.kind in ("pointwise", "rows"),
        lambda kernel: _rearrangements(kernel.task) * (kernel.price.latency_us + kernel.device.launch_gap_us),
        limits=(0, 1),
    ),
    "head": Term(
        "One head of attention, of up to 512 tokens, on one SM: fused kernels do not split a head",
        lambda kernel: kernel.kind == "attention",
        _one_head_us,
        limits=(0, 1),
    ),
    "grouped": Term(
        "A grouped convolution's time, less with under 32 groups: engines have few kernels for those",
        lambda kernel: kernel.kind == "grouped-conv",
        _by_group_us,
    ),
    "group-launches": Term(
        "A launch for each group, up to 128, of a convolution that an engine runs group by group",
        _runs_by_group,
        _group_launches_us,
        limits=(0, 1),
    ),
    "old-tensor": Term(
        "The time at the peak rate, on Volta's and Turing's tensor cores, which no asynchronous copy feeds",
        lambda kernel: kernel.before_ampere and kernel.on_tensor_cores,
        lambda kernel: kernel.price.roof.compute,
    ),
    "old-attention": Term(
        "What 16-bit attention takes longer as three kernels, before Ampere, where few sizes have a fused one",
        lambda kernel: kernel.before_ampere and width_of(kernel.price.workload.dtype) < 4,
        lambda kernel: kernel.unfused_us,
        limits=(0, 1),
    ),
    "old-depthwise": Term(
        "A depthwise convolution's time, before Ampere, for which engines have no tuned kernels",
        lambda kernel: kernel.before_ampere and kernel.kind == "depthwise-conv",
        _alone,
        size=2,
    ),
    "old-norm": Term(
        "A pass for a batch norm that no convolution absorbs, before Ampere, where its activation is another kernel",
        lambda kernel: kernel.before_ampere and kernel.kind == "pointwise" and _has_batch_norm(kernel.task),
        _alone,
        limits=(0, 1),
    ),
    "old-concatenation": Term(
        "A pass over a concatenation, before Ampere, where engines first copy its parts together",
        lambda kernel: kernel.before_ampere and joined_parts(kernel.task) > 0,
        _alone,
        limits=(0, 1),
    ),
    "jetson-launch": Term(
        "A microsecond for each launch and each further part of a concatenation, by the slow host of an old Jetson",
        lambda kernel: kernel.device.target in _OLD_JETSONS,
        lambda kernel: kernel.launches + max(0, joined_parts(kernel.task) - 1),
        size=5,
    ),
    "jetson-depthwise": Term(
        "A depthwise convolution's time, on a Nano or a TX2, whose one or two SMs cannot keep up with the memory",
        lambda kernel: kernel.device.target in _SMALL_JETSONS and kernel.kind == "depthwise-conv",
        _alone,
        size=5,
    ),
}


# Times that only some sources add. A fit allows for them, and no estimate has them.
HABITS = {
    "host-launch": Term("Launches from the host", lambda kernel: True, lambda kernel: kernel.launches, size=2),
    "unfused": Term("Attention as three kernels", lambda kernel: True, lambda kernel: kernel.unfused_us),
    "slow-tf32": Term(
        "A slow path for tf32",
        lambda kernel: kernel.price.workload.dtype == "tf32",
        lambda kernel: kernel.alone_us,
        size=0.3,
    ),
    "copied": Term(
        "Concatenations as copies", lambda kernel: joined_parts(kernel.task) > 0, lambda kernel: kernel.alone_us
    ),
}
