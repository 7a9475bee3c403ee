"""Layers that a network writes once and runs several times, and the network with each of them written out."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

from cdmpp.zoo.networks.network import Network

_NUMBER = re.compile("[0-9]+")
_LEAST_CACHE_RANK = 3


class Repeats:
    """A layer goes by the prefix of its names, such as "layers.3.", whose number is its place in the model."""

    def __init__(self, repeats: Mapping[str, Sequence[str]] | None = None) -> None:
        self._repeats = repeats or {}
        self.has_layers = bool(self._repeats)
        patterns = {"[0-9]+".join(map(re.escape, _NUMBER.split(prefix))) for prefix in self._repeats}
        self._prefix = re.compile("|".join(sorted(patterns)))

    def __bool__(self) -> bool:
        return any(len(layers) > 1 for layers in self._repeats.values())

    def layer_of(self, name: str) -> str:
        """The written layer of a node or a weight. Empty outside the layers."""
        return match[0] if (match := self._prefix.match(name)) else ""

    def copies(self, layer: str) -> Sequence[str]:
        """All the layers that a written one stands for, itself first."""
        return self._repeats.get(layer, (layer,))

    def count(self, name: str) -> int:
        """How many times the whole model has this node or weight."""
        return len(self.copies(self.layer_of(name))) if self.has_layers else 1

    def order(self, layers: Sequence[str]) -> list[tuple[int, str]]:
        """Write out a sequence whose items are in these layers: each item's index, with the layer of that copy."""
        if not any(layers):
            return list(enumerate(layers))
        members = defaultdict(list)
        for index, layer in enumerate(layers):
            if layer:
                members[layer].append(index)
        written = {copy: layer for layer in members for copy in self.copies(layer)}
        following: dict[int, list[tuple[int, str]]] = defaultdict(list)
        end = 0
        for copy in sorted(written, key=_numbers):
            if copy in members:
                end = max(end, members[copy][-1])
            else:
                following[end] += [(index, copy) for index in members[written[copy]]]
        return [item for own in enumerate(layers) for item in (own, *following.get(own[0], ()))]


def renamed(name: str, layer: str, copy: str) -> str:
    """A name in a written layer, as a copy of that layer has it. A cache has the layer's number but not its prefix."""
    if name.startswith(layer):
        return copy + name.removeprefix(layer)
    old, new = _numbers(layer)[-1], _numbers(copy)[-1]
    changed, found = re.subn(f"(?<![0-9]){old}(?![0-9])", str(new), name, count=1)
    return changed if found else copy + name


def _numbers(layer: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(layer)]


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Each node, and then those of its branches."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _nested(attribute.g.node)


def cache_layers(network: Network) -> dict[str, str]:
    """The inputs that are a layer's own cache or state, each with that layer."""
    if not network.repeats:
        return {}
    graph, repeats = network.model.graph, Repeats(network.repeats)
    caches = {info.name for info in graph.input if len(info.type.tensor_type.shape.dim) >= _LEAST_CACHE_RANK}
    return {name: repeats.layer_of(node.name) for node in _nested(graph.node) for name in node.input if name in caches}


def all_inputs(network: Network, inputs: Sequence[str]) -> dict[str, str]:
    """These inputs with the caches of every layer, each with the written input that stands for it."""
    layers = cache_layers(network)
    order = Repeats(network.repeats).order([layers.get(name, "") for name in inputs])
    return {renamed(inputs[i], layers.get(inputs[i], ""), copy): inputs[i] for i, copy in order}


def unrolled(network: Network) -> Network:
    """The same network with every layer written out, as running it for real needs."""
    return _rewritten(network, {})


def with_ends_written(network: Network) -> Network:
    """With the first and the last layer written out, so that each repeated one has a layer on either side."""
    layers = sorted((copy for copies in network.repeats.values() for copy in copies), key=_numbers)
    ends = {*layers[:1], *layers[-1:]}
    inner = (tuple(copy for copy in copies if copy not in ends) for copies in network.repeats.values())
    return _rewritten(network, {copies[0]: copies for copies in inner if copies})


def _rewritten(network: Network, kept: Mapping[str, tuple[str, ...]]) -> Network:
    """With `kept` as its repeats, and all other layers written out."""
    if not (repeats := Repeats(network.repeats)):
        return network
    unwritten = {copy for copies in kept.values() for copy in copies[1:]}

    def order(layers: Sequence[str]) -> list[tuple[int, str]]:
        return [(index, copy) for index, copy in repeats.order(layers) if copy not in unwritten]

    graph, model = network.model.graph, onnx.ModelProto()
    owners = {name: repeats.layer_of(node.name) for node in _nested(graph.node) for name in node.output if name}
    entries, exits = _hidden_states(graph, repeats, owners)
    owners |= cache_layers(network) | {x.name: repeats.layer_of(x.name) for x in graph.initializer}

    def each_copy(names: Iterable[str]) -> dict[str, str]:
        return {renamed(x, owners.get(x, ""), copy): x for x in names for copy in repeats.copies(owners.get(x, ""))}

    model.CopyFrom(network.model)
    for field in ("input", "output", "initializer", "value_info"):
        items = getattr(graph, field)
        model.graph.ClearField(field)
        for index, copy in order([owners.get(item.name, "") for item in items]):
            getattr(model.graph, field).append(item := items[index])
            getattr(model.graph, field)[-1].name = renamed(item.name, owners.get(item.name, ""), copy)
    model.graph.ClearField("node")
    layers, results, hidden = [repeats.layer_of(node.name) for node in graph.node], set(exits.values()), ""
    for index, copy in order(layers):
        layer, source = layers[index], graph.node[index]
        model.graph.node.append(source)
        for node in _nested([model.graph.node[-1]]):
            node.name = renamed(node.name, layer, copy)
            for names in (node.input, node.output):
                for i, name in enumerate(names):
                    if layer and owners.get(name) == layer:
                        names[i] = renamed(name, layer, copy)
                    elif hidden and (name in results or name == entries.get(layer)):
                        names[i] = hidden
            for output in (output for attribute in node.attribute for output in attribute.g.output):
                output.name = renamed(output.name, layer, copy)
        if exits.get(layer) in source.output:
            hidden = renamed(exits[layer], layer, copy)
    packed = {name: network.packed[written] for name, written in each_copy(network.packed).items()}
    return network._replace(model=model, packed=packed, spared=tuple(each_copy(network.spared)), repeats=kept)


def _hidden_states(
    graph: onnx.GraphProto, repeats: Repeats, owners: Mapping[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """For each layer, the first computed tensor that it takes from outside, and the one that it hands on."""
    entries: dict[str, str] = {}
    exits: dict[str, str] = {}
    for node in _nested(graph.node):
        layer = repeats.layer_of(node.name)
        for name in (name for name in node.input if owners.get(name, layer) != layer):
            if layer:
                entries.setdefault(layer, name)
            if owners[name]:
                exits[owners[name]] = name
    return entries, exits
