"""Time a task as it runs inside a model on x86: on images that are in blocks of channels already.

Alone, ONNX Runtime would wrap it in reorders. So it optimises the task, and those are then cut away.
"""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cdmpp.e2e.fusion.channel_blocks import CHANNELS_FIRST, CHANNELS_LAST
from cdmpp.profiler.measuring.operands import Array

NCHWC = "com.microsoft.nchwc"

_LEAD_IN = " (lead-in)"


def optimised(model: onnx.ModelProto, options: Any) -> onnx.ModelProto:
    """The graph that ONNX Runtime's CPU provider runs, as it writes it out."""
    import onnxruntime

    with tempfile.TemporaryDirectory(prefix="cdmpp-") as folder:
        options.optimized_model_filepath = str(path := Path(folder, "optimised.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        return onnx.ModelProto.FromString(path.read_bytes())


def with_lead_ins(model: onnx.ModelProto, images: Mapping[str, Array]) -> None:
    """Put a convolution before each image, since most operators take to blocks only when their inputs come so."""
    graph, nodes = model.graph, []
    for name, image in images.items():
        channels, ones = image.shape[1], f"{name} (ones)"
        graph.initializer.append(numpy_helper.from_array(np.ones((channels, 1, 1, 1), np.float32), ones))
        nodes.append(helper.make_node("Conv", [name, ones], [name + _LEAD_IN], group=channels))
        # As an output of the graph, it fuses with nothing.
        graph.output.append(helper.make_tensor_value_info(name + _LEAD_IN, onnx.TensorProto.FLOAT, image.shape))
        for node in graph.node:
            node.input[:] = [x + _LEAD_IN if x == name else x for x in node.input]
    for node in nodes:
        graph.node.insert(0, node)


def bare(model: onnx.ModelProto, images: Sequence[str], block: int) -> None:
    """Cut the lead-ins and the last reorder from an optimised model. Its images and its output are then in blocks."""
    graph = model.graph
    writer = {node.output[0]: node for node in graph.node}
    exits = {info.name: writer[info.name] for info in graph.output}
    if any(node.op_type != "ReorderOutput" for node in exits.values()):
        raise RuntimeError("ONNX Runtime does not run it in blocks of channels")
    (out,) = (info for info in graph.output if not info.name.endswith(_LEAD_IN))
    renamed = {exits[name + _LEAD_IN].input[0]: name for name in images} | {exits[out.name].input[0]: out.name}
    needed, kept = {exits[out.name].input[0]}, list[onnx.NodeProto]()
    for node in reversed(graph.node):
        if node.output[0] in needed and renamed.get(node.output[0]) not in images:
            needed.update(node.input)
            kept.insert(0, node)
    for node in kept:
        node.input[:], node.output[:] = ([renamed.get(x, x) for x in names] for names in (node.input, node.output))
    for info in (out, *(info for info in graph.input if info.name in images)):
        channels = info.type.tensor_type.shape.dim[1]
        channels.dim_value += -channels.dim_value % block
    weights = [tensor for tensor in graph.initializer if tensor.name in needed]
    inputs = [info for info in graph.input if info.name in needed or info.name in images]
    model.graph.CopyFrom(helper.make_graph(kept, graph.name, inputs, [out], weights))


def reorder(model: onnx.ModelProto, *, to_blocks: bool, block: int) -> None:
    """Make ONNX Runtime's own reorder of a task that copies an image, or moves its channels."""
    (node,), (source,), (out,) = model.graph.node, model.graph.input, model.graph.output
    last = any(tuple(attribute.ints) in (CHANNELS_FIRST, CHANNELS_LAST) for attribute in node.attribute)
    channels = (out if to_blocks else source).type.tensor_type.shape.dim[1]
    attrs = {"channels_last": int(last)} | ({} if to_blocks else {"channels": channels.dim_value})
    channels.dim_value += -channels.dim_value % block
    operator = "ReorderInput" if to_blocks else "ReorderOutput"
    node.CopyFrom(helper.make_node(operator, node.input, node.output, domain=NCHWC, **attrs))  # type: ignore[arg-type]
    model.opset_import.add(domain=NCHWC, version=1)


def into_blocks(image: Array, block: int) -> Array:
    """It keeps the shape of a plain image, with the channels padded."""
    padded = np.pad(image, [(0, 0), (0, -image.shape[1] % block), (0, 0), (0, 0)])
    batch, channels, height, width = padded.shape
    return padded.reshape(batch, channels // block, block, height, width).transpose(0, 1, 3, 4, 2).reshape(padded.shape)


def out_of_blocks(image: Array, channels: int, block: int) -> Array:
    batch, padded, height, width = image.shape
    plain = image.reshape(batch, padded // block, height, width, block).transpose(0, 1, 4, 2, 3).reshape(image.shape)
    return plain[:, :channels]
