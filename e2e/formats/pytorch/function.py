"""FILE.py:NAME, where NAME is a module with its example inputs, or a function that returns them."""

import contextlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cdmpp.e2e.formats.python_file import PythonFile
from cdmpp.e2e.formats.pytorch.module import module_network, reason_of
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network

_MOST_REAL_BYTES = 4 << 30  # of weights that are made only because the module's code needs their values


def function_network(file: PythonFile) -> Network:
    with file.imports():
        network = _network(file)
    live = network.module
    assert live

    def trace(shapes: Mapping[str, Sequence[int]], train: bool) -> Network:
        with file.imports():
            return live.trace(shapes, train)

    return network._replace(module=live._replace(trace=trace))


def _network(file: PythonFile) -> Network:
    """The meta device is tried first. Some code cannot be built or run there, such as code that reads a weight."""
    try:
        module, inputs = build_from_file(file, on_meta=True)
    except ModelError:
        return module_network(*build_from_file(file, on_meta=False))
    if sum(weight.nbytes for weight in module.parameters()) > _MOST_REAL_BYTES:
        return module_network(module, inputs, may_export=False)
    with contextlib.suppress(ModelError):
        network = module_network(module, inputs, may_export=False)
        if not network.assumptions:  # It read no values of its inputs.
            return network
    return module_network(*build_from_file(file, on_meta=False))


def build_from_file(file: PythonFile, *, on_meta: bool) -> tuple[torch.nn.Module, Any]:
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # Random examples may steer the module, and a check must repeat.
            found = file.read()
            if callable(found) and not isinstance(found, torch.nn.Module):
                with torch.device("meta") if on_meta else contextlib.nullcontext():
                    found = found()
    except ModelError:
        raise
    except (Exception, SystemExit) as error:  # The user's code may raise anything.
        lines = [x.lineno for x in traceback.extract_tb(error.__traceback__) if x.filename == str(file.path.absolute())]
        where = f" at line {lines[-1]}" if lines else ""
        raise ModelError(f"{file} fails{where}: {type(error).__name__}: {reason_of(error)}.") from error
    if not (isinstance(found, list | tuple) and len(found) == 2 and isinstance(found[0], torch.nn.Module)):
        raise ModelError(
            f"{file} must give a module and its example inputs, as in `return model, (torch.zeros(1, 3, 224, 224),)`,"
            f" but gives a {type(found).__name__}."
        )
    return found[0], found[1]
