"""Read a user's whole-model times, from tables and from trtexec's logs."""

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import DataError, Error, suggestion
from cdmpp.files.csv_reader import Table, parse_table
from cdmpp.files.text import decode, file_name
from cdmpp.profiler.calibrating.trtexec import Run, Types, read_runs
from cdmpp.zoo.dtypes import DTYPES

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


class Entry(NamedTuple):
    path: Path
    timing: Timing
    types: Types | None = None  # of a log. A table's dtype is only the user's word.

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.timing.line}"


def read_entries(paths: Sequence[Path], warn: Callable[[str], None]) -> list[Entry]:
    runs = {path: list(read_runs(decode(_bytes_of(path)))) for path in dict.fromkeys(paths)}
    every_run = {run: path for path in runs for run in runs[path]}
    _refuse_several_devices(" and ".join(map(str, runs)), {run.gpu for run in every_run})
    entries, timeless = [], []
    for path in runs:
        if not runs[path]:
            entries += [Entry(path, timing) for timing in read_timings(path)]
        for run in runs[path]:
            if run.median_ms:
                with naming_line(path, run.line):
                    build = run.build_among(list(every_run))
                    entries.append(Entry(path, _logged(run, build, every_run[build].parent), build.types))
            elif not run.only_builds:
                timeless.append(f"{path}, line {run.line}: the run failed, or has no GPU compute time.")
    if not entries:
        raise DataError(timeless[0] if timeless else f"{paths[0]} only builds engines. Add the logs that time them.")
    for message in timeless:
        warn(f"{message} It is left out.")
    return entries


def read_timings(path: Path) -> list[Timing]:
    """Every row has to be right, since each of so few moves the result."""
    table = parse_table(_bytes_of(path), str(path), list(_TIME_COLUMNS))
    if not table or not set(_MODEL_COLUMNS) & set(table.columns):
        raise DataError(
            f"{path} needs a header with the columns model and latency_ms. batch and dtype may follow."
            " A log of trtexec needs its lines that start with &&&&."
        )
    rows = list(_rows(table, path))
    if not rows:
        raise DataError(f"{path} has no times below its header.")
    _refuse_several_devices(str(path), {cells.get("device", "").lower() for _, cells in table.rows() if cells})
    return rows


@contextlib.contextmanager
def naming_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except Error as error:
        end = "" if str(error).endswith("?") else "."
        raise DataError(f"{path}, line {line}: {str(error).rstrip('.')}{end}") from None


def _bytes_of(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None


def _refuse_several_devices(source: str, names: set[str]) -> None:
    if len(devices := sorted(names - {""})) > 1:
        raise DataError(
            f"There are times of several devices: {', '.join(devices[:3])}, in {source}. Keep those of one."
        )


def _logged(run: Run, build: Run, folder: Path) -> Timing:
    """The log comes from another machine, so the model may lie beside it under its bare name."""
    run.refuse_unlike_estimates(build)
    written = file_name(build.model)
    places = [_located(name, folder) for name in (written, PureWindowsPath(written).name)]
    if not (model := next(filter(os.path.isfile, places), None)):
        raise DataError(f"the model {build.model} is not on this machine. Copy it beside the log")
    try:
        latency_us = 1e3 * float(run.median_ms or "")
    except ValueError:
        latency_us = math.nan
    if not 0 < latency_us < math.inf:
        raise DataError(f"the median GPU compute time is '{run.median_ms}', and has to be a number above zero")
    shapes = _shapes(" ".join(run.shapes(build)), _logged_size)
    dtype = None if build.types.strong else build.types.allowed[0]
    return Timing(run.line, build.model, model, Sizes(None, {}, shapes), dtype, latency_us)


def _logged_size(text: str) -> int:
    if not text.isdecimal():
        raise DataError(f"a shape has the size '{text}', which is not a whole number")
    return int(text)


def _rows(table: Table, path: Path) -> Iterator[Timing]:
    for line, cells in table.rows():
        with naming_line(path, line):
            if cells is None:
                raise DataError('the number of cells differs from the header\'s. A cell with a comma needs "quotes"')
            timing = _timing(table, line, cells, path.parent)
        yield timing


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
    shapes = _shapes(cells.get("shapes", ""), lambda size: int(number("shapes", size, whole=True)))
    stated = cells.get("batch") or cells.get("batch_size")
    batch, dtype = (
        int(number("batch", stated, whole=True)) if stated else None,
        cells.get("dtype") or cells.get("precision"),
    )
    if dtype and (dtype := _DTYPE_NAMES.get(dtype.lower(), dtype.lower())) not in DTYPES:
        raise DataError(f"the dtype '{dtype}' is not one of {', '.join(DTYPES)}.{suggestion(dtype, DTYPES)}")
    return Timing(line, written, _located(file_name(written), folder), Sizes(batch, dims, shapes), dtype or None, time)


def _shapes(text: str, size_of: Callable[[str], int]) -> dict[str, list[int]]:
    """Spaces or, as in trtexec's --shapes, commas part the inputs. A name with a colon may stand in quotes."""
    spaced = re.sub(r",(?=[^,]*:)|,\s*$", " ", text.strip().removeprefix("--shapes="))
    return {
        name.strip("\\'\""): [] if sizes == "scalar" else list(map(size_of, re.split("[xX\u00d7]", sizes)))
        for name, sizes in _pairs(spaced, ":", "shapes", "image:1x3x224x224")
    }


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
