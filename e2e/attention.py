"""Find attention in a graph, and say what work its one kernel is."""

from dataclasses import replace
from math import prod

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Node
from cdmpp.e2e.partition import Partition, within_rows
from cdmpp.e2e.task import Task
from cdmpp.predictor.workload import Attention

# Fused attention keeps a query's output in registers, and no library does so for wider heads.
_MAX_HEAD_DIM = 512


def fuse_attention(part: Partition) -> None:
    """A product of two activations, softmax over its rows amid any masking and scaling, and a product with that."""
    tensors = part.graph.tensors

    def splits_heads(node: Node) -> bool:
        scales = node.op in ("Mul", "Div") and any(tensors[name].size == 1 for name in node.inputs)
        return scales or part.is_view(node) or node.op in ("Transpose", "Cast")

    for first in part.free(["MatMul"]):
        if any(tensors[name].constant or len(tensors[name].shape) < 2 for name in first.inputs):
            continue
        middle = part.grow(first, within_rows(part, part.size(first), tensors[first.output].shape[-1], ("Reshape",)))
        second = part.only_reader(middle[-1])
        if second is None or second.op != "MatMul" or second.inputs[1] == middle[-1].output:
            continue
        query, value = tensors[first.inputs[0]].shape, tensors[second.inputs[1]].shape
        if len(value) < 2 or value[-2] != tensors[first.output].shape[-1] or max(query[-1], value[-1]) > _MAX_HEAD_DIM:
            continue
        rowwise = (node for node in middle if node.op in ops.ROWWISE)
        along_keys = all(node.attrs["axes"] == (len(tensors[node.inputs[0]].shape) - 1,) for node in rowwise)
        if along_keys and any(node.op in ("Softmax", "Exp") for node in middle):
            after = part.grow(second, lambda node: node.op in ("Transpose", "Reshape", "Cast"))
            part.claim("attention", part.absorb(middle + after, splits_heads))


def attention_shape(task: Task) -> Attention:
    first, second = task.having(ops.PRODUCTS)
    *leading, q_len, kv_len = task.tensors[first.output].shape
    key, out = task.tensors[first.inputs[1]], task.tensors[second.output]
    problems, head_dim = prod(leading), key.shape[-2]
    # Grouped-query attention shows as keys that are broadcast, or expanded on their way in.
    producer = {node.output: node for node in task.nodes}
    name, sharing = first.inputs[1], problems // prod(key.shape[:-2])
    while name in producer:
        node = producer[name]
        name = max(node.inputs, key=lambda source: task.tensors[source].size)
        sharing *= task.tensors[node.output].size // task.tensors[name].size if node.op == "Expand" else 1
    sharing = sharing if problems % sharing == 0 else 1
    dense = Attention(problems // sharing, sharing, 1, q_len, kv_len, head_dim, out.size // (problems * q_len))
    return next((_banded(dense, node) for node in task.nodes if node.op == "Band"), dense)


def _banded(dense: Attention, band: Node) -> Attention:
    """A kernel skips the keys that a causal mask or a window hides, if the operator tells it of them."""
    low, high = band.attrs["low"], band.attrs["high"]
    end = dense.kv_len if high is None else min(dense.kv_len, dense.q_len + high)
    seen = replace(dense, kv_len=max(1, end - max(0, low or 0)), causal=high is not None and dense.q_len + high <= end)
    if low is None or high is None:
        return seen
    return min(seen, replace(dense, kv_len=max(1, high - low + 1)), key=lambda shape: shape.scores)
