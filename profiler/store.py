"""The measurement store: one SQLite file."""

import contextlib
import functools
import hashlib
import json
import sqlite3
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from cdmpp.errors import DataError
from cdmpp.predictor.workload import Shape, parse_shape, shape_key
from cdmpp.profiler.packing import pack_text, pack_times, unpack_text, unpack_times
from cdmpp.zoo.catalogue import CPU_VENDOR, VENDORS, Device, parse_device

FORMAT_VERSION = 2
_SCHEDULES_SINCE = 2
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


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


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

        @functools.cache
        def workload_id(workload: str) -> int:
            key = digest(workload)
            self._database.execute("INSERT OR IGNORE INTO workloads VALUES (?, ?)", (key, pack_text(workload)))
            return key

        def rows() -> Iterator[tuple[object, ...]]:
            for row in records:
                devices.add(row.device)
                program = row.format, workload_id(row.workload), pack_text(row.schedule)
                yield row.id, row.source, row.device.name, *program, row.latency_us, pack_times(row.repeats_us)

        return self._insert("schedules VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows(), devices)

    def devices(self) -> dict[str, Device]:
        specs = self._database.execute("SELECT name, spec FROM devices")
        return {name: parse_device(json.loads(spec), name, (*VENDORS, CPU_VENDOR)) for name, spec in specs}

    def measurements(self, runtime: str) -> Iterator[Measurement]:
        devices, shape = self.devices(), functools.cache(parse_shape)
        for row in self._database.execute("SELECT * FROM measurements WHERE runtime = ? ORDER BY id", (runtime,)):
            yield Measurement._make((*row[:2], devices[row[2]], *row[3:5], shape(row[5]), *row[6:]))

    def schedules(self) -> Iterator[ScheduleRecord]:
        """In order of id. The records of one workload share its string, which can take hundreds of kilobytes."""
        if self._version < _SCHEDULES_SINCE:
            return
        # While this query is open, the next two see the same state of the file, even during another's import.
        rows = self._database.execute("SELECT * FROM schedules ORDER BY id")
        devices = self.devices()
        workloads = {key: unpack_text(packed) for key, packed in self._database.execute("SELECT * FROM workloads")}
        for key, source, device, form, workload, schedule, latency, repeats in rows:
            program = sys.intern(form), workloads[workload], unpack_text(schedule)
            yield ScheduleRecord._make(
                (key, sys.intern(source), devices[device], *program, latency, unpack_times(repeats))
            )

    def __len__(self) -> int:
        tables = ["measurements", "schedules"] if self._version >= _SCHEDULES_SINCE else ["measurements"]
        return sum(self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)

    @property
    def _version(self) -> int:
        return int(self._database.execute("PRAGMA user_version").fetchone()[0])

    def _insert(self, into: str, rows: Iterable[tuple[object, ...]], devices: set[Device]) -> int:
        """`devices` fills as the rows are drawn."""
        if self._version < FORMAT_VERSION:
            self._database.executescript(_SCHEMA)
        with self._database:
            added = self._database.executemany(f"INSERT OR IGNORE INTO {into}", rows).rowcount
            for device in devices:
                self._add_device(device)
        return max(added, 0)

    def _add_device(self, device: Device) -> None:
        spec = json.dumps(device.figures() | {"target": device.target})
        self._database.execute("INSERT OR IGNORE INTO devices VALUES (?, ?)", (device.name, spec))
        if self.devices()[device.name] != device:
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
