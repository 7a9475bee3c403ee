"""A task: the nodes that run as one kernel."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

from cdmpp.e2e.ir.graph import Graph, Node, Operator, Tensor
from cdmpp.e2e.ir.records import Memo, cached, record

Kind = Literal[
    "conv", "matmul", "attention", "rows", "pool", "pointwise", "routine", "view", "opaque", "experts", "collective"
]
# Whether images are in blocks of channels, or are moved into or out of them. Empty where the runtime has no blocks.
BlockLayout = Literal["", "plain", "blocked", "to-blocks", "from-blocks"]
Arguments = TypeVarTuple("Arguments")
Answer = TypeVar("Answer")

_MOST_SHARED_OPERANDS = 512  # of a task whose structure is kept


@record
class Task:
    kind: Kind  # a view launches no kernel, and an opaque task cannot be lowered
    nodes: tuple[Node, ...]  # in topological order
    inputs: tuple[str, ...]  # weights included
    outputs: tuple[str, ...]
    tensors: Mapping[str, Tensor]
    layout: BlockLayout = ""

    @property
    def ops(self) -> tuple[str, ...]:
        return tuple({(x.source_name or x.name, x.source_op): x.source_op for x in self.nodes}.values())

    @cached
    def node_names(self) -> tuple[str, ...]:
        return tuple({node.name: None for node in self.nodes})

    @property
    def operator(self) -> Operator:
        """Under PyTorch, the call that it is."""
        return self.nodes[0].operator

    @property
    def graph(self) -> Graph:
        return Graph(self.nodes, self.tensors, self.inputs, self.outputs)

    def having(self, operators: frozenset[str]) -> list[Node]:
        return [node for node in self.nodes if node.op in operators]

    @cached
    def structure(self) -> "Structure":
        names = [*self.inputs, *self.outputs]
        parts: list[object] = [self.kind, self.layout, len(self.inputs), len(self.outputs)]
        for node in self.nodes:
            names += node.inputs
            names += node.outputs
            parts += node.op, len(node.inputs), len(node.outputs), tuple(node.attrs.items())
        if len(names) > _MOST_SHARED_OPERANDS:
            return Structure()
        number, tensors = {name: i for i, name in enumerate(names)}, self.tensors
        key = *parts, *map(number.__getitem__, names), *[tensors[name].form for name in number]
        try:
            return _STRUCTURES.get(key) or _STRUCTURES.keep(key, Structure())
        except TypeError:  # An attribute is a list.
            return Structure()

    @cached
    def key(self) -> str:
        """Equal for tasks with the same operators, wiring, shapes, dtypes and attributes, whatever their names.

        Stores hold these keys, so the text that is hashed must never change.
        """
        names = [*self.inputs, *(name for node in self.nodes for name in node.outputs)]
        number = {name: i for i, name in enumerate(names)}
        tensors = ", ".join(self.tensors[name].form for name in names)
        nodes = [(node.op, [number[name] for name in node.inputs], sorted(node.attrs.items())) for node in self.nodes]
        outputs = [number[name] for name in self.outputs]
        layout = f", '{self.layout}'" if self.layout else ""
        return hashlib.sha256(f"([{tensors}], {nodes}, {outputs}{layout})".encode()).hexdigest()[:24]


class Structure:
    """What tasks share that differ only in their names, in any models, and the answers that follow from it."""

    def __init__(self) -> None:
        self.answers: dict[object, Any] = {}

    def __reduce__(self) -> tuple[type["Structure"], tuple[()]]:
        """A task goes to a worker process without the answers."""
        return Structure, ()


_STRUCTURES = Memo[object, Structure](2048)


def per_structure(function: Callable[[Task, *Arguments], Answer]) -> Callable[[Task, *Arguments], Answer]:
    """For a function that reads no name, origin or `storage`, and whose answer holds none."""

    @functools.wraps(function)
    def remembering(task: Task, *arguments: *Arguments) -> Answer:
        answers: dict[object, Answer] = task.structure.answers
        key = (function, arguments) if arguments else function
        if key not in answers:
            answers[key] = function(task, *arguments)
        return answers[key]

    return remembering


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
