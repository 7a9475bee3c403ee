"""Import tables of measured library kernels. docs/training.md gives their columns."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from cdmpp.errors import DataError, DeviceError, SkipError
from cdmpp.files.csv_reader import Table
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pair, Pointwise, Pool, Rows, Shape
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.store import Measurement, Store, digest
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

_ROW_PASSES = {"softmax": 2, "layernorm": 2, "rmsnorm": 1}


class _Row(dict[str, str]):
    def __init__(self, table: Table, cells: dict[str, str]) -> None:
        super().__init__(cells)
        self._table = table

    def size(self, column: str, default: int | None = None, least: int = 1) -> int:
        if not self.get(column) and default is not None:
            return default
        value = self._number(column, whole=True)
        if not least <= value < 2**48 or value != int(value):
            raise SkipError(f"{column} is not a whole number of {least} or more")
        return int(value)

    @property
    def latency(self) -> float:
        value = self._number("latency_us", whole=False)
        if not 0 < value < math.inf:
            raise SkipError("latency_us is not a time above zero")
        return float(value)

    def _number(self, column: str, whole: bool) -> float:
        try:
            return self._table.number(self.get(column, ""), whole=whole)
        except ValueError:
            raise SkipError(f"{column} is not a plain number such as {1024 if whole else 1234.5}") from None

    def pair(self, prefix: str, default: int, least: int = 1) -> Pair:
        return self.size(f"{prefix}_h", default, least), self.size(f"{prefix}_w", default, least)

    def word(self, column: str, choices: Iterable[str], default: str = "") -> str:
        value = self.get(column, "").lower() or default
        if value not in choices:
            raise SkipError(f"{column} is not one of {', '.join(choices)}")
        return value

    @property
    def residuals(self) -> int:
        return int(self.word("epilogue", ("none", "add", "bias", "bias+relu"), "none") == "add")


def _window(row: _Row) -> tuple[int, int, Pair, Pair, Pair, Pair]:
    size, kernel = (row.size("h"), row.size("w")), (row.size("kh"), row.size("kw"))
    stride, pad, dilation = row.pair("stride", 1), row.pair("pad", 0, least=0), row.pair("dil", 1)
    height, width = ((size[i] + 2 * pad[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1))
    if min(height, width) < 1:
        raise SkipError("the kernel is larger than the padded input")
    return row.size("n"), row.size("c_in"), size, (height, width), kernel, stride


def _conv(row: _Row) -> Shape:
    if row.get("pass", "").lower() not in ("", "forward"):
        raise SkipError("not a forward pass")
    shape = Conv(*_window(row), row.size("c_out"), row.size("groups", 1), row.pair("dil", 1), row.residuals)
    if shape.channels % shape.groups or shape.filters % shape.groups:
        raise SkipError("groups does not divide the channels")
    return shape


def _matmul(row: _Row) -> Shape:
    return MatMul(row.size("batch", 1), row.size("m"), row.size("n"), row.size("k"), row.residuals)


def _attention(row: _Row) -> Shape:
    heads, dim = row.size("heads"), row.size("head_dim")
    kv_heads = row.size("kv_heads", heads)
    if heads % kv_heads:
        raise SkipError("kv_heads does not divide heads")
    causal = row.word("causal", ("0", "1", "false", "true"), "0") in ("1", "true")
    return Attention(row.size("batch"), heads, kv_heads, row.size("q_len"), row.size("kv_len"), dim, dim, causal)


def _rowwise(row: _Row) -> Shape:
    return Rows(row.size("rows"), row.size("cols"), _ROW_PASSES[row.word("op", _ROW_PASSES)])


def _elementwise(row: _Row) -> Shape:
    return Pointwise(row.size("elements"), row.size("elements") * row.size("inputs"))


# The columns that a table needs. The first family that it satisfies is its own.
_FAMILIES: dict[str, tuple[str, Callable[[_Row], Shape]]] = {
    "conv2d": ("n c_in h w c_out kh kw", _conv),
    "pool": ("op n c_in h w kh kw", lambda row: Pool(*_window(row))),
    "matmul": ("m n k", _matmul),
    "attention": ("batch q_len kv_len heads head_dim", _attention),
    "rowwise": ("op rows cols", _rowwise),
    "elementwise": ("elements inputs", _elementwise),
}


def import_table(table: Table, source: str, store: Store, device: Device | None) -> Tally:
    """`device` stands in for a missing or empty device column."""
    result = Tally(source)
    result.added = store.add(_measurements(table, _family(table, device), device, result))
    return result


def _family(table: Table, device: Device | None) -> Callable[[_Row], Shape]:
    if "device" not in table.columns and device is None:
        raise DataError(f"{table.label} has no device column. Name the device with --device.")
    lacking = {
        name: [column for column in ["dtype", *needed.split()] if column not in table.columns]
        for name, (needed, _) in _FAMILIES.items()
    }
    name = min(lacking, key=lambda name: len(lacking[name]) / (1 + len(_FAMILIES[name][0].split())))
    if lacking[name]:
        raise DataError(f"{table.label} looks like a {name} table, but lacks the columns {', '.join(lacking[name])}.")
    return _FAMILIES[name][1]


def _measurements(
    table: Table, parse: Callable[[_Row], Shape], default: Device | None, result: Tally
) -> Iterator[Measurement]:
    source = result.source
    repeats: Counter[str] = Counter()
    device_named = functools.cache(functools.partial(_device, default=default))
    for line, cells in table.rows():
        try:
            if cells is None:
                raise SkipError("the number of cells differs from the header's")
            row = _Row(table, cells)
            shape, device, dtype = parse(row), device_named(row.get("device", "")), row.word("dtype", DTYPES)
            latency = row.latency
        except SkipError as reason:
            result.skip(str(reason), line)
            continue
        library, layout = row.get("runtime", "").lower(), row.get("layout", "").upper()
        operation = (row.get("op") or row.get("epilogue") or "none").lower()
        identity = repr((source, device.name, library, shape, dtype, operation, layout, latency))
        repeats[identity] += 1
        key = digest(f"{identity}{repeats[identity]}")
        runtime = "tvm" if library.startswith("tvm") else "vendor"
        result.valid += 1
        yield Measurement(key, source, device, runtime, library, shape, dtype, operation, layout, latency)


def _device(name: str, default: Device | None) -> Device:
    if not name and default:
        return default
    try:
        return default if default and name.lower() == default.name.lower() else find_device(name)
    except DeviceError:
        raise SkipError(f"unknown device '{name}' (pass its spec with --device)") from None
