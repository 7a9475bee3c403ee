"""Whatever a user gives as a model."""

import os
import sys
from pathlib import Path

import onnx

from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.formats.names import HUB, ZOO, split_function
from cdmpp.e2e.formats.python_file import PythonFile
from cdmpp.e2e.formats.torch_import import require
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network, find_network


def open_model(
    model: object, example_inputs: object = None, *, may_run_code: bool = False, serving: bool = False
) -> tuple[str, Network]:
    """The model's label, and the model. `may_run_code` is for a name that the user gave, and that no table did.

    With `serving`, a Hub model of a known family of decoders is built from its config, as an engine would run it.
    """
    if _is_a(model, "torch.nn", "Module"):
        from cdmpp.e2e.formats.pytorch.module import module_network

        return type(model).__name__, module_network(model, example_inputs)  # type: ignore[arg-type]
    if example_inputs is not None:
        raise ModelError("example_inputs applies only to a torch.nn.Module. Use batch, dims or shapes.")
    if _is_a(model, "tvm", "IRModule"):
        from cdmpp.e2e.formats.tvm.relax import read_relax_module

        return "IRModule", Network(read_relax_module(model))
    if isinstance(model, onnx.ModelProto):
        return str(model.graph.name or "model"), Network(model)
    if isinstance(model, str) and model.lower().startswith(ZOO):
        return model, find_network(model[len(ZOO) :])
    if isinstance(model, str) and model.lower().startswith(HUB):
        return model, (_served(model) if serving else None) or _traced(model)
    if isinstance(model, PythonFile):
        return str(model), _run(model, may_run_code)
    if isinstance(model, str | os.PathLike):
        path, function = split_function(label := os.fspath(model))
        if function:
            return label, _run(python_file_of(label), may_run_code)
        if path.lower().endswith(".py"):
            raise ModelError(
                f"{path} is Python code. Write {path}:NAME, for a function that gives a module and inputs."
            )
        return label, read_model(model)
    kinds = "a path, an onnx.ModelProto, a torch.nn.Module or a tvm.IRModule"
    raise ModelError(f"The model must be {kinds}, not {type(model).__name__}.")


def _served(model: str) -> Network | None:
    from cdmpp.e2e.formats.hub_files import fetch_config, fetch_side_files
    from cdmpp.zoo.language_models.config import is_known_decoder
    from cdmpp.zoo.language_models.decoder import from_config
    from cdmpp.zoo.language_models.section import ConfigSection

    name = model[len(HUB) :]
    document = fetch_config(name)
    if not is_known_decoder(ConfigSection(document, model)):
        return None
    network = from_config(document, model, fetch_side_files(name))
    # With --dim seq alone it is one pass over a prompt, as the module is.
    return network._replace(default_dims={"past": 0})


def _traced(model: str) -> Network:
    require(model, "torch", "transformers")
    from cdmpp.e2e.formats.pytorch.hub import hub_network

    return hub_network(model[len(HUB) :])


def python_file_of(name: str) -> PythonFile:
    path, function = split_function(name)
    return PythonFile(Path(path).expanduser(), function, (Path.cwd(),))


def _run(file: PythonFile, may_run_code: bool) -> Network:
    if not may_run_code:
        raise ModelError(f"{file} is Python code, which cdmpp does not run for a table. Name an ONNX export of it.")
    require(str(file), "torch")
    from cdmpp.e2e.formats.pytorch.function import function_network

    return function_network(file)


def _is_a(model: object, module: str, name: str) -> bool:
    """Without importing the module: whoever has such an object has done that."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))
