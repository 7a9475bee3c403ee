"""The measurement store: one SQLite file."""

import contextlib
import functools
import hashlib
import json
import sqlite3
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from cdmpp.errors import DataError
from cdmpp.predictor.workload import Shape, parse_shape, shape_key
from cdmpp.profiler.packing import pack_text, pack_times, unpack_text, unpack_times
from cdmpp.zoo.catalogue import Device, completed
from cdmpp.zoo.device import CPU_VENDOR, VENDORS
from cdmpp.zoo.spec import parse_device

FORMAT_VERSION = 3
PROFILED = "profile"  # the source of the profiler's own records
_TABLES_SINCE = {"measurements": 1, "schedules": 2, "trials": 3}
_APPLICATION_ID = int.from_bytes(b"cdmp")

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS devices (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS measurements (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    runtime TEXT NOT NULL,
    library TEXT NOT NULL,
    shape TEXT NOT NULL,
    dtype TEXT NOT NULL,
    operation TEXT NOT NULL,
    layout TEXT NOT NULL,
    latency_us REAL NOT NULL CHECK (latency_us > 0)
);
CREATE TABLE IF NOT EXISTS workloads (id INTEGER PRIMARY KEY, definition BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS schedules (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    format TEXT NOT NULL,
    workload INTEGER NOT NULL REFERENCES workloads,
    schedule BLOB NOT NULL,
    latency_us REAL NOT NULL CHECK (latency_us > 0),
    repeats_us BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS hosts (id INTEGER PRIMARY KEY, identity TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY,
    series INTEGER NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    host INTEGER NOT NULL REFERENCES hosts,
    workload INTEGER NOT NULL REFERENCES workloads,
    schedule BLOB NOT NULL,
    repeats_us BLOB NOT NULL,
    runtime TEXT NOT NULL,
    provider TEXT NOT NULL,
    threads INTEGER NOT NULL,
    tf32 INTEGER NOT NULL,
    task TEXT NOT NULL,
    description TEXT NOT NULL,
    status TEXT NOT NULL,
    error TEXT NOT NULL,
    latency_us REAL CHECK (latency_us > 0),
    degree INTEGER NOT NULL,
    contention REAL,
    confirmed INTEGER NOT NULL,
    measured_at TEXT NOT NULL,
    CHECK ((status = 'ok') = (latency_us IS NOT NULL))
);
CREATE INDEX IF NOT EXISTS trials_of_series ON trials (series);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class Measurement(NamedTuple):
    id: int  # a digest of the measurement, so that adding it twice adds nothing
    source: str
    device: Device
    runtime: str
    library: str  # what ran the kernel, in the source's words
    shape: Shape
    dtype: str
    operation: str  # the operator or epilogue, in the source's words
    layout: str
    latency_us: float


class ScheduleRecord(NamedTuple):
    id: int  # a digest of one timing, whatever file it came from
    source: str
    device: Device
    format: Literal["ansor", "metaschedule"]
    workload: str  # Ansor: a `computation_key`. MetaSchedule: the database's definition, in base64
    schedule: str  # compact JSON of Ansor's steps or MetaSchedule's trace
    latency_us: float  # the mean of the repeats
    repeats_us: tuple[float, ...] = ()


class Trial(NamedTuple):
    """What became of one candidate in the profiler. docs/formats.md explains the fields."""

    id: int  # a digest of the series and the schedule
    series: int  # a digest of the task, the kind of host, and the runtime with its settings
    device: Device
    host: str  # JSON
    workload: str  # in base64: a MetaSchedule definition, or an ONNX model
    schedule: str  # MetaSchedule's trace, or empty
    repeats_us: tuple[float, ...]
    runtime: str
    provider: str
    threads: int
    tf32: bool
    task: str  # its key
    description: str
    status: str
    error: str
    latency_us: float | None  # the median of the repeats
    degree: int
    contention: float | None
    confirmed: bool
    measured_at: str

    @property
    def source(self) -> str:
        return PROFILED


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def write_spec(device: Device) -> str:
    return json.dumps(device.figures() | {"target": device.target})


def read_spec(spec: str, name: str) -> Device:
    return completed(parse_device(json.loads(spec), name, (*VENDORS, CPU_VENDOR)))


def same_part(one: Device, other: Device) -> bool:
    """By the figures that a store keeps."""
    return (one.figures(), one.target) == (other.figures(), other.target)


class Store:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, measurements: Iterable[Measurement]) -> int:
        """Add all of the measurements or none, and return how many were new."""
        devices: set[Device] = set()

        def rows() -> Iterator[tuple[object, ...]]:
            for row in measurements:
                devices.add(row.device)
                yield (*row[:2], row.device.name, *row[3:5], shape_key(row.shape), *row[6:])

        return self._insert("measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows(), devices)

    def add_schedules(self, records: Iterable[ScheduleRecord]) -> int:
        """Add all of the records or none, and return how many were new."""
        devices: set[Device] = set()
        workload_id = functools.cache(self._workload_id)

        def rows() -> Iterator[tuple[object, ...]]:
            for row in records:
                devices.add(row.device)
                program = row.format, workload_id(row.workload), pack_text(row.schedule)
                yield row.id, row.source, row.device.name, *program, row.latency_us, pack_times(row.repeats_us)

        return self._insert("schedules VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows(), devices)

    def add_trials(self, trials: Iterable[Trial], *, replace: bool = False) -> int:
        """Add all of the trials or none, and return how many were written."""
        devices: set[Device] = set()
        workload_id = functools.cache(self._workload_id)

        def rows() -> Iterator[tuple[object, ...]]:
            for row in trials:
                devices.add(row.device)
                self._database.execute("INSERT OR IGNORE INTO hosts VALUES (?, ?)", (digest(row.host), row.host))
                program = workload_id(row.workload), pack_text(row.schedule), pack_times(row.repeats_us)
                yield *row[:2], row.device.name, digest(row.host), *program, *row[7:]

        return self._insert(f"trials VALUES ({', '.join('?' * len(Trial._fields))})", rows(), devices, replace)

    def drop_trials(self, keys: Sequence[int]) -> None:
        with self._database:
            self._database.executemany("DELETE FROM trials WHERE id = ?", [(key,) for key in keys])

    def devices(self) -> dict[str, Device]:
        specs = self._database.execute("SELECT name, spec FROM devices")
        return {name: read_spec(spec, name) for name, spec in specs}

    def measurements(self, runtime: str | None = None) -> Iterator[Measurement]:
        rows = self._database.execute(
            "SELECT * FROM measurements WHERE runtime = ifnull(?, runtime) ORDER BY id", (runtime,)
        )
        devices, shape = self.devices(), functools.cache(parse_shape)
        for row in rows:
            yield Measurement._make((*row[:2], devices[row[2]], *row[3:5], shape(row[5]), *row[6:]))

    def schedules(self) -> Iterator[ScheduleRecord]:
        """Those that were imported, and then those that the profiler timed on GPUs."""
        yield from self.imported_schedules()
        for row in self.trials():
            if row.runtime == "tvm" and row.latency_us and not row.device.is_cpu:
                timed = row.workload, row.schedule, row.latency_us, row.repeats_us
                yield ScheduleRecord(row.id, PROFILED, row.device, "metaschedule", *timed)

    def imported_schedules(self) -> Iterator[ScheduleRecord]:
        """In order of id. The records of one workload share its string, which can take hundreds of kilobytes."""
        if "schedules" not in self._tables:
            return
        # While this query is open, the next two see the same state of the file, even during another's import.
        rows = self._database.execute("SELECT * FROM schedules ORDER BY id")
        devices, definition = self.devices(), functools.cache(self._definition)
        for key, source, device, form, workload, schedule, latency, repeats in rows:
            program = sys.intern(form), definition(workload), unpack_text(schedule)
            yield ScheduleRecord._make(
                (key, sys.intern(source), devices[device], *program, latency, unpack_times(repeats))
            )

    def trials(self, series: int | None = None) -> Iterator[Trial]:
        """In order of series and id."""
        if "trials" not in self._tables:
            return
        where, values = ("", ()) if series is None else ("WHERE series = ?", (series,))
        rows = self._database.execute(f"SELECT * FROM trials {where} ORDER BY series, id", values)
        devices, definition = self.devices(), functools.cache(self._definition)
        hosts = dict(self._database.execute("SELECT * FROM hosts"))
        for row in rows:
            program = definition(row[4]), unpack_text(row[5]), unpack_times(row[6])
            trial = Trial._make((*row[:2], devices[row[2]], hosts[row[3]], *program, *row[7:]))
            yield trial._replace(tf32=bool(trial.tf32), confirmed=bool(trial.confirmed))

    def has_trial(self, key: int, *, timed: bool = False) -> bool:
        query = "SELECT 1 FROM trials WHERE id = ? AND (status = 'ok' OR NOT ?)"
        return "trials" in self._tables and bool(self._database.execute(query, (key, timed)).fetchall())

    @contextlib.contextmanager
    def snapshot(self) -> Iterator["Store"]:
        """A temporary copy, for a reader that may be slow. Reading the store itself keeps its writers waiting."""
        with contextlib.closing(sqlite3.connect("")) as copy:
            self._database.backup(copy)
            yield Store(copy)

    def __len__(self) -> int:
        return sum(self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in self._tables)

    @property
    def _version(self) -> int:
        return int(self._database.execute("PRAGMA user_version").fetchone()[0])

    @property
    def _tables(self) -> list[str]:
        version = self._version
        return [table for table, since in _TABLES_SINCE.items() if since <= version]

    def _definition(self, workload: int) -> str:
        return unpack_text(self._database.execute("SELECT * FROM workloads WHERE id = ?", (workload,)).fetchone()[1])

    def _workload_id(self, workload: str) -> int:
        key = digest(workload)
        if not self._database.execute("SELECT 1 FROM workloads WHERE id = ?", (key,)).fetchall():
            self._database.execute("INSERT INTO workloads VALUES (?, ?)", (key, pack_text(workload)))
        return key

    def _insert(
        self, into: str, rows: Iterable[tuple[object, ...]], devices: set[Device], replace: bool = False
    ) -> int:
        """`devices` fills as the rows are drawn."""
        if self._version < FORMAT_VERSION:
            self._database.executescript(_SCHEMA)
        with self._database:
            # Of two writers that had both begun by reading, one would fail at once, and not wait its turn.
            self._database.execute("BEGIN IMMEDIATE")
            conflict = "REPLACE" if replace else "IGNORE"
            added = self._database.executemany(f"INSERT OR {conflict} INTO {into}", rows).rowcount
            for device in devices:
                self._add_device(device)
        return max(added, 0)

    def _add_device(self, device: Device) -> None:
        self._database.execute("INSERT OR IGNORE INTO devices VALUES (?, ?)", (device.name, write_spec(device)))
        if not same_part(self.devices()[device.name], device):
            raise DataError(f"The store already has a device '{device.name}' with other figures. Rename the new one.")


@contextlib.contextmanager
def open_store(path: Path, *, create: bool = False) -> Iterator[Store]:
    if not create and not path.exists():
        raise DataError(f"There is no store at {path}. `cdmpp import PATH --store {path}` makes one.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot create the folder of the store {path}: {error.strerror}.") from None
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=60)) as database:
            application, version, tables = database.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if create and not tables:
                database.executescript(_SCHEMA)
            elif application != _APPLICATION_ID:
                raise DataError(f"{path} is not a cdmpp store.")
            elif version > FORMAT_VERSION:
                raise DataError(
                    f"The store {path} has format {version}; this cdmpp reads {FORMAT_VERSION}. Upgrade it."
                )
            database.execute("PRAGMA cache_size = -200000")
            yield Store(database)
    except sqlite3.DatabaseError as error:
        raise DataError(f"Cannot use the store {path}: {error}.") from None
