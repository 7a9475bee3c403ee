"""Run any PyTorch module as people do, step by step, on the CPU or with CUDA. Only workers import this."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from cdmpp.e2e.case import Case
from cdmpp.e2e.ir.graph import FLOAT_DTYPES
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.backends.backend import Executable
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.operands import Array
from cdmpp.profiler.measuring.timing import looped
from cdmpp.zoo.dtypes import DTYPES

_LEARNING_RATE = 1e-6  # So small that the weights stay in range however long it runs.
_ADAM_EPSILON = 1e-4  # PyTorch's default is zero in fp16.
_IMAGE_RANK = 4
_TORCH_DTYPES = {name: getattr(torch, name) for name in FLOAT_DTYPES}
_GRAPH_S = 5e-4  # A CUDA graph holds as many calls as fill this time, beside which its own launch is short.
_CALLS_BEFORE_CAPTURE = 3


def describe_gpu() -> dict[str, Any]:
    """The first one that CUDA_VISIBLE_DEVICES leaves, as fields of a `Host`."""
    if not torch.version.cuda:
        raise DeviceError(f"PyTorch {torch.__version__} is built without CUDA. Install a build with it.")
    if not torch.cuda.is_available():
        raise DeviceError("There is no NVIDIA GPU to measure on: PyTorch finds none.")
    gpu = torch.cuda.get_device_properties(0)
    return {
        "gpu": gpu.name,
        "gpu_arch": f"sm_{gpu.major}{gpu.minor}",
        "gpu_sms": gpu.multi_processor_count,
        "gpu_bytes": gpu.total_memory,
        "gpu_driver": f"CUDA {torch.version.cuda}",
    }


def configure(setup: Setup) -> None:
    torch.set_num_threads(setup.threads)
    if setup.on_nvidia:
        torch.backends.cudnn.allow_tf32 = setup.runs_tf32("conv")
        torch.backends.cuda.matmul.allow_tf32 = setup.runs_tf32("matmul")


def _dtype_of(case: Case) -> torch.dtype | None:
    return _TORCH_DTYPES[DTYPES[case.dtype].storage] if case.dtype else None


def placement(case: Case, setup: Setup) -> Callable[[torch.Tensor], torch.Tensor]:
    """A function that gives a weight or an input the device, dtype and layout to run in."""
    stored = torch.float32 if case.autocast else _dtype_of(case)
    layout = torch.channels_last if case.layout == "nhwc" else torch.preserve_format

    def placed(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.to(setup.provider)
        own_layout = layout if tensor.dim() == _IMAGE_RANK else torch.preserve_format
        return tensor.to(setup.provider, stored, memory_format=own_layout)

    return placed


def step_of(
    module: torch.nn.Module, args: Sequence[Any], keywords: Mapping[str, Any], case: Case, setup: Setup, compiled: bool
) -> Callable[[], Any]:
    """One inference or training step, which returns the module's outputs. The module is moved and converted."""
    configure(setup)
    dtype, placed = _dtype_of(case), placement(case, setup)
    module._apply(placed)  # `Module.to` fails on a 5-D weight under channels last.
    with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
        module.train(case.train)
    args, keywords = pytree.tree_map_only(torch.Tensor, placed, (tuple(args), dict(keywords)))
    forward: Callable[..., Any] = module
    if compiled:
        torch.compiler.reset()  # It gives up on code that it has compiled too often.
        forward = torch.compile(module, dynamic=False)

    def call() -> Any:
        if not case.autocast:
            return forward(*args, **keywords)
        with torch.autocast(setup.provider, dtype):
            return forward(*args, **keywords)

    return _training(module, call, case.optimizer) if case.train else call


def _training(module: torch.nn.Module, forward: Callable[[], Any], optimizer_name: str) -> Callable[[], Any]:
    if not (weights := [weight for weight in module.parameters() if weight.requires_grad]):
        raise RuntimeError("it has no weights to train")
    optimizer: torch.optim.Optimizer | None = None
    if optimizer_name == "sgd":
        optimizer = torch.optim.SGD(weights, _LEARNING_RATE)
    elif optimizer_name == "adam":
        optimizer = torch.optim.Adam(weights, _LEARNING_RATE, eps=_ADAM_EPSILON)

    def step() -> Any:
        for weight in weights:
            weight.grad = None
        with torch.enable_grad():
            outputs = forward()
            results = [x for x in pytree.tree_leaves(outputs) if isinstance(x, torch.Tensor) and x.requires_grad]
            if not results:
                raise RuntimeError("none of its outputs depends on a weight that is trained")
            torch.autograd.backward([result.mean() for result in results])
        if optimizer:
            optimizer.step()
        return outputs

    return step


def model_executable(step: Callable[[], Any], setup: Setup) -> Executable:
    """By the host's clock, waiting for the device after each step."""

    def synchronised() -> None:
        step()
        torch.cuda.synchronize()

    @torch.no_grad()
    def run(calls: int) -> float:
        return looped(synchronised if setup.on_nvidia else step, calls)

    return Executable(run, lambda: _outputs(step), is_model=True)


@torch.no_grad()
def kernel_executable(step: Callable[[], Any], setup: Setup) -> Executable:
    """On a GPU it is replayed from a CUDA graph, so its time holds the gap to the next kernel, but no host time."""
    step()
    plain = model_executable(step, setup)._replace(is_model=False)
    if not setup.on_nvidia:
        return plain
    with torch.cuda.stream(torch.cuda.Stream()):  # PyTorch asks for a warm-up on a side stream.
        looped(step, _CALLS_BEFORE_CAPTURE, torch.cuda.synchronize)
    # An eager call is mostly host time, so a first graph has to tell how many calls fill one.
    copies = math.ceil(_GRAPH_S / plain.run(1))
    copies = math.ceil(_GRAPH_S / _replayed(step, copies)(1))
    return plain._replace(run=_replayed(step, copies))


def _replayed(step: Callable[[], Any], copies: int) -> Callable[[int], float]:
    """An `Executable.run` that replays a CUDA graph of this many steps."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        looped(step, copies)
    looped(graph.replay, 1, torch.cuda.synchronize)  # The first replay also uploads the graph.

    def run(calls: int) -> float:
        replays = math.ceil(calls / copies)
        return looped(graph.replay, replays, torch.cuda.synchronize) * calls / (replays * copies)

    return run


@torch.no_grad()
def _outputs(step: Callable[[], Any]) -> list[Array]:
    tensors = (x.detach().cpu() for x in pytree.tree_leaves(step()) if isinstance(x, torch.Tensor))
    return [(x.float() if x.dtype == torch.bfloat16 else x).numpy() for x in tensors]
