"""What tests in several folders share."""

import csv
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.loading.load import load, model_inputs, trace
from cdmpp.e2e.loading.sizes import Sizes, bind
from cdmpp.e2e.loading.wiring import Wiring
from cdmpp.e2e.lowering.to_onnx import UnwritableError, to_onnx
from cdmpp.e2e.runtimes import find_runtime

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
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}, "custom" : 1, "com.microsoft" : 1]> {text}'
    )
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        proto.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.5, shape).astype(np.float32), name))
    return proto


def graph_of(proto, **sizes):
    return load(proto, Sizes(**sizes)).graph


def kernels_of(proto, **sizes):
    return [task for task in find_runtime("vendor").fuse(graph_of(proto, **sizes)) if task.kind != "view"]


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


def run_tasks(tasks, values):
    """Compile each distinct task for this CPU, and run all of them in order. Their outputs join `values`."""
    import tvm

    from cdmpp.e2e.lowering.tir import lower

    compiled = {}
    for task in tasks:
        if task.key not in compiled:
            compiled[task.key] = tvm.compile(lower(task), target="llvm").jit()
        inputs = [tvm.runtime.tensor(np.array(values[name], order="C")) for name in task.inputs]
        outputs = [tvm.runtime.empty(task.tensors[name].shape, task.tensors[name].dtype) for name in task.outputs]
        compiled[task.key]["main"](*inputs, *outputs)
        values.update({name: array.numpy() for name, array in zip(task.outputs, outputs, strict=True)})


def run_rewritten(graph, values):
    """The graph's outputs from ONNX Runtime, on our own writing of it. None if it has an operator of ours alone."""
    try:
        proto = to_onnx(graph)
    except UnwritableError:
        return None
    found = run_onnxruntime(proto, {name: np.asarray(values[name]) for name in graph.leaves}, list(graph.outputs))
    return [found[name] for name in graph.outputs]


def run_model(proto, feeds, tolerance=1e-4):
    """The model's outputs, in order, from our own tasks. `feeds` has a value for every input.

    The graph, written back as ONNX, has to give the same.
    """
    sizes = Sizes(shapes={name: value.shape for name, value in feeds.items()})
    types = model_inputs(proto)
    traced = trace(Wiring(proto), types, bind({name: typed.shape for name, typed in types.items()}, sizes), sizes)
    graph, nodes = load(proto, sizes).graph, traced.graph.nodes
    values = (
        {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer} | dict(traced.values) | feeds
    )
    # What an engine would work out once, from the weights.
    for node in (node for node in nodes if node.output not in graph.producer):
        if node.op == ops.OPAQUE:
            values |= run_onnxruntime(proto, feeds, list(node.outputs))
        else:
            inputs = tuple(dict.fromkeys(node.inputs))
            run_tasks([Task("pointwise", (node,), inputs, node.outputs, traced.graph.tensors)], values)
    run_tasks(find_runtime("vendor").fuse(graph), values)
    for name, rewritten in zip(graph.outputs, run_rewritten(graph, values) or (), strict=False):
        np.testing.assert_allclose(
            rewritten, values[name], tolerance, tolerance, strict=True, err_msg=f"rewritten {name}"
        )
    return [values[name] for name in graph.outputs[: len(proto.graph.output)]]


def assert_tasks_match_onnxruntime(proto, tolerance=1e-4, feeds=None, **sizes):
    """Inputs that `feeds` lacks are random. An output whose size depends on the data is compared as far as it goes."""
    random, types, feeds = np.random.default_rng(1), model_inputs(proto), dict(feeds or {})
    shapes = {name: value.shape for name, value in feeds.items()}
    for name, shape in bind({k: v.shape for k, v in types.items()}, Sizes(shapes=shapes, **sizes)).shapes.items():
        dtype = types[name].dtype
        whole = (np.arange(np.prod(shape)).reshape(shape) % 3 < 2) if "mask" in name else random.integers(0, 3, shape)
        feeds.setdefault(name, np.asarray(random.normal(size=shape) if "float" in dtype else whole).astype(dtype))
    expected = run_onnxruntime(proto, feeds, [info.name for info in proto.graph.output])
    selects = any(node.op_type in ("Compress", "NonMaxSuppression", "NonZero") for node in proto.graph.node)
    for actual, (name, wanted) in zip(run_model(proto, feeds, tolerance), expected.items(), strict=True):
        actual = actual[tuple(map(slice, wanted.shape))] if selects else actual
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance, strict=True, err_msg=name)
