"""Read a user's whole-model times, from tables and from trtexec's logs."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.runtimes import runtime_for, runtime_names
from cdmpp.errors import DataError, Error
from cdmpp.files.csv_reader import Table, parse_table
from cdmpp.files.text import decode, file_name
from cdmpp.profiler.calibrating.trtexec import Run, Types, read_runs
from cdmpp.profiler.importing.model_rows import (
    MODEL_COLUMNS,
    RUNTIME_NAMES,
    TIME_COLUMNS,
    locate_model,
    read_latency_us,
    read_settings,
    read_shapes,
    written_model,
)


class Timing(NamedTuple):
    line: int
    written: str  # the model, as the table names it
    model: str
    sizes: Sizes
    dtype: str | None
    latency_us: float
    settings: Mapping[str, Any] = {}  # the others of its case that are not at their defaults
    runtime: str | None = None  # if the table says

    @property
    def case(self) -> Case:
        return Case(self.sizes.batch, self.sizes.dims, self.sizes.shapes, self.dtype, **self.settings)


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


def runtime_of(entries: Sequence[Entry], given: str | None) -> str | None:
    """The one that the times are of: as --runtime or the rows say, or their settings imply. None leaves it open."""
    stated = {entry.timing.runtime: entry for entry in reversed(entries) if entry.timing.runtime}
    for runtime, entry in stated.items():
        if given and runtime != given:
            raise DataError(f"{entry.place} is a time under {runtime}, but --runtime is {given}.")
    if len(stated) > 1:
        found = " and ".join(f"{runtime} ({stated[runtime].place})" for runtime in sorted(stated))
        raise DataError(f"There are times under {found}. Calibrate each runtime from its own rows, under one name.")
    implied = (runtime_for(entry.timing.settings) for entry in entries)
    return given or next(iter(stated), None) or next(filter(None, implied), None)


def read_timings(path: Path) -> list[Timing]:
    """Every row has to be right, since each of so few moves the result."""
    table = parse_table(_bytes_of(path), str(path), list(TIME_COLUMNS))
    if not table or not set(MODEL_COLUMNS) & set(table.columns):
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
    places = [locate_model(name, folder) for name in (written, PureWindowsPath(written).name)]
    if not (model := next(filter(os.path.isfile, places), None)):
        raise DataError(f"the model {build.model} is not on this machine. Copy it beside the log")
    try:
        latency_us = 1e3 * float(run.median_ms or "")
    except ValueError:
        latency_us = math.nan
    if not 0 < latency_us < math.inf:
        raise DataError(f"the median GPU compute time is '{run.median_ms}', and has to be a number above zero")
    shapes = read_shapes(" ".join(run.shapes(build)), _logged_size)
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
    written, latency_us = written_model(cells), read_latency_us(table, cells)
    stated, runtime = read_settings(table, cells), cells.get("runtime", "").lower()
    if runtime and (runtime := RUNTIME_NAMES.get(runtime, runtime)) not in runtime_names():
        raise DataError(f"runtime is '{runtime}', which is not one of {', '.join(runtime_names())}")
    sizes = Sizes(stated.pop("batch", None), stated.pop("dims", {}), stated.pop("shapes", {}))
    model, dtype = locate_model(file_name(written), folder), stated.pop("dtype", None)
    return Timing(line, written, model, sizes, dtype, latency_us, stated, runtime or None)
