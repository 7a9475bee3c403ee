"""Change the batch size of a static graph, where every node treats the batch's items apart."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.e2e.loading.batch_rules import BatchPlace, BatchRules
from cdmpp.errors import ModelError

_MOST_SOURCES_DROPPED = 8

Axes = Mapping[str, int]  # inputs that are known to hold the batch, each with its axis


class RebatchError(ModelError):
    """The graph cannot take the batch that is asked for, though another export of the model may."""


class _MixedError(Exception):
    def __init__(self, node: Node) -> None:
        self.node = node


def rebatch(graph: Graph, old: int, new: int, known: Axes, results: Sequence[str]) -> Graph:
    """`results` are the model's own outputs, without the sizes and conditions that the host reads."""

    def scaled(tensor: Tensor, axis: int) -> Tensor:
        return replace(tensor, shape=tuple(n // old * new if i == axis else n for i, n in enumerate(tensor.shape)))

    try:
        places, baked = _locate(_without_totals(graph, results), old, known)
    except _MixedError as error:
        fault = "is not known to keep" if error.node.op == ops.OPAQUE else "does not keep"
        raise RebatchError(
            f"The model was exported for a batch of {old} and cannot be re-batched: the node '{error.node.name}'"
            f" ({error.node.source_op}) {fault} the batch's items apart. Export it with an open batch dimension."
        ) from None
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        inputs = list(node.inputs)
        for i, name in enumerate(node.inputs):
            if (axis := baked.get((node, i))) is not None:
                inputs[i] = f"{name} (re-batched along {axis})"
                tensors[inputs[i]] = scaled(tensors[name], axis)
        nodes.append(replace(node, inputs=tuple(inputs)))
    tensors |= {name: scaled(graph.tensors[name], place.axis) for name, place in places.items()}
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _without_totals(graph: Graph, results: Sequence[str]) -> Graph:
    """Drop reductions to one number that only the host reads, such as the longest length. They suit any batch."""
    needed = set(replace(graph, outputs=tuple(results)).pruned().nodes)

    def is_total(node: Node) -> bool:
        return node not in needed and node.op in ops.REDUCTIONS and graph.tensors[node.output].size == 1

    return replace(graph, nodes=tuple(node for node in graph.nodes if not is_total(node)))


def is_time_major(graph: Graph, name: str) -> bool:
    """Whether an input has steps along its first axis, which the graph mixes, and a batch along its second."""
    tensor = graph.tensors[name]
    # The second axis of a matrix of floats holds features.
    if len(tensor.shape) < (3 if "float" in tensor.dtype else 2) or not tensor.size:
        return False
    if tensor.shape[0] == 1:  # A single step mixes nothing, so only a recurrent layer can tell.
        layers = [graph.tensors[node.output].shape[:2] for node in graph.nodes if node.op == "Recurrence"]
        return tensor.shape[1] > 1 and tensor.shape[:2] in layers and _mixer(graph, name, 1) is None
    if not any(_relates_steps(graph, node) for node in graph.nodes):
        return False
    first = _mixer(graph, name, 0)
    return first is not None and first.op != ops.OPAQUE and _mixer(graph, name, 1) is None


def _relates_steps(graph: Graph, node: Node) -> bool:
    """Whether it is a recurrent layer, a loop's first state, or a product of two activations as in attention."""
    if node.op == "MatMul":
        return not any(graph.tensors[name].constant for name in node.inputs)
    return node.op == "Recurrence" or node.source_op in ("Loop", "Scan")


def _mixer(graph: Graph, name: str, axis: int) -> Node | None:
    """A node that mixes the positions along this axis of an input."""
    try:
        _locate(graph, graph.tensors[name].shape[axis], {name: axis})
    except _MixedError as error:
        return error.node
    return None


def _locate(graph: Graph, batch: int, known: Axes) -> tuple[dict[str, BatchPlace], dict[tuple[Node, int], int]]:
    """The place of the batch in each tensor that has it, and the axis of each constant operand that was sized for it.

    Other inputs, noise and the first states of loops can hold it on any axis of its size. Such a size may also be
    chance, so one that leads to a node that fails is tried without a batch.
    """
    made = [node.output for node in graph.nodes if node.attrs.get("varies")]
    sources = {name: {BatchPlace(axis)} for name, axis in known.items()}
    for name in (*graph.inputs, *made):
        shape = graph.tensors[name].shape
        if name not in known and batch in shape and not graph.tensors[name].constant:
            sources[name] = {BatchPlace(axis) for axis, size in enumerate(shape) if size == batch}

    def like_the_known(name: str) -> bool:
        shape = graph.tensors[name].shape
        return len(shape) > 1 and any(BatchPlace(axis) in sources[name] for axis in known.values())

    doubtful = [name for name in sources if name not in known and (name in made or not like_the_known(name))]
    doubtful.sort(key=lambda name: graph.tensors[name].size)
    errors: list[_MixedError] = []
    while len(errors) <= _MOST_SOURCES_DROPPED:
        try:
            places = _places(graph, batch, sources)
            return places, _baked(graph, batch, places)
        except _MixedError as error:
            errors.append(error)
            before = _ancestors(graph, error.node) if doubtful else ()
            if not (suspects := [name for name in doubtful if name in sources and name in before]):
                break
            del sources[suspects[0]]
    raise errors[0]


def _ancestors(graph: Graph, node: Node) -> set[str]:
    earlier = replace(graph, outputs=node.outputs).pruned().nodes
    return {*node.outputs, *(name for each in earlier for name in each.inputs)}


def _places(graph: Graph, batch: int, sources: Mapping[str, set[BatchPlace]]) -> dict[str, BatchPlace]:
    """A reshape can hide a batch of 1 in either of two axes, and only later nodes tell which.

    So gather each tensor's possible places, strike out those that a reader cannot take, and then choose.
    """
    options = dict(sources)
    # All outputs of a node hold the batch in the same place.
    first = {name: node.output for node in graph.nodes for name in node.outputs[1:]}
    rules = BatchRules(graph, batch, lambda name: options.get(first.get(name, name), ()))

    def batched(node: Node) -> list[tuple[int, str]]:
        return [(i, name) for i, name in enumerate(first.get(x, x) for x in node.inputs) if name in options]

    def narrow(node: Node) -> None:
        for i, name in batched(node):
            reached = {to for place in options[name] for to in rules.follow(node, i, place)}
            options[node.output] = reached & options.get(node.output, reached)
            if not options[node.output]:
                raise _MixedError(node)

    def choose(name: str, usual: int = 0) -> None:
        if name in options:
            options[name] = {min(options[name], key=lambda place: (place.outer, place.axis != usual, place.axis))}

    for node in graph.nodes:
        narrow(node)
    for node in reversed(graph.nodes):
        for i, name in batched(node):
            options[name] = {place for place in options[name] if rules.follow(node, i, place) & options[node.output]}
            if not options[name]:
                raise _MixedError(node)
    (leading,) = next(iter(sources.values()))
    for name in graph.inputs:
        choose(name, leading.axis)
    for node in graph.nodes:
        narrow(node)
        choose(node.output)
    places = {name: place for name, (place,) in options.items()}
    return places | {name: places[head] for name, head in first.items() if head in places}


def _baked(graph: Graph, batch: int, places: Mapping[str, BatchPlace]) -> dict[tuple[Node, int], int]:
    def places_of(name: str) -> Collection[BatchPlace]:
        return [places[name]] if name in places else []

    rules, axes = BatchRules(graph, batch, places_of), {}
    for node in graph.nodes:
        for i, name in enumerate(node.inputs if node.output in places else ()):
            if name not in places and (axis := rules.baked_axis(node, i, places[node.output])) is not None:
                tensor = graph.tensors[name]
                if not tensor.constant or tensor.shape[axis] % batch:
                    raise _MixedError(node)
                axes[node, i] = axis
    return axes
