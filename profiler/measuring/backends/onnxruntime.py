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
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.loading.load import model_inputs
from cdmpp.e2e.lowering.to_onnx import UnwritableError, elem_type, to_onnx
from cdmpp.e2e.operators import RELAX, RELAY
from cdmpp.e2e.operators.onnx_inference import read_type
from cdmpp.errors import DeviceError, suggestion
from cdmpp.profiler.measuring import nvidia
from cdmpp.profiler.measuring.backends.backend import Backend, Executable, LoadedModel
from cdmpp.profiler.measuring.host import Host, Setup, provider_name
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.operands import Array, Operand, random_values
from cdmpp.profiler.measuring.ort import channel_blocks, tensorrt
from cdmpp.profiler.measuring.ort.sessions import open_session, session_options, switch_tf32
from cdmpp.profiler.measuring.timing import looped
from cdmpp.profiler.measuring.weights import constants_of, read_stored
from cdmpp.zoo.dtypes import width_of

_ABOUT = "cdmpp.task"
_MOST_INLINE = 4096  # elements; shape inference cannot read a weight that lies outside the model
_LEAST_BLOCK = 8  # channels


class OnnxRuntimeBackend(Backend):
    title = "ONNX Runtime"
    blocking_providers = ("cpu",)
    rewriting_note = "ONNX Runtime cannot take this model as it is, so it ran cdmpp's rewriting of it."

    @staticmethod
    def prepare() -> None:
        importlib.import_module("onnxruntime")

    @staticmethod
    def with_library(host: Host, setup: Setup) -> Host:
        import onnxruntime

        here = list(map(provider_name, onnxruntime.get_available_providers()))
        if setup.provider not in here:
            hint = suggestion(setup.provider, here)
            if setup.on_nvidia:
                hint = f" An NVIDIA GPU needs onnxruntime-gpu, installed after onnxruntime. {nvidia.INSTALL}"
            raise DeviceError(f"ONNX Runtime has no provider '{setup.provider}' here, only {', '.join(here)}.{hint}")
        return host._replace(library=f"onnxruntime {onnxruntime.__version__}")

    @staticmethod
    def runs_tf32(dtype: str | None) -> bool:
        return dtype != "fp32"

    @property
    def channel_block(self) -> int:
        if self.setup.provider in self.blocking_providers and "x86_64" in self.host.system:
            return max(int(self.host.vector_bytes // width_of("fp32")), _LEAST_BLOCK)
        return 0

    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        """Every input of the task is one of the model. A weight is an initialiser as well, without its values."""
        _refuse_bf16(operand.dtype for operand in inputs)
        model = to_onnx(task.graph)
        for name in task.inputs:
            if (tensor := task.tensors[name]).constant:
                model.graph.initializer.add(name=name, dims=tensor.shape, data_type=elem_type(tensor.dtype))
        about = {"kind": task.kind, "layout": task.layout, "in_blocks": blocked_inputs(task, self.channel_block)}
        model.metadata_props.add(key=_ABOUT, value=json.dumps(about))
        return base64.b64encode(model.SerializeToString()).decode()

    def build(self, definition: str, schedule: str) -> bytes:
        return base64.b64decode(definition)

    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Executable:
        model = onnx.ModelProto.FromString(binary)
        feeds = {info.name: array for info, array in zip(model.graph.input, inputs, strict=True)}
        weights = {tensor.name: feeds.pop(tensor.name) for tensor in model.graph.initializer}
        about, block = about_task(model), self.channel_block
        layout, images = about["layout"], {name: feeds[name] for name in about["in_blocks"]}
        if layout == "blocked":
            channel_blocks.with_lead_ins(model, images)
            model = optimised_graph(model, weights)
            channel_blocks.bare(model, list(images), block)
            weights = {}
        elif layout in ("to-blocks", "from-blocks"):
            channel_blocks.reorder(model, to_blocks=layout == "to-blocks", block=block)
        feeds |= {name: channel_blocks.into_blocks(image, block) for name, image in images.items()}
        executable = load_proto(self.setup, model, weights, feeds, wholly=True, lays_out=not layout)
        if layout not in ("blocked", "to-blocks"):
            return executable._replace(is_model=about["kind"] == "opaque")
        (out,) = outputs
        return Executable(
            executable.run, lambda: [channel_blocks.out_of_blocks(executable.outputs()[0], out.shape[1], block)]
        )

    def load_model(self, model: RunnableModel, schedules: Mapping[str, str]) -> LoadedModel:
        stored, feeds = read_stored(model), model.random_inputs()
        if _needs_rewriting(model, stored.model):
            constants, origin = constants_of(model, stored)
            try:
                proto = to_onnx(model.graph)
            except UnwritableError as error:
                raise RuntimeError(f"it has to be rewritten for these flags or this format, and {error}") from None
            return LoadedModel(load_proto(self.setup, proto, constants, feeds, wholly=False), origin, rewritten=True)
        inputs = model_inputs(stored.model)
        weight_inputs = [name for name in inputs if name in model.graph.inputs and name not in feeds]
        feeds |= random_values(model.graph, weight_inputs)
        for name, typed in inputs.items():
            if name not in feeds:  # Nothing reads it, but ONNX Runtime insists on it.
                shape = tuple(size if isinstance(size, int) else 1 for size in typed.shape or ())
                feeds[name] = Operand(shape, typed.dtype).array(0)
        executable = load_proto(self.setup, stored.model, stored.outside, {x: feeds[x] for x in inputs}, wholly=False)
        is_module = model.module_shapes is not None  # Its ONNX is cdmpp's trace of it.
        return LoadedModel(executable, stored.origin(more_random=bool(weight_inputs)), rewritten=is_module)


BACKEND = OnnxRuntimeBackend


def _needs_rewriting(model: RunnableModel, proto: onnx.ModelProto) -> bool:
    """Whether the model was converted, resized, or read into operators that only cdmpp knows."""
    tensors = model.graph.tensors
    resized = any(
        isinstance(stated, int) and stated > 0 and stated != size
        for name, typed in model_inputs(proto).items()
        if name in model.graph.inputs
        for stated, size in zip(typed.shape or (), tensors[name].shape, strict=False)
    )
    # The file does not run at another batch than its graph was written for, nor with a batch written as 0.
    traced, stated = model.unfolded.tensors, (read_type(info.type).shape for info in proto.graph.input)
    resized |= any(traced[name].shape != tensors[name].shape for name in model.graph.inputs)
    resized |= any(shape and len(shape) > 1 and shape[0] == 0 for shape in stated)
    return resized or model.converted or any(node.domain in (RELAY, RELAX) for node in proto.graph.node)


def about_task(model: onnx.ModelProto) -> dict[str, Any]:
    """What a stored task says of itself beside its operators."""
    stated = {entry.key: entry.value for entry in model.metadata_props}.get(_ABOUT, "{}")
    return {"kind": "", "layout": "", "in_blocks": []} | dict(json.loads(stated))


def optimised_graph(model: onnx.ModelProto, weights: Mapping[str, Array]) -> onnx.ModelProto:
    """The graph that the CPU provider makes of the model with these weights. `model` is changed."""
    _declare(model, weights, most_inline=2**31)
    return channel_blocks.optimised(model, session_options(threads=1))


def load_proto(
    setup: Setup,
    model: onnx.ModelProto,
    weights: Mapping[str, Array],
    feeds: Mapping[str, Array],
    *,
    wholly: bool,
    lays_out: bool = True,
) -> Executable:
    """`model` is changed. With `wholly`, no node may fall back to the CPU; in a whole model, shape arithmetic does.

    Unless it `lays_out`, ONNX Runtime leaves the layout of each image as it is.
    """
    _refuse_bf16(array.dtype.name for array in feeds.values())
    if setup.on_nvidia:
        switch_tf32(on=setup.tf32)
    options = session_options(setup.threads)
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
        executable = _bound(setup, open_session(setup, model.SerializeToString(), options, own_options), feeds, large)
        if setup.engine_build_s:
            executable.run(1)
    return executable


def _bound(setup: Setup, session: Any, feeds: Mapping[str, Array], large: object) -> Executable:
    """The session does not own its `large` weights, so the program keeps them alive."""
    place, binding = "cuda" if setup.on_nvidia else "cpu", session.io_binding()
    values = {name: _value(array, place) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for info in session.get_outputs():
        binding.bind_output(info.name, place)

    def run(calls: int, _alive: object = (large, values)) -> float:
        return looped(lambda: session.run_with_iobinding(binding), calls, binding.synchronize_outputs)

    return Executable(run, lambda: list(binding.copy_outputs_to_cpu()))


def _refuse_bf16(dtypes: Iterable[str]) -> None:
    if "bfloat16" in dtypes:
        raise RuntimeError("ONNX Runtime takes no bf16 inputs from NumPy")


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
