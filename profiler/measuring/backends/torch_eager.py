"""Eager PyTorch as a back end: a module runs as it is, and a task or a model file is translated into one."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from cdmpp.e2e.case import Case
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.passes.pytorch.operators import FindOperators
from cdmpp.e2e.passes.training.backward import trained_weights
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Backend, Executable, LoadedModel
from cdmpp.profiler.measuring.host import Host, Setup, describe_machine
from cdmpp.profiler.measuring.models import RunnableModel
from cdmpp.profiler.measuring.operands import Array, Operand
from cdmpp.profiler.measuring.task_text import read_task, task_text
from cdmpp.profiler.measuring.weights import constants_of, read_stored

if TYPE_CHECKING:
    import torch

_PROVIDERS = ("cpu", "cuda")
_STRIDE_MARKS = ("access", "order", "channels_last", "compiled")  # of `passes/pytorch/strides.py`; ONNX has none


class TorchEagerBackend(Backend):
    title = "PyTorch"
    rewriting_note = "PyTorch ran cdmpp's translation of the model, with one call for each of its operators."
    default_tf32_is_for_convolutions = True
    times_kernels_itself = True
    compiles: ClassVar[bool] = False

    @staticmethod
    def prepare() -> None:
        if importlib.util.find_spec("torch"):  # `with_library` says what is missing.
            importlib.import_module("cdmpp.e2e.lowering.to_torch")

    @staticmethod
    def with_library(host: Host, setup: Setup) -> Host:
        if setup.provider not in _PROVIDERS:
            raise DeviceError(f"PyTorch has no provider '{setup.provider}' in cdmpp, only {' and '.join(_PROVIDERS)}.")
        if not importlib.util.find_spec("torch"):
            raise DeviceError(f"--runtime {setup.runtime} needs PyTorch. Run: pip install torch")
        return host._replace(library=f"torch {importlib.import_module('torch').__version__}")

    @classmethod
    def detect_host(cls, setup: Setup, cores: int) -> Host:
        host = cls.with_library(describe_machine(setup, cores), setup)
        from cdmpp.profiler.measuring.torch_steps import describe_gpu

        return host._replace(**describe_gpu()) if setup.on_nvidia else host

    @staticmethod
    def runs_tf32(dtype: str | None) -> bool:
        return dtype != "fp32"

    def define(self, task: Task, inputs: Sequence[Operand]) -> str:
        """A whole network comes as one opaque task, whose operators are still to be found."""
        if task.kind == "opaque":
            graph = FindOperators(fused_attention=True)(task.graph)
            task = replace(task, nodes=graph.nodes, tensors=graph.tensors)
        return task_text(task)

    def build(self, definition: str, schedule: str) -> bytes:
        return definition.encode()

    def references(self, task: Task, definition: str, inputs: Sequence[Array]) -> list[list[Array]]:
        nodes = (replace(x, attrs={k: v for k, v in x.attrs.items() if k not in _STRIDE_MARKS}) for x in task.nodes)
        return super().references(replace(task, nodes=tuple(nodes)), definition, inputs)

    def load(self, binary: bytes, inputs: Sequence[Array], outputs: Sequence[Operand]) -> Executable:
        from cdmpp.e2e.lowering.to_torch import from_numpy, to_torch
        from cdmpp.profiler.measuring.torch_steps import kernel_executable, model_executable, step_of

        task = read_task(binary.decode())
        values = dict(zip(task.inputs, inputs, strict=True))
        constants = {name: value for name, value in values.items() if task.tensors[name].constant}
        data = [_strided(task, x, from_numpy(values[x])) for x in task.graph.leaves if x not in constants]
        case = Case(layout="nhwc" if any(node.attrs.get("channels_last") for node in task.nodes) else "nchw")
        step = step_of(to_torch(task.graph, constants), data, {}, case, self.setup, self.compiles)
        if task.kind != "opaque":
            return kernel_executable(step, self.setup)
        (executable := model_executable(step, self.setup)).run(1)  # Compiling is part of loading.
        return executable

    def load_model(self, model: RunnableModel, schedules: Mapping[str, str]) -> LoadedModel:
        """PyTorch itself makes the casts, the copies and the backward pass that an estimate has to foresee."""
        from cdmpp.e2e.lowering.to_torch import from_numpy, to_torch
        from cdmpp.profiler.measuring.own_modules import build_module
        from cdmpp.profiler.measuring.torch_steps import model_executable, placement, step_of

        if model.module_shapes is not None:
            own = build_module(model.label, model.module_shapes, placement(model.case, self.setup))
            step = step_of(own.module, own.args, own.keywords, model.case, self.setup, self.compiles)
            return LoadedModel(model_executable(step, self.setup), own.weights, rewritten=False)
        case, (constants, origin) = model.case, constants_of(model, read_stored(model))
        graph = FindOperators(fused_attention=case.attention != "plain")(model.graph)
        module = to_torch(graph, constants, set(trained_weights(graph, model.frozen)) if case.train else ())
        feeds = model.random_inputs()
        data = [from_numpy(feeds[name]) for name in graph.leaves if name not in constants]
        step = step_of(module, data, {}, case, self.setup, self.compiles)
        return LoadedModel(model_executable(step, self.setup), origin, rewritten=True)


BACKEND = TorchEagerBackend


def _strided(task: Task, name: str, tensor: "torch.Tensor") -> "torch.Tensor":
    """A task's input, laid out as in its model: attention's keys, and what a transposing kernel reads, are views."""
    if task.kind == "attention":
        is_transposed = name == task.having(ops.PRODUCTS)[0].inputs[1]
    else:
        is_transposed = task.nodes[0].attrs.get("access") == "transposed" and name == task.nodes[0].inputs[-1]
    axes = [axis for axis, size in enumerate(tensor.shape) if size > 1][-2:]
    return tensor.transpose(*axes).contiguous().transpose(*axes) if is_transposed and len(axes) == 2 else tensor
