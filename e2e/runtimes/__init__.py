"""The runtimes. Each is one file here, named after it, that defines `RUNTIME`. Nothing else lists them."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cdmpp.errors import Error

if TYPE_CHECKING:  # The command line's help lists the names, and must not wait for what a runtime imports.
    from cdmpp.e2e.runtimes.runtime import Runtime

DEFAULT_RUNTIME = "vendor"
# Without --runtime, a device gets the first that has a basis on it. The others follow by name.
_PREFERRED = (DEFAULT_RUNTIME, "onnxruntime", "tvm")


def runtime_names() -> list[str]:
    return list(_names_in(*__path__))


@functools.cache
def _names_in(*folders: str) -> tuple[str, ...]:
    found = {module.name.replace("_", "-") for module in pkgutil.iter_modules(folders)} - {"runtime"}
    return *_PREFERRED, *sorted(found.difference(_PREFERRED))


def runtime_for(arguments: Mapping[str, Any]) -> str | None:
    """The one that a command's or a function's arguments name or imply. None leaves it to the device."""
    implied = "torch-eager" if arguments.get("train") or arguments.get("autocast") else None
    return arguments.get("runtime") or implied


def find_runtime(name: str) -> "Runtime":
    if name not in _PREFERRED and name not in runtime_names():
        raise Error(f"Unknown runtime '{name}'. Choose from {', '.join(runtime_names())}.")
    runtime: Runtime = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").RUNTIME
    return runtime
