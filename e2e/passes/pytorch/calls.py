"""A graph as PyTorch's calls in turn. The nodes of one call stand together, and share their `Operator`."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator, Tensor
from cdmpp.e2e.ir.task import Kind

VIEW = "view"  # the name of every operator that only changes strides
COPY = "clone"
ATTENTION = "scaled_dot_product_attention"

_KINDS: tuple[tuple[frozenset[str], Kind], ...] = (
    (ops.CONVOLUTIONS, "conv"),
    (ops.PRODUCTS, "matmul"),
    (ops.POOLS, "pool"),
    (ops.ROUTINES, "routine"),
    (frozenset({ops.OPAQUE}), "opaque"),
    (ops.ROWWISE, "rows"),
    (ops.COLLECTIVES, "collective"),
)


class Call(NamedTuple):
    """One kernel, or a view."""

    nodes: tuple[Node, ...]

    @property
    def operator(self) -> Operator:
        return self.nodes[0].operator

    @property
    def inputs(self) -> tuple[str, ...]:
        written = {name for node in self.nodes for name in node.outputs}
        return tuple(dict.fromkeys(name for node in self.nodes for name in node.inputs if name not in written))

    @property
    def output(self) -> str:
        return self.nodes[-1].output

    @property
    def main(self) -> Node:
        """The node that decides what kind of kernel it is."""
        anchors = (node for operators, _ in _KINDS for node in self.nodes if node.op in operators)
        return self.nodes[0] if len(self.nodes) == 1 else next(anchors, self.nodes[-1])

    @property
    def kind(self) -> Kind:
        if self.operator.name in (VIEW, ATTENTION):
            return "view" if self.operator.name == VIEW else "attention"
        if (main := self.main).op == ops.STATED:
            stated: Kind = main.attrs["kind"]
            return stated
        return next((kind for operators, kind in _KINDS if main.op in operators), "pointwise")

    def reading(self, old: str, new: str) -> "Call":
        return Call(tuple(replace(x, inputs=tuple(new if y == old else y for y in x.inputs)) for x in self.nodes))

    def marked(self, **attrs: Any) -> "Call":
        main = self.main
        return Call(
            tuple(replace(node, attrs={**node.attrs, **attrs}) if node is main else node for node in self.nodes)
        )


def calls_of(graph: Graph) -> Iterator[Call]:
    return (Call(tuple(nodes)) for _, nodes in itertools.groupby(graph.nodes, lambda node: node.operator))


def is_float(tensor: Tensor) -> bool:
    return "float" in tensor.dtype


class Writer:
    """A graph that is written anew, call by call."""

    def __init__(self, graph: Graph) -> None:
        self.tensors, self.nodes, self._graph = dict(graph.tensors), list[Node](), graph

    def keep(self, call: Call) -> None:
        self.nodes += call.nodes

    def tensor(self, hint: str, shape: Sequence[int], dtype: str, **fields: Any) -> str:
        name = f"{hint.partition(' #')[0]} #{len(self.tensors)}"
        self.tensors[name] = Tensor(tuple(shape), dtype, **fields)
        return name

    def node(self, layer: str, operator: Operator, op: str, inputs: Iterable[str], like: Tensor, **attrs: Any) -> str:
        """A node of the model's layer of that name. Its output has the shape and the dtype of `like`."""
        output = self.tensor(layer, like.shape, like.dtype)
        self.nodes.append(Node(layer, op, tuple(inputs), (output,), attrs, operator.name, operator))
        return output

    def held(self, layer: str, name: str, phase: str | None) -> str:
        """An output for the graph, which keeps a tensor in memory from when it is written until the end."""
        return self.node(layer, Operator(VIEW, phase), "Reshape", [name], self.tensors[name])

    def graph(self, further_outputs: Iterable[str] = ()) -> Graph:
        return Graph(tuple(self.nodes), self.tensors, self._graph.inputs, (*self._graph.outputs, *further_outputs))
