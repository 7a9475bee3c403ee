"""Tensors that stay in a narrow type in memory, because the kernels that read them dequantise on the way."""

from dataclasses import replace

from cdmpp.e2e import ops
from cdmpp.e2e.graph import Graph, bits_of, is_narrow
from cdmpp.errors import ModelError

WEIGHT_DTYPES = {"int8": 8.0, "int4": 4 + 16 / 128}  # bits an element; int4 has an fp16 scale for each 128


def pack_activations(graph: Graph) -> Graph:
    """Dequantising is put off, past whatever only moves or picks values, unless the result leaves the model."""
    tensors, exposed = dict(graph.tensors), set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op in ops.MOVES and node.output in exposed:
            exposed.update(node.inputs)
    for node in graph.nodes:
        data = [tensors[name] for name in (node.inputs if node.op == "Concat" else node.inputs[:1])]
        if node.op == "Dequantize" and is_narrow(data[0].dtype):
            forms = {(data[0].dtype, float(bits_of(data[0].dtype)))}
        else:
            forms = {(x.packed, x.packed_bits) for x in data if node.op in ops.MOVES or node.op == "MaxPool"}
        if node.output not in exposed and len(forms) == 1 and (form := forms.pop())[0]:
            tensors[node.output] = replace(tensors[node.output], packed=form[0], packed_bits=form[1])
    return replace(graph, tensors=tensors)


def check_weight_dtype(weight_dtype: str | None) -> None:
    if weight_dtype not in (None, *WEIGHT_DTYPES):
        raise ModelError(f"Unknown weight dtype '{weight_dtype}'. Choose from {', '.join(WEIGHT_DTYPES)}.")


def pack_weights(graph: Graph, weight_dtype: str) -> Graph:
    """Quantise the weights of the matrix products, but for one that is an embedding table too."""
    check_weight_dtype(weight_dtype)
    tensors = graph.tensors
    tables = {tensors[x].storage or x for node in graph.nodes if node.op == "Gather" for x in node.inputs[:1]}
    operands = [name for node in graph.nodes if node.op in ops.PRODUCTS for name in node.inputs[:2]]
    # A mixture of experts reads a slice of its weights.
    operands += [node.inputs[0] for name in operands if (node := graph.producer.get(name)) and node.op == "Slice"]
    packed = {
        name: replace(tensors[name], packed=weight_dtype, packed_bits=WEIGHT_DTYPES[weight_dtype])
        for name in operands
        if tensors[name].constant and (tensors[name].storage or name) not in tables
    }
    if not packed:
        raise ModelError("--weight-dtype cannot apply: no matrix product of the model has a weight.")
    return pack_activations(replace(graph, tensors={**tensors, **packed}))
