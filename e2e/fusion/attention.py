"""Find attention in a graph, however it is spelt, and make it one kernel."""

from collections.abc import Mapping

from cdmpp.e2e.fusion.partition import Partition, within_rows
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, Tensor
from cdmpp.e2e.kernels.attention import largest_input, repeats
from cdmpp.e2e.kernels.attention_scores import attention_operands
from cdmpp.predictor.workload import Attention

# Fused attention keeps a query's output in registers, and no library does so for wider heads than a latent's.
_MAX_HEAD_DIM = 576
_MERGES_HEADS = ("Cast", "Dequantize", "Quantize", "Reshape", "Transpose")


def fuse_attention(part: Partition) -> None:
    """A product of two activations, softmax over the keys amid any masking and scaling, and a product with that."""
    for first in part.free(ops.PRODUCTS):
        if core := _core(part, first):
            after = part.grow(core[-1], lambda node: node.op in _MERGES_HEADS)
            part.claim("attention", part.absorb(core + after[1:], lambda node: _splits_heads(part, node)))


def _core(part: Partition, first: Node) -> list[Node]:
    """The nodes from this product to the second, or none if it starts no attention."""
    tensors = part.graph.tensors
    if any(tensors[name].constant for name in first.inputs[:2]):
        return []
    for keys in dict.fromkeys(tensors[first.output].shape[:-3:-1]):
        nodes = part.grow(first, within_rows(part, part.size(first), keys))
        second = part.only_reader(nodes[-1])
        if second is None or second.op not in ops.PRODUCTS:
            continue
        found = attention_operands(tensors, [*nodes, second])
        if found and max(found.head_dim - Attention.MOST_ROTARY_DIM, found.value_dim) <= _MAX_HEAD_DIM:
            return [*nodes, second]
    return []


def _splits_heads(part: Partition, node: Node) -> bool:
    """Whether the attention kernel does this node's work as it reads an operand."""
    tensors = part.graph.tensors
    if node.op == "Quantize":  # Behind a transpose, the kernel that computes the operand cannot do it.
        source = part.graph.producer.get(node.inputs[0])
        while source and (part.is_view(source) or _scales(tensors, source)):
            source = part.graph.producer.get(largest_input(tensors, source))
        return source is None or source.op == "Transpose"
    return part.is_view(node) or node.op in ("Cast", "Transpose") or _scales(tensors, node) or repeats(tensors, node)


def _scales(tensors: Mapping[str, Tensor], node: Node) -> bool:
    return node.op in ("Mul", "Div") and any(tensors[name].size == 1 for name in node.inputs)
