"""TOML and JSON files, parsed by the standard library, with errors that name their line."""

import functools
import json
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cdmpp.errors import Error, suggestion

Place = tuple[str | int, ...]  # the keys and indices that lead to a value

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_QUOTED_LENGTH = 24  # characters of the faulty text that a message shows
_TOO_LARGE = "it nests too deeply, or has a number that is too long."


class DocumentError(Error):
    """Whoever catches it knows the file, and adds its name with `Document.explain`."""

    def __init__(self, message: str, place: Place = (), line: int | None = None) -> None:
        super().__init__(message)
        self.place, self.line = place, line


@dataclass(frozen=True)
class Document:
    label: str  # such as "Device spec a.toml"
    text: str

    def toml(self) -> dict[str, Any]:
        try:
            return tomllib.loads(self.text)
        except tomllib.TOMLDecodeError as error:
            # Before Python 3.14, only the message has the position.
            reason, _, where = str(error).rpartition(" (at ")
            position = re.match(r"line (\d+), column (\d+)", where)
            line, column = map(int, position.groups()) if position else self._end
            raise self._invalid("TOML", reason, line, column) from None
        except (RecursionError, ValueError):
            raise DocumentError(_TOO_LARGE) from None

    def json(self, *, last_key_wins: bool = False) -> Any:
        """A key with two values is an error, unless the format's own reader takes the last."""
        try:
            return json.loads(self.text, object_pairs_hook=None if last_key_wins else self._object)
        except json.JSONDecodeError as error:
            raise self._invalid("JSON", error.msg.removesuffix(" at"), error.lineno, error.colno) from None
        except (RecursionError, ValueError):
            raise DocumentError(_TOO_LARGE) from None

    def explain(self, error: DocumentError) -> str:
        place = tuple(key_of(key) if isinstance(key, str) else key for key in error.place)
        known = (self._lines.get(place[:length]) for length in range(len(place), 0, -1))
        line = error.line or next(filter(None, known), None)
        return f"{self.label}{f', line {line}' if line else ''}: {error}"

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if table.setdefault(key, value) is not value and table[key] != value:
                line = next((line for place, line in self._json_places() if place[-1] == key_of(key)), None)
                raise DocumentError(f"'{key}' is given twice, with different values.", line=line)
        return table

    def _invalid(self, syntax: str, reason: str, line: int, column: int) -> DocumentError:
        if conflict := re.search("^(<{7} |={7}$)", self.text, re.MULTILINE):
            line = self.text.count("\n", 0, conflict.start()) + 1
            return DocumentError("it has an unresolved merge conflict.", line=line)
        rest = self.text.split("\n", line)[line - 1][column - 1 :][:_QUOTED_LENGTH]
        where = repr(rest) if rest else "the end of the line"
        return DocumentError(f"it is not valid {syntax}: {reason} at {where}.", line=line)

    @property
    def _end(self) -> tuple[int, int]:
        """The line and column after the last visible character."""
        lines = self.text.rstrip().split("\n")
        return len(lines), len(lines[-1]) + 1

    @functools.cached_property
    def _lines(self) -> dict[Place, int]:
        return dict(self._json_places() if re.search(r"^\s*\{\s*\"", self.text, re.MULTILINE) else self._toml_places())

    def _toml_places(self) -> Iterator[tuple[Place, int]]:
        table: Place = ()
        counts = Counter[Place]()
        for number, line in enumerate(self.text.split("\n"), 1):
            if header := re.match(r"\s*(\[\[?)([^][=,]+)\]", line):
                table = ()
                keys = _dotted(header[2])
                for i, key in enumerate(keys, 1):
                    table += (key,)
                    if header[1] == "[[" and i == len(keys):
                        counts[table] += 1
                    if counts[table]:
                        table += (counts[table] - 1,)
                yield table, number
            elif entry := re.match(r"\s*([^#=]+)=", line):
                yield table + _dotted(entry[1]), number

    def _json_places(self) -> Iterator[tuple[Place, int]]:
        place: list[str | int] = []
        line = 1
        for token in re.findall(rf"{_STRING}(?:[ \t]*:)?|[][{{}},\n]", self.text):
            line += token == "\n"
            if token in "[{":
                if place:
                    yield tuple(place), line
                place.append(0 if token == "[" else "")
            elif place and token in "]}":
                place.pop()
            elif place and token == "," and isinstance(place[-1], int):
                place[-1] += 1
            elif place and token.endswith(":"):
                place[-1] = key_of(token.rstrip(" \t:").strip('"'))
                yield tuple(place), line


def key_of(text: str) -> str:
    """A key in any letter case, and with hyphens or spaces for underscores."""
    return re.sub(r"[\s-]+", "_", text.strip().lower())


def folded(table: object, place: Place, known: Collection[str] | None = None) -> dict[str, Any]:
    """A table with its keys in their standard spelling. A key that is not `known` is an error."""
    if not isinstance(table, Mapping):
        name = next((key for key in reversed(place) if isinstance(key, str)), "it")
        raise DocumentError(f"{name} must be a table, not {str(table)[:40]!r}.", place)
    found: dict[str, Any] = {}
    for written, value in table.items():
        key = key_of(written)
        if known is not None and key not in known:
            raise DocumentError(f"unknown key '{written}'.{suggestion(key, known)}", (*place, key))
        if found.setdefault(key, value) is not value and found[key] != value:
            raise DocumentError(f"{key} is given twice, with different values.", (*place, key))
    return found


def typed(place: Place, value: object, kind: Any) -> Any:
    if not isinstance(value, kind):
        wanted = {str: "text in quotes", list: "a list", dict: "a table", bool: "true or false"}[kind]
        raise DocumentError(f"{place[-1]} must be {wanted}, not {value!r:.{_QUOTED_LENGTH}}.", place)
    return value


def check_version(found: float, known: int) -> None:
    if found != known:
        message = f"format_version is {found:g}, and this cdmpp reads {known}. Upgrade cdmpp."
        raise DocumentError(message, ("format_version",))


def decimal(text: str) -> float:
    """A number with either decimal mark. A ValueError says why it is none."""
    text = text.strip()
    if re.fullmatch(r"[-+]?[1-9][0-9]{0,2},[0-9]{3}", text):
        as_whole, as_decimal = text.replace(",", ""), text.replace(",", ".")
        raise ValueError(f"the comma of {text} could mark thousands or decimals: write {as_whole} or {as_decimal}")
    if not re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]{1,2})?", text):
        raise ValueError(f"'{text}' is not a number")
    return float(text.replace(",", "."))


def _dotted(text: str) -> Place:
    return tuple(key_of(key.strip().strip("\"'")) for key in text.split("."))
