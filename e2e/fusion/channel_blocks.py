"""On x86, ONNX Runtime keeps images in blocks of channels (NCHWc) from one convolution to the next.

An operator that cannot read blocks costs a reorder before it, and the next convolution another.
"""

from collections.abc import Mapping
from dataclasses import replace

from cdmpp.e2e.fusion.onnxruntime import CONV_ACTIVATIONS
from cdmpp.e2e.fusion.partition import Group, Partition
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.ir.task import BlockLayout, Task

_ANY_LAYOUT = ops.names("BatchNormalization Gelu HardSigmoid HardSwish Relu Sigmoid Tanh")
_LATE_ACTIVATIONS = ops.names("HardSigmoid HardSwish Relu Sigmoid Tanh")  # which join a convolution once it is blocked
_ALIGNMENT = 4  # of the channels that a reorder pads to whole blocks
CHANNELS_LAST, CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def choose_layouts(part: Partition) -> None:
    """Give each group its layout, and let convolutions take the sums after them."""
    tensors, block, blocked = part.graph.tensors, part.block, set[str]()
    for group in sorted(part.groups(), key=lambda group: part.rank(group.nodes[-1])):
        images = [name for name in part.inputs(group) if not tensors[name].constant]
        if block and _runs_blocked(part, group, block, bool(images) and blocked.issuperset(images)):
            group.layout = "blocked"
            blocked.add(group.nodes[-1].output)
        elif block and group.nodes[0].attrs.get("perm") == CHANNELS_LAST and blocked.issuperset(images):
            group.layout = "from-blocks"
        elif block:
            group.layout = "plain"
        _join_convolution(part, group)
    for group in part.groups():
        readers = [part.owner[node] for node in part.graph.consumers[group.nodes[-1].output]]
        only_blocks = len(readers) == 1 and readers[0].kind in ("conv", "pool") and readers[0].layout == "blocked"
        wide = tensors[group.nodes[-1].output].shape[1:2] >= (block,)
        if group.layout == "plain" and group.nodes[0].attrs.get("perm") == CHANNELS_FIRST and only_blocks and wide:
            group.layout = "to-blocks"


def _runs_blocked(part: Partition, group: Group, block: int, fed_blocks: bool) -> bool:
    tensors = part.graph.tensors
    main = next((node for node in group.nodes if node.op in ops.CONVOLUTIONS | ops.POOLS), group.nodes[0])
    source, out = tensors[main.inputs[0]], tensors[main.output]
    if len(source.shape) != 4 or source.dtype != "float32" or source.packed or group.kind == "opaque":
        return False
    if group.kind == "view":
        return fed_blocks and main.source_op == "Concat"  # of one input
    channels = source.shape[1]
    if main.op == "Conv":
        groups, filters = main.attrs["groups"], out.shape[1]
        if not tensors[main.inputs[1]].constant:
            return False
        if groups in (1, channels) and (groups == 1 or filters == channels):
            return channels % _ALIGNMENT == 0 or (groups == 1 and channels < block)
        return not (channels // groups % block or filters // groups % block)
    if main.op in ("AveragePool", "MaxPool"):
        return channels % block == 0
    if main.source_op in ("GlobalAveragePool", "GlobalMaxPool"):
        return fed_blocks and channels % block == 0
    if not fed_blocks:
        return False
    operands = [tensors[name] for name in main.inputs]
    if len(group.nodes) > 1:
        return group.kind == "pointwise" and not any(tensors[x].constant and tensors[x].size > 1 for x in main.inputs)
    if main.op == "Concat":
        return main.attrs["axis"] == 1 and all(x.shape[1] % block == 0 for x in operands)
    if main.op in ("Add", "Sum", "Mul"):
        alike = all(x.shape == out.shape or (main.op != "Mul" and x.shape[1:2] == out.shape[1:2]) for x in operands)
        return alike and not any(x.constant for x in operands)
    if main.op == "Resize":
        whole = all(new % old == 0 for new, old in zip(out.shape, source.shape, strict=True))
        return whole and out.shape[:2] == source.shape[:2] and main.attrs["mode"] != "cubic"
    return main.op in _ANY_LAYOUT


def _join_convolution(part: Partition, group: Group) -> None:
    """Fuse a sum, or then an activation, into the convolution before it. In blocks, a batch norm counts as one."""
    (node, *others), tensors = group.nodes, part.graph.tensors
    activations = _LATE_ACTIVATIONS if group.layout == "blocked" else CONV_ACTIVATIONS
    same = len(node.inputs) == 2 and len({tensors[name].shape for name in node.inputs}) == 1
    if others or not (node.op in activations or (node.op == "Add" and same)):
        return
    for name in node.inputs:
        if not (source := part.graph.producer.get(name)) or name in part.graph.outputs:
            continue
        host = part.owner[source]
        operators = {member.op for member in host.nodes}
        convolves = "Conv" in operators or ("BatchNormalization" in operators and host.layout == "blocked")
        images = sum(not tensors[name].constant for name in part.inputs(host))
        has_room = not operators & (CONV_ACTIVATIONS | {"Quantize"}) and (node.op != "Add" or images == 1)
        if convolves and has_room and host.layout == group.layout and len(part.graph.consumers[name]) == 1:
            part.claim(host.kind, [*host.nodes, node], host.layout)
            return


def blocked_inputs(task: Task, block: int) -> list[str]:
    """The inputs that a task reads in blocks. A convolution reads fewer channels than a block in plain layout."""
    if task.layout not in ("blocked", "from-blocks"):
        return []
    images = [name for name in task.inputs if not task.tensors[name].constant]
    thin = any(
        node.op == "Conv" and node.attrs["groups"] == 1 and task.tensors[node.inputs[0]].shape[1] < block
        for node in task.nodes
    )
    return images[1:] if thin else images


def writes_blocks(task: Task) -> bool:
    return task.layout in ("blocked", "to-blocks")


def with_reorders(tasks: Dag[Task], outputs: tuple[str, ...], block: int) -> Dag[Task]:
    """Add a reorder task where layouts differ, one for each tensor. Its readers keep the original name."""
    flow: Dag[Task] = Dag()
    writer = {name: task for task in tasks for name in task.outputs}
    reorders: dict[str, Task] = {}

    def supplier(name: str, tensors: Mapping[str, Tensor], *, wants_blocks: bool) -> Task | None:
        source = writer.get(name)
        if wants_blocks == bool(source and writes_blocks(source)):
            return source
        if name not in reorders:
            label = source.nodes[-1].name if source else name
            reorders[name] = _reorder(label, name, tensors[name], "to-blocks" if wants_blocks else "from-blocks")
            flow.add(reorders[name], [source] if source else [])
        return reorders[name]

    for task in tasks:
        wanted = blocked_inputs(task, block)
        sources = [supplier(name, task.tensors, wants_blocks=name in wanted) for name in task.inputs]
        flow.add(task, filter(None, sources))
    for name in outputs:
        if name in writer:
            supplier(name, writer[name].tensors, wants_blocks=False)
    return flow


def _reorder(label: str, name: str, tensor: Tensor, layout: BlockLayout) -> Task:
    copy, operator = f"{name} (reordered)", "ReorderInput" if layout == "to-blocks" else "ReorderOutput"
    node = Node(label, "Cast", (name,), (copy,), {}, operator)
    return Task("pointwise", (node,), (name,), (copy,), {name: tensor, copy: replace(tensor)}, layout)
