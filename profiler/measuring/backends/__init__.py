"""The back ends, which really run programs. Each is one file here, named after its runtime, that defines `BACKEND`."""

import importlib
import pkgutil
from typing import TYPE_CHECKING

from cdmpp.errors import Error

if TYPE_CHECKING:  # The command line's help lists the names, and must not wait for what a back end imports.
    from cdmpp.profiler.measuring.backends.backend import Backend


def backend_names() -> list[str]:
    return sorted({module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)} - {"backend"})


def find_backend(runtime: str) -> "type[Backend]":
    if runtime not in backend_names():
        raise Error(f"cdmpp cannot run programs under '{runtime}'. Choose from {', '.join(backend_names())}.")
    backend: type[Backend] = importlib.import_module(f"{__name__}.{runtime.replace('-', '_')}").BACKEND
    return backend
