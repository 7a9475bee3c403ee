"""Tell what each input file is, and hand it to its importer."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from cdmpp.e2e.schedules.metaschedule.tuning_records import WORKLOAD_FILE
from cdmpp.errors import DataError
from cdmpp.files.csv_reader import Table, parse_table
from cdmpp.profiler.importing.archives import InputFile, files_under, unpack
from cdmpp.profiler.importing.kernel_tables import import_kernel_table, lacking_columns
from cdmpp.profiler.importing.model_rows import MODEL_COLUMNS, TIME_COLUMNS
from cdmpp.profiler.importing.model_tables import import_model_table
from cdmpp.profiler.importing.store_csv import import_export, is_export
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.importing.tuning_logs import LoggedRuns, ansor_runs, import_log, metaschedule_runs
from cdmpp.profiler.store import Store
from cdmpp.zoo.catalogue import Device

Format = Literal["table", "models", "export", "ansor", "metaschedule"]

_TABLE_NAME = re.compile(r"\.[ct]sv(\.(gz|xz|bz2))?$", re.IGNORECASE)
_LINE_STARTS = {
    "log": re.compile(r'\{\s*("v\w*"\s*:[^,]*,\s*)?"(i|r|input|config)"\s*:\s*[\[{]'),
    "records": re.compile(r"\[\s*\d+\s*,\s*\[\s*\[\s*\["),
    "workloads": re.compile(r'\[\s*"?-?\d+"?\s*,\s*"[A-Za-z0-9+/]{11}'),
}
_FIRST_LINES = 3  # a log may begin in the middle of a record


class ImportedFile(NamedTuple):
    path: Path  # on disk: the file itself, or its archive
    name: str  # with its place in the archive
    format: Format
    tally: Tally

    @property
    def archived(self) -> bool:
        return self.name != str(self.path)


@dataclass
class ImportSummary:
    files: list[ImportedFile] = field(default_factory=list)
    damage: dict[Path, str] = field(default_factory=dict)  # why a file on disk could not be read to its end


def find_inputs(paths: Iterable[Path]) -> dict[Path, list[Path]]:
    """The files on disk that each path stands for."""
    inputs = {}
    for path in paths:
        if not path.exists():
            raise DataError(f"There is no file or folder {path}.")
        inputs[path] = files_under(path) if path.is_dir() else [path]
    return inputs


def import_inputs(
    inputs: dict[Path, list[Path]], store: Store, device: Device | None, progress: Callable[[int, int], None]
) -> ImportSummary:
    importer = _Importer(store, device)
    total, done = sum(map(len, inputs.values())), itertools.count()
    for named, paths in inputs.items():
        for path in paths:
            progress(next(done), total)
            importer.read(path, named=path == named)
        if importer.found.isdisjoint(paths):
            raise DataError(_nothing_in(named, importer.summary.damage))
    importer.finish()
    progress(total, total)
    return importer.summary


class _Importer:
    def __init__(self, store: Store, device: Device | None) -> None:
        self.summary = ImportSummary()
        self.found: set[Path] = set()  # the files on disk that hold something to import
        self._store, self._device = store, device
        self._read: set[Path] = set()
        self._workloads: dict[str, list[str]] = {}
        self._waiting: dict[str, list[tuple[InputFile, list[str]]]] = {}  # records that came before their workloads

    def read(self, path: Path, *, named: bool) -> None:
        if path in self._read:
            return
        self._read.add(path)
        damage: list[str] = []
        for file in unpack(path, damage):
            kind, alone = _kind(file), named and not file.members
            if kind == "log":
                self._import_log(file, "ansor", ansor_runs(file.lines()))
            elif kind:
                self._read_database_file(file, kind, alone)
            elif alone or _TABLE_NAME.search(file.name):
                self._read_table(file, damage, alone)
        if damage:
            self.summary.damage[path] = damage[0]

    def finish(self) -> None:
        for file, lines in itertools.chain.from_iterable(self._waiting.values()):
            reason = f"the database's workload file ({WORKLOAD_FILE}) is not beside it"
            self._import_log(file, "metaschedule", ((number, reason) for number, line in enumerate(lines, 1) if line))

    def _read_table(self, file: InputFile, damage: list[str], alone: bool) -> None:
        data = file.read_whole()
        # A row that is cut off can look whole, so a damaged table is not used.
        if data is None and not file.members:
            raise DataError(f"Cannot read {file}: {damage[0]}.")
        table, form = _recognise_table(data or b"", str(file))
        if table is None:
            return
        if form == "export":
            tally = import_export(table, self._store, self._device)
        elif fault := _header_fault(table, form, self._device):
            if alone:
                raise DataError(f"{file} {fault}.")
            tally = Tally("")  # A folder may hold tables of other things, which must not stop the rest.
            for line, _ in table.rows():
                tally.skip(f"the table {fault}", line)
        elif form == "models":
            name, folder = _TABLE_NAME.sub("", file.name), None if file.members else file.path.parent
            tally = import_model_table(table, name, folder, self._store, self._device)
        else:
            source = file.folders[-1] if file.members else file.path.resolve().parent.name
            tally = import_kernel_table(table, source, self._store, self._device)
        self._add(file, form, tally)

    def _read_database_file(self, file: InputFile, kind: str, alone: bool) -> None:
        database = _database(str(file))
        self.found.add(file.path)
        if kind == "workloads":
            self._workloads[database] = list(file.lines())
            for records, lines in self._waiting.pop(database, []):
                self._import_database(records, lines)
        if kind == "records" and not file.members:
            self._read_beside(file.path, "workloads")
        elif alone:
            self._read_beside(file.path, "records")
        if kind == "records" and database in self._workloads:
            self._import_database(file, file.lines())
        elif kind == "records":
            self._waiting.setdefault(database, []).append((file, list(file.lines())))

    def _read_beside(self, path: Path, kind: str) -> None:
        database = _database(str(path))
        for other in sorted(path.parent.iterdir()):
            if _database(str(other)) == database and other.is_file() and kind in map(_kind, unpack(other, [])):
                self.read(other, named=False)

    def _import_database(self, file: InputFile, lines: Iterable[str]) -> None:
        self._import_log(file, "metaschedule", metaschedule_runs(self._workloads[_database(str(file))], lines))

    def _import_log(self, file: InputFile, form: Format, runs: LoggedRuns) -> None:
        self._add(file, form, import_log(runs, self._store, self._device, file.folders, file.names))

    def _add(self, file: InputFile, form: Format, tally: Tally) -> None:
        self.found.add(file.path)
        self.summary.files.append(ImportedFile(file.path, str(file), form, tally))


def _recognise_table(data: bytes, label: str) -> tuple[Table | None, Format]:
    table = parse_table(data, label, ["latency_us"])
    if table and is_export(table):
        return table, "export"
    if table and not lacking_columns(table)[1]:  # A table of kernels may name the model that each came from.
        return table, "table"
    models = parse_table(data, label, list(TIME_COLUMNS), with_one_of=MODEL_COLUMNS)
    models = models or parse_table(data, label, ["metric"], with_one_of=MODEL_COLUMNS)
    return (models, "models") if models else (table, "table")


def _header_fault(table: Table, form: Format, device: Device | None) -> str | None:
    if "device" not in table.columns and device is None:
        return "has no device column. Name the device with --device"
    family, lacking = lacking_columns(table)
    if form == "table" and lacking:
        return f"looks like a {family} table, but lacks the columns {', '.join(lacking)}"
    return None


def _kind(file: InputFile) -> str | None:
    lines = itertools.islice(filter(None, file.first_lines()), _FIRST_LINES)
    return next((kind for line in lines for kind, start in _LINE_STARTS.items() if start.match(line)), None)


def _database(name: str) -> str:
    """What the paths of a database's two files have in common."""
    return re.sub(r"(workload|(tuning_)?record)s?(?=[^/]*$)|(\.[a-z]\w*)+$", "", name, flags=re.IGNORECASE)


def _nothing_in(path: Path, damage: dict[Path, str]) -> str:
    if path in damage:
        return f"Cannot read {path}: {damage[path]}."
    return (
        f"{path} holds no Ansor log, MetaSchedule database or table of latencies: "
        "no header has a latency_us column, or both model and latency_ms."
    )
