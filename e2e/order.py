"""The wiring of an ONNX model: how many nodes it has, which are live, and in what order they are read."""

from collections.abc import Iterator, Sequence

import onnx

from cdmpp.e2e import limits
from cdmpp.errors import ModelError


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def local_functions(model: onnx.ModelProto) -> dict[tuple[str, str, str], onnx.FunctionProto]:
    return {(domain_of(function.domain), function.name, function.overload): function for function in model.functions}


def check_extent(model: onnx.ModelProto) -> None:
    """Counted ahead, because functions that each call the next twice would take long to reach the limit."""
    functions, sizes = local_functions(model), {}

    def size(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        limits.check_nesting(depth)
        limits.check_nodes(total := len(nodes))
        for node in nodes:
            total += sum(size(graph.node, depth + 1) for graph in subgraphs(node))
            if functions and (key := (domain_of(node.domain), node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = size(functions[key].node, depth + 1)
                total += sizes[key]
        return total

    limits.check_nodes(size(model.graph.node, 0))


def reads(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and the outer tensors that its subgraphs use."""
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {tensor.values.name for tensor in graph.sparse_initializer}
        nodes, needed = live_in_order(graph.node, [info.name for info in graph.output])
        own |= {name for inner in nodes for name in inner.output}
        yield from (name for name in needed if name not in own)


def live_in_order(
    nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]
) -> tuple[list[onnx.NodeProto], dict[str, None]]:
    """The nodes that the outputs need, and the tensors that are read.

    The search is depth first from the outputs, so neither names nor the file's order decide anything.
    """
    producer = {name: i for i, node in enumerate(nodes) for name in node.output}
    ordered, needed = [], dict[str, None]()
    finished: dict[int, bool] = {}
    stack: list[tuple[int, Iterator[str]]] = [(-1, filter(None, outputs))]
    while stack:
        index, names = stack[-1]
        for name in names:
            needed[name] = None
            if (source := producer.get(name)) is None or finished.get(source):
                continue
            if source in finished:
                raise ModelError("The model is damaged: its nodes form a cycle.")
            finished[source] = False
            stack.append((source, reads(nodes[source])))
            break
        else:
            stack.pop()
            finished[index] = True
            ordered.append(index)
    return [nodes[index] for index in ordered[:-1]], needed
