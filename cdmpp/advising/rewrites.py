"""Changes to a model's attention, inputs and outputs, made on its graph as its author would make them in the code."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Operator
from cdmpp.e2e.passes.pytorch.calls import ATTENTION
from cdmpp.e2e.passes.pytorch.operators import fusable_attentions

_OF_MATMUL = ("expand", "clone", "view", "_unsafe_view")  # the calls with which PyTorch's matmul flattens the heads


def attention_weights(graph: Graph) -> list[str]:
    """The outputs that are a softmax which a product goes on to read. No fused kernel writes those."""

    def is_softmax(name: str) -> bool:
        node = graph.producer.get(name)
        return bool(node and (node.op == "Softmax" or (node.op in ("Cast", "Reshape") and is_softmax(node.inputs[0]))))

    def is_multiplied(name: str) -> bool:
        readers = graph.consumers.get(name, ())
        return any(x.op in ops.PRODUCTS or (x.op in ("Cast", "Reshape") and is_multiplied(x.output)) for x in readers)

    def softmax_of(name: str) -> str:
        node = graph.producer[name]
        return name if node.op == "Softmax" else softmax_of(node.inputs[0])

    found = [name for name in graph.outputs if is_softmax(name) and is_multiplied(softmax_of(name))]
    return found if len(found) < len(graph.outputs) else []


def without_attention_weights(graph: Graph) -> Graph:
    dropped = attention_weights(graph)
    return replace(graph, outputs=tuple(name for name in graph.outputs if name not in dropped)).pruned()


def written_attentions(graph: Graph) -> Iterator[list[Node]]:
    """The nodes of each attention that a module spells out in PyTorch's operators."""
    for core in fusable_attentions(graph):
        if core[0].operator.name in ("", ATTENTION):
            continue
        nodes = list(core)
        for node in nodes:  # The list grows as it is read.
            sources = (graph.producer.get(name) for name in node.inputs)
            nodes += [
                x for x in sources if x and x not in nodes and _flattens(x) and len(graph.consumers[x.output]) == 1
            ]
        readers = graph.consumers.get(core[-1].output, [])
        yield nodes + [x for x in readers if len(readers) == 1 and _flattens(x)]


def _flattens(node: Node) -> bool:
    return node.op == "Reshape" and node.operator.name in _OF_MATMUL


def with_fused_attention(graph: Graph) -> Graph:
    """As if the module called scaled_dot_product_attention, whose result has its heads ready to merge."""
    calls: dict[Node, Operator] = {}
    tensors = dict(graph.tensors)
    for nodes in written_attentions(graph):
        calls |= dict.fromkeys(nodes, Operator(ATTENTION))
        for flat, unflattened in _flattened(graph, nodes):
            tensors[flat] = replace(tensors[flat], shape=graph.tensors[unflattened].shape)
        last = max(nodes, key=graph.nodes.index)
        for turn in (x for x in graph.consumers.get(last.output, ()) if x.op == "Transpose"):
            calls |= {x: Operator("view") for x in graph.consumers.get(turn.output, ()) if _flattens(x)}
    renamed = tuple(replace(node, operator=calls[node]) if node in calls else node for node in graph.nodes)
    return Graph(renamed, tensors, graph.inputs, graph.outputs)


def _flattened(graph: Graph, nodes: Sequence[Node]) -> Iterator[tuple[str, str]]:
    """Each operand and result of the products, with the tensor that still has its batch apart from its heads."""
    for product in (node for node in nodes if node.op in ops.PRODUCTS):
        sources = [graph.producer.get(name) for name in product.inputs]
        reader = next(iter(graph.consumers.get(product.output, ())), None)
        views = [x for x in (*sources, reader) if x and x in nodes and _flattens(x)]
        if len(views) == len(sources) + 1:
            yield from ((view.output, view.inputs[0]) for view in views[:-1])
            yield product.output, views[-1].output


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
