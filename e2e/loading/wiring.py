"""The wiring of an ONNX model: how many nodes it has, which are live, and in what order they are read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx

from cdmpp.e2e.ir import limits
from cdmpp.e2e.operators.loop_bounds import keeps_going
from cdmpp.errors import ModelError

Body = onnx.GraphProto | onnx.FunctionProto


class WrittenNode:
    """A node's fields, read once. protobuf makes new objects at each access, and a slice is its quickest way to."""

    __slots__ = ("attributes", "domain", "inputs", "op_type", "outputs", "proto", "subgraphs")

    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto, self.domain, self.op_type = proto, proto.domain and domain_of(proto.domain), proto.op_type
        self.inputs, self.outputs, self.attributes = proto.input[:], proto.output[:], proto.attribute[:]
        self.subgraphs: tuple[onnx.GraphProto, ...] = ()
        for attribute in self.attributes:
            if attribute.HasField("g"):
                self.subgraphs += (attribute.g,)

    @property
    def function(self) -> tuple[str, str, str]:
        """The key of the function that it calls, if the model has one."""
        return self.domain, self.op_type, self.proto.overload


def _nodes_of(body: Body) -> list[WrittenNode]:
    limits.check_nodes(len(body.node))
    return list(map(WrittenNode, body.node[:]))


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


class LiveBody(NamedTuple):
    """The part of a graph or function that its outputs need."""

    nodes: list[onnx.NodeProto]  # in order
    needed: Mapping[str, None]
    stated: Mapping[str, onnx.TypeProto]
    outputs: list[str]
    repeats: Mapping[int, int]  # for each call of a function, by its index: the calls like it from there on


class Wiring:
    """What holds for a model at any sizes. A model past the limits is refused before it is walked."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.graph = model.graph
        self.functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[tuple[str, str, str], int] = {}
        self._live: dict[int, tuple[Body, LiveBody, list[WrittenNode]]] = {}
        self._nodes = _nodes_of(self.graph)
        limits.check_nodes(self._inlined_size(self._nodes, 0))

    def live(self, body: Body) -> LiveBody:
        if id(body) not in self._live:  # The entry keeps the body alive, and with it its id.
            if isinstance(body, onnx.GraphProto):
                typed, outputs = [*body.value_info, *body.output], [info.name for info in body.output]
            else:
                typed, outputs = list(body.value_info), list(body.output)
            typed.sort(key=lambda info: info.type.tensor_type.HasField("shape"))
            stated = {info.name: info.type for info in typed}
            nodes, needed = _live_in_order(self._nodes if body is self.graph else _nodes_of(body), outputs)
            live = LiveBody([node.proto for node in nodes], needed, stated, outputs, self._repeats(body, nodes))
            self._live[id(body)] = body, live, nodes
        return self._live[id(body)][1]

    def written(self, body: Body) -> list[WrittenNode]:
        """The live nodes, with their fields read."""
        self.live(body)
        return self._live[id(body)][2]

    def _repeats(self, body: Body, nodes: Sequence[WrittenNode]) -> dict[int, int]:
        """Calls with other attributes or constants are not alike: those may set a trip count, or choose a branch."""
        if not self.functions:
            return {}
        constants = {name for node in nodes if node.op_type == "Constant" for name in node.outputs}
        if isinstance(body, onnx.GraphProto):
            constants |= {tensor.name for tensor in body.initializer}
        repeats, seen = {}, Counter[object]()
        for index, node in reversed(list(enumerate(nodes))):
            if (key := node.function) in self.functions:
                attributes = tuple(attribute.SerializeToString() for attribute in node.attributes)
                call = key, attributes, tuple(name for name in node.inputs if name in constants)
                seen[call] += 1
                repeats[index] = seen[call]
        return repeats

    def _inlined_size(self, nodes: Sequence[WrittenNode], depth: int) -> int:
        """Counted ahead, because functions that each call the next twice would take long to reach the limit."""
        limits.check_nesting(depth)
        total = len(nodes)
        for node in nodes:
            if node.op_type == "Loop" and depth:
                total += _certain_trips(node, nodes)
            for graph in node.subgraphs:
                total += self._inlined_size(_nodes_of(graph), depth + 1)
            if self.functions and (key := node.function) in self.functions:
                if key not in self._sizes:
                    self._sizes[key] = self._inlined_size(_nodes_of(self.functions[key]), depth + 1)
                total += self._sizes[key]
        return total


def _certain_trips(loop: WrittenNode, beside: Sequence[WrittenNode]) -> int:
    """The loop's constant trip count if it starts and its body never ends it early, and else 0."""

    def constant(name: str) -> list[int]:
        sources = (node for node in beside if node.op_type == "Constant" and name in node.outputs)
        values = (x.t for node in sources for x in node.attributes if x.HasField("t") and not x.t.dims)
        return [int(onnx.numpy_helper.to_array(x)) for x in values if x.data_type in (x.INT64, x.BOOL)]

    if len(loop.inputs) < 2 or len(bodies := loop.subgraphs) != 1 or len(bodies[0].input) < 2 or not bodies[0].output:
        return 0
    if not keeps_going(bodies[0]) or (loop.inputs[1] and constant(loop.inputs[1]) != [1]):
        return 0
    return max([0, *constant(loop.inputs[0])])


def _reads(node: WrittenNode) -> Iterator[str]:
    """The node's inputs, and the outer tensors that its subgraphs use."""
    yield from filter(None, node.inputs)
    for graph in node.subgraphs:
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own |= {tensor.values.name for tensor in graph.sparse_initializer}
        nodes, needed = _live_in_order(_nodes_of(graph), [info.name for info in graph.output])
        own |= {name for inner in nodes for name in inner.outputs}
        yield from (name for name in needed if name not in own)


def _live_in_order(nodes: Sequence[WrittenNode], outputs: Sequence[str]) -> tuple[list[WrittenNode], dict[str, None]]:
    """The nodes that the outputs need, and the tensors that are read.

    The search is depth first from the outputs, so neither names nor the file's order decide anything.
    """
    producer = {name: i for i, node in enumerate(nodes) for name in node.outputs}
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
            node = nodes[source]
            stack.append((source, _reads(node) if node.subgraphs else filter(None, node.inputs)))
            break
        else:
            stack.pop()
            finished[index] = True
            ordered.append(index)
    return [nodes[index] for index in ordered[:-1]], needed
