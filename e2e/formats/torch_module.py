"""Export a PyTorch module to ONNX, without its weights."""

import contextlib
import functools
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import torch
from torch.utils._pytree import tree_map_only

from cdmpp.e2e.ir import limits
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network

_MOST_EXAMPLE_BYTES = 1 << 30  # of one input that is repeated to fill a batch


def module_network(module: torch.nn.Module, example_inputs: object) -> Network:
    return Network(read_module(module, example_inputs), export=functools.partial(_at_batch, module, example_inputs))


def _at_batch(module: torch.nn.Module, example_inputs: object, old: int, new: int, axis: int) -> onnx.ModelProto:
    """An example holds the batch on `axis` if that has its size, or else on the first that has, as a state may."""

    def repeated(example: torch.Tensor) -> torch.Tensor:
        axes = [i for i, size in enumerate(example.shape) if size == old]
        if not axes:
            return example
        if example.nbytes // old * new > _MOST_EXAMPLE_BYTES:
            raise limits.LimitError(f"An example input would have over {_MOST_EXAMPLE_BYTES >> 30} GiB, the limit.")
        items = torch.arange(new, device=example.device) % old
        return example.detach().index_select(axis if axis in axes else axes[0], items)

    examples = dict(example_inputs) if isinstance(example_inputs, Mapping) else example_inputs
    return read_module(module, tree_map_only(torch.Tensor, repeated, examples))


def read_module(module: torch.nn.Module, example_inputs: object) -> onnx.ModelProto:
    """`example_inputs` is one argument of `forward`, a tuple or list of them, or a mapping of keyword arguments."""
    if example_inputs is None:
        raise ModelError("A torch.nn.Module needs example_inputs, such as (torch.zeros(1, 3, 224, 224),).")
    keywords = dict(example_inputs) if isinstance(example_inputs, Mapping) else {}
    args = () if keywords else tuple(example_inputs) if isinstance(example_inputs, list | tuple) else (example_inputs,)
    errors: list[BaseException] = []
    with _evaluating(module), _quiet():
        # The first needs the onnxscript package, and the second takes scripted modules and more control flow.
        for export in (_by_dynamo, _by_tracing):
            try:
                return export(module, args, keywords)
            except Exception as error:  # The module's own code runs, and may raise anything.
                errors.append(error.__cause__ or error)
    cause = errors[1] if isinstance(errors[0], ImportError) else errors[0]
    reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__).rstrip(".")
    raise ModelError(f"PyTorch cannot export {type(module).__name__} with these example_inputs: {reason}.") from cause


def _by_dynamo(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> onnx.ModelProto:
    from onnxscript import ir

    # The optimiser would compute with the weights.
    program = torch.onnx.export(module, args, kwargs=keywords, dynamo=True, optimize=False, verbose=False)
    assert program is not None
    for name, value in program.model.graph.initializers.items():
        tensor: Any = value.const_value
        if tensor.size > limits.most_values(tensor.dtype.numpy().name) or getattr(tensor.raw, "is_meta", False):
            value.const_value = ir.ExternalTensor("weights", 0, 0, tensor.dtype, shape=tensor.shape, name=name)
    return program.model_proto


def _by_tracing(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> onnx.ModelProto:
    """Without their values, the weights are inputs. Those are told apart when the model is loaded."""
    file: Any = io.BytesIO()
    torch.onnx.export(module, args, file, kwargs=keywords, dynamo=False, export_params=False, do_constant_folding=False)
    return onnx.ModelProto.FromString(file.getvalue())


@contextlib.contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
