"""Keep a decoder's KV cache in another type, as `--kv-dtype` or its checkpoint asks."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import FLOAT_DTYPES, Graph, Node, is_narrow
from cdmpp.e2e.passes.quantise_weights import round_trip
from cdmpp.errors import ModelError
from cdmpp.zoo.dtypes import is_quantised, storage_of, stored_bits

_CACHE_OUTPUT = re.compile("present|past|cache|key_values", re.IGNORECASE)
_HEADS_RANK = 4  # batch, heads, tokens and a head's width
# The states of state-space and linear-attention layers are no keys or values, and keep their type.
_STATE = re.compile("conv|ssm|recurrent|(?<![a-z])state(?!s)", re.IGNORECASE)
_APPENDS = ops.names("Concat ScatterElements ScatterND")
_CONVERSIONS = ops.names("Dequantize Quantize")
_CARRIERS = ops.MOVES | _APPENDS | _CONVERSIONS


def with_cache_dtype(graph: Graph, dtype: str, cache_inputs: Collection[str]) -> Graph:
    """New keys and values are converted once, as they are made. Attention reads them and the earlier ones as stored."""
    caches = [name for name in cache_inputs if not _STATE.search(name)]
    if not caches:
        raise ModelError(
            "--kv-dtype cannot apply: the model has no input for a KV cache, named as past_key_values is."
            " Export it with its cache, or give its config.json."
        )
    past = {name for name in caches if name in graph.tensors}
    new = _new_entries(graph, past)
    packed = storage_of(dtype) if is_quantised(dtype) else ""
    floats = next((x.dtype for x in graph.tensors.values() if x.constant and x.dtype in FLOAT_DTYPES), "float16")
    floats = next((graph.tensors[name].dtype for name in sorted(new)), floats)

    tensors, stored = dict(graph.tensors), set(past)
    nodes: list[Node] = []
    converted: dict[str, str] = {}
    if not packed:  # The kernels that make the entries write them in this width.
        stored |= new
    for node in graph.nodes:
        if node.op in _CARRIERS and all(name in stored or name in new for name in _data(node)):
            inputs = tuple(converted.get(name, name) for name in node.inputs)
            # A model's own conversions of its cache give way to these.
            nodes.append(
                replace(node, op="Reshape", inputs=inputs[:1])
                if node.op in _CONVERSIONS
                else replace(node, inputs=inputs)
            )
            stored.update(node.outputs)
            continue
        nodes.append(node)
        for name in node.outputs:
            if packed and name in new:
                converted[name] = round_trip(name, dtype, node.name, tensors, nodes)
    for name in (*stored, *converted.values()):
        own = floats if is_narrow(tensors[name].dtype) else tensors[name].dtype
        tensors[name] = replace(tensors[name], dtype=own, packed=packed, packed_bits=stored_bits(dtype))
    return Graph(tuple(nodes), tensors, graph.inputs, tuple(converted.get(name, name) for name in graph.outputs))


def _data(node: Node) -> tuple[str, ...]:
    """The inputs whose values a node carries over, without indices and scales."""
    if node.op == "Concat":
        return node.inputs
    return (node.inputs[0], node.inputs[2]) if node.op in _APPENDS else node.inputs[:1]


def _new_entries(graph: Graph, past: Collection[str]) -> set[str]:
    """The keys and values that this step adds to the cache, as they are computed.

    They are appended to the earlier ones. On a prompt there are none of those, and only the outputs show them.
    """
    earlier, added = set(past), list(_cache_outputs(graph))
    for node in graph.nodes:
        if node.op in _CARRIERS and not earlier.isdisjoint(_data(node)):
            if node.op in _APPENDS and not earlier.issuperset(_data(node)):
                added += _data(node)
            else:
                earlier.update(node.outputs)
    entries = set()
    while added:
        if (name := added.pop()) in earlier or name not in graph.producer:
            continue
        if _carries_entries(graph, source := graph.producer[name]):
            added += _data(source)
        else:
            entries.add(name)
    return entries


def _cache_outputs(graph: Graph) -> Iterable[str]:
    for index, name in enumerate(graph.outputs):
        tensor = graph.tensors[name]
        follows_logits = index > 0 and len(tensor.shape) == _HEADS_RANK
        if len(tensor.shape) > 1 and (_CACHE_OUTPUT.search(name) or follows_logits) and not _STATE.search(name):
            yield name


def _carries_entries(graph: Graph, node: Node) -> bool:
    """A slice that leaves the model with its rows whole is a window. Any other may part keys from queries."""
    if node.op == "Slice":
        whole_rows = graph.tensors[node.output].shape[-1] == graph.tensors[node.inputs[0]].shape[-1]
        return node.output in graph.outputs and whole_rows
    return node.op in _APPENDS | _CONVERSIONS | {"Reshape", "Transpose"}
