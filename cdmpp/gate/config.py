"""The cases of cdmpp.toml, or of [tool.cdmpp] in pyproject.toml."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdmpp.e2e.case import SETTINGS, Setting, listed
from cdmpp.e2e.formats.names import has_no_file
from cdmpp.e2e.runtimes import runtime_names
from cdmpp.errors import DataError, DeviceError
from cdmpp.files.documents import Document, DocumentError, Place, folded, key_of
from cdmpp.files.text import decode, file_name
from cdmpp.gate.limits import budget_of, tolerance_of
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.lookup import find_device

FORMAT_VERSION = 1
_PLURALS = {"model": "models", "device": "devices", "case": "cases", "dim": "dims", "shape": "shapes"}
_MENTION = re.compile(r"^\s*\[*\s*\"?(tool\"?\s*\.\s*\"?)?cdmpp\"?\s*([.\]]|=\s*\{)", re.IGNORECASE | re.MULTILINE)
# In double quotes, TOML takes the backslash of a Windows path and the letter after it for a control character.
_SEPARATORS = str.maketrans({"\\": "/", "\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t"})

Values = dict[str, Any]  # under the names of the command's own arguments


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    baseline: Path | None = None
    defaults: Values = field(default_factory=dict)
    cases: tuple[Values, ...] = ()


def find_config(given: Path | None) -> Config:
    """The nearest one, from the current folder up to the repository's root."""
    if given:
        if not (config := _read(given)):
            raise DataError(f"{given} has no [tool.cdmpp] table.")
        return config
    for folder in (Path.cwd(), *Path.cwd().parents):
        paths = (Path(os.path.relpath(folder / name)) for name in ("cdmpp.toml", "pyproject.toml"))
        found = [config for path in paths if path.is_file() and (config := _read(path))]
        if len(found) > 1:
            raise DataError(
                f"Both {found[0].path} and {found[1].path} configure cdmpp. Keep one, or choose with --config."
            )
        if found or (folder / ".git").exists():
            return found[0] if found else Config()
    return Config()


def _read(path: Path) -> Config | None:
    try:
        document = Document(str(path), decode(path.read_bytes()))
    except OSError as error:
        raise DataError(f"Cannot read the config {path}: {error.strerror}.") from None
    shared = path.name.lower() == "pyproject.toml"
    if shared and not _MENTION.search(document.text):
        return None
    try:
        reader = _Reader(path)
        table, place = document.toml(), list[str | int]()
        outside: list[Place] = []
        for name in ("tool", "cdmpp"):
            if keys := [key for key in table if key_of(key) == name and isinstance(table[key], dict)]:
                outside += [(*place, key) for key in table if reader.is_stray(key, table[key], shared=shared)]
                table, place = _merged([table[key] for key in keys], (*place, name)), [*place, name]
        if place != ["tool", "cdmpp"] and (shared or place == ["tool"]):
            return None
        for stray in outside:
            raise DocumentError(f"{stray[-1]} is outside [{'.'.join(map(str, place))}], where it belongs.", stray)
        return reader.config(table, tuple(place))
    except DocumentError as error:
        raise DataError(document.explain(error)) from None


def _merged(tables: list[dict[str, Any]], place: Place) -> dict[str, Any]:
    """[tool.cdmpp] and [Tool.CDMPP] are one table."""
    merged: dict[str, Any] = {}
    for key, value in (item for table in tables for item in table.items()):
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = _merged([merged[key], value], (*place, key))
        elif merged.setdefault(key, value) != value:
            raise DocumentError(f"{key} is given twice, with different values.", (*place, key))
    return merged


class _Reader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._readers: dict[str, Callable[[Any], Any]] = {
            **{name: _reader_of(setting) for name, setting in SETTINGS.items()},
            "models": _several(self._model),
            "devices": _several(self._device),
            "batch": _several(_whole),
            "dtype": _several(_reader_of(SETTINGS["dtype"])),
            "dims": _table(_several(_size)),
            "shapes": _table(_shape),
            "runtime": _one_of(tuple(runtime_names())),
            "predictor": self._located,
            "strict": _flag,
            "tolerance": tolerance_of,
            "budget_ms": budget_of,
        }

    def is_stray(self, key: str, value: object, *, shared: bool) -> bool:
        """Of an entry beside cdmpp's table. Other tools keep theirs in tables, so a bare value is a mistyped one."""
        if shared:
            return key_of(key) in ("case", "cases")
        return key_of(key) in ("cases", *self._readers, *_PLURALS) or not isinstance(value, dict | list)

    def config(self, table: Mapping[str, Any], place: Place) -> Config:
        arrays = [(key, value) for key, value in table.items() if key_of(key) in ("case", "cases")]
        rest = {key: value for key, value in table.items() if key not in dict(arrays)}
        readers = {"baseline": self._located, "format_version": _version, **self._readers}
        defaults = self._values(rest, place, readers)
        baseline, _ = defaults.pop("baseline", None), defaults.pop("format_version", None)
        cases = []
        for key, entries in arrays:
            for i, entry in enumerate(entries if isinstance(entries, list) else [entries]):
                where = (*place, key, i) if isinstance(entries, list) else (*place, key)
                cases.append(self._values(entry, where, self._readers))
                if "models" not in defaults | cases[-1]:
                    raise DocumentError("this case names no model.", where)
        if not cases and "models" in defaults:
            cases.append({})
        return Config(self._path, baseline and Path(baseline), defaults, tuple(cases))

    def _values(self, table: object, place: Place, readers: Mapping[str, Callable[[Any], Any]]) -> Values:
        values: Values = {}
        for key, value in folded(table, place).items():
            if (name := _PLURALS.get(key, key)) in ("baseline", "format_version") and name not in readers:
                raise DocumentError(f"{key} belongs above the first case.", (*place, key))
            folded({key: value}, place, [*readers, *_PLURALS, "cases"])
            if name in values or name not in readers:
                raise DocumentError(f"{key} cannot stand here, or is given twice.", (*place, key))
            try:
                values[name] = readers[name](value)
            except (ValueError, DeviceError) as error:
                raise DocumentError(f"{key}: {str(error).rstrip('.')}.".replace("?.", "?"), (*place, key)) from None
        return values

    def _located(self, value: object) -> str:
        """A path counts from the config's folder."""
        path = self._path.parent / os.path.expanduser(file_name(_text(value).translate(_SEPARATORS)))  # noqa: PTH111
        return os.path.normpath(path)

    def _model(self, value: object) -> str:
        return text if has_no_file(text := _text(value)) else self._located(value)

    def _device(self, value: object) -> Device:
        try:
            return find_device(self._located(value) if re.search(r"[/\\]|\.toml$", _text(value)) else _text(value))
        except DeviceError:
            if not Path(self._located(value)).exists():
                raise
            return find_device(self._located(value))


def _reader_of(setting: Setting) -> Callable[[Any], Any]:
    if setting.choices:
        return _one_of(tuple(setting.choices()))
    if setting.kind is str:
        return lambda value: _text(value).lower()
    return _flag if setting.kind is bool else _whole


def _text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"it must be text in quotes, not {value!r}")
    return value.strip()


def _whole(value: object, least: int = 1) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", str(value)) or int(str(value)) < least:
        raise ValueError(f"it must be a whole number from {least}, not {value!r}. A list is written [1, 8]")
    return int(str(value))


def _size(value: object) -> int | str:
    """A number, or arithmetic on other dimensions."""
    return value if isinstance(value, str) and not value.isdecimal() else _whole(value, 0)


def _flag(value: object) -> bool:
    if str(value).lower() not in ("true", "false"):
        raise ValueError(f"it must be true or false, not {value!r}")
    return str(value).lower() == "true"


def _version(value: object) -> None:
    if _whole(value) != FORMAT_VERSION:
        raise ValueError(f"it is {value}, and this cdmpp reads {FORMAT_VERSION}. Upgrade cdmpp")


def _shape(value: object) -> list[int]:
    return [_whole(size, 0) for size in (value if isinstance(value, list) else re.split("[xX,\u00d7]", str(value)))]


def _one_of(names: tuple[str, ...]) -> Callable[[Any], str]:
    def read(value: object) -> str:
        if (name := _text(value).lower()) not in names:
            raise ValueError(f"'{value}' is not one of {', '.join(names)}")
        return name

    return read


def _several(read: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def read_all(value: object) -> list[Any]:
        if value == []:
            raise ValueError("the list is empty")
        return [read(item) for item in listed(value)]

    return read_all


def _table(read: Callable[[Any], Any]) -> Callable[[Any], dict[str, Any]]:
    def read_all(value: object) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise ValueError(f"it must be a table, such as {{ name = 128 }}, not {value!r}")
        return {name: read(item) for name, item in value.items()}

    return read_all
