"""TOML and JSON as people type them. Only what the parser rejects is mended, so a valid file keeps its meaning."""

import functools
import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from cdmpp.errors import Error, suggestion

Place = tuple[str | int, ...]  # the keys and indices that lead to a value

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_MOST_REPAIRS = 500


class DocumentError(Error):
    """Whoever catches it knows the file, and adds its name with `Document.explain`."""

    def __init__(self, message: str, place: Place = (), line: int | None = None) -> None:
        super().__init__(message)
        self.place, self.line = place, line


@dataclass(frozen=True)
class Document:
    label: str  # such as "Device spec a.toml"
    text: str

    def toml(self, keys: Collection[str]) -> dict[str, Any]:
        """`keys` tell a mistyped first setting from a title."""
        lines = self.text.split("\n")
        for _ in range(_MOST_REPAIRS):
            try:
                return tomllib.loads("\n".join(lines))
            except RecursionError:
                raise DocumentError("it nests too deeply.") from None
            except tomllib.TOMLDecodeError as error:
                reason, _, where = str(error).partition(" (at ")
                number = int(found[0]) if (found := re.search("[0-9]+", where)) else len(lines)
            line, first = lines[number - 1], all(x.lstrip()[:1] in ("", "#") for x in lines[: number - 1])
            if (mended := "" if first and _is_title(line, keys) else _mended_toml(line, number)) == line:
                break
            lines[number - 1] = mended
        raise DocumentError(f"it is not valid TOML: {reason}.", line=number)

    def json(self) -> Any:
        if conflict := re.search("^(<{7} |={7}$)", self.text, re.MULTILINE):
            raise DocumentError("it has an unresolved merge conflict.", line=self._line_at(conflict.start()))
        try:
            try:
                return json.loads(self.text, object_pairs_hook=self._object)
            except json.JSONDecodeError:
                return json.loads(_mended_json(self.text), object_pairs_hook=self._object)
        except json.JSONDecodeError as error:
            raise DocumentError(f"it is not valid JSON: {error.msg}.", line=error.lineno) from None
        except (RecursionError, ValueError):
            raise DocumentError("it nests too deeply, or has a number that is too long.") from None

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

    def _line_at(self, offset: int) -> int:
        return self.text.count("\n", 0, offset) + 1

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
                    counts[table] += header[1] == "[[" and i == len(keys)
                    table += (counts[table] - 1,) * bool(counts[table])
                yield table, number
            elif entry := re.match(r"\s*([^#=]+)=", line):
                yield table + _dotted(entry[1]), number

    def _json_places(self) -> Iterator[tuple[Place, int]]:
        place: list[str | int] = []
        line = 1
        for token in re.findall(rf"{_STRING}(?:[ \t]*:)?|[][{{}},\n]", self.text):
            line += token == "\n"
            if token in "[{":
                yield from [(tuple(place), line)] * bool(place)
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


def _decimal_point(text: str, line: int) -> str:
    try:
        return repr(decimal(text))
    except ValueError as error:
        raise DocumentError(f"{error}.", line=line) from None


def _is_title(line: str, keys: Collection[str]) -> bool:
    word, *rest = re.findall(r"[^\s:;,]+|:", line) or [""]
    setting = "_" in word or (key_of(word) in keys and (len(rest) < 2 or re.match(r"[:\d\"'[{]", rest[0])))
    return not (setting or "=" in line or word.startswith("["))


def _mended_toml(line: str, number: int) -> str:
    if not line.strip(" \t;,") or line.lstrip().startswith(("```", ";", "//")):
        return ""
    end = r"(?=\s*(#.*)?$)"
    repairs: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
        (rf"\s*[;,]+{end}", ""),
        # A batch is no fraction: there the comma is that of a list without brackets.
        (
            r"(?i)(?<![\w-])((?!batch)[\w-]+\s*=\s*)([0-9]+,[0-9]+)(?=\s*(#|$|\}|,\s*[a-z]))",
            lambda match: match[1] + _decimal_point(match[2], number),
        ),
        (r"(?i)(=\s*)(true|false)\b", lambda match: match[0].lower()),
        (r"(=\s*)([0-9.,]+\s*%)", r'\1"\2"'),
        ("[\u201c\u201d\u201e]", '"'),
        ("[\u2018\u2019]", "'"),
        (r"(?<=[\w\"'])\s*;\s*(?=[\w\"'][^=]*\])", ", "),
        (r'"([^"\']*\\[^"\']*)"', r"'\1'"),  # a Windows path
    ]
    return next((new for pattern, repair in repairs if (new := re.sub(pattern, repair, line)) != line), line)


def _mended_json(text: str) -> str:
    """Without a title, a fence, comments or trailing commas, and with decimal points. Each line keeps its number."""
    start = re.search(r"^[ \t]*\{", text, re.MULTILINE)
    text = "\n" * text.count("\n", 0, start.start()) + text[start.start() :] if start else text
    text = re.sub(rf"({_STRING})|//.*|#.*|/\*[\s\S]*?\*/|```", lambda m: m[1] or "\n" * m[0].count("\n"), text)

    def mend(match: re.Match[str]) -> str:
        if match["number"]:
            return ": " + _decimal_point(match["number"], text.count("\n", 0, match.start()) + 1)
        return match["string"] or ("" if match["trailing"] else match[0].lower().replace(";", ","))

    return re.sub(
        rf"(?P<string>{_STRING})|:[ \t]*(?P<number>-?[0-9]+,[0-9]+)|(?P<trailing>[,;])(?=\s*([]}}]|\Z))"
        "|(?i:true|false|null)|;",
        mend,
        text,
    )
