"""Give a model that computes nothing a kernel."""

from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.errors import ModelError


def copy_outputs(graph: Graph) -> Graph:
    """A model that computes nothing still has to fill the caller's buffers."""
    sources = {f"{name} (copy)": name for name in graph.outputs if graph.tensors[name].size}
    if not sources or (graph.inputs and not any(graph.tensors[name].size for name in graph.inputs)):
        raise ModelError("The model launches no kernel at these sizes: its inputs or its outputs are empty.")
    copies = tuple(Node(copy, "Cast", (name,), (copy,), {}, "Identity") for copy, name in sources.items())
    tensors = {copy: Tensor(graph.tensors[name].shape, graph.tensors[name].dtype) for copy, name in sources.items()}
    return Graph(graph.nodes + copies, {**graph.tensors, **tensors}, graph.inputs, tuple(sources))
