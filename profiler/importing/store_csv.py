"""A whole store as one CSV table, and back. docs/formats.md gives the columns."""

import base64
import contextlib
import functools
import io
import json
import lzma
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any, BinaryIO

from google.protobuf.message import DecodeError

from cdmpp.errors import DataError, DeviceError, SkipError
from cdmpp.files.csv_reader import Table
from cdmpp.files.csv_writer import FORMULA, write_csv
from cdmpp.predictor.workload import parse_shape, shape_key
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.packing import graph_digest, pack_text, unpack_network, unpack_text
from cdmpp.profiler.store import (
    Measurement,
    ModelTime,
    Record,
    ScheduleRecord,
    Store,
    Trial,
    digest,
    read_spec,
    write_spec,
)
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES

FORMAT_VERSION = 2

_KINDS: dict[str, type[Record]] = {
    "kernel": Measurement,
    "schedule": ScheduleRecord,
    "trial": Trial,
    "model": ModelTime,
}
_MODEL_COLUMNS = ("model", "graph", "settings", "family", "engine", "includes_transfer")  # Format 1 lacks these.
COLUMNS = (
    *("record", "device", "runtime", "description", "status", "latency_us", "repeats_us", "degree", "contention"),
    *("confirmed", "error", "provider", "threads", "tf32", "host", "measured_at", "source", "library", "shape"),
    *("dtype", "operation", "layout", "format", "task", "series", "id", "workload", "schedule", "definition"),
    *("spec", *_MODEL_COLUMNS, "format_version"),
)
# A spreadsheet would round digests, or take them for dates or formulas. Behind this mark they are text.
_ID_MARK = "x"
_HEX_MARK = "h"
_JSON_MARKS = re.compile(r'("[^"]*"|[][{},])')
_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


def write_compressed(store: Store, file: BinaryIO, preset: int = 6) -> None:
    """Write the export as xz. Definitions are not packed one by one, so that xz finds what they have in common."""
    with io.TextIOWrapper(lzma.LZMAFile(file, "w", preset=preset), "utf-8", newline="") as text:
        write_csv(export_rows(store, packed=False), text)


def export_rows(store: Store, *, packed: bool = True) -> Iterator[dict[str, object]]:
    """The definition of a workload or a model, and a device's spec, stand only in the first row that has them."""
    written: set[object] = set()
    tables: list[Iterator[Record]] = [
        store.measurements(),
        store.imported_schedules(),
        store.trials(),
        store.model_times(),
    ]
    for kind, records in zip(_KINDS, tables, strict=True):
        for record in records:
            row: dict[str, Any] = dict.fromkeys(COLUMNS, "") | {"runtime": "tvm", "status": "ok"} | record._asdict()
            row |= {"record": kind, "device": record.device.name, "format_version": FORMAT_VERSION}
            if record.device.name not in written:
                row["spec"] = write_spec(record.device)
            if isinstance(record, ModelTime):
                if record.graph not in written:
                    row["definition"] = _ID_MARK + base64.b64encode(store.packed_network(record.graph)).decode()
                row["graph"], row["settings"] = _ID_MARK + record.graph, json.dumps(record.settings)
                written.add(record.graph)
            elif isinstance(record, Measurement):
                row["id"], row["shape"] = _id(record.id), shape_key(record.shape)
            else:
                if record.workload not in written:
                    row["definition"] = _packed(record.workload) if packed else _unpacked(record.workload)
                row["id"] = _id(record.id)
                row["workload"], row["repeats_us"] = _id(_digest(record.workload)), json.dumps(record.repeats_us)
                written.add(record.workload)
            if isinstance(record, Trial):
                row["series"], row["task"] = _id(record.series), _ID_MARK + record.task
            written.add(record.device.name)
            yield row


def is_export(table: Table) -> bool:
    return {"record", "id", "format_version"} <= set(table.columns)


def import_export(table: Table, store: Store, device: Device | None) -> Tally:
    """The rows may have been sorted or thinned, if each definition is left, and each spec but that of `device`."""
    if lacking := [column for column in COLUMNS if column not in (*table.columns, *_MODEL_COLUMNS)]:
        raise DataError(f"{table.label} is an exported store, but lacks the columns {', '.join(lacking)}.")
    reader, tally, records = _Reader(table, store, device), Tally("export"), defaultdict[type, list[Any]](list)
    for record in tally.read_table(table, reader.record):
        records[type(record)].append(record)
    tally.added = store.add(records[Measurement]) + store.add_schedules(records[ScheduleRecord])
    tally.added += store.add_trials(records[Trial]) + store.add_model_times(records[ModelTime], reader.graphs)
    return tally


class _Reader:
    def __init__(self, table: Table, store: Store, device: Device | None) -> None:
        self._table, self._devices, self._workloads = table, store.devices(), dict[str, str]()
        self.graphs: dict[str, bytes] = {}
        if device:
            self._devices.setdefault(device.name, device)
        for cells in (cells for _, cells in table.rows() if cells):
            try:
                if cells["spec"]:
                    name = _text(cells["device"])
                    self._devices[name] = read_spec(cells["spec"], name)
                if cells["definition"] and cells.get("graph"):
                    packed = base64.b64decode(cells["definition"].removeprefix(_ID_MARK))
                    unpack_network(packed)  # The store must not take a model that it cannot give back.
                    self.graphs[graph_digest(packed)] = packed
                elif cells["definition"]:
                    workload = _read_definition(cells["definition"])
                    self._workloads[_id(digest(workload))] = workload
            except (ValueError, TypeError, AttributeError, KeyError, zlib.error, DecodeError, DeviceError):
                continue  # The rows that need it are skipped, and say so.
        self._readers: dict[str, Callable[[str], object]] = {
            **dict.fromkeys(["id", "series"], _read_id),
            **dict.fromkeys(["threads", "degree"], lambda cell: _count(table.number(cell, whole=True))),
            **dict.fromkeys(["confirmed", "tf32", "includes_transfer"], lambda cell: _TRUTHS[cell.lower()]),
            "contention": lambda cell: table.number(cell) if cell else None,
            "device": lambda cell: self._devices[_text(cell)],
            "dtype": lambda cell: _one_of(cell, DTYPES),
            "format": lambda cell: _one_of(cell, ("ansor", "metaschedule")),
            "graph": lambda cell: _one_of(cell.lower().removeprefix(_ID_MARK), self.graphs),
            "host": _json,
            "latency_us": lambda cell: _positive(table.number(cell)) if cell else None,
            "measured_at": _moment,
            "repeats_us": lambda cell: tuple(map(_positive, json.loads(cell))),
            "runtime": str.lower,
            "schedule": lambda cell: cell and _json(cell),
            "settings": lambda cell: {**json.loads(cell)},
            "shape": parse_shape,
            "status": str.lower,
            "task": lambda cell: cell.lower().removeprefix(_ID_MARK),
            "workload": lambda cell: self._workloads[cell.lower()],
        }

    def record(self, cells: dict[str, str]) -> Record:
        if (version := self._cell(cells, "format_version", self._table.number)) > FORMAT_VERSION:
            raise DataError(f"{self._table.label} has format {version}; this cdmpp reads {FORMAT_VERSION}. Upgrade it.")
        kind = self._cell(cells, "record", lambda cell: _KINDS[cell.lower()])
        record: Record = kind._make(self._cell(cells, name, self._readers.get(name, _text)) for name in kind._fields)
        if (record.latency_us is None) != (isinstance(record, Trial) and record.status != "ok"):
            raise SkipError("latency_us does not fit the status")
        return record

    def _cell(self, cells: dict[str, str], column: str, read: Callable[[str], Any]) -> Any:
        try:
            return read(cells[column])
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            if needed := {"device": "spec", "workload": "definition", "graph": "definition"}.get(column):
                raise SkipError(f"no row has the {needed} of its {column}, or that cell is damaged") from None
            raise SkipError(f"{column} is damaged") from None


_digest = functools.lru_cache(1024)(digest)


def _id(number: int) -> str:
    return _ID_MARK + number.to_bytes(8, signed=True).hex()


def _read_id(cell: str) -> int:
    if not re.fullmatch(f"{_ID_MARK}[0-9a-f]{{16}}", cell.lower()):
        raise ValueError(cell)
    return int.from_bytes(bytes.fromhex(cell[1:]), signed=True)


def _packed(workload: str) -> str:
    return _ID_MARK + base64.b64encode(pack_text(workload)).decode()


def _unpacked(workload: str) -> str:
    """The JSON inside a MetaSchedule definition, or the bytes of an ONNX model in hex. Packed if neither is exact."""
    with contextlib.suppress(ValueError):
        data = base64.b64decode(workload)
        is_json = data[8:9] == b"{"
        cell = re.sub(r"\n *", "", data[8:].decode("ascii")).replace('"', "'") if is_json else _HEX_MARK + data.hex()
        if cell.isprintable() and _read_definition(cell) == workload:
            return cell
    return _packed(workload)


def _indented(graph: str) -> str:
    """Indent compact JSON exactly as TVM does."""
    parts, depth = _JSON_MARKS.split(graph), 0
    for i in range(1, len(parts), 2):
        if (mark := parts[i]) in "]}":
            depth -= 1
            parts[i] = f"\n{'  ' * depth}{mark}"
        elif mark in ",[{":
            if mark != ",":
                depth += 1
            is_empty = not parts[i + 1] and parts[i + 2 : i + 3] in (["]"], ["}"]) and mark != ","
            parts[i] = mark if is_empty else f"{mark}\n{'  ' * depth}"
    return "".join(parts)


def _read_definition(cell: str) -> str:
    if cell.startswith("{"):
        text = _indented(cell.replace("'", '"')).encode()
        return base64.b64encode(len(text).to_bytes(8, "little") + text).decode()
    if cell.startswith(_HEX_MARK):
        return base64.b64encode(bytes.fromhex(cell[1:])).decode()
    return unpack_text(base64.b64decode(cell.removeprefix(_ID_MARK)))


def _text(cell: str) -> str:
    return cell.removeprefix("'") if FORMULA.match(cell) else cell


def _json(cell: str) -> str:
    json.loads(cell)
    return cell


def _moment(cell: str) -> str:
    """A time in UTC. One that a spreadsheet wrote in a local form is kept, since day and month could be either."""
    try:
        moment = datetime.fromisoformat(cell)
    except ValueError:
        return _text(cell)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC).isoformat(timespec="seconds")


def _one_of(cell: str, choices: Any) -> str:
    if cell.lower() not in choices:
        raise ValueError(cell)
    return cell.lower()


def _count(value: float) -> int:
    if not 0 < value < 2**31 or value % 1:
        raise ValueError(value)
    return int(value)


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(value)
    return float(value)
