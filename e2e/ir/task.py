"""A task: the nodes that run as one kernel."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

from cdmpp.e2e.ir.graph import Graph, Node, Operator, Tensor

Kind = Literal[
    "conv", "matmul", "attention", "rows", "pool", "pointwise", "routine", "view", "opaque", "experts", "collective"
]
# Whether images are in blocks of channels, or are moved into or out of them. Empty where the runtime has no blocks.
BlockLayout = Literal["", "plain", "blocked", "to-blocks", "from-blocks"]
Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False)
class Task:
    kind: Kind  # a view launches no kernel, and an opaque task cannot be lowered
    nodes: tuple[Node, ...]  # in topological order
    inputs: tuple[str, ...]  # weights included
    outputs: tuple[str, ...]
    tensors: Mapping[str, Tensor]
    layout: BlockLayout = ""

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple(op for _, op in dict.fromkeys((x.source_name or x.name, x.source_op) for x in self.nodes))

    @property
    def node_names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(node.name for node in self.nodes))

    @property
    def operator(self) -> Operator:
        """Under PyTorch, the call that it is."""
        return self.nodes[0].operator

    @property
    def graph(self) -> Graph:
        return Graph(self.nodes, self.tensors, self.inputs, self.outputs)

    def having(self, operators: frozenset[str]) -> list[Node]:
        return [node for node in self.nodes if node.op in operators]

    @functools.cached_property
    def key(self) -> str:
        """Equal for tasks with the same operators, wiring, shapes, dtypes and attributes, whatever their names.

        Stores hold these keys, so the text that is hashed must never change.
        """
        names = [*self.inputs, *(name for node in self.nodes for name in node.outputs)]
        number = {name: i for i, name in enumerate(names)}
        tensors = ", ".join(_key_text(self.tensors[name]) for name in names)
        nodes = [(node.op, [number[name] for name in node.inputs], sorted(node.attrs.items())) for node in self.nodes]
        outputs = [number[name] for name in self.outputs]
        layout = f", '{self.layout}'" if self.layout else ""
        return hashlib.sha256(f"([{tensors}], {nodes}, {outputs}{layout})".encode()).hexdigest()[:24]


def _key_text(tensor: Tensor) -> str:
    return (
        f"Tensor(shape={tensor.shape}, dtype='{tensor.dtype}', constant={tensor.constant},"
        f" packed='{tensor.packed}', packed_bits={tensor.packed_bits})"
    )


def per_task(function: Callable[[Task, *Arguments], Answer]) -> Callable[[Task, *Arguments], Answer]:
    """Keep the answers for as long as their task lives, so that a further device repeats none of the work."""
    answers = WeakKeyDictionary[Task, dict[tuple[*Arguments], Answer]]()

    @functools.wraps(function)
    def remembering(task: Task, *arguments: *Arguments) -> Answer:
        if (known := answers.get(task)) is None:
            known = answers[task] = {}
        if arguments not in known:
            known[arguments] = function(task, *arguments)
        return known[arguments]

    return remembering
