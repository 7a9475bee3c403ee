"""Store a model's weights as its checkpoint does, or as `--weight-dtype` asks."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Graph, Node, Tensor, bits_of
from cdmpp.e2e.loading.packed_tensors import IDLE, pack_activations
from cdmpp.errors import ModelError
from cdmpp.zoo.dtypes import storage_of, stored_bits, weight_dtypes

if TYPE_CHECKING:  # The command line's help reads this module, and must not wait for onnx.
    from cdmpp.zoo.networks.network import Network, Packed


def check_weight_dtype(weight_dtype: str | None) -> None:
    if weight_dtype not in (None, *weight_dtypes()):
        raise ModelError(f"Unknown weight dtype '{weight_dtype}'. Choose from {', '.join(weight_dtypes())}.")


def pack_weights(graph: Graph, weight_dtype: str, spared: Collection[str] = ()) -> Graph:
    """Quantise the weights of the matrix products, but for the spared and any that is an embedding table too."""
    check_weight_dtype(weight_dtype)
    form = weight_dtypes()[weight_dtype]
    packed = {
        name: replace(graph.tensors[name], packed=form.storage, packed_bits=form.bits)
        for name in _weights_of_products(graph, spared)
    }
    if not packed:
        raise ModelError("--weight-dtype cannot apply: no matrix product of the model has a weight.")
    return pack_activations(replace(graph, tensors={**graph.tensors, **packed}))


def _weights_of_products(graph: Graph, spared: Collection[str]) -> list[str]:
    tensors = graph.tensors
    tables = {tensors[x].storage or x for node in graph.nodes if node.op == "Gather" for x in node.inputs[:1]}
    kept = tables.union(spared)
    operands = [_source(graph, name) for node in graph.nodes if node.op in ops.PRODUCTS for name in node.inputs[:2]]
    return [name for name in operands if tensors[name].constant and (tensors[name].storage or name) not in kept]


def _source(graph: Graph, operand: str) -> str:
    """The tensor that an operand is a view of. A mixture of experts reads a slice of its weights."""
    while (node := graph.producer.get(operand)) and node.op in ("Reshape", "Slice", "Transpose"):
        operand = node.inputs[0]
    return operand


def quantise_layers(graph: Graph, dtype: str, spared: Collection[str] = ()) -> Graph:
    """A language model with both operands of its layers' products in `dtype`, as a checkpoint would have them.

    A weight that is packed in that width or less keeps its size. The output layer and the routers stay in floats.
    """
    form, tensors = weight_dtypes()[dtype], dict(graph.tensors)
    in_floats = [tensors[x].storage or x for x in _output_and_router_weights(graph)]
    weights = _weights_of_products(graph, {*spared, *in_floats})
    for name in weights:
        tensors[name] = replace(tensors[name], packed=form.storage, packed_bits=_bits_in(tensors[name], dtype))
    return pack_activations(_quantising_inputs(replace(graph, tensors=tensors), dict.fromkeys(weights, dtype)))


def pack_all_weights(graph: Graph, dtype: str) -> Graph:
    """Those of every convolution and matrix product, for an engine that runs them all in `dtype`."""
    tensors = dict(graph.tensors)
    for name in {_source(graph, node.inputs[1]) for node in graph.nodes if node.op in ops.CONTRACTIONS}:
        if tensors[name].constant:
            tensors[name] = replace(tensors[name], packed=storage_of(dtype), packed_bits=_bits_in(tensors[name], dtype))
    return pack_activations(replace(graph, tensors=tensors))


def _bits_in(weight: Tensor, dtype: str) -> float:
    # Scales add less than one more width, so this tells 4-bit weights from 8-bit ones.
    narrow_enough = 0 < weight.packed_bits < 2 * bits_of(storage_of(dtype))
    return weight.packed_bits if narrow_enough else stored_bits(dtype)


def _output_and_router_weights(graph: Graph) -> list[str]:
    """An export does not name them. No further product follows the output layer, and a TopK follows a router."""
    multiplied: set[str] = set()
    ranked: set[str] = set()
    weights = []
    for node in reversed(graph.nodes):
        if node.op in ops.PRODUCTS:
            if node.output in ranked or node.output not in multiplied:
                weights.append(node.inputs[1])
        elif node.op == "TopK" or not ranked.isdisjoint(node.outputs):
            ranked.update(node.inputs)
        if node.op in ops.PRODUCTS or not multiplied.isdisjoint(node.outputs):
            multiplied.update(node.inputs)
    return weights


def pack(graph: Graph, network: "Network", weight_dtype: str | None, native: Collection[str]) -> Graph:
    """The network's graph with its weights as its checkpoint stores them, or else as `weight_dtype` asks.

    `native` are the narrow types that the device multiplies in. Without its type, a checkpoint runs as weight-only.
    """
    check_weight_dtype(weight_dtype)
    graph = _with_idle_weights(graph, network, weight_dtype)
    if not network.packed:
        return pack_weights(graph, weight_dtype, network.spared) if weight_dtype else graph
    stored = {name: _as_asked(form, network, weight_dtype) for name, form in network.packed.items()}
    tensors, products = dict(graph.tensors), {}
    for name, tensor in graph.tensors.items():
        if form := stored.get(tensor.storage or name):
            # A kernel widens 4-bit weights to the type of its 8-bit activations as it reads them.
            dtype = form.activations if form.activations in native else None
            tensors[name] = replace(tensor, packed=weight_dtypes()[dtype or form.dtype].storage, packed_bits=form.bits)
            if dtype:
                products[name] = dtype
    return pack_activations(_quantising_inputs(replace(graph, tensors=tensors), products))


def _as_asked(form: "Packed", network: "Network", weight_dtype: str | None) -> "Packed":
    """Another type than the checkpoint's replaces that. The layers that the checkpoint spares stay spared."""
    if not weight_dtype or _is_the_checkpoints(weight_dtype, network):
        return form
    return form._replace(dtype=weight_dtype, bits=weight_dtypes()[weight_dtype].bits, activations=None)


def _is_the_checkpoints(weight_dtype: str | None, network: "Network") -> bool:
    """fp4 and nvfp4 are one type."""
    forms = weight_dtypes()
    return forms.get(weight_dtype or "") == forms.get(network.weight_dtype or "")


def _with_idle_weights(graph: Graph, network: "Network", weight_dtype: str | None) -> Graph:
    """One tensor for those of each form. No node reads it, so it takes memory and no time."""
    floats = next((name for name, short in FLOAT_DTYPES.items() if short == network.dtype), "float16")
    idle = {}
    for index, (form, count) in enumerate(network.idle.items()):
        tensor = Tensor((count,), floats, constant=True, storage=IDLE)
        if form:
            asked = _as_asked(form, network, weight_dtype)
            tensor = replace(tensor, packed=weight_dtypes()[asked.dtype].storage, packed_bits=asked.bits)
        idle[f"{IDLE} {index}"] = tensor
    return replace(graph, tensors={**graph.tensors, **idle}) if idle else graph


def _quantising_inputs(graph: Graph, products: Mapping[str, str]) -> Graph:
    """Quantise the input of each product with one of these weights to its type. Products of one input share that."""
    tensors, nodes = dict(graph.tensors), []
    for node in graph.nodes:
        dtype = products.get(_source(graph, node.inputs[1])) if node.op in ops.PRODUCTS else None
        if not dtype or tensors[node.inputs[0]].packed:
            nodes.append(node)
            continue
        read = round_trip(node.inputs[0], dtype, node.name, tensors, nodes)
        nodes.append(replace(node, inputs=(read, *node.inputs[1:])))
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def round_trip(x: str, dtype: str, layer: str, tensors: dict[str, Tensor], nodes: list[Node]) -> str:
    """Add the nodes that quantise `x` and read it back as floats, unless they are there, and name their result."""
    scale, narrow, read = (f"{x}.{storage_of(dtype)}{suffix}" for suffix in (".scale", "", ".read"))
    if read not in tensors:
        tensors[scale] = Tensor((), tensors[x].dtype, constant=True)
        tensors[narrow] = Tensor(tensors[x].shape, storage_of(dtype), packed_bits=stored_bits(dtype))
        tensors[read] = Tensor(tensors[x].shape, tensors[x].dtype)
        nodes.append(Node(f"{layer}.quantise", "Quantize", (x, scale), (narrow,), {}, "QuantizeLinear"))
        nodes.append(Node(f"{layer}.read", "Dequantize", (narrow, scale), (read,), {}, "DequantizeLinear"))
    return read


def weight_only_notes(network: "Network", weight_dtype: str | None, native: Collection[str]) -> list[str]:
    """What `pack` assumes, where it runs a checkpoint otherwise than that was made to."""
    wanted = {form.activations for form in network.packed.values() if form.activations}
    if not _is_the_checkpoints(weight_dtype, network) or not (lacking := sorted(wanted.difference(native))):
        return []
    return [
        f"This device has no faster {' or '.join(lacking)}, so the checkpoint runs with only its weights quantised."
    ]
