"""The backward pass, as autograd runs it: the forward calls in reverse, each with the kernels of its gradient.

A kernel reads what its forward call saved, so that stays in memory until then.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Operator, Tensor
from cdmpp.e2e.passes.pytorch.calls import Call, calls_of, is_float
from cdmpp.e2e.passes.training.gradients import FORWARD, Tape, gradients_of
from cdmpp.e2e.passes.training.optimizers import step
from cdmpp.errors import ModelError

_NOT_DIFFERENTIABLE = ops.names("Ceil Floor Round Sign")
# These activations overwrite the input that their gradient reads, so autograd copies it first.
_COPY_THEIR_INPUT = ops.names("hardsigmoid_ hardswish_ hardtanh_ mish_ silu_")


@dataclass(frozen=True)
class TrainingStep:
    optimizer: str
    frozen: frozenset[str] | None = None  # the constants that are not trained, if the model says so

    def __call__(self, graph: Graph) -> Graph:
        tape, parameters = Tape(graph), trained_weights(graph, self.frozen)
        tape.wanted.update(parameters)
        phases: dict[Operator | None, Operator | None] = {None: None}
        calls = [_forward(tape, _in_phase(call, phases)) for call in calls_of(graph)]
        if not (results := [name for name in graph.outputs if name in tape.wanted]):
            raise ModelError("The model cannot be trained: none of its outputs depends on a weight that is trained.")

        gradients = _Gradients(tape, graph)
        for name in results:
            gradients.add("loss", name, _loss_gradient(tape, name))
        for call in reversed(calls):
            if (gradient := gradients.take(call)) is not None:
                if gradients.is_part_of_a_split(call):
                    gradients.parts[call.inputs[0]].append(gradient)
                else:
                    for name, own in gradients_of(tape, call, gradient):
                        gradients.add(call.main.name, tape.originals.get(name, name), own)
        for name in list(gradients.parts):  # weights that were split
            gradients.join_parts(graph.consumers[name][0].name, name)

        # A tied weight is read in several forms, and has one gradient.
        trained = {gradients.stored(name): name for name in parameters if gradients.stored(name) in gradients.sums}
        pairs = [(name, gradients.sums[stored]) for stored, name in trained.items()]
        held = [tape.held(name, gradient, "backward") for name, gradient in pairs]
        return tape.graph([*tape.kept, *held, *step(tape, self.optimizer, pairs)])


def trained_weights(graph: Graph, frozen: Collection[str] | None) -> list[str]:
    fixed = _seemingly_fixed(graph) if frozen is None else frozen
    return [
        name
        for name in graph.leaves
        if (tensor := graph.tensors[name]).constant and is_float(tensor) and not tensor.packed
        if name not in fixed and tensor.storage not in fixed
    ]


def _seemingly_fixed(graph: Graph) -> set[str]:
    """An export's single numbers, batch norm statistics, masks, and rotary tables, which many layers multiply by."""
    fixed = set()
    for name in graph.leaves:
        tensor, readers = graph.tensors[name], [node.op for node in graph.consumers.get(name, ())]
        is_number = tensor.size == 1 and ops.CONTRACTIONS.isdisjoint(readers)
        is_table = tensor.size > max(tensor.shape, default=1) and len(readers) > 1 and set(readers) == {"Mul"}
        if is_number or is_table:
            fixed.add(name)
    for node in graph.nodes:
        if node.op == "BatchNormalization":
            fixed.update(node.inputs[3:])
        elif node.op in (
            "Where",
            "Clip",
            "Pow",
            "Div",
            "Resize",
            "Quantize",
            "Dequantize",
            *ops.ROUTINES - {"Recurrence"},
        ):
            fixed.update(node.inputs)
        elif node.op == "InstanceNormalization" and node.operator.name == "group_norm":
            fixed.update(node.inputs[1:])
    return fixed


def _in_phase(call: Call, phases: dict[Operator | None, Operator | None]) -> Call:
    for operator in (call.operator.within, call.operator):
        if operator and operator not in phases:
            phases[operator] = Operator(operator.name, FORWARD, phases[operator.within])
    moved = phases[call.operator]
    assert moved
    return Call(tuple(replace(node, operator=moved) for node in call.nodes))


def _forward(tape: Tape, call: Call) -> Call:
    """Write the call as it runs in training."""
    main, tensors = call.main, tape.tensors
    is_random = main.op == ops.OPAQUE and main.attrs.get("varies")
    stops = main.op in _NOT_DIFFERENTIABLE or is_random or main.attrs.get("called_as") == "detach"
    is_wanted = not stops and not tape.wanted.isdisjoint(call.inputs)
    if main.op == "BatchNormalization":
        counter = tape.tensor(main.name, (), "int64", constant=True)
        tape.kept.append(tape.node(main.name, Operator("add", FORWARD), "Add", [counter], tensors[counter]))
        x, channels = main.inputs[0], tensors[main.inputs[1]]
        axes = tuple(axis for axis in range(len(tensors[x].shape)) if axis != 1)
        reducing = Operator("batch_norm", FORWARD, call.operator)
        mean = tape.node(main.name, reducing, "ReduceMean", [x], replace(channels, dtype=tensors[x].dtype), axes=axes)
        call = call.reading(main.inputs[3], mean)
    elif main.op == "MaxPool" and is_wanted and len(call.nodes) == 1:
        indices = tape.tensor(main.name, tensors[main.output].shape, "int64")
        call = Call((replace(main, outputs=(main.output, indices)),))
    elif is_wanted and main.attrs.get("called_as") in _COPY_THEIR_INPUT:
        x = call.inputs[0]
        call = call.reading(x, copy := tape.node(main.name, Operator("copy", FORWARD), "Cast", [x], tensors[x]))
        tape.wanted.add(copy)
        tape.originals[copy] = x
    if is_wanted:
        tape.wanted.update(name for node in call.nodes for name in node.outputs if is_float(tensors[name]))
    tape.keep(call)
    return call


def _loss_gradient(tape: Tape, name: str) -> str:
    """The loss is taken to read an output once, and its gradient to be written once. A single number is the loss."""
    output = tape.tensors[name]
    if not (axes := tuple(range(len(output.shape)))):
        return tape.tensor("loss", (), output.dtype, constant=True)
    loss = tape.node("loss", Operator("mean", FORWARD), "ReduceMean", [name], Tensor((), output.dtype), axes=axes)
    return tape.kernel("loss", "div", [loss], output)


class _Gradients:
    """Each tensor's gradient, summed over its readers so far."""

    def __init__(self, tape: Tape, graph: Graph) -> None:
        self._tape, self._graph = tape, graph
        self.sums: dict[str, str] = {}
        self.parts: dict[str, list[str]] = defaultdict(list)  # of a tensor that was split

    def stored(self, name: str) -> str:
        return self._tape.tensors[name].storage or name

    def add(self, layer: str, name: str, gradient: str) -> None:
        tensor = self._tape.tensors[name]
        if (earlier := self.sums.get(key := self.stored(name))) and tensor.constant and len(tensor.shape) == 1:
            self._tape.kept.append(self._tape.held(layer, earlier, "backward"))  # An exporter merges equal vectors.
        elif earlier:
            gradient = self._tape.kernel(layer, "add", [earlier, gradient], self._tape.tensors[earlier], op="Add")
        self.sums[key] = gradient

    def join_parts(self, layer: str, name: str) -> None:
        if parts := self.parts.pop(name, None):
            self.add(layer, name, self._tape.kernel(layer, "cat", parts, self._tape.tensors[name], op="Concat"))

    def take(self, call: Call) -> str | None:
        """That of the call's output. Of several outputs, the largest that has one stands for all."""
        tape, outputs = self._tape, [name for node in call.nodes for name in node.outputs]
        for name in outputs:
            self.join_parts(call.main.name, name)
        found = [self.sums.pop(name) for name in outputs if name in self.sums]
        return max(found, key=lambda name: tape.tensors[name].size, default=None)

    def is_part_of_a_split(self, call: Call) -> bool:
        """Slices that take a tensor apart exactly. Their gradients are joined by one kernel."""
        if call.kind != "view" or call.main.op != "Slice":
            return False
        if call.main.attrs.get("called_as") in (
            "select",
            "slice",
        ):  # Each fills a whole gradient, and those are summed.
            return False
        source = call.inputs[0]
        slices = [node for node in self._graph.consumers[source] if node.op == "Slice"]
        tensors = self._graph.tensors
        return len(slices) > 1 and sum(tensors[node.output].size for node in slices) == tensors[source].size
