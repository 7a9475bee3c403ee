"""The two moves that fusion rules are made of, `grow` and `absorb`, and the task graph that results.

Both keep a group to a single output. No path can then leave a group and come back, so the task graph stays acyclic.
"""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph, Node, reorders
from cdmpp.e2e.ir.task import BlockLayout, Kind, Task

Accept = Callable[[Node], bool]
# Far more than any real epilogue. Without a limit, many starts could each walk one long chain in vain.
_MOST_GROWN = 128


@dataclass(eq=False)
class Group:
    kind: Kind
    nodes: list[Node]
    layout: BlockLayout = ""


class Partition:
    def __init__(self, graph: Graph, block: int = 0) -> None:
        self.graph = graph
        self.block = block  # how many channels the runtime keeps together, or 0
        self.owner: dict[Node, Group] = {}
        self._outputs = set(graph.outputs)
        self._nodes = _by_depth(graph)
        self._operators = {node.op for node in graph.nodes}
        self._rank = {node: rank for rank, node in enumerate(self._nodes)}
        for node in self.free(ops.COLLECTIVES):  # No runtime fuses anything with these.
            self.claim("collective", [node])

    def rank(self, node: Node) -> int:
        """Its place in a topological order."""
        return self._rank[node]

    def size(self, node: Node) -> int:
        return self.graph.tensors[node.outputs[0]].size

    def is_view(self, node: Node) -> bool:
        """The output is the input under other strides, so a reader needs no copy."""
        if node.op == "Slice":
            return all(step == 1 for step in node.attrs["steps"])
        if node.op == "Transpose":
            return not reorders(node, self.graph.tensors)
        if node.op == "Dequantize":
            return bool(self.graph.tensors[node.output].packed)
        return node.op in ("Reshape", "Expand")

    def free(self, operators: Iterable[str], *, deepest_first: bool = False) -> Iterable[Node]:
        """The nodes with these operators that are in no group when their turn comes."""
        if not (wanted := self._operators.intersection(operators)):
            return ()
        nodes = reversed(self._nodes) if deepest_first else self._nodes
        return (node for node in nodes if node.op in wanted and node not in self.owner)

    def claim(self, kind: Kind, nodes: list[Node], layout: BlockLayout = "") -> None:
        group = Group(kind, sorted(nodes, key=self._rank.__getitem__), layout)
        for node in nodes:
            self.owner[node] = group

    def only_reader(self, node: Node) -> Node | None:
        readers = self.graph.consumers[node.output]
        alone = len(readers) == 1 and node.output not in self._outputs and readers[0] not in self.owner
        return readers[0] if alone else None

    def grow(self, start: Node, accept: Accept) -> list[Node]:
        """`start`, and as many accepted nodes after it as leave a single output. The last node writes it."""
        nodes, whole = [start], 1
        waiting: list[int] = []
        seen: set[Node] = set()
        while (output := nodes[-1].outputs[0]) not in self._outputs and len(nodes) < _MOST_GROWN:
            if len(readers := self.graph.consumers[output]) == 1 and not waiting:
                node = readers[0]
            else:
                for reader in readers:
                    if reader not in seen:
                        seen.add(reader)
                        heapq.heappush(waiting, self._rank[reader])
                node = self._nodes[heapq.heappop(waiting)]
            if node in self.owner or not accept(node):
                break
            nodes.append(node)
            if not waiting:
                whole = len(nodes)
        return nodes[:whole]

    def absorb(self, nodes: list[Node], accept: Accept) -> list[Node]:
        """`nodes`, and the accepted nodes before them that nothing else reads."""
        members, pending, producer = set(nodes), list(nodes), self.graph.producer
        while pending:
            for name in pending.pop().inputs:
                if name not in producer or (source := producer[name]) in members:
                    continue
                if source in self.owner or name in self._outputs:
                    continue
                if members.issuperset(self.graph.consumers[name]) and accept(source):
                    members.add(source)
                    pending.append(source)
        return list(members)

    def groups(self) -> list[Group]:
        return list(filter(None, dict.fromkeys(map(self.owner.get, self._nodes))))

    def inputs(self, group: Group) -> tuple[str, ...]:
        written = {name for node in group.nodes for name in node.outputs}
        return tuple({name: None for node in group.nodes for name in node.inputs if name not in written})

    def task_graph(self) -> Dag[Task]:
        """Tasks as nodes, in topological order, with an edge wherever one reads another's output."""
        tasks = {group: self._task(group) for group in self.groups()}
        flow: Dag[Task] = Dag()
        producer, owner, rank = self.graph.producer, self.owner, self._rank
        for task in tasks.values():
            flow.add(task)
        for task in tasks.values():
            flow.add(task, [tasks[owner[producer[name]]] for name in task.inputs if name in producer])
        return flow.sorted(key=lambda task: rank[task.nodes[-1]])

    def _task(self, group: Group) -> Task:
        owner, consumers, outputs = self.owner, self.graph.consumers, []
        for node in group.nodes:
            for name in node.outputs:
                if name in self._outputs:
                    outputs.append(name)
                    continue
                for reader in consumers[name]:
                    if owner[reader] is not group:
                        outputs.append(name)
                        break
        return Task(
            group.kind, tuple(group.nodes), self.inputs(group), tuple(outputs), self.graph.tensors, group.layout
        )


def _by_depth(graph: Graph) -> list[Node]:
    """And then by what a node does, so that the order in the file decides as little as it can."""
    levels: list[list[Node]] = []
    depths: dict[str, int] = {}
    for node in graph.nodes:
        depth = 0
        for name in node.inputs:
            if name in depths and depths[name] > depth:
                depth = depths[name]
        for name in node.outputs:
            depths[name] = depth + 1
        if depth < len(levels):
            levels[depth].append(node)
        else:
            levels.append([node])
    for level in levels:
        if len(level) > 1:
            level.sort(key=lambda n: (n.op, [graph.tensors[x].shape for x in (*n.inputs, *n.outputs)]))
    return [node for level in levels for node in level]


def pads_with_zeros(node: Node) -> bool:
    return node.op == "Pad" and node.attrs["mode"] == "constant" and not node.attrs["value"]


def within_rows(part: Partition, size: int, cols: int) -> Accept:
    """Accepts the nodes that one kernel can run on a tensor of `size` elements, in rows of `cols`."""

    def accept(node: Node) -> bool:
        if node.op in ops.ROWWISE:
            source = part.graph.tensors[node.inputs[0]]
            return source.size == size and source.extent(node.attrs["axes"]) == cols
        light = node.op in ops.POINTWISE or node.op in ("Reshape", "Transpose")
        return light and size in (part.size(node), part.size(node) * cols)

    return accept
