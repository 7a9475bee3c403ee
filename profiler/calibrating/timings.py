"""Read a user's table of whole-model times."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cdmpp.e2e.sizes import Sizes
from cdmpp.errors import DataError, suggestion
from cdmpp.profiler.csv_reader import Table, parse_table
from cdmpp.zoo.catalogue import DTYPES
from cdmpp.zoo.text import file_name

_TIME_COLUMNS = {"latency_ms": 1e3, "latency_us": 1.0}
_MODEL_COLUMNS = ("file", "model")  # Where a table has both, the second is only a label.
_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


class Timing(NamedTuple):
    line: int
    written: str  # the model, as the table names it
    model: str
    sizes: Sizes
    dtype: str | None
    latency_us: float


def read_timings(path: Path) -> list[Timing]:
    """Every row has to be right, since each of so few moves the result."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    table = parse_table(data, str(path), list(_TIME_COLUMNS))
    if not table or not set(_MODEL_COLUMNS) & set(table.columns):
        raise DataError(f"{path} needs a header with the columns model and latency_ms. batch and dtype may follow.")
    rows = list(_rows(table, path))
    if not rows:
        raise DataError(f"{path} has no times below its header.")
    if len(devices := {cells["device"].lower() for _, cells in table.rows() if cells and cells.get("device")}) > 1:
        raise DataError(f"{path} has times of several devices: {', '.join(sorted(devices)[:3])}. Keep those of one.")
    return rows


def _rows(table: Table, path: Path) -> Iterator[Timing]:
    for line, cells in table.rows():
        try:
            if cells is None:
                raise DataError("the number of cells differs from the header's")
            yield _timing(table, line, cells, path.parent)
        except DataError as error:
            raise DataError(f"{path}, line {line}: {str(error).rstrip('.')}" + "." * (str(error)[-1] != "?")) from None


def _timing(table: Table, line: int, cells: dict[str, str], folder: Path) -> Timing:
    def number(column: str, cell: str, *, whole: bool = False) -> float:
        try:
            value = table.number(cell, whole=whole)
        except ValueError as error:
            why = f": {error}" * ("separator" in str(error))
            raise DataError(f"{column} is '{cell}', which is not a clear number{why}") from None
        if not 0 < value < math.inf or (whole and value % 1):
            raise DataError(f"{column} is '{cell}', and has to be a {'whole ' * whole}number above zero")
        return value

    if not (written := next(filter(None, map(cells.get, _MODEL_COLUMNS)), "")):
        raise DataError("it names no model")
    column = next(name for name in _TIME_COLUMNS if name in table.columns)
    time = number(column, re.sub(rf"(?i)\s*{column[-2:]}$", "", cells.get(column, ""))) * _TIME_COLUMNS[column]
    dims: dict[str, int | str] = {"seq": int(number("seq", cells["seq"], whole=True))} if cells.get("seq") else {}
    for name, size in _pairs(cells.get("dims", ""), "=", "dims", "seq=128"):
        dims[name] = int(number("dims", size, whole=True))
    shapes = {
        name: [int(number("shapes", size, whole=True)) for size in re.split("[xX\u00d7]", sizes)]
        for name, sizes in _pairs(cells.get("shapes", ""), ":", "shapes", "image:1x3x224x224")
    }
    stated = cells.get("batch") or cells.get("batch_size")
    batch, dtype = (
        int(number("batch", stated, whole=True)) if stated else None,
        cells.get("dtype") or cells.get("precision"),
    )
    if dtype and (dtype := _DTYPE_NAMES.get(dtype.lower(), dtype.lower())) not in DTYPES:
        raise DataError(f"the dtype '{dtype}' is not one of {', '.join(DTYPES)}.{suggestion(dtype, DTYPES)}")
    return Timing(line, written, _located(file_name(written), folder), Sizes(batch, dims, shapes), dtype or None, time)


def _pairs(cell: str, mark: str, column: str, example: str) -> Iterator[tuple[str, str]]:
    for item in re.sub(rf"\s*{mark}\s*", mark, cell).split():
        name, _, value = item.rpartition(mark)
        if not name:
            raise DataError(f"{column} is '{cell}', which is not of the form {example}")
        yield name, value


def _located(model: str, folder: Path) -> str:
    """A path counts from the table's folder, or else from the current one."""
    if model.lower().startswith("zoo:"):
        return model.lower()
    places = (place / name for name in (model, model.replace("\\", "/")) for place in (folder, folder / "graphs"))
    return next((str(path) for path in places if len(model) < 255 and path.exists()), model)
