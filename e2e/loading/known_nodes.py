"""Nodes that were read before. The variants in a search have most of their layers in common, under any names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Tensor
from cdmpp.e2e.ir.records import Memo
from cdmpp.e2e.loading.wiring import WrittenNode
from cdmpp.e2e.operators.data_dependent import MOST_SIZES

# Neither ONNX's inference nor the rule of such an operator reads an operand's values, or the nodes around it.
_BY_TYPES_ALONE = ops.POINTWISE | ops.CONTRACTIONS | ops.NORMALISATIONS | ops.POOLS
_BY_TYPES_ALONE |= {"Concat", "Flatten", "GlobalAveragePool", "GlobalMaxPool"}
_MOST_ATTRIBUTE_BYTES = 1024
_MOST_INPUTS = 64


class Rewritten(NamedTuple):
    """The one node that a model's node became. It reads the same inputs."""

    op: str
    attrs: Mapping[str, Any]
    output: Tensor


KNOWN = Memo[object, Rewritten](4096)


def key_of(node: WrittenNode, opset: int, inputs: Sequence[str], tensors: Mapping[str, Tensor]) -> object | None:
    """All that decides what the node becomes. None if it may be folded, or be part of the arithmetic on a size."""
    if node.op_type not in _BY_TYPES_ALONE or node.domain or len(node.outputs) != 1:
        return None
    key: list[object] = [node.op_type, opset]
    reads_data = False
    for name in inputs:
        if (tensor := tensors.get(name)) is None:
            return None
        key.append(tensor.form)
        reads_data = reads_data or (not tensor.constant and tensor.size > MOST_SIZES)
    for attribute in node.attributes:
        key.append(attribute.SerializeToString())
    return tuple(key) if reads_data else None


def may_keep(node: WrittenNode) -> bool:
    """An attribute that refers to a function's own has another value at each call."""
    is_small = len(node.inputs) <= _MOST_INPUTS and sum(x.ByteSize() for x in node.attributes) <= _MOST_ATTRIBUTE_BYTES
    return is_small and not any(attribute.ref_attr_name for attribute in node.attributes)
