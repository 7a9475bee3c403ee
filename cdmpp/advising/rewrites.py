"""Changes to a model's attention, inputs and outputs, made on its graph as its author would make them in the code."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator
from cdmpp.e2e.passes.pytorch.calls import ATTENTION
from cdmpp.e2e.passes.pytorch.operators import fusable_attentions

_PASSES_ON = ("Cast", "Reshape")
_HEADS_RANK = 4  # batch, heads, tokens and a head's width


def attention_weights(graph: Graph) -> list[str]:
    """The outputs that are a softmax, or its mean, which a product goes on to read. No fused kernel writes those."""

    def is_multiplied(name: str) -> bool:
        readers = graph.consumers.get(name, ())
        return any(x.op in ops.PRODUCTS or (x.op in _PASSES_ON and is_multiplied(x.output)) for x in readers)

    def is_weights(name: str) -> bool:
        node = graph.producer.get(name)
        while node and node.op in (*_PASSES_ON, "ReduceMean"):
            node = graph.producer.get(node.inputs[0])
        return bool(node and node.op == "Softmax" and is_multiplied(node.output))

    found = list(filter(is_weights, graph.outputs))
    return found if len(found) < len(graph.outputs) else []


def without_attention_weights(graph: Graph) -> Graph:
    dropped = attention_weights(graph)
    return replace(graph, outputs=tuple(name for name in graph.outputs if name not in dropped)).pruned()


def written_attentions(graph: Graph) -> list[list[Node]]:
    """The nodes of each attention that a module spells out in PyTorch's operators, from product to product."""
    return [core for core in fusable_attentions(graph) if core[0].operator.name not in ("", ATTENTION)]


def with_fused_attention(graph: Graph) -> Graph:
    """As if the module called scaled_dot_product_attention, which scales, splits and merges heads without a copy."""
    calls: dict[Node, Operator] = {}
    tensors = dict(graph.tensors)
    for core in written_attentions(graph):
        products = [node for node in core if node.op in ops.PRODUCTS]
        before = [node for product in products for name in product.inputs[:2] for node in _leading_to(graph, name)]
        calls |= dict.fromkeys([*before, *core], Operator(ATTENTION))
        calls |= {node: Operator(ATTENTION) for node in _following(graph, core[-1])}
        flattened = dict(pair for product in products for pair in _flattened(graph, product))
        if flattened.keys() == {name for product in products for name in (*product.inputs[:2], product.output)}:
            tensors |= {x: replace(tensors[x], shape=graph.tensors[whole].shape) for x, whole in flattened.items()}
    renamed = tuple(replace(node, operator=calls[node]) if node in calls else node for node in graph.nodes)
    return Graph(renamed, tensors, graph.inputs, graph.outputs)


def _leading_to(graph: Graph, name: str) -> Iterator[Node]:
    """The views, copies and scaling that only this operand goes through."""
    while (node := graph.producer.get(name)) and len(graph.consumers[name]) == 1 and name not in graph.outputs:
        scales = node.op in ("Mul", "Div") and graph.tensors[node.inputs[1]].size == 1
        if not scales and node.op not in ("Reshape", "Transpose"):
            return
        yield node
        name = node.inputs[0]


def _following(graph: Graph, node: Node) -> Iterator[Node]:
    """The views and copies that merge the heads."""
    while len(readers := graph.consumers.get(node.output, [])) == 1 and readers[0].op in ("Reshape", "Transpose"):
        yield (node := readers[0])


def _flattened(graph: Graph, product: Node) -> Iterator[tuple[str, str]]:
    """PyTorch's matmul joins the batch and the heads in both operands and the result. Each comes with its 4-D form."""
    for name in product.inputs[:2]:
        source = graph.producer.get(name)
        if source and source.op == "Reshape" and _has_heads(graph, source.inputs[0], name):
            yield name, source.inputs[0]
    for reader in graph.consumers.get(product.output, ()):
        if reader.op == "Reshape" and _has_heads(graph, reader.output, product.output):
            yield product.output, reader.output


def _has_heads(graph: Graph, whole: str, flat: str) -> bool:
    shape, flat_shape = graph.tensors[whole].shape, graph.tensors[flat].shape
    return len(shape) == _HEADS_RANK and shape[-2:] == flat_shape[-2:]


def with_narrow_ends(graph: Graph, dtypes: Mapping[str, str]) -> Graph:
    """These inputs and outputs cross to and from the host in other dtypes, and the device converts them."""
    tensors, before, after = dict(graph.tensors), [], []
    renamed = {name: f"{name} ({dtype})" for name, dtype in dtypes.items()}
    for name, narrow in renamed.items():
        tensors[narrow] = replace(tensors[name], dtype=dtypes[name])
        if name in graph.inputs:
            before.append(Node(narrow, "Cast", (narrow,), (name,), source_op="Cast"))
        else:
            after.append(Node(narrow, "Cast", (name,), (narrow,), source_op="Cast"))
    inputs, outputs = (tuple(renamed.get(name, name) for name in names) for names in (graph.inputs, graph.outputs))
    return Graph((*before, *graph.nodes, *after), tensors, inputs, outputs)
