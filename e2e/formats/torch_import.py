"""Keep TVM from importing torch, and import it for the models that need it."""

import contextlib
import importlib
import sys
from collections.abc import Iterator

from cdmpp.errors import ModelError

_hidden: set[str] = set()


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """TVM imports torch wherever it is installed, which takes seconds and serves no estimate of a file."""
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    _hidden.add("torch")
    try:
        yield
    finally:
        _reveal()


def _reveal() -> None:
    while _hidden:
        del sys.modules[_hidden.pop()]


def require(needer: str, *packages: str) -> None:
    """Import these packages of the extra `torch`, even under `without_torch`."""
    _reveal()
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            reason = "is not installed" if error.name == package else f"fails to load ({error})"
            raise ModelError(f"{needer} needs {package}, which {reason}. Run: pip install 'cdmpp[torch]'") from None
