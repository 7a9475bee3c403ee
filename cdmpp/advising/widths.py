"""Find the widths of a graph that could be changed, such as a layer's channels, and change them.

A width is a set of axes, of activations and of weights, that must keep one size.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import prod
from typing import NamedTuple

from networkx.utils import UnionFind

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Tensor

Axis = tuple[str, int]  # a tensor's name, and the place in its shape
Tensors = Mapping[str, Tensor]

_FIXED: Axis = ("", -1)  # What is tied to this cannot change.


class Width(NamedTuple):
    size: int
    layers: tuple[str, ...]  # whose outputs have it
    axes: frozenset[Axis]
    is_output: bool  # an output of the model has it too


def widths_of(graph: Graph) -> list[Width]:
    """Those of convolutions' and products' outputs. One that a concatenation, a split or an input fixes is left out."""
    tied: UnionFind[Axis] = UnionFind()
    for name in graph.inputs:
        if not graph.tensors[name].constant:
            tied.union(_FIXED, *_axes(name, graph.tensors))
    for node in graph.nodes:
        free = set()
        for group in _ties(node, graph.tensors):
            tied.union(*group)
            free.update(group)
        own = (axis for name in (*node.inputs, *node.outputs) for axis in _axes(name, graph.tensors))
        tied.union(_FIXED, *(axis for axis in own if axis not in free))
    layers: dict[Axis, list[str]] = {}
    for node in graph.nodes:
        if node.op in ops.CONTRACTIONS and graph.tensors[node.inputs[1]].constant:
            rank = len(graph.tensors[node.output].shape)
            layers.setdefault(tied[node.output, 1 if node.op in ops.CONVOLUTIONS else rank - 1], []).append(node.name)
    found = []
    for axes in tied.to_sets():
        if _FIXED not in axes and (names := layers.get(tied[axis := min(axes)])):
            size, is_output = graph.tensors[axis[0]].shape[axis[1]], any(name in graph.outputs for name, _ in axes)
            found.append(Width(size, tuple(dict.fromkeys(names)), frozenset(axes), is_output))
    return sorted(found, key=lambda width: (width.size, width.layers))


def widened(graph: Graph, sizes: Mapping[tuple[str, ...], int]) -> Graph:
    """`sizes` has the new ones, by each width's layers."""
    tensors = dict(graph.tensors)
    for width in widths_of(graph):
        for name, place in width.axes if width.layers in sizes else ():
            shape = tensors[name].shape
            tensors[name] = replace(tensors[name], shape=(*shape[:place], sizes[width.layers], *shape[place + 1 :]))
    nodes = tuple(
        replace(node, attrs={**node.attrs, "groups": tensors[node.output].shape[1]})
        if _is_depthwise(node, graph.tensors)
        else node
        for node in graph.nodes
    )
    return Graph(nodes, tensors, graph.inputs, graph.outputs)


def _axes(name: str, tensors: Tensors) -> list[Axis]:
    return [(name, place) for place in range(len(tensors[name].shape))]


def _is_depthwise(node: Node, tensors: Tensors) -> bool:
    if node.op != "Conv":
        return False
    return bool(1 < node.attrs["groups"] == tensors[node.inputs[0]].shape[1] == tensors[node.output].shape[1])


def _ties(node: Node, tensors: Tensors) -> Iterator[list[Axis]]:
    """Each list is of axes that may change together. The node fixes all its others."""
    if not node.inputs:
        return
    source, out = node.inputs[0], node.output
    before, after = tensors[source].shape, tensors[out].shape
    if node.op in ops.CONVOLUTIONS:
        yield from _convolution_ties(node, tensors)
    elif node.op in ops.PRODUCTS:
        yield from _product_ties(node, tensors)
    elif node.op == "BatchNormalization":
        yield [(source, 1), (out, 1), *((name, 0) for name in node.inputs[1:])]
    elif node.op in ops.POINTWISE | ops.NORMALISATIONS | {"Expand"}:
        yield from _broadcast_ties(node.inputs, out, tensors)
    elif node.op in ops.POOLS:
        yield [(name, 1) for name in (*node.inputs, *node.outputs)]
    elif node.op == "Transpose":
        yield from ([(source, old), (out, new)] for new, old in enumerate(node.attrs["perm"]))
    elif node.op == "Reshape":
        places = {(prod(after[:place]), size): place for place, size in enumerate(after) if size > 1}
        for old, size in enumerate(before):
            if (new := places.get((prod(before[:old]), size))) is not None:
                yield [(source, old), (out, new)]
    elif node.op in ops.REDUCTIONS:
        kept = [place for place in range(len(before)) if place not in node.attrs["axes"]]
        for new, old in enumerate(kept):
            yield [(source, old), (out, old if len(after) == len(before) else new)]
        yield from ([(source, place)] for place in node.attrs["axes"])
    elif node.op == "Gather" and node.attrs.get("axis") == 0 and len(before) == 2:  # an embedding
        yield [(source, 1), (out, len(after) - 1)]
    elif node.op in ("Concat", "Pad", "Resize", "Slice"):
        parts = node.inputs if node.op == "Concat" else [source]
        for place, size in enumerate(after):
            if all(tensors[name].shape[place] == size for name in parts):
                yield [(name, place) for name in (*parts, out)]


def _broadcast_ties(inputs: tuple[str, ...], out: str, tensors: Tensors) -> Iterator[list[Axis]]:
    shape = tensors[out].shape
    for back in range(1, len(shape) + 1):
        alike = (name for name in (*inputs, out) if tensors[name].shape[-back:][:1] == shape[-back:][:1])
        yield [(name, len(tensors[name].shape) - back) for name in alike if len(tensors[name].shape) >= back]


def _convolution_ties(node: Node, tensors: Tensors) -> Iterator[list[Axis]]:
    source, weight, *bias = node.inputs
    filters = [(node.output, 1), *((name, 0) for name in bias)]
    if _is_depthwise(node, tensors):
        yield [(source, 1), (weight, 0), *filters]
    elif node.attrs["groups"] == 1:
        reads, writes = (1, 0) if node.op == "Conv" else (0, 1)
        yield [(source, 1), (weight, reads)]
        yield [(weight, writes), *filters]


def _product_ties(node: Node, tensors: Tensors) -> Iterator[list[Axis]]:
    left, right, *bias = node.inputs
    left_rank, right_rank, out_rank = (len(tensors[name].shape) for name in (left, right, node.output))
    if min(left_rank, right_rank) < 2:
        return
    summed, kept = right_rank - 2, right_rank - 1
    if node.attrs.get("transB"):
        summed, kept = kept, summed
    yield [(left, left_rank - (2 if node.attrs.get("transA") else 1)), (right, summed)]
    columns = tensors[node.output].shape[-1:]
    biases = [(name, len(tensors[name].shape) - 1) for name in bias if tensors[name].shape[-1:] == columns]
    yield [(right, kept), (node.output, out_rank - 1), *biases]
