"""The errors that bad input causes. Every folder may import this module."""

import difflib
from collections.abc import Iterable, Sequence


class Error(Exception):
    """Bad usage or input. The message names the cause, and the command line exits with 2."""


class ModelError(Error):
    """The model cannot be read, or its shapes cannot be fixed."""


class DeviceError(Error):
    """The device is unknown, its spec is invalid, or it cannot run what was asked."""


class DataError(Error):
    """A table of measurements, a store or a predictor folder cannot be used."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence with the known names closest to a mistyped one, led by a space; empty if none is close."""
    names = sorted(known)
    close = difflib.get_close_matches(word, names, n=3, cutoff=0.6)
    close += [name for name in names if word and word in name and name not in close]
    return f" Did you mean {', '.join(close[:4])}?" if close else ""


def some_of(items: Sequence[str], shown: int) -> str:
    """The first few of a list that may be long, and how many are left out."""
    first = ", ".join(items[:shown])
    return f"{first} and {len(items) - shown} more" if len(items) > shown else first


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


class SkipError(Exception):
    """A row or record that cannot be used, and why."""
