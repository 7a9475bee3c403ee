"""A PyTorch module as a network, which can be traced again at any sizes. The module is left as it was."""

import contextlib
import functools
import sys
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from cdmpp.e2e.formats.pytorch.examples import Examples, tensors_inside
from cdmpp.e2e.formats.pytorch.export import exported
from cdmpp.e2e.formats.pytorch.recorder import Recorder
from cdmpp.e2e.ir.limits import LimitError
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import LiveModule, Network

Shapes = Mapping[str, Sequence[int]]


def module_network(module: torch.nn.Module, example_inputs: object, *, may_export: bool = True) -> Network:
    """What cannot be traced, such as a quantised module or one with `torch.cond`, is left to PyTorch's exporters."""
    examples = Examples(module, example_inputs)
    shapes = {name: tuple(tensor.shape) for name, tensor in examples.tensors.items()}
    make = functools.partial(_traced, module, examples)
    try:
        network = make(shapes, False)
    except ModelError as error:
        if not may_export or isinstance(error, LimitError):
            raise
        make = functools.partial(_exported, module, examples)
        try:
            network = make(shapes, False)
        except ModelError:
            raise error from error.__cause__
    orders = {part.batch_first for part in module.modules() if hasattr(part, "batch_first")}
    live = LiveModule(
        make,
        shapes,
        integers=frozenset(name for name, tensor in examples.tensors.items() if not tensor.is_floating_point()),
        reads_sequences=bool(orders),
        may_be_time_major=not all(orders),
        has_bags=any(isinstance(part, torch.nn.EmbeddingBag) for part in module.modules()),
    )
    return network._replace(module=live)


def reason_of(error: BaseException) -> str:
    """TorchScript puts a traceback ahead of the reason."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return (lines[-1] if "TorchScript" in lines[0] else lines[0]).rstrip(".:")


def _traced(module: torch.nn.Module, examples: Examples, shapes: Shapes, train: bool) -> Network:
    recorder = Recorder(train=train)
    try:
        inputs = {name: examples.on_meta(name, shape) for name, shape in shapes.items()}
        for name, tensor in inputs.items():
            values = functools.partial(examples.repeated, name, shapes[name])
            recorder.add_input(name, tensor, None if examples.tensors[name].is_meta else values)
        args, keywords = examples.arguments(inputs)
        with _restored(module):
            _prepare(module, recorder, train)
            with _undecomposed(train), recorder:
                returned = module(*args, **keywords)
            model = recorder.model(tensors_inside(returned))
    except Exception as error:  # The module's own code runs, and may raise anything.
        kind = LimitError if isinstance(error, LimitError) else ModelError
        where = f" at {path}" if (path := recorder.path[-1].removesuffix(".")) else ""
        problem = f"{type(module).__name__} cannot run on these inputs{where}: {reason_of(error)}."
        raise kind(problem + _resized(examples, shapes)) from error
    return Network(model, assumptions=tuple(recorder.assumptions))


def _exported(module: torch.nn.Module, examples: Examples, shapes: Shapes, train: bool) -> Network:
    name = type(module).__name__
    if train:
        raise ModelError(f"{name} cannot be traced on the meta device, which a training step needs.")
    try:
        args, keywords = examples.arguments({key: examples.repeated(key, x).clone() for key, x in shapes.items()})
        with _restored(module):
            model = exported(module.eval(), args, keywords)
    except Exception as error:
        problem = f"PyTorch cannot export {name} with these inputs: {reason_of(error)}."
        raise ModelError(problem + _resized(examples, shapes)) from error
    return Network(model, assumptions=("The module cannot be traced on the meta device, so it was exported.",))


def _resized(examples: Examples, shapes: Shapes) -> str:
    """For an error, since the module may have its example's sizes written into its code."""
    changes = [
        f"'{name}' from {list(tensor.shape)} to {list(shapes[name])}"
        for name, tensor in examples.tensors.items()
        if list(tensor.shape) != list(shapes[name])
    ]
    return f" It ran on its example inputs, which were then resized: {', '.join(changes)}." if changes else ""


@contextlib.contextmanager
def _restored(module: torch.nn.Module) -> Iterator[None]:
    """Undo whatever is set on the module's parts meanwhile, such as a table that `forward` caches."""
    saved = [(part, dict(vars(part)), getattr(part, "training", None)) for part in module.modules()]
    for part, attributes, _ in saved:
        vars(part).update({k: v.copy() for k, v in attributes.items() if type(v) in (dict, OrderedDict, list, set)})
    try:
        yield
    finally:
        for part, attributes, training in saved:
            vars(part).clear()
            vars(part).update(attributes)
            if training is not None:
                part.training = training  # A scripted module keeps it elsewhere.


def _prepare(module: torch.nn.Module, recorder: Recorder, train: bool) -> None:
    """Give each part stand-ins for its weights, and have it report when it runs."""
    parts = [(path.replace("_orig_mod.", "").removesuffix("_orig_mod"), part) for path, part in module.named_modules()]
    for path, part in parts:
        is_scripted = isinstance(part, torch.jit.ScriptModule)
        tables: list[Any] = [part._parameters, part._buffers, vars(part)]
        for table in tables:
            for name, tensor in list(table.items()):
                if isinstance(tensor, torch.Tensor):
                    twin = recorder.weight(tensor, f"{path}.{name}".strip("."))
                    if not is_scripted:
                        table[name] = twin
        if hasattr(part, "forward"):
            # A path that ends in a dot stands for that module or any part of it.
            vars(part)["forward"] = _reporting(part.forward, f"{path}." if is_scripted else path.strip("."), recorder)
    if hasattr(module, "training"):
        with contextlib.suppress(NotImplementedError):  # An exported program has one mode.
            module.train(train)


def _reporting(forward: Callable[..., Any], path: str, recorder: Recorder) -> Callable[..., Any]:
    @functools.wraps(forward, updated=())
    def reporting(*args: Any, **keywords: Any) -> Any:
        recorder.path.append(path)
        result = forward(*args, **keywords)
        recorder.path.pop()  # After an error the path stays, to say where it arose.
        return result

    return reporting


@contextlib.contextmanager
def _undecomposed(train: bool) -> Iterator[None]:
    """Have operators reach the recorder as the module calls them, and literal tensors reach it with their values."""
    lifted, fast_path = torch._C._only_lift_cpu_tensors(), torch.backends.mha.get_fastpath_enabled()
    may_be_compiled = "torch._dynamo" in sys.modules
    torch._C._set_only_lift_cpu_tensors(True)
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager") if may_be_compiled else contextlib.nullcontext(),
            torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
            torch.set_grad_enabled(train),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted)
        torch.backends.mha.set_fastpath_enabled(fast_path)
