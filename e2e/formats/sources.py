"""Whatever a user gives as a model."""

import os
import sys

import onnx

from cdmpp.e2e.formats.files import read_model
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network, find_network


def open_model(model: object, example_inputs: object = None) -> tuple[str, Network]:
    """The model's label, and the model."""
    if _is_a(model, "torch.nn", "Module"):
        from cdmpp.e2e.formats.torch_module import module_network

        return type(model).__name__, module_network(model, example_inputs)  # type: ignore[arg-type]
    if example_inputs is not None:
        raise ModelError("example_inputs applies only to a torch.nn.Module. Use batch, dims or shapes.")
    if _is_a(model, "tvm", "IRModule"):
        from cdmpp.e2e.formats.tvm.relax import read_relax_module

        return "IRModule", Network(read_relax_module(model))
    if isinstance(model, onnx.ModelProto):
        return str(model.graph.name or "model"), Network(model)
    if isinstance(model, str) and model.lower().startswith("zoo:"):
        return model, find_network(model[len("zoo:") :])
    if isinstance(model, str | os.PathLike):
        return os.fspath(model), read_model(model)
    kinds = "a path, an onnx.ModelProto, a torch.nn.Module or a tvm.IRModule"
    raise ModelError(f"The model must be {kinds}, not {type(model).__name__}.")


def _is_a(model: object, module: str, name: str) -> bool:
    """Without importing the module: whoever has such an object has done that."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))
