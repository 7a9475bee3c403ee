"""Tell weights from data, and leave out the work that an engine does on weights once, when it is built."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from cdmpp.e2e import limits, ops
from cdmpp.e2e.graph import Graph, Node, Tensor, bits_of, is_narrow

_ALWAYS_RUN = ops.CONTRACTIONS | ops.POOLS | ops.ROUTINES | {ops.OPAQUE}
_PREPARE_WEIGHTS = {"Cast", "Concat", "Dequantize", "Expand", "Quantize", "Reshape", "Slice", "Transpose"}
_TAKE_WEIGHTS = ops.CONVOLUTIONS | ops.NORMALISATIONS | {"BatchNormalization", "Dequantize", "PRelu", "Quantize"}


def weight_inputs(graph: Graph, candidates: Sequence[str]) -> list[str]:
    """Those of the candidates that are only ever read where a weight stands.

    Arithmetic ahead of that place may be work on data, and a broadcast operand may be a mask or a gate. Such inputs
    count only in a model that evidently has its weights as inputs: it has some that way, and stores no large one.
    """
    tensors = graph.tensors
    integers = {name for node in graph.nodes if node.op == "Dequantize" for name in node.inputs}
    candidates = [
        name
        for name in candidates
        if name in graph.consumers
        and ("float" in (dtype := tensors[name].dtype) or is_narrow(dtype) or name in integers)
    ]

    def only_weights(lenient: bool) -> list[str]:
        data = set(graph.outputs)
        for node in reversed(graph.nodes):
            runs = node.op in _ALWAYS_RUN if lenient else node.op not in _PREPARE_WEIGHTS
            if runs or not data.isdisjoint(node.outputs):
                data.update(_data_operands(graph, node, lenient))
        return [] if data.isdisjoint(graph.inputs) else [name for name in candidates if name not in data]

    evident = only_weights(lenient=False) if len(graph.inputs) > 1 else []
    operands = (tensors[node.inputs[1]] for node in graph.nodes if node.op in ops.CONTRACTIONS)
    if not evident or any(tensor.constant and tensor.size > limits.MAX_OTHER_VALUES for tensor in operands):
        return evident
    return only_weights(lenient=True)


def _data_operands(graph: Graph, node: Node, broadcasts: bool) -> Iterable[str]:
    tensors = [graph.tensors[name] for name in node.inputs]
    if node.op in _TAKE_WEIGHTS:
        return node.inputs[:1]
    if node.op in ops.PRODUCTS and len(tensors[1].shape) <= 2 and not tensors[0].constant:
        residual = len(tensors) > 2 and tensors[2].shape == graph.tensors[node.output].shape
        return node.inputs[:1] + node.inputs[2:] * residual
    if node.op == "Gather" and len(tensors[0].shape) == 2 and not node.attrs["axis"] and not tensors[1].constant:
        return node.inputs[1:]
    if node.op == "Recurrence":
        return node.inputs[:3]
    if node.op in ops.POINTWISE and broadcasts:
        extents = [(tensor.size, len(tensor.shape)) for tensor in tensors]
        return [name for name, extent in zip(node.inputs, extents, strict=True) if extent == max(extents)]
    return node.inputs


def fold_weights(graph: Graph, weights: Collection[str] = ()) -> Graph:
    """The graph without the nodes that read only constants, which these inputs now are too."""
    tensors = dict(graph.tensors) | {name: replace(graph.tensors[name], constant=True) for name in weights}
    nodes = []
    for node in graph.nodes:
        if node.attrs.get("varies") or not all(tensors[name].constant for name in node.inputs):
            nodes.append(node)
        else:
            tensors |= {name: _derived(node, tensors[name], [tensors[x] for x in node.inputs]) for name in node.outputs}
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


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
