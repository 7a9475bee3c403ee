"""Estimate how long a neural network takes on a device you don't have."""

import importlib
from typing import TYPE_CHECKING

from cdmpp.errors import Error
from cdmpp.result import Estimate, Ranking

if TYPE_CHECKING:
    from cdmpp.api import estimate, rank

__version__ = "0.1.0"
__all__ = ["Error", "Estimate", "Ranking", "estimate", "rank"]


def __getattr__(name: str) -> object:
    # Loaded on first use, so that `cdmpp --help` does not wait for onnx.
    if name in ("estimate", "rank"):
        return getattr(importlib.import_module("cdmpp.api"), name)
    raise AttributeError(f"module 'cdmpp' has no attribute '{name}'")
