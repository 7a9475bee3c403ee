"""Export a module that cannot be traced on the meta device, without its weights."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import onnx
import torch

from cdmpp.e2e.ir import limits


def exported(module: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> onnx.ModelProto:
    errors: list[BaseException] = []
    with _quiet():
        # The first needs the onnxscript package, and the second takes scripted modules and more control flow.
        for export in (_by_dynamo, _by_tracing):
            try:
                return export(module, args, keywords)
            except Exception as error:  # The module's own code runs, and may raise anything.
                errors.append(error.__cause__ or error)
    raise errors[1] if isinstance(errors[0], ImportError) else errors[0]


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
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(level)
