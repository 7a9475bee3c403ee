"""Store a model's weights as its checkpoint does, or as `--weight-dtype` asks."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Graph, Node, Tensor
from cdmpp.e2e.loading.packed_tensors import IDLE, pack_activations
from cdmpp.errors import ModelError
from cdmpp.zoo.dtypes import weight_dtypes

if TYPE_CHECKING:  # The command line's help reads this module, and must not wait for onnx.
    from cdmpp.zoo.networks.network import Network, Packed


def check_weight_dtype(weight_dtype: str | None) -> None:
    if weight_dtype not in (None, *weight_dtypes()):
        raise ModelError(f"Unknown weight dtype '{weight_dtype}'. Choose from {', '.join(weight_dtypes())}.")


def pack_weights(graph: Graph, weight_dtype: str, spared: Collection[str] = ()) -> Graph:
    """Quantise the weights of the matrix products, but for the spared and any that is an embedding table too."""
    check_weight_dtype(weight_dtype)
    tensors = graph.tensors
    tables = {tensors[x].storage or x for node in graph.nodes if node.op == "Gather" for x in node.inputs[:1]}
    kept = tables.union(spared)
    operands = [name for node in graph.nodes if node.op in ops.PRODUCTS for name in node.inputs[:2]]
    # A mixture of experts reads a slice of its weights.
    operands += [node.inputs[0] for name in operands if (node := graph.producer.get(name)) and node.op == "Slice"]
    packed = {
        name: replace(
            tensors[name], packed=weight_dtypes()[weight_dtype].storage, packed_bits=weight_dtypes()[weight_dtype].bits
        )
        for name in operands
        if tensors[name].constant and (tensors[name].storage or name) not in kept
    }
    if not packed:
        raise ModelError("--weight-dtype cannot apply: no matrix product of the model has a weight.")
    return pack_activations(replace(graph, tensors={**tensors, **packed}))


def pack(graph: Graph, network: "Network", weight_dtype: str | None, native: Collection[str]) -> Graph:
    """The network's graph with its weights as its checkpoint stores them, or else as `weight_dtype` asks.

    `native` are the 8-bit types that the device multiplies in. Without its type, a checkpoint runs as weight-only.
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
                products[name] = weight_dtypes()[dtype].storage
    return pack_activations(_quantising_inputs(replace(graph, tensors=tensors), products))


def _as_asked(form: "Packed", network: "Network", weight_dtype: str | None) -> "Packed":
    """Another type than the checkpoint's replaces that. The layers that the checkpoint spares stay spared."""
    if not weight_dtype or weight_dtype == network.weight_dtype:
        return form
    return form._replace(dtype=weight_dtype, bits=weight_dtypes()[weight_dtype].bits, activations=None)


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
        if node.op not in ops.PRODUCTS or not (dtype := products.get(node.inputs[1])):
            nodes.append(node)
            continue
        x = node.inputs[0]
        scale, narrow, read = (f"{x}.{dtype}{suffix}" for suffix in (".scale", "", ".read"))
        if read not in tensors:
            tensors[scale] = Tensor((), tensors[x].dtype, constant=True)
            tensors[narrow], tensors[read] = (Tensor(tensors[x].shape, own) for own in (dtype, tensors[x].dtype))
            nodes.append(Node(f"{node.name}.quantise", "Quantize", (x, scale), (narrow,), {}, "QuantizeLinear"))
            nodes.append(Node(f"{node.name}.read", "Dequantize", (narrow, scale), (read,), {}, "DequantizeLinear"))
        nodes.append(replace(node, inputs=(read, *node.inputs[1:])))
    return Graph(tuple(nodes), tensors, graph.inputs, graph.outputs)


def weight_only_notes(network: "Network", weight_dtype: str | None, native: Collection[str]) -> list[str]:
    """What `pack` assumes, where it runs a checkpoint otherwise than that was made to."""
    wanted = {form.activations for form in network.packed.values() if form.activations}
    if weight_dtype != network.weight_dtype or not (lacking := sorted(wanted.difference(native))):
        return []
    return [
        f"This device has no faster {' or '.join(lacking)}, so the checkpoint runs with only its weights quantised."
    ]
