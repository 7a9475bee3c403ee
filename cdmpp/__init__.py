"""Estimate how long a neural network takes on a device you don't have."""

from typing import TYPE_CHECKING

from cdmpp.errors import Error
from cdmpp.result import Estimate

if TYPE_CHECKING:
    from cdmpp.api import estimate

__version__ = "0.1.0"
__all__ = ["Error", "Estimate", "estimate"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `cdmpp --help` does not wait for onnx.
    if name == "estimate":
        from cdmpp.api import estimate

        return estimate
    raise AttributeError(f"module 'cdmpp' has no attribute '{name}'")
