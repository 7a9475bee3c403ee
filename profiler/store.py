"""The measurement store: one SQLite file."""

import contextlib
import functools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cdmpp.errors import DataError
from cdmpp.predictor.workload import Shape, parse_shape, shape_key
from cdmpp.zoo.catalogue import Device, parse_device

FORMAT_VERSION = 1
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

        with self._database:
            added = self._database.executemany(
                "INSERT OR IGNORE INTO measurements VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows()
            ).rowcount
            for device in devices:
                self._add_device(device)
        return max(added, 0)

    def measurements(self, runtime: str) -> Iterator[Measurement]:
        specs = self._database.execute("SELECT name, spec FROM devices")
        devices = {name: parse_device(json.loads(spec), name) for name, spec in specs}
        shape = functools.cache(parse_shape)
        for row in self._database.execute("SELECT * FROM measurements WHERE runtime = ? ORDER BY id", (runtime,)):
            yield Measurement._make((*row[:2], devices[row[2]], *row[3:5], shape(row[5]), *row[6:]))

    def __len__(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM measurements").fetchone()[0])

    def _add_device(self, device: Device) -> None:
        spec = json.dumps(device.figures() | {"target": device.target})
        self._database.execute("INSERT OR IGNORE INTO devices VALUES (?, ?)", (device.name, spec))
        (stored,) = self._database.execute("SELECT spec FROM devices WHERE name = ?", (device.name,)).fetchone()
        if parse_device(json.loads(stored), device.name) != device:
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
