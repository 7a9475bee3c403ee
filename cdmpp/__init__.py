"""Estimate how long a neural network takes on a device you don't have."""

# Nothing is imported until it is used: the command line can catch Ctrl-C only once this file has run.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from cdmpp.advising.advice import Advice
    from cdmpp.api import advise, check, diff, estimate, rank
    from cdmpp.comparing.diff import Diff
    from cdmpp.errors import Error
    from cdmpp.gate.check import Check
    from cdmpp.result import Estimate, Ranking

__version__ = "0.1.0"
__all__ = ["Advice", "Check", "Diff", "Error", "Estimate", "Ranking", "advise", "check", "diff", "estimate", "rank"]

_HOMES = {"Error": "errors", "Estimate": "result", "Ranking": "result", "Advice": "advising.advice"}
_HOMES |= {"Check": "gate.check", "Diff": "comparing.diff"}
_HOMES |= dict.fromkeys(("advise", "check", "diff", "estimate", "rank"), "api")


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'cdmpp' has no attribute '{name}'")
    import importlib

    return getattr(importlib.import_module(f"cdmpp.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *__all__]
