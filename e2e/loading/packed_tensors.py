"""Tensors that stay in a narrow type in memory, because the kernels that read them dequantise on the way."""

from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Graph, bits_of, is_narrow

IDLE = "(idle weights)"  # the storage of weights that are loaded, though no kernel reads them


def pack_activations(graph: Graph) -> Graph:
    """Dequantising is put off, past whatever only moves or picks values, unless the result leaves the model."""
    if "Dequantize" not in {node.op for node in graph.nodes} and not any(x.packed for x in graph.tensors.values()):
        return graph
    tensors, exposed = dict(graph.tensors), set(graph.outputs)
    for node in reversed(graph.nodes):
        if node.op in ops.MOVES and node.output in exposed:
            exposed.update(node.inputs)
    for node in graph.nodes:
        data = [tensors[name] for name in (node.inputs if node.op == "Concat" else node.inputs[:1])]
        if node.op == "Dequantize" and is_narrow(data[0].dtype):
            forms = {(data[0].dtype, data[0].packed_bits or float(bits_of(data[0].dtype)))}
        else:
            forms = {(x.packed, x.packed_bits) for x in data if node.op in ops.MOVES or node.op == "MaxPool"}
        if node.output not in exposed and len(forms) == 1 and (form := forms.pop())[0]:
            tensors[node.output] = replace(tensors[node.output], packed=form[0], packed_bits=form[1])
    return replace(graph, tensors=tensors)
