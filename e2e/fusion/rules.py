"""The fusion rules of compilers. A runtime lists those that it has, and each runs on the nodes that are still free."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import partial

from cdmpp.e2e.fusion.partition import Accept, Group, Partition, pads_with_zeros, within_rows
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node

_LIGHT = ops.POINTWISE | ops.MOVES
# More parallel products than this, as in a mixture of experts, would all have to be in memory at once.
_MAX_MERGED = 4


def fuse_epilogues(part: Partition) -> None:
    """A convolution or product takes the pointwise work after it. Of two that meet in a sum, the later takes it."""
    is_padding_or_layout = partial(_is_padding_or_layout, part)

    def is_factor(node: Node) -> bool:
        return node.op in ops.POINTWISE and not _activations(part, node.inputs)

    for anchor in part.free(ops.CONTRACTIONS, deepest_first=True):
        convolution = anchor.op in ops.CONVOLUTIONS
        nodes = part.grow(anchor, _epilogue(part, part.size(anchor), convolution))
        operands = part.absorb([anchor], is_padding_or_layout if convolution else _strided_operand)
        part.claim("conv" if convolution else "matmul", list({*operands, *part.absorb(nodes, is_factor)}))


def _activations(part: Partition, names: Iterable[str]) -> list[str]:
    """The tensors that are no constants, without single numbers such as a scale that is found at run time."""
    return [name for name in names if not (tensor := part.graph.tensors[name]).constant and tensor.size > 1]


def _epilogue(part: Partition, size: int, convolution: bool) -> Accept:
    def accept(node: Node) -> bool:
        fusable = node.op in ops.POINTWISE or part.is_view(node) or (convolution and _changes_layout(node))
        return fusable and part.size(node) == size

    return accept


def _changes_layout(node: Node) -> bool:
    """A transpose between channels first and last, which is the runtime's own choice around a convolution."""
    if not (perm := node.attrs.get("perm")):
        return False
    return perm in ((0, *range(2, len(perm)), 1), (0, len(perm) - 1, *range(1, len(perm) - 1)))


def _is_padding_or_layout(part: Partition, node: Node) -> bool:
    if node.op == "Dequantize":  # which may stand between such a node and its reader
        source = part.graph.producer.get(node.inputs[0])
        return source is not None and source.op != node.op and _is_padding_or_layout(part, source)
    return pads_with_zeros(node) or _changes_layout(node)


def _strided_operand(node: Node) -> bool:
    """A matrix library reads any strides, as long as either rows or columns are contiguous."""
    return node.op == "Transpose" and len(node.attrs["perm"]) - 1 in node.attrs["perm"][-2:]


def merge_parallel_products(part: Partition) -> None:
    """Products of one activation with different weights, such as Q, K and V, become one wider product."""
    tensors = part.graph.tensors
    siblings: dict[object, list[Group]] = defaultdict(list)
    for group in part.groups():
        if group.kind != "matmul":
            continue
        anchor = next(node for node in group.nodes if node.op in ops.PRODUCTS)
        left, weight = anchor.inputs[0], tensors[anchor.inputs[1]]
        # Groups that read the same tensors cannot depend on each other.
        reads = [name for name in part.inputs(group) if not tensors[name].constant]
        if _activations(part, reads) == [left] and weight.constant and len(weight.shape) == 2:
            sources = frozenset(_before_reshapes(part.graph, name) for name in reads)
            siblings[sources, tensors[left].shape, anchor.attrs.get("transA", 0), weight.packed].append(group)
    for groups in siblings.values():
        if len(groups) <= _MAX_MERGED:
            part.claim("matmul", [node for group in groups for node in group.nodes])


def _before_reshapes(graph: Graph, name: str) -> str:
    """Keras and Flax give each projection its own reshape of the input that they share."""
    while (node := graph.producer.get(name)) and node.op == "Reshape":
        name = node.inputs[0]
    return name


def fuse_row_reductions(part: Partition) -> None:
    """Reductions over the same rows and the pointwise work around them: any spelling of a normalisation."""
    for anchor in part.free(ops.ROWWISE):
        source = part.graph.tensors[anchor.inputs[0]]
        cols = source.extent(anchor.attrs["axes"])
        nodes = part.grow(anchor, within_rows(part, source.size, cols))
        part.claim("rows", part.absorb(nodes, lambda node: node.op in _LIGHT))


def fuse_pools(part: Partition) -> None:
    for anchor in part.free(ops.POOLS):
        nodes = part.grow(anchor, _epilogue(part, part.size(anchor), convolution=True))
        part.claim("pool", list({*nodes, *part.absorb([anchor], partial(_is_padding_or_layout, part))}))


def concatenate_in_place(part: Partition) -> None:
    """Kernels write straight into their part of a concatenation, if it is the only one that wants their output."""
    graph = part.graph
    uses = Counter(name for node in graph.nodes if node.op == "Concat" for name in node.inputs)

    def placeable(name: str) -> bool:
        source = graph.producer.get(name)
        if source is None or name in graph.outputs:
            return False
        written = source in part.owner if source.op == "Concat" or part.is_view(source) else True
        return written and uses[name] == 1

    for node in part.free(["Concat"]):
        if all(map(placeable, node.inputs)):
            part.claim("view", [node])


def append_to_caches(part: Partition) -> None:
    for node in part.free(["Concat"]):
        if node.attrs.get("in_place"):
            part.claim("view", [node])


def fuse_pointwise(part: Partition) -> None:
    for root in part.free(_LIGHT, deepest_first=True):
        nodes = part.absorb([root], lambda node: node.op in _LIGHT)
        part.claim("view" if all(map(part.is_view, nodes)) else "pointwise", nodes)


def leave_routines_alone(part: Partition) -> None:
    for node in part.free([*ops.ROUTINES, ops.OPAQUE]):
        part.claim("opaque" if node.op == ops.OPAQUE else "routine", [node])
