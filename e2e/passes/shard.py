"""Tensor parallelism, as in Megatron-LM: from a model's graph to that of one of the GPUs that share it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from math import ceil

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.e2e.passes.shard_regions import Region, Shares, column_axis, find_regions, has_weight, is_weight
from cdmpp.errors import ModelError

_LEAST_DIVIDED = 0.1  # of the weights of products and convolutions
_MOST_LISTED_GPUS = 64
_LINEAR = ops.names("Cast Gather Neg ReduceMean ReduceSum Reshape Slice Transpose")  # in their first input


def shard(graph: Graph, gpus: int) -> Graph:
    """What cannot be divided is replicated. The result has the collectives that the GPUs then need."""
    if gpus == 1:
        return graph
    regions = find_regions(graph, gpus)
    head = _output_layer(graph, {node for region in regions for node in region.nodes})
    _check(graph, gpus, regions, head)
    activations = {name: shares for region in regions for name, shares in region.activations.items()}
    constants = {key: shares for region in regions for key, shares in region.constants.items()}
    partial = {region.row.output for region in regions}
    if lookup := _embedding(graph):
        constants[lookup, lookup.inputs[0]] = {0: Fraction(1, gpus)}
        partial.add(lookup.output)
    if head:
        constants[head, head.inputs[1]] = {column_axis(graph, head): Fraction(1, gpus)}
    graph = _divided(graph, activations, constants)
    return _with_reductions(_with_gather(graph, head.output, gpus) if head else graph, partial, gpus)


def _check(graph: Graph, gpus: int, regions: Sequence[Region], head: Node | None) -> None:
    nodes = (node for node in graph.nodes if node.op in ops.CONTRACTIONS and node is not head)
    weights = {node: graph.tensors[node.inputs[1]].size for node in nodes if is_weight(graph, node.inputs[1])}
    divided = sum(weights.get(node, 0) for region in regions for node in region.nodes)
    if divided <= _LEAST_DIVIDED * sum(weights.values()):
        raise ModelError(
            f"--gpus {gpus} cannot apply: tensor parallelism divides the attention heads and MLPs of a transformer,"
            " and next to none of this model's weights are in such layers."
        )
    if uneven := [region.row.name for region in regions if not region.is_even]:
        counts = range(2, _MOST_LISTED_GPUS + 1)
        allowed = [1, *(count for count in counts if all(region.is_even for region in find_regions(graph, count)))]
        raise ModelError(
            f"--gpus {gpus} does not divide the heads or the width that '{uneven[-1]}' reads."
            f" The model allows --gpus {', '.join(map(str, allowed))}."
        )


def _embedding(graph: Graph) -> Node | None:
    """The lookup in the largest table, which has a row for each word."""
    tensors = graph.tensors
    lookups = [
        node
        for node in graph.nodes
        if node.op == "Gather" and node.attrs["axis"] == 0
        if tensors[node.inputs[0]].constant and len(tensors[node.inputs[0]].shape) == 2
    ]
    return max(lookups, key=lambda node: tensors[node.inputs[0]].size, default=None)


def _output_layer(graph: Graph, divided: Collection[Node]) -> Node | None:
    """The last product, if it gives a score for each of the embedding's words."""
    last, lookup = next((x for x in reversed(graph.nodes) if has_weight(graph, x)), None), _embedding(graph)
    if not last or not lookup or last in divided or not graph.tensors[last.inputs[1]].constant:
        return None
    words = graph.tensors[lookup.inputs[0]].shape[0]
    return last if len(last.inputs) == 2 and graph.tensors[last.output].shape[-1] == words else None


def _share_of(tensor: Tensor, shares: Shares) -> Tensor:
    """A vocabulary that does not divide is padded."""
    return replace(tensor, shape=tuple(ceil(size * shares.get(axis, 1)) for axis, size in enumerate(tensor.shape)))


def _divided(graph: Graph, activations: Mapping[str, Shares], constants: Mapping[tuple[Node, str], Shares]) -> Graph:
    tensors = {**graph.tensors, **{name: _share_of(graph.tensors[name], x) for name, x in activations.items()}}
    nodes = []
    for node in graph.nodes:
        inputs = list(node.inputs)
        for index, name in enumerate(node.inputs):
            if shares := constants.get((node, name)):
                # It gets a name of its own, as another node may read the whole of it.
                share = _share_of(graph.tensors[name], shares)
                inputs[index] = f"{name} (share {share.shape})"
                tensors[inputs[index]] = replace(share, storage=f"{share.storage or name} (share)")
        own = replace(node, inputs=tuple(inputs))
        nodes.append(_with_fitting_attributes(own, tensors) if node.output in activations else own)
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _with_fitting_attributes(node: Node, tensors: Mapping[str, Tensor]) -> Node:
    source, result = tensors[node.inputs[0]].shape, tensors[node.output].shape
    if node.op == "Conv":
        return replace(node, attrs={**node.attrs, "groups": source[1]})
    if node.op == "Slice":  # Only its size decides a part's cost, so it just has to stay within its source.
        axes = zip(node.attrs["starts"], node.attrs["steps"], source, result, strict=True)
        starts = tuple(min(start, size - 1 - max(0, (count - 1) * step)) for start, step, size, count in axes)
        return replace(node, attrs={**node.attrs, "starts": starts})
    return node


def _collective(op: str, after: Node, source: str, result: str, gpus: int) -> Node:
    return Node(f"{after.name}.{op}", op, (source,), (result,), {"gpus": gpus}, op)


def _with_gather(graph: Graph, logits: str, gpus: int) -> Graph:
    """Each GPU scores its share of the words, and then all get every score."""
    head, part, whole = graph.producer[logits], f"{logits} (share)", graph.tensors[logits]
    index, share = graph.nodes.index(head), _share_of(whole, {len(whole.shape) - 1: Fraction(1, gpus)})
    pair = replace(head, outputs=(part,)), _collective("AllGather", head, part, logits, gpus)
    nodes = *graph.nodes[:index], *pair, *graph.nodes[index + 1 :]
    return Graph(nodes, {**graph.tensors, part: share}, graph.inputs, graph.outputs)


def _with_reductions(graph: Graph, sources: Collection[str], gpus: int) -> Graph:
    """Each GPU has a partial sum of the `sources`. They are added up as late as can be, so that several share that."""
    partial, passed = set(sources), set()
    for node in graph.nodes:
        own = [name for name in node.inputs if name in partial]
        is_only_reader = all(len(graph.consumers[name]) == 1 and name not in graph.outputs for name in own)
        if own and is_only_reader and _is_linear(graph, node, own):
            partial.add(node.output)
            passed.update(own)
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        if node.output in partial and node.output not in passed:
            part = f"{node.output} (partial)"
            tensors[part] = tensors[node.output] = replace(tensors[node.output], packed="", packed_bits=0)
            nodes += [replace(node, outputs=(part,)), _collective("AllReduce", node, part, node.output, gpus)]
        else:
            nodes.append(node)
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _is_linear(graph: Graph, node: Node, partial: Sequence[str]) -> bool:
    """Whether summing over the GPUs after this node gives the same as summing its `partial` inputs before it."""
    if node.op in ("Add", "Sub", "Sum"):  # One GPU adds a bias.
        return all(name in partial or is_weight(graph, name) for name in node.inputs)
    if node.op == "Mul":
        return len(partial) == 1
    return (node.op in _LINEAR or node.op == "Div") and list(partial) == [node.inputs[0]]
