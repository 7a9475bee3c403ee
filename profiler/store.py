"""The measurement store: one SQLite file."""

import contextlib
import functools
import hashlib
import json
import sqlite3
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from cdmpp.errors import DataError
from cdmpp.predictor.workload import Shape, parse_shape, shape_key
from cdmpp.profiler.packing import pack_text, pack_times, unpack_network, unpack_text, unpack_times
from cdmpp.profiler.store_schema import APPLICATION_ID, FORMAT_VERSION, OLDEST_FORMAT, SCHEMA
from cdmpp.zoo.catalogue import Device, completed
from cdmpp.zoo.device import CPU_VENDOR, VENDORS
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.spec import parse_device

PROFILED = "profile"  # the source of the profiler's own records
_LOCK_TIMEOUT_S = 60
_CACHE_KIB = 200_000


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


class ModelTime(NamedTuple):
    """The measured latency of a whole model."""

    device: Device
    runtime: str
    model: str  # the file's name without folders, or zoo:NAME
    graph: str  # a digest of the weightless model, which `Store.network` gives back
    settings: Mapping[str, Any]  # the stated fields of an estimate's case, by name: batch, dims, dtype, ...
    latency_us: float
    source: str
    family: str
    engine: str  # free text, such as "tensorrt 8.6"
    includes_transfer: bool  # the time includes copying inputs and outputs


Record = Measurement | ScheduleRecord | Trial | ModelTime
_R = TypeVar("_R", bound=Record)


def digest(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest(), signed=True)


def record_id(identity: str, seen: Counter[str]) -> int:
    """Equal rows of one table are repeated measurements, so each gets its own id. `seen` counts them."""
    seen[identity] += 1
    return digest(f"{identity}{seen[identity]}")


def write_spec(device: Device) -> str:
    return json.dumps(device.figures() | {"target": device.target})


def read_spec(spec: str, name: str) -> Device:
    return completed(parse_device(json.loads(spec), name, (*VENDORS, CPU_VENDOR)))


def same_part(one: Device, other: Device) -> bool:
    """Whether two devices agree in the figures that a store keeps."""
    return (one.figures(), one.target) == (other.figures(), other.target)


class Store:
    """Each `add` method writes all of its records or none, and returns how many were new."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database

    def add(self, measurements: Iterable[Measurement]) -> int:
        def values(row: Measurement) -> tuple[object, ...]:
            return *row[:2], row.device.name, *row[3:5], shape_key(row.shape), *row[6:]

        return self._insert("measurements", measurements, values)

    def add_schedules(self, records: Iterable[ScheduleRecord]) -> int:
        workload_id = functools.cache(self._workload_id)

        def values(row: ScheduleRecord) -> tuple[object, ...]:
            packed = workload_id(row.workload), pack_text(row.schedule), row.latency_us, pack_times(row.repeats_us)
            return row.id, row.source, row.device.name, row.format, *packed

        return self._insert("schedules", records, values)

    def add_trials(self, trials: Iterable[Trial], *, replace: bool = False) -> int:
        workload_id = functools.cache(self._workload_id)

        def values(row: Trial) -> tuple[object, ...]:
            self._database.execute("INSERT OR IGNORE INTO hosts VALUES (?, ?)", (digest(row.host), row.host))
            packed = workload_id(row.workload), pack_text(row.schedule), pack_times(row.repeats_us)
            return *row[:2], row.device.name, digest(row.host), *packed, *row[7:]

        return self._insert("trials", trials, values, replace=replace)

    def add_model_times(self, times: Iterable[ModelTime], graphs: Mapping[str, bytes]) -> int:
        """`graphs` holds what `pack_network` made of each model, by its `graph_digest`."""
        seen = Counter[str]()

        def values(row: ModelTime) -> tuple[object, ...]:
            self._database.execute("INSERT OR IGNORE INTO graphs VALUES (?, ?)", (row.graph, graphs[row.graph]))
            fields = row.device.name, *row[1:4], json.dumps(row.settings, sort_keys=True), *row[5:]
            return record_id(json.dumps(fields), seen), *fields

        return self._insert("model_times", times, values)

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
        # While this query is open, the next two see the same state of the file, even during another's import.
        rows = self._database.execute("SELECT * FROM schedules ORDER BY id")
        devices, definition = self.devices(), functools.cache(self._definition)
        for key, source, device, form, workload, schedule, latency, repeats in rows:
            unpacked = definition(workload), unpack_text(schedule), latency, unpack_times(repeats)
            yield ScheduleRecord._make((key, sys.intern(source), devices[device], sys.intern(form), *unpacked))

    def trials(self, series: int | None = None) -> Iterator[Trial]:
        """In order of series and id."""
        where, values = ("", ()) if series is None else ("WHERE series = ?", (series,))
        rows = self._database.execute(f"SELECT * FROM trials {where} ORDER BY series, id", values)
        devices, definition = self.devices(), functools.cache(self._definition)
        hosts = dict(self._database.execute("SELECT * FROM hosts"))
        for row in rows:
            unpacked = definition(row[4]), unpack_text(row[5]), unpack_times(row[6])
            trial = Trial._make((*row[:2], devices[row[2]], hosts[row[3]], *unpacked, *row[7:]))
            yield trial._replace(tf32=bool(trial.tf32), confirmed=bool(trial.confirmed))

    def model_times(self) -> Iterator[ModelTime]:
        """In an order that depends only on the records: by source, device, model and id."""
        if self._version == OLDEST_FORMAT:
            return
        rows = self._database.execute("SELECT * FROM model_times ORDER BY source, device, model, id")
        devices = self.devices()
        for row in rows:
            yield ModelTime._make((devices[row[1]], *row[2:5], json.loads(row[5]), *row[6:10], bool(row[10])))

    def network(self, graph: str) -> Network:
        """The model of a `ModelTime`, as it was when it was imported."""
        return unpack_network(self.packed_network(graph))

    def packed_network(self, graph: str) -> bytes:
        if not (row := self._database.execute("SELECT network FROM graphs WHERE digest = ?", (graph,)).fetchone()):
            raise DataError(f"The store has no model with the digest {graph}.")
        return bytes(row[0])

    def runtimes(self) -> tuple[set[str], set[str]]:
        """Those that it has kernels of, and those that it has whole-model times of."""
        query = "SELECT runtime FROM measurements UNION SELECT runtime FROM trials UNION SELECT 'tvm' FROM schedules"
        return {name for (name,) in self._database.execute(query)}, {time.runtime for time in self.model_times()}

    def has_trial(self, key: int, *, timed: bool = False) -> bool:
        query = "SELECT 1 FROM trials WHERE id = ? AND (status = 'ok' OR NOT ?)"
        return bool(self._database.execute(query, (key, timed)).fetchall())

    @contextlib.contextmanager
    def snapshot(self) -> Iterator["Store"]:
        """A temporary copy, for a reader that may be slow. Reading the store itself keeps its writers waiting."""
        with contextlib.closing(sqlite3.connect("")) as copy:
            self._database.backup(copy)
            yield Store(copy)

    def __len__(self) -> int:
        tables = ["measurements", "schedules", "trials"]
        if self._version > OLDEST_FORMAT:
            tables.append("model_times")
        return sum(self._database.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables)

    @property
    def _version(self) -> int:
        return int(self._database.execute("PRAGMA user_version").fetchone()[0])

    def _definition(self, workload: int) -> str:
        return unpack_text(self._database.execute("SELECT * FROM workloads WHERE id = ?", (workload,)).fetchone()[1])

    def _workload_id(self, workload: str) -> int:
        key = digest(workload)
        if not self._database.execute("SELECT 1 FROM workloads WHERE id = ?", (key,)).fetchall():
            self._database.execute("INSERT INTO workloads VALUES (?, ?)", (key, pack_text(workload)))
        return key

    def _insert(
        self, table: str, records: Iterable[_R], values: Callable[[_R], tuple[object, ...]], *, replace: bool = False
    ) -> int:
        if self._version < FORMAT_VERSION:  # Only a write migrates a store, so reading one needs no write access.
            self._database.executescript(SCHEMA)
        added, devices, conflict = 0, set[Device](), "REPLACE" if replace else "IGNORE"
        with self._database:
            # Of two writers that had both begun by reading, one would fail at once, and not wait its turn.
            self._database.execute("BEGIN IMMEDIATE")
            for record in records:
                devices.add(record.device)
                row = values(record)
                statement = f"INSERT OR {conflict} INTO {table} VALUES ({','.join('?' * len(row))})"
                added += self._database.execute(statement, row).rowcount
            for device in devices:
                self._add_device(device)
        return added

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
        with contextlib.closing(sqlite3.connect(path, timeout=_LOCK_TIMEOUT_S)) as database:
            application, version, tables = database.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
            ).fetchone()
            if create and not tables:
                database.executescript(SCHEMA)
            elif application != APPLICATION_ID:
                raise DataError(f"{path} is not a cdmpp store.")
            elif version > FORMAT_VERSION:
                raise DataError(
                    f"The store {path} has format {version}; this cdmpp reads {FORMAT_VERSION}. Upgrade it."
                )
            elif version < OLDEST_FORMAT:
                raise DataError(
                    f"The store {path} has format {version}, which no release wrote. Import into a new one."
                )
            database.execute(f"PRAGMA cache_size = -{_CACHE_KIB}")
            yield Store(database)
    except sqlite3.DatabaseError as error:
        raise DataError(f"Cannot use the store {path}: {error}.") from None
