"""Tell weights from data, and leave out the work that an engine does on weights once, when it is built."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, Node, Tensor, bits_of, is_narrow

_ALWAYS_RUN = ops.CONTRACTIONS | ops.POOLS | ops.ROUTINES | {ops.OPAQUE}
# What a file does to a weight because of the form that it is stored in.
_REARRANGE_WEIGHTS = {"Dequantize", "Expand", "Quantize", "Reshape", "Slice", "Transpose"}
_PREPARE_WEIGHTS = _REARRANGE_WEIGHTS | {"Cast", "Concat"}
_TAKE_WEIGHTS = ops.CONVOLUTIONS | ops.NORMALISATIONS | {"BatchNormalization", "Dequantize", "PRelu", "Quantize"}
# As frameworks name a layer's parameters: fc.weight, conv0_weight, bn_moving_var, dense/kernel:0, blocks.3.table.
_PARAMETER = re.compile(
    r"([._/](weight|bias(es)?|gamma|beta|(running|moving)_(mean|var(iance)?))|/kernel|/weights)(?![a-z])|\.\d+\.[a-z]"
)


def weight_inputs(graph: Graph, candidates: Sequence[str]) -> list[str]:
    """Those of the candidates that are weights, so that the work on them alone can be left out.

    A weight is only ever read as a layer's weight operand, in a model that evidently has its weights as inputs. Data,
    such as documents to score, can be that operand too, so an input that is computed on first needs a further sign.
    """
    tensors = graph.tensors
    parameters = _named_as_parameters(candidates)
    named = parameters.intersection(_read_as_weights(graph, candidates, arithmetic=True, broadcasts=False))
    plain = _read_as_weights(graph, candidates, arithmetic=False, broadcasts=False)
    if not (plain or named) or len({*plain, *named}) <= _layers_with_stored_weights(graph):
        return []
    found = _read_as_weights(graph, candidates, arithmetic=True, broadcasts=True)
    prepared = _reading_only(graph, found)
    work = [node for node in prepared if node.op not in _REARRANGE_WEIGHTS]
    if sum(node.op == "Cast" for node in work) > 1:  # Mixed precision casts the weights of every layer.
        work = [node for node in work if node.op != "Cast"]
    worked_on = _sources(graph, (name for node in work for name in node.inputs))
    operands = {node.inputs[1] for node in graph.nodes if node.op in ops.CONTRACTIONS}
    matrices = _sources(graph, operands.intersection(node.output for node in prepared))

    def per_channel(name: str) -> bool:
        """Such as the statistics of a batch norm that is spelt out. A leading 1 may be a batch."""
        shape = tensors[name].shape
        return max(shape, default=1) == tensors[name].size and shape[:1] != (1,) and name not in matrices

    return [name for name in found if name not in worked_on or per_channel(name) or name in parameters]


def _named_as_parameters(names: Sequence[str]) -> set[str]:
    """Data have such names too, as `edge_weight` does. So a lone match counts only with a module's path in it."""
    named = {name for name in names if _PARAMETER.search(name)}
    return named if len(named) > 1 else {name for name in named if "." in name or "/" in name}


def shared_inputs(graph: Graph, candidates: Sequence[str]) -> set[str]:
    """The candidates that stand where a layer's weight does. Weights or data, all items of a batch share them.

    One that is computed on and is as long as a batch of several holds that batch, as texts paired with images do.
    """
    operands = _read_as_weights(graph, candidates, arithmetic=True, broadcasts=False)
    if not operands:
        return set()
    shapes = {name: graph.tensors[name].shape for name in graph.inputs}
    batch = next((shape[0] for name, shape in shapes.items() if name not in operands and len(shape) > 1), 1)
    paired = {name for name in operands if batch > 1 and len(shapes[name]) > 1 and shapes[name][0] == batch}
    return {*operands} - paired | {*_read_as_weights(graph, candidates, arithmetic=False, broadcasts=False)}


def _read_as_weights(graph: Graph, candidates: Sequence[str], *, arithmetic: bool, broadcasts: bool) -> list[str]:
    """The candidates that only reach places where a weight stands.

    With `arithmetic` any pointwise work or reduction may lie on the way. With `broadcasts` a bias is such a place too.
    """
    if len(graph.inputs) < 2 or not candidates:
        return []
    data = set(graph.outputs)
    for node in reversed(graph.nodes):
        runs = node.op in _ALWAYS_RUN if arithmetic else node.op not in _PREPARE_WEIGHTS
        if runs or not data.isdisjoint(node.outputs):
            data.update(_data_operands(graph, node, broadcasts))
    if data.isdisjoint(graph.inputs):
        return []
    if _is_query(graph, graph.inputs[0], [name for name in graph.inputs if name in data]):
        data.add(graph.inputs[0])
    integers = {name for node in graph.nodes if node.op == "Dequantize" for name in node.inputs}
    return [
        name
        for name in candidates
        if name not in data
        and graph.consumers.get(name)
        and ("float" in (dtype := graph.tensors[name].dtype) or is_narrow(dtype) or name in integers)
    ]


def _is_query(graph: Graph, first: str, data: Sequence[str]) -> bool:
    """In `documents @ query.T` the batch is on the right. It shows as a first input with fewer rows than the next."""
    shape, other = graph.tensors[first].shape, graph.tensors[data[0]].shape
    fewer_rows = len(shape) == len(other) == 2 and shape[0] < other[0] and shape[1] == other[1]
    return fewer_rows and not _PARAMETER.search(first)


def _layers_with_stored_weights(graph: Graph) -> int:
    """The basis of a Fourier transform is a constant, but none of the model's weights."""
    layers = (node for node in graph.nodes if node.op in ops.CONTRACTIONS and node.source_op not in ("DFT", "STFT"))
    return sum(any(graph.tensors[name].constant for name in node.inputs[:2]) for node in layers)


def _reading_only(graph: Graph, inputs: Collection[str]) -> list[Node]:
    """The nodes that would be left out if these inputs were weights."""
    known, nodes = set(inputs), []
    for node in graph.nodes:
        if not known.isdisjoint(node.inputs) and all(x in known or graph.tensors[x].constant for x in node.inputs):
            known.update(node.outputs)
            nodes.append(node)
    return nodes


def _sources(graph: Graph, names: Iterable[str]) -> set[str]:
    """These tensors, and those that they are computed from since the last layer."""
    found = set(names)
    for node in reversed(graph.nodes):
        if node.op not in _ALWAYS_RUN and not found.isdisjoint(node.outputs):
            found.update(node.inputs[:1] if node.op in _TAKE_WEIGHTS else node.inputs)
    return found


def _data_operands(graph: Graph, node: Node, broadcasts: bool) -> Iterable[str]:
    tensors = [graph.tensors[name] for name in node.inputs]
    if node.op in _TAKE_WEIGHTS:
        return node.inputs[:1]
    if node.op in ops.PRODUCTS and len(tensors[1].shape) <= 2 and not tensors[0].constant:
        residual = len(tensors) > 2 and tensors[2].shape == graph.tensors[node.output].shape
        return (node.inputs[0], *node.inputs[2:]) if residual else node.inputs[:1]
    if node.op == "Gather" and len(tensors[0].shape) == 2 and not node.attrs["axis"] and not tensors[1].constant:
        return node.inputs if _is_flattened(graph, node.inputs[0]) else node.inputs[1:]
    if node.op == "Recurrence":
        return node.inputs[:3]
    if node.op in ops.POINTWISE and broadcasts:
        largest = max(tensors, key=lambda tensor: (tensor.size, len(tensor.shape)))
        return [name for name in node.inputs if not _is_bias(graph.tensors[name], largest)]
    return node.inputs


def _is_flattened(graph: Graph, table: str) -> bool:
    """Whether a Gather's matrix was flattened from a batch of sequences. An embedding table is a matrix at source."""
    while (node := graph.producer.get(table)) and node.op not in _ALWAYS_RUN:
        table = node.inputs[0]
    return len(graph.tensors[table].shape) > 2


def _is_bias(operand: Tensor, largest: Tensor) -> bool:
    """A bias is broadcast, and unlike a mask or a gate it is the same for all items of the batch."""
    if len(operand.shape) == len(largest.shape):
        return operand.size < largest.size and operand.shape[0] == 1
    return operand.size < largest.size or len(operand.shape) < len(largest.shape)


def fold_weights(graph: Graph, weights: Collection[str] = (), kept: Collection[Node] = ()) -> Graph:
    """The graph without the nodes that read only constants, which these inputs now are too. `kept` nodes stay."""
    tensors = {**graph.tensors} | {name: replace(graph.tensors[name], constant=True) for name in weights}
    nodes = []
    for node in graph.nodes:
        if _reads_data(node, tensors) or node.attrs.get("varies") or node in kept:
            nodes.append(node)
            if kept:  # The tracer took whatever follows from such a node for a constant.
                tensors |= {x: replace(tensors[x], constant=False) for x in node.outputs if tensors[x].size}
        else:
            tensors |= {name: _derived(node, tensors[name], [tensors[x] for x in node.inputs]) for name in node.outputs}
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def _reads_data(node: Node, tensors: Mapping[str, Tensor]) -> bool:
    for name in node.inputs:  # noqa: SIM110 (a generator takes three times as long)
        if not tensors[name].constant:
            return True
    return False


def _derived(node: Node, tensor: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """A quantised weight stays packed through whatever only moves, scales or casts it."""
    storage, packed, bits = "", "", 0.0
    if node.op == "Dequantize" and is_narrow(sources[0].dtype):
        stored = sum(source.bytes for source in sources) * 8 / tensor.size
        storage, packed = sources[0].storage or node.inputs[0], sources[0].dtype
        bits = min(stored, bits_of(tensor.dtype))
    elif node.op in ops.MOVES | {"Cast", "Mul"}:
        largest = max(sources, key=lambda source: source.size)
        packed, bits = largest.packed, largest.packed_bits
        storage = (sources[0].storage or node.inputs[0]) if node.op in ("Reshape", "Transpose") else ""
    return replace(tensor, constant=True, storage=storage, packed=packed, packed_bits=bits)
