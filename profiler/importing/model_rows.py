"""Read one row of a table of whole-model times, for `cdmpp import` and `cdmpp calibrate --from`."""

import functools
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from cdmpp.e2e.case import DEFAULTS, SETTINGS
from cdmpp.errors import DataError, suggestion
from cdmpp.files.csv_reader import Table
from cdmpp.zoo.dtypes import DTYPES, weight_dtypes

TIME_COLUMNS = {"latency_ms": 1e3, "latency_us": 1.0}  # each with its unit in microseconds
METRICS = ("latency_ms", "ttft_ms", "tpot_ms")  # what a column `value` may hold, as the column `metric` says
MODEL_COLUMNS = ("file", "model", "config")  # Where a table has both, the second is only a label.
RUNTIME_NAMES = {"eager": "torch-eager", "compile": "torch-compile"}
_DTYPE_NAMES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_DTYPE_NAMES |= {"nvfp4": "fp4"}
# The column `precision` holds a dtype, or else how PyTorch used the one of `dtype`. tf32-conv is PyTorch's default.
_PRECISIONS: dict[str, dict[str, Any]] = {"whole": {}, "autocast": {"autocast": True}, "tf32-conv": {"dtype": None}}
_LONGEST_PATH = 255
_LARGEST_NUMBER = 2**63

_Count = Callable[[str], int]  # reads a whole number above zero

# Each column, the setting that it states, and how its cell is read. Of two columns for one setting the first counts,
# but mappings are merged.
_SETTING_COLUMNS: dict[str, tuple[str, Callable[[str, _Count], Any]]] = {
    "batch": ("batch", lambda cell, count: count(cell)),
    "batch_size": ("batch", lambda cell, count: count(cell)),
    "seq": ("dims", lambda cell, count: {"seq": count(cell)}),
    "dims": ("dims", lambda cell, count: {name: count(size) for name, size in _pairs(cell, "=", "dims", "seq=128")}),
    "shapes": ("shapes", lambda cell, count: read_shapes(cell, count)),
    "dtype": ("dtype", lambda cell, _: _dtype(cell)),
    "precision": ("dtype", lambda cell, _: _dtype(cell)),
    "gpus": ("gpus", lambda cell, count: count(cell)),
    "kv_dtype": ("kv_dtype", lambda cell, _: _dtype(cell)),
    "mode": ("train", lambda cell, _: _one_of(cell, "mode", ("infer", "inference", "train")) == "train"),
    "layout": ("layout", lambda cell, _: _setting(cell, "layout")),
    "attention": ("attention", lambda cell, _: _setting(cell, "attention")),
    "optimizer": ("optimizer", lambda cell, _: _setting(cell, "optimizer")),
    "weight_dtype": ("weight_dtype", lambda cell, _: _dtype(cell, weight_dtypes())),
    "prompt_tokens": ("prompt_tokens", lambda cell, count: count(cell)),
    "output_tokens": ("output_tokens", lambda cell, count: count(cell)),
    "streams": ("streams", lambda cell, count: count(cell)),
}


def written_model(cells: dict[str, str]) -> str:
    if not (written := next(filter(None, map(cells.get, MODEL_COLUMNS)), "")):
        raise DataError("it names no model")
    return written


def locate_model(model: str, folder: Path) -> str:
    """A path counts from the table's folder, from `graphs/` or `configs/` in that, or else from the current folder."""
    if model.lower().startswith("zoo:"):
        return model.lower()
    names = model, model.replace("\\", "/"), f"{model}.json"
    places = (place / name for name in names for place in (folder, folder / "graphs", folder / "configs"))
    return next((str(path) for path in places if len(model) < _LONGEST_PATH and path.exists()), model)


def read_latency_us(table: Table, cells: dict[str, str]) -> float:
    column = next(name for name in TIME_COLUMNS if name in table.columns)
    without_unit = re.sub(rf"(?i)\s*{column[-2:]}$", "", cells.get(column, ""))
    return _number(table, column, without_unit, whole=False) * TIME_COLUMNS[column]


def read_metric(table: Table, cells: dict[str, str]) -> tuple[str, float]:
    """Which of an estimate's times the row gives, and that time in microseconds."""
    if "value" not in table.columns or not TIME_COLUMNS.keys().isdisjoint(table.columns):
        return METRICS[0], read_latency_us(table, cells)
    return _one_of(cells.get("metric", ""), "metric", METRICS), _number(
        table, "value", cells["value"], whole=False
    ) * 1e3


def read_settings(table: Table, cells: dict[str, str]) -> dict[str, Any]:
    """The settings that the row states, by their names in an estimate's case."""
    settings: dict[str, Any] = {}
    if (precision := cells.get("precision", "").lower()) in _PRECISIONS:
        cells = cells | {"precision": ""}
        if cells.get("attention") == "":  # Such a table marks the models that call the fused kernel.
            cells["attention"] = "plain"
    for column, (name, read) in _SETTING_COLUMNS.items():
        earlier = settings.get(name, {})
        if cells.get(column) and isinstance(earlier, dict):
            value = read(cells[column], functools.partial(_count, table, column))
            settings[name] = earlier | value if earlier else value
    return {
        name: value for name, value in (settings | _PRECISIONS.get(precision, {})).items() if value != DEFAULTS[name]
    }


def read_shapes(text: str, size_of: _Count) -> dict[str, list[int]]:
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


def _count(table: Table, column: str, cell: str) -> int:
    return int(_number(table, column, cell, whole=True))


def _number(table: Table, column: str, cell: str, *, whole: bool) -> float:
    try:
        value = table.number(cell, whole=whole)
    except ValueError as error:
        why = f": {error}" if "separator" in str(error) else ""
        raise DataError(f"{column} is '{cell}', which is not a clear number{why}") from None
    if not 0 < value < _LARGEST_NUMBER or (whole and value % 1):
        raise DataError(f"{column} is '{cell}', and has to be a {'whole number' if whole else 'number'} above zero")
    return value


def _one_of(cell: str, column: str, known: Collection[str]) -> str:
    if cell.lower() not in known:
        raise DataError(f"{column} is '{cell}', which is not one of {', '.join(known)}")
    return cell.lower()


def _setting(cell: str, name: str) -> str:
    choices = SETTINGS[name].choices
    return _one_of(cell, name, choices() if choices else ())


def _dtype(cell: str, known: Collection[str] = DTYPES) -> str:
    if (dtype := _DTYPE_NAMES.get(cell.lower(), cell.lower())) not in known:
        raise DataError(f"the dtype '{dtype}' is not one of {', '.join(known)}.{suggestion(dtype, known)}")
    return dtype
