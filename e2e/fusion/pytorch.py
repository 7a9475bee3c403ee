"""PyTorch's kernels, in the order that the host issues them: one for each call, or as Inductor fuses them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph, Node, Operator
from cdmpp.e2e.ir.task import Kind, Task
from cdmpp.e2e.passes.pytorch.calls import Call, calls_of

GENERATED = "triton"  # the operator of a kernel that Inductor writes

_MOST_FUSED = 64  # nodes in a kernel, as in Inductor's own configuration
_Kernel = tuple[Kind, Sequence[Node]]


def eager_tasks(graph: Graph) -> Dag[Task]:
    return _task_graph(graph, ((call.kind, call.nodes) for call in calls_of(graph)))


def inductor_tasks(graph: Graph) -> Dag[Task]:
    fuser = _Fuser(graph)
    for call in calls_of(graph):
        if not call.main.attrs.get("was_folded"):  # Inductor computes positions and masks where it reads them.
            fuser.add(call)
    fuser.close_all()
    return _task_graph(graph, fuser.kernels)


@dataclass(eq=False)
class _Group:
    """Calls that later ones may still join."""

    calls: list[tuple[int, Call]] = field(default_factory=list)  # each with its place in the graph
    kind: Kind = "view"
    rows: tuple[int, int] | None = None  # the elements that it reduces, and how many become one


class _Fuser:
    """Libraries run convolutions, products and attention. All else fuses, until such a kernel reads the result."""

    def __init__(self, graph: Graph) -> None:
        self.kernels: list[_Kernel] = []
        self._tensors, self._count = graph.tensors, 0
        self._open: dict[str, _Group] = {}  # by the tensors that they write
        self._phase: str | None = None

    def add(self, call: Call) -> None:
        if call.operator.phase != self._phase:
            self.close_all()
            self._phase = call.operator.phase
        kind, main = call.kind, call.main
        sources = list(dict.fromkeys(self._open[name] for name in call.inputs if name in self._open))
        if kind not in ("view", "pointwise", "rows", "pool") or main.op == ops.STATED:
            for source in sources:
                self._close(source)
            self.kernels.append((kind, call.nodes))
            return
        self._count += 1
        operand = self._tensors[main.inputs[0]]
        rows = (operand.size, operand.extent(main.attrs["axes"])) if kind == "rows" else None
        group = _Group([(self._count, call)], kind, rows)
        for other in sources:
            if _can_merge(other, group):
                group.calls += other.calls
                group.kind, group.rows = max(group.kind, other.kind, key=_WEIGHT.index), group.rows or other.rows
            else:
                self._close(other)
        self._open |= {name: group for _, member in group.calls for node in member.nodes for name in node.outputs}
        # A reduction across the batch or an image is split among blocks, so no reader can run in the same kernel.
        if main.op in ops.REDUCTIONS and call.nodes[-1] is main and main.attrs["axes"] != (len(operand.shape) - 1,):
            self._close(group)

    def close_all(self) -> None:
        for group in dict.fromkeys(self._open.values()):
            self._close(group)

    def _close(self, group: _Group) -> None:
        calls = [call for _, call in sorted(group.calls, key=lambda pair: pair[0])]
        read: set[str] = set()
        inside, views = list[Call](), list[Call]()
        for call in reversed(calls):
            for node in call.nodes:
                for name in node.outputs:
                    del self._open[name]
            if call.kind == "view" and call.output not in read:
                views.append(call)
            else:
                inside.append(call)
                read.update(call.inputs)
        if inside:
            operator = Operator(GENERATED, inside[0].operator.phase)
            nodes = [replace(node, operator=operator) for call in reversed(inside) for node in call.nodes]
            self.kernels.append((group.kind, nodes))
        self.kernels += [("view", call.nodes) for call in reversed(views)]


_WEIGHT: tuple[Kind, ...] = ("view", "pointwise", "rows", "pool")  # A group is of the last kind that it holds.


def _can_merge(source: _Group, reader: _Group) -> bool:
    if source.kind == "view":
        return len(source.calls) < _MOST_FUSED
    if sum(len(call.nodes) for _, call in (*source.calls, *reader.calls)) > _MOST_FUSED:
        return False
    if reader.kind == "pool" or (source.kind, reader.kind) == ("pool", "rows"):  # A window reads elements many times.
        return False
    return source.rows is None or reader.rows in (None, source.rows)


def _task_graph(graph: Graph, kernels: Iterable[_Kernel]) -> Dag[Task]:
    flow: Dag[Task] = Dag()
    writers: dict[str, Task] = {}
    for task in _tasks(graph, list(kernels)):
        flow.add(task, [writers[name] for name in task.inputs if name in writers])
        writers |= dict.fromkeys(task.outputs, task)
    return flow


def _tasks(graph: Graph, kernels: list[_Kernel]) -> Iterator[Task]:
    """A kernel or view whose result nothing reads is left out."""
    needed, tasks = set(graph.outputs), []
    for kind, nodes in reversed(kernels):
        if outputs := tuple(name for node in nodes for name in node.outputs if name in needed):
            tasks.append(Task(kind, tuple(nodes), Call(tuple(nodes)).inputs, outputs, graph.tensors))
            needed.update(tasks[-1].inputs)
    return reversed(tasks)
