"""The copies between host and device that a call needs. They are no part of its latency."""

import re
from collections.abc import Sequence
from itertools import zip_longest

import onnx

from cdmpp.e2e.ir.graph import Graph, Tensor
from cdmpp.e2e.loading.decoder import cache_inputs
from cdmpp.e2e.operators.onnx_inference import read_type
from cdmpp.e2e.request import Outcome
from cdmpp.zoo.catalogue import Device

_TOKEN_BYTES = 8
_CACHE_INPUT = re.compile("key|kv|cache|past_?seq", re.IGNORECASE)
_CACHE_OUTPUT = re.compile("(?<![a-z])presents?(?![a-z])|key_values|cache", re.IGNORECASE)
_LEAST_CACHE_RANK = 3


def transfer_us(model: onnx.ModelProto, outcome: Outcome, device: Device) -> float:
    """A language model's request sends its prompt and fetches each step's tokens, which are sampled on the device."""
    if generation := outcome.generation:
        step_bytes = outcome.loaded.batch * _TOKEN_BYTES
        prompt_us = device.transfer_us(generation.prompt_tokens * step_bytes)
        return prompt_us + generation.output_tokens * device.transfer_us(step_bytes)
    return sum(device.transfer_us(tensor.bytes) for tensor in copied_tensors(model, outcome.loaded.graph))


def copied_tensors(model: onnx.ModelProto, graph: Graph) -> list[Tensor]:
    """The inputs that are read and the outputs, without weights and KV caches, which stay on the device.

    They have the model's own types: an engine that is built in another keeps those for its inputs and outputs.
    """
    tensors, outputs = graph.tensors, _outputs(model, graph)
    read = {name for name in graph.inputs if name in graph.consumers or name in graph.outputs}
    presents = {
        name
        for name, declared in outputs.items()
        if _CACHE_OUTPUT.search(declared) and len(tensors[name].shape) >= _LEAST_CACHE_RANK
    }
    caches = _named_caches(model, graph, has_presents=bool(presents)) | _updated_caches(graph)
    shapes = {tensors[name].shape for name in caches}
    alike = [x for x in outputs if x not in presents and any(_continues(tensors[x].shape, shape) for shape in shapes)]
    # Each cache comes back once. Attention's result can have such a shape too, but is no larger and comes first.
    alike.sort(key=lambda name: tensors[name].size)
    presents.update(alike[::-1][: max(0, len(caches) - len(presents))])
    sent = [name for name in graph.inputs if name in read and name not in caches and not tensors[name].constant]
    return [tensors[name] for name in (*sent, *(name for name in outputs if name not in presents))]


def _outputs(model: onnx.ModelProto, graph: Graph) -> dict[str, str]:
    """Each with its name in the file. The graph lists more after them: tensors that only fix a size or a branch."""
    declared = model.graph.output
    if any(info.type.HasField("sequence_type") for info in declared):
        return {name: name for name in graph.outputs}
    return {name: info.name for name, info in zip(graph.outputs, declared, strict=False)}


def _named_caches(model: onnx.ModelProto, graph: Graph, *, has_presents: bool) -> set[str]:
    """A forecaster's `past_values` are data, so the word "past" alone does not make a cache."""
    types = {info.name: read_type(info.type) for info in model.graph.input if info.name in graph.inputs}
    names = cache_inputs(types)
    is_decoder = has_presents or any(_CACHE_INPUT.search(f"{name} {types[name].shape}") for name in names)
    return set(names) if is_decoder else set()


def _updated_caches(graph: Graph) -> set[str]:
    """Whatever their names: inputs that are updated in place, or extended and then both read and handed back."""
    caches = set()
    for name in graph.inputs:
        readers = graph.consumers.get(name, [])
        parts = {node.output for node in readers if node.op == "Slice"}  # such as the used part of a fixed cache
        if any(node.attrs.get("in_place") for part in parts for node in graph.consumers.get(part, ())):
            caches.add(name)
        for node in readers:
            has_heads = len(graph.tensors[name].shape) > _LEAST_CACHE_RANK
            extends = node.op == "Concat" and node.output in graph.outputs and node.output in graph.consumers
            if node.inputs[0] == name and (node.attrs.get("in_place") or (extends and has_heads)):
                caches.add(name)
    return caches


def _continues(output: Sequence[int], cache: Sequence[int]) -> bool:
    """Whether it is the cache at another length. Without an axis for heads, a shorter one may be a hidden state."""
    changed = [(new, old) for new, old in zip_longest(output, cache) if new != old]
    if len(output) != len(cache) or len(changed) > 1:
        return False
    return len(cache) > _LEAST_CACHE_RANK or all(new > old for new, old in changed)
