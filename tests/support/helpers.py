"""What tests in several folders share."""

import csv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from cdmpp.e2e.fuse import fuse
from cdmpp.e2e.load import load
from cdmpp.e2e.sizes import Sizes

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the data folder ../shared")


def shared_rows(name):
    if not SHARED.is_dir():
        return []
    with (SHARED / name).open(newline="") as file:
        return list(csv.DictReader(file))


def model(text, opset=20, **weights):
    """A model from ONNX's text syntax. Each keyword is a random float weight, given by its shape."""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1]> {text}')
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.5, shape).astype(np.float32), name))
    return proto


def graph_of(proto, **sizes):
    return load(proto, Sizes(**sizes)).graph


def kernels_of(proto, **sizes):
    return [task for task in fuse(graph_of(proto, **sizes)) if task.kind != "view"]


def with_random_weights(proto):
    """Fill in the external weights, at a scale that neither blows activations up nor lets them die."""
    random = np.random.default_rng(0)
    for tensor in proto.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            shape = tuple(tensor.dims)
            if len(shape) == 1:
                value = random.uniform(0.5, 1.5, shape) * (0.1 if tensor.name.endswith(("bias", "mean")) else 1)
            else:
                value = random.normal(0, (shape[0] if len(shape) == 2 else np.prod(shape[1:])) ** -0.5, shape)
            tensor.CopyFrom(numpy_helper.from_array(value.astype(np.float32), tensor.name))
    return proto


def run_onnxruntime(proto, feeds, names):
    probe = onnx.ModelProto()
    probe.CopyFrom(proto)
    probe.graph.ClearField("output")
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return dict(
        zip(names, onnxruntime.InferenceSession(probe.SerializeToString(), options).run(names, feeds), strict=True)
    )


def run_tasks(graph, values):
    """Compile each distinct task for this CPU, and run all of them in order. `values`: the inputs and constants."""
    import tvm

    from cdmpp.e2e.lower import lower

    arrays = {name: tvm.runtime.tensor(np.array(value, order="C")) for name, value in values.items()}
    compiled = {}
    for task in fuse(graph):
        if task.key not in compiled:
            compiled[task.key] = tvm.compile(lower(task), target="llvm").jit()
        for name in task.outputs:
            arrays[name] = tvm.runtime.empty(graph.tensors[name].shape, graph.tensors[name].dtype)
        compiled[task.key]["main"](*(arrays[name] for name in (*task.inputs, *task.outputs)))
    return {name: arrays[name].numpy() for name in graph.outputs}


def assert_tasks_match_onnxruntime(proto, tolerance=1e-4, **sizes):
    graph, random = graph_of(proto, **sizes), np.random.default_rng(1)
    feeds = {}
    for name in graph.inputs:
        shape, dtype = graph.tensors[name].shape, graph.tensors[name].dtype
        whole = (np.arange(np.prod(shape)).reshape(shape) % 3 < 2) if "mask" in name else random.integers(0, 3, shape)
        feeds[name] = np.asarray(random.normal(size=shape) if "float" in dtype else whole).astype(dtype)
    constants = sorted({name for node in graph.nodes for name in node.inputs if graph.tensors[name].constant})
    expected = run_onnxruntime(proto, feeds, [*graph.outputs, *constants])
    actual = run_tasks(graph, feeds | {name: expected[name] for name in constants})
    assert actual
    for name, value in actual.items():
        np.testing.assert_allclose(value, expected[name], rtol=tolerance, atol=tolerance, strict=True, err_msg=name)
