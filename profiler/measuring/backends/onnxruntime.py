"""ONNX Runtime as a back end: each task is a small model, and the runtime chooses its kernels."""

import base64
import contextlib
import importlib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import numpy_helper

from cdmpp.e2e.fusion.channel_blocks import blocked_inputs
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.lowering.to_onnx import elem_type, to_onnx
from cdmpp.e2e.passes.convert import converted
from cdmpp.profiler.measuring.backends import channel_blocks, tensorrt
from cdmpp.profiler.measuring.backends.backend import Backend, Program
from cdmpp.profiler.measuring.backends.providers import open_session, switch_tf32
from cdmpp.profiler.measuring.host import Setup, block_of
from cdmpp.profiler.measuring.operands import Array, Operand
from cdmpp.profiler.measuring.timing import looped

_ABOUT = "cdmpp.task"
_MOST_INLINE = 4096  # elements; shape inference cannot read a weight that lies outside the model


class OnnxRuntimeBackend(Backend):
    @staticmethod
    def prepare() -> None:
        importlib.import_module("onnxruntime")

    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        """Every input of the task is one of the model. A weight is an initialiser as well, without its values."""
        _refuse_bf16(operand.dtype for operand in inputs)
        model = to_onnx(task.graph)
        for name in task.inputs:
            if (tensor := task.tensors[name]).constant:
                model.graph.initializer.add(name=name, dims=tensor.shape, data_type=elem_type(tensor.dtype))
        model.metadata_props.add(key=_ABOUT, value=json.dumps(_about(task, block_of(self.host, self.setup))))
        return base64.b64encode(model.SerializeToString()).decode()

    def draw(self, definition: str, seed: int) -> str:
        return ""

    def build(self, definition: str, schedule: str) -> bytes:
        return base64.b64decode(definition)

    def references(self, task: Task, definition: str, inputs: Sequence[Array]) -> list[list[Array]]:
        return [run_plainly(task.graph, inputs)]

    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Program:
        model = onnx.ModelProto.FromString(binary)
        feeds = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
        weights = {tensor.name: feeds.pop(tensor.name) for tensor in model.graph.initializer}
        about, block = about_task(model), block_of(self.host, self.setup)
        layout, images = about["layout"], {name: feeds[name] for name in about["in_blocks"]}
        if layout == "blocked":
            channel_blocks.with_lead_ins(model, images)
            model = optimised_graph(model, weights)
            channel_blocks.bare(model, list(images), block)
            weights = {}
        elif layout in ("to-blocks", "from-blocks"):
            channel_blocks.reorder(model, to_blocks=layout == "to-blocks", block=block)
        feeds |= {name: channel_blocks.into_blocks(image, block) for name, image in images.items()}
        program = load_model(self.setup, model, weights, feeds, wholly=True, lays_out=not layout)
        if layout not in ("blocked", "to-blocks"):
            return program._replace(is_model=about["kind"] == "opaque")
        (out,) = outputs
        return Program(program.run, lambda: [channel_blocks.out_of_blocks(program.outputs()[0], out.shape[1], block)])


def _about(task: Task, block: int) -> dict[str, Any]:
    return {"kind": task.kind, "layout": task.layout, "in_blocks": blocked_inputs(task, block)}


def about_task(model: onnx.ModelProto) -> dict[str, Any]:
    """What a stored task says of itself beside its operators."""
    stated: dict[str, Any] = next(
        (json.loads(entry.value) for entry in model.metadata_props if entry.key == _ABOUT), {}
    )
    return {"kind": "", "layout": "", "in_blocks": []} | dict(stated)


def optimised_graph(model: onnx.ModelProto, weights: Mapping[str, Array]) -> onnx.ModelProto:
    """`model` is changed."""
    _declare(model, weights, most_inline=2**31)
    return channel_blocks.optimised(model, _options(threads=1))


def run_plainly(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """On the CPU, in fp32, and with no optimisation of the graph."""
    import onnxruntime

    graph, options = converted(graph, "fp32"), _options(threads=1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    model = to_onnx(graph).SerializeToString()
    feeds = {name: x.astype(graph.tensors[name].dtype) for name, x in zip(graph.leaves, inputs, strict=True)}
    return list(onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds))


def load_model(
    setup: Setup,
    model: onnx.ModelProto,
    weights: Mapping[str, Array],
    feeds: Mapping[str, Array],
    *,
    wholly: bool,
    lays_out: bool = True,
) -> Program:
    """`model` is changed. With `wholly`, no node may fall back to the CPU; in a whole model, shape arithmetic does.

    Unless it `lays_out`, ONNX Runtime leaves the layout of each image as it is.
    """
    _refuse_bf16(array.dtype.name for array in feeds.values())
    if setup.on_nvidia:
        switch_tf32(on=setup.tf32)
    options = _options(setup.threads)
    if not lays_out:
        options.add_session_config_entry("optimization.disable_specified_optimizers", "NchwcTransformer")
    large = {name: _value(weights[name], "cpu") for name in _declare(model, weights)}
    if large:
        options.add_external_initializers(list(large), list(large.values()))
    if wholly and setup.provider != "cpu":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    with contextlib.ExitStack() as stack:
        own_options = {}
        if setup.provider == "tensorrt":
            own_options = stack.enter_context(tensorrt.engine_options(setup, model, weights, feeds))
        program = _bound(setup, open_session(setup, model.SerializeToString(), options, own_options), feeds, large)
        if setup.engine_build_s:
            program.run(1)
    return program


def _bound(setup: Setup, session: Any, feeds: Mapping[str, Array], large: object) -> Program:
    """The session does not own its `large` weights, so the program keeps them alive."""
    place, binding = "cuda" if setup.on_nvidia else "cpu", session.io_binding()
    values = {name: _value(array, place) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for info in session.get_outputs():
        binding.bind_output(info.name, place)

    def run(calls: int, _alive: object = (large, values)) -> float:
        return looped(lambda: session.run_with_iobinding(binding), calls, binding.synchronize_outputs)

    return Program(run, lambda: list(binding.copy_outputs_to_cpu()))


def _refuse_bf16(dtypes: Iterable[str]) -> None:
    if "bfloat16" in dtypes:
        raise RuntimeError("ONNX Runtime takes no bf16 inputs from NumPy")


def _options(threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return options


def _declare(model: onnx.ModelProto, weights: Mapping[str, Array], most_inline: int = _MOST_INLINE) -> list[str]:
    """Make initialisers of the weights, and return those that stay outside, since a model holds 2 GB at most."""
    graph = model.graph
    lists: list[Any] = [graph.input, graph.initializer]
    for entries in lists:
        for position in reversed([i for i, entry in enumerate(entries) if entry.name in weights]):
            del entries[position]
    model.ir_version = max(model.ir_version, 4)  # before that, each had to be an input too
    large = [name for name, array in weights.items() if array.size > most_inline and array.dtype.isbuiltin == 1]
    for name, array in weights.items():
        if name in large:
            tensor = graph.initializer.add(name=name, dims=array.shape, data_type=elem_type(array.dtype))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="memory")
        else:
            graph.initializer.append(numpy_helper.from_array(array, name))
    return large


def _value(array: Array, place: str) -> Any:
    from onnxruntime import OrtValue

    return OrtValue.ortvalue_from_numpy(array if array.flags.c_contiguous else array.copy(), place, 0)
