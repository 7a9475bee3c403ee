"""The baseline file. docs/formats.md has its format."""

import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cdmpp.comparing.basis import Basis
from cdmpp.e2e.case import DEFAULTS, SETTINGS, Case
from cdmpp.e2e.formats.names import has_no_file
from cdmpp.e2e.runtimes import DEFAULT_RUNTIME
from cdmpp.errors import DataError
from cdmpp.estimating.costs import Cost
from cdmpp.estimating.model import Study
from cdmpp.files.documents import Document, DocumentError, Place, check_version, decimal, folded, typed
from cdmpp.files.text import decode, file_name
from cdmpp.files.writing import write_text
from cdmpp.gate.plan import place_of
from cdmpp.output.quantities import natural
from cdmpp.zoo.lookup import slug_of

FORMAT_VERSION = 1
_KERNEL_FIELDS = ("layer", "shape", "dtype", "latency_us", "ops")
_LOCK_WAIT_S = 60


@dataclass(frozen=True)
class Entry:
    model: str  # zoo:NAME, or a path from the baseline's folder
    device: str
    runtime: str
    case: Case
    estimator_id: str = field(compare=False)
    latency_ms: float = field(compare=False)
    fits: bool = field(compare=False)
    costs: tuple[Cost, ...] = field(compare=False)
    basis: Basis | None = field(compare=False)  # Older baselines have none.

    @property
    def name(self) -> str:
        name = ", ".join([f"{self.model} on {self.device}", *self.case.words()])
        return name if self.runtime == DEFAULT_RUNTIME else f"{name} ({self.runtime})"


def entry_of(model: str, case: Case, study: Study, basis: Basis) -> Entry:
    result, case = study.estimate, Case(**case.settings())
    figures = result.estimator_id, result.latency_ms, result.fits, study.costs, basis
    return Entry(model, slug_of(result.device), result.runtime, case, *figures)


class Baseline:
    def __init__(self, path: Path, *, may_be_new: bool) -> None:
        self.path, self._folder, self.entries = path, Path(os.path.realpath(path.parent)), list[Entry]()
        try:
            document = Document(f"The baseline {path}", decode(path.read_bytes()))
        except FileNotFoundError:
            if may_be_new:
                return
            raise DataError(f"The baseline {path} does not exist. Write it by adding --update.") from None
        except OSError as error:
            raise DataError(f"Cannot read the baseline {path}: {error.strerror}.") from None
        if not document.text.strip():
            if may_be_new:
                return
            raise DataError(f"The baseline {path} is empty. Write it by adding --update.")
        try:
            self.entries = _entries(document.json())
        except DocumentError as error:
            advice = " It is left as it is. If it is of no use, delete it first." if may_be_new else ""
            raise DataError(document.explain(error) + advice) from None

    def written(self, model: str) -> str:
        """How the file names a model, so that the folder that a check runs in does not matter."""
        place = place_of(model)
        return place if has_no_file(place) else Path(os.path.relpath(place, self._folder)).as_posix()

    def find(self, wanted: Entry, model: str) -> Entry | None:
        """A baseline that was moved still serves, if its paths count from the current folder or from one above it."""
        alike = [entry for entry in self.entries if replace(entry, model=wanted.model) == wanted]
        if exact := [entry for entry in alike if file_name(entry.model) == wanted.model]:
            return exact[0]
        place = place_of(model).lower()
        for folder in (self._folder, Path.cwd(), *self._folder.parents):
            for entry in alike:
                path = file_name(entry.model.strip().replace("\\", "/"))
                found = path.lower() if has_no_file(place) else place_of(str(folder / path)).lower()
                own = self._folder / path
                if found == place and (not os.path.lexists(own) or place_of(str(own)) == place_of(model)):
                    return entry
        return None

    def update(self, entries: Sequence[Entry], checked: Sequence[Entry], *, prune: bool) -> int:
        """Write these entries, and count the cases that are not among the `checked`.

        Other runs may have written theirs meanwhile, so the file is read again under a lock.
        """
        from filelock import SoftFileLock, Timeout

        lock = Path(f"{os.path.realpath(self.path)}.lock")
        try:
            with SoftFileLock(lock, timeout=_LOCK_WAIT_S):  # This kind leaves no file behind in the repository.
                rest = [entry for entry in Baseline(self.path, may_be_new=True).entries if entry not in entries]
                self._write([*entries, *(entry for entry in rest if entry in checked or not prune)])
        except Timeout:
            raise DataError(f"Another run is writing {self.path}. If none is, delete {lock}.") from None
        except OSError as error:
            raise DataError(f"Cannot write {self.path}: {error.strerror}.") from None
        return sum(entry not in checked for entry in rest)

    def _write(self, entries: Iterable[Entry]) -> None:
        ordered = sorted(entries, key=lambda x: (x.model, x.device, x.runtime, natural(" ".join(x.case.words()))))
        cases = ",\n".join(map(_text, ordered))
        write_text(self.path, f'{{\n  "format_version": {FORMAT_VERSION},\n  "cases": [\n{cases}\n  ]\n}}\n')


def _text(entry: Entry) -> str:
    """A line for each kernel, so that a review shows the layers that changed."""
    fields = {"model": entry.model, "device": entry.device, "runtime": entry.runtime, "settings": entry.case.settings()}
    fields |= {name: getattr(entry, name) for name in ("estimator_id", "latency_ms", "fits")}
    if entry.basis:
        fields |= {name: value for name, value in vars(entry.basis).items() if value and name != "open_axes"}
    kernels = (
        {name: getattr(cost, name) for name in _KERNEL_FIELDS} | ({"runs": cost.runs} if cost.runs > 1 else {})
        for cost in entry.costs
    )
    head = "".join(f'      "{name}": {json.dumps(value)},\n' for name, value in fields.items())
    lines = ",\n".join(f"        {json.dumps(kernel)}" for kernel in kernels)
    return f'    {{\n{head}      "kernels": [\n{lines}\n      ]\n    }}'


class _Fields:
    def __init__(self, table: object, place: Place) -> None:
        self.values, self.place = folded(table, place), place

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        if key not in self.values and default is None:
            raise DocumentError(f"it lacks {key}.", self.place)
        return typed((*self.place, key), self.values.get(key, default), kind)

    def word(self, key: str) -> str:
        return str(self.get(key, str)).strip().lower()

    def number(self, key: str, default: float | None = None) -> float:
        try:
            number = decimal(str(self.get(key, object, default)))
        except ValueError as error:
            raise DocumentError(f"{key}: {error}.", (*self.place, key)) from None
        if not 0 < number < math.inf:
            raise DocumentError(f"{key} must be above zero.", (*self.place, key))
        return number

    def table(self, key: str, is_valid: Callable[[Any], bool]) -> dict[str, Any]:
        """Its keys are names from the model, and keep their case."""
        for name in (name for name, value in self.get(key, dict, {}).items() if not is_valid(value)):
            raise DocumentError(f"{key} has no valid value for {name}.", (*self.place, key))
        return dict(self.get(key, dict, {}))

    def each(self, key: str) -> Iterable["_Fields"]:
        return (_Fields(item, (*self.place, key, i)) for i, item in enumerate(self.get(key, list)))


def _entries(data: object) -> list[Entry]:
    if not isinstance(data, Mapping) or "format_version" not in (top := _Fields(data, ())).values:
        raise DocumentError("it is no baseline of cdmpp: it has no format_version.")
    if "passed" in top.values:
        raise DocumentError("it is the result of a check, and no baseline.")
    check_version(top.number("format_version"), FORMAT_VERSION)
    entries: list[Entry] = []
    for fields in top.each("cases"):
        entry = _entry(fields)
        if entry not in entries:
            entries.append(entry)
        elif entries[entries.index(entry)].latency_ms != entry.latency_ms:
            raise DocumentError(f"{entry.name} is given twice, with different latencies.", fields.place)
    return entries


def _entry(fields: _Fields) -> Entry:
    place = (*fields.place, "settings")
    settings = _Fields(folded(fields.get("settings", dict, {}), place, DEFAULTS), place)
    case: dict[str, Any] = {}
    for key in (key for key, value in settings.values.items() if value is not None):
        if key in ("dims", "shapes"):
            case[key] = settings.get(key, dict)
        elif key == "batch" or SETTINGS[key].kind is int:
            case[key] = int(settings.number(key))
        else:
            case[key] = settings.word(key) if SETTINGS[key].kind is str else settings.get(key, bool)
    if not all(isinstance(shape, list) for shape in case.get("shapes", {}).values()):
        raise DocumentError("each shape must be a list.", place)
    return Entry(
        fields.get("model", str),
        slug_of(fields.get("device", str)),
        fields.word("runtime"),
        Case(**case),
        fields.word("estimator_id"),
        fields.number("latency_ms"),
        fields.get("fits", bool, True),
        tuple(map(_cost, fields.each("kernels"))),
        _basis(fields) if "structure" in fields.values else None,
    )


def _basis(fields: _Fields) -> Basis:
    return Basis(
        fields.word("structure"),
        int(fields.number("macs")) if "macs" in fields.values else 0,
        int(fields.number("batch")),
        fields.table("inputs", _is_shape),
        fields.get("decodes", bool, False),
        {name.lower(): size for name, size in fields.table("defaulted", _is_number).items()},
        fields.table("guessed", _is_number),
        [str(branch).lower() for branch in fields.get("branches", list, [])],
        fields.table("fallbacks", _is_number),
    )


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(size, int) for size in value)


def _cost(fields: _Fields) -> Cost:
    layer, ops, shape, dtype = (fields.get(key, str) for key in ("layer", "ops", "shape", "dtype"))
    return Cost(layer, ops, shape, dtype, fields.number("latency_us"), int(fields.number("runs", 1)))
