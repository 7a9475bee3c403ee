"""Read the networks' weights out of a predictor's ONNX file, and write adapted ones back into it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx
import torch
from onnx import numpy_helper

from cdmpp.predictor.ast.compact import to_width
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import Predictor


def read_members(predictor: Predictor, *like: Samples) -> list[Network]:
    """Each network with only the heads that `like` is for. Each head reads the features that the card names."""
    settings, model = Settings.from_card(predictor.card["settings"]), onnx.ModelProto.FromString(predictor.network)
    stored = {tensor.name: tensor for tensor in model.graph.initializer}

    def as_stored(samples: Samples) -> Samples:
        inputs = samples.inputs.select(predictor.features[samples.inputs.head])
        if not inputs.names.leaves and inputs.head == GPU_LIBRARY:
            return replace(samples, inputs=inputs)
        leaves = to_width(inputs.leaves, stored["members.0.scale_leaves.middle"].dims[0])
        return replace(samples, inputs=replace(inputs, leaves=leaves))

    sized = list(map(as_stored, like))
    members = [Network(sized, settings).eval() for _ in range(settings.members)]
    for weights, name, transposed in _places(model, members):
        values = torch.tensor(numpy_helper.to_array(stored[name]))
        weights.copy_(values.T if transposed else values)
    return members


def read_frames(predictor: Predictor, without: str) -> list[Network]:
    """Each network with all of its heads but one."""

    def blank(head: str) -> Samples:
        names, one = predictor.features[head], np.ones(1)
        leaves, task, device = (np.ones((1, len(columns)), np.float32) for columns in names)
        return Samples.of(
            Inputs(head, names, leaves[None], np.ones((1, 1), np.float32), task, device, one, one, one), one
        )

    return read_members(predictor, *(blank(head) for head in predictor.runtimes if head != without))


def with_members(predictor: Predictor, members: Sequence[Network]) -> bytes:
    """The predictor's network with these weights, cut down to their head."""
    model = onnx.ModelProto.FromString(predictor.network)
    stored, graph = {tensor.name: tensor for tensor in model.graph.initializer}, model.graph
    for weights, name, transposed in _places(model, members):
        stored[name].CopyFrom(
            numpy_helper.from_array((weights.T if transposed else weights).contiguous().numpy(), name)
        )
    needed, nodes = set(members[0].heads), list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(node.input)
            nodes.insert(0, node)
    outputs = [info for info in graph.output if info.name in members[0].heads]
    weights_kept = [tensor for tensor in graph.initializer if tensor.name in needed]
    graph.CopyFrom(onnx.helper.make_graph(nodes, graph.name, graph.input, outputs, weights_kept))
    return bytes(model.SerializeToString())


def _places(model: onnx.ModelProto, members: Sequence[Network]) -> Iterator[tuple[torch.Tensor, str, bool]]:
    """Each tensor of the networks, the initialiser that holds it, and whether that is its transpose.

    The exporter renames some. Those are found from the named one that the next node reads.
    """
    graph = model.graph
    stored = {tensor.name for tensor in graph.initializer}
    writer = {name: node for node in graph.node for name in node.output}
    reader = {name: node for node in graph.node for name in node.input}
    for number, member in enumerate(members):
        for key, weights in member.state_dict().items():
            layer, _, field = (name := f"members.{number}.{key}").rpartition(".")
            if name in stored:
                yield weights, name, False
            elif field == "weight":
                yield weights, writer[reader[f"{layer}.bias"].input[0]].input[1], True
            else:
                yield weights, _scale_figure(writer, reader, layer, field), False


def _scale_figure(writer: dict[str, onnx.NodeProto], reader: dict[str, onnx.NodeProto], layer: str, field: str) -> str:
    """Members have equal scales, of which the exporter keeps the first."""
    first = "members.0." + layer.split(".", 2)[2]
    if field in ("middle", "gain"):
        return f"{first}.{field}"
    upper = writer[reader[f"{first}.middle"].input[0]]
    return str((upper if field == "high" else writer[upper.input[0]]).input[1])
