"""Estimate how long a neural network takes on a device you don't have."""

# Nothing is imported until it is used: the command line can catch Ctrl-C only once this file has run.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cdmpp.api import estimate, rank
    from cdmpp.errors import Error
    from cdmpp.result import Estimate, Ranking

__version__ = "0.1.0"
__all__ = ["Error", "Estimate", "Ranking", "estimate", "rank"]

_HOMES = {"Error": "errors", "Estimate": "result", "Ranking": "result", "estimate": "api", "rank": "api"}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdmpp' has no attribute '{name}'")
    import importlib

    return getattr(importlib.import_module(f"cdmpp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
