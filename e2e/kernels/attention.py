"""Say what work a fused attention kernel is."""

from collections.abc import Mapping
from dataclasses import replace
from math import prod

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, Tensor, is_narrow
from cdmpp.e2e.ir.task import Task, per_task
from cdmpp.e2e.kernels.attention_scores import Operands, attention_operands
from cdmpp.predictor.workload import Attention, ceil_div


def repeats(tensors: Mapping[str, Tensor], node: Node) -> bool:
    """The ways to give each query head a copy of the key head that it shares."""
    source, out = tensors[node.inputs[0]], tensors[node.output]
    if node.op == "Gather":
        index = tensors[node.inputs[1]]
        return index.constant and len(index.shape) == 1 and 0 < source.size < out.size and out.size % source.size == 0
    if node.op == "Concat":
        return len(set(node.inputs)) == 1 and not node.attrs.get("in_place")
    return node.op in ("Expand", "Tile")


def largest_input(tensors: Mapping[str, Tensor], node: Node) -> str:
    return max(node.inputs, key=lambda name: tensors[name].size)


@per_task
def _operands(task: Task) -> Operands:
    first, second = task.having(ops.PRODUCTS)
    core, scores = [first], {first.output}
    for node in task.nodes[: task.nodes.index(second) + 1]:
        if not scores.isdisjoint(node.inputs):
            core.append(node)
            scores.add(node.output)
    found = attention_operands(task.tensors, core)
    assert found is not None
    return found


def _origin(task: Task, name: str) -> tuple[str, int]:
    """The task's input that an operand comes from, and how often that is repeated on its way."""
    producer, copies = task.graph.producer, 1
    while node := producer.get(name):
        name = largest_input(task.tensors, node)
        if repeats(task.tensors, node):
            copies *= task.tensors[node.output].size // task.tensors[name].size
    return name, copies


def _dense(task: Task) -> Attention:
    """Grouped-query attention shows as keys that are broadcast, or repeated on their way in."""
    x = _operands(task)
    sharing = x.problems // prod(task.tensors[x.key].shape[:-2]) * _origin(task, x.key)[1]
    sharing = sharing if x.problems % sharing == 0 else 1
    return Attention(x.problems // sharing, sharing * x.groups, 1, x.q_len, x.kv_len, x.head_dim, x.value_dim)


def _band(task: Task, dense: Attention) -> tuple[int, int]:
    """Query i sees key j if j - i is between these two. Only an operator can tell a kernel so, and no mask can."""
    low, high = 1 - dense.q_len, dense.kv_len - 1
    for node in task.having(frozenset({"Band"})):
        if task.tensors[node.output].shape[-2:] == (dense.q_len, dense.kv_len):
            low = low if node.attrs["low"] is None else max(low, node.attrs["low"])
            high = high if node.attrs["high"] is None else min(high, node.attrs["high"])
    return low, high


def _keys_read(dense: Attention, low: int, high: int) -> int:
    """Those that any query sees."""
    return max(1, min(dense.kv_len, dense.q_len + high) - max(0, low))


def attention_shape(task: Task) -> Attention:
    """A kernel skips the scores that a causal mask or a window hides."""
    dense = _dense(task)
    low, high = _band(task, dense)
    bounded = any(node.op == "Band" and node.attrs["high"] is not None for node in task.nodes)
    causal = bounded and dense.q_len + high <= dense.kv_len
    seen = replace(dense, kv_len=_keys_read(dense, low, high), causal=causal)
    if low + dense.q_len <= 1 + max(0, low):  # All queries start at the same key.
        return seen
    # A window that slides has no shape of its own, so each query is given the average number of keys.
    scores = _scores_up_to(dense, high) - _scores_up_to(dense, low - 1)
    return replace(dense, kv_len=max(1, ceil_div(scores, dense.q_len)))


def _scores_up_to(dense: Attention, diagonal: int) -> int:
    """How many of one head's scores have j - i <= `diagonal`."""

    def triangle(side: int) -> int:
        return max(0, side) * (side + 1) // 2

    queries, keys = dense.q_len, dense.kv_len
    reached = triangle(queries + diagonal) - triangle(diagonal)
    return reached - triangle(queries + diagonal - keys) + triangle(diagonal - keys)


def cache_width(task: Task) -> float:
    """The bytes of an element of the keys, as the kernel reads them."""
    keys = task.tensors[_origin(task, _operands(task).key)[0]]
    return keys.bytes / max(keys.size, 1)


def attention_traffic(task: Task, boundary: int, width: float) -> int:
    """The elements of `width` bytes that the kernel moves, if its inputs and outputs come to `boundary` of them."""
    x, dense, shape = _operands(task), _dense(task), attention_shape(task)
    if shape.shares_latent:
        return shape.traffic + round((cache_width(task) / width - 1) * shape.cache_elements)
    query, key, value = (_origin(task, name)[0] for name in (x.query, x.key, x.value))
    hidden = dense.kv_len - _keys_read(dense, *_band(task, dense))
    skipped = 0.0
    for name, dim in {key: x.head_dim, value: x.value_dim}.items():
        skipped += dense.batch * hidden * dim * task.tensors[name].bytes / task.tensors[name].size
    for mask in (task.tensors[name] for name in task.inputs if name not in (query, key, value)):
        if mask.shape[-2:] == (x.q_len, x.kv_len):
            skipped += mask.bytes * (1 - shape.scores / dense.scores)
        elif mask.shape[-1:] == (x.kv_len,):
            skipped += mask.bytes * hidden / x.kv_len
    moved = boundary - round(skipped / width)
    # One tensor may serve as several operands, and is then read for each. Only a narrow type saves on that.
    narrow = any(task.tensors[name].packed_bits or is_narrow(task.tensors[name].dtype) for name in (key, value))
    return moved if narrow else max(moved, shape.traffic)
