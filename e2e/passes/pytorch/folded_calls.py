"""Put back a module's calls that loading left out, such as those that make positions and masks."""

from dataclasses import dataclass

from cdmpp.e2e.ir.graph import Graph, Operator
from cdmpp.e2e.loading.constant_calls import FoldedCall
from cdmpp.e2e.passes.pytorch.calls import ATTENTION, Writer, calls_of


@dataclass(frozen=True)
class IssueFoldedCalls:
    """Each is taken to be the smallest of kernels, so that it costs little more than the host's time."""

    folded: tuple[FoldedCall, ...]

    def __call__(self, graph: Graph) -> Graph:
        ahead_of: dict[str | None, list[FoldedCall]] = {}
        for folded in self.folded:
            ahead_of.setdefault(folded.ahead_of, []).append(folded)
        writer, outputs = Writer(graph), []
        for call in calls_of(graph):
            outputs += [_issue(writer, x) for node in call.nodes for x in ahead_of.pop(node.source_name, ())]
            writer.keep(call)
        outputs += [_issue(writer, x) for rest in ahead_of.values() for x in rest]
        return writer.graph(outputs)


def _issue(writer: Writer, call: FoldedCall) -> str:
    number = writer.tensor(call.layer, (), "int64", constant=True)
    operator = Operator("attention" if call.aten == ATTENTION else call.aten)  # That name decides a kernel's kind.
    return writer.node(call.layer, operator, "Add", [number], writer.tensors[number], was_folded=True)
