"""Import tables of measured library kernels. docs/training.md gives their columns."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable

from cdmpp.errors import DeviceError, SkipError
from cdmpp.files.csv_reader import Table
from cdmpp.predictor.workload import Attention, Conv, ConvGradient, MatMul, Pair, Pointwise, Pool, Rows, Shape
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.store import Measurement, Store, record_id
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device

_ROW_PASSES = {"softmax": 2, "layernorm": 2, "rmsnorm": 1}
_GRADIENTS = {"backward_data": "input", "backward_weights": "weight"}  # by the `pass` column
_LARGEST_SIZE = 2**48


class _Cells(dict[str, str]):
    """The cells of one row, by column. A cell that cannot be read raises SkipError."""

    def __init__(self, table: Table, cells: dict[str, str]) -> None:
        super().__init__(cells)
        self._table = table

    def size(self, column: str, default: int | None = None, least: int = 1) -> int:
        if not self.get(column) and default is not None:
            return default
        value = self._number(column, whole=True)
        if not least <= value < _LARGEST_SIZE or value != int(value):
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


def _window(row: _Cells) -> tuple[int, int, Pair, Pair, Pair, Pair]:
    size, kernel = (row.size("h"), row.size("w")), (row.size("kh"), row.size("kw"))
    stride, pad, dilation = row.pair("stride", 1), row.pair("pad", 0, least=0), row.pair("dil", 1)
    height, width = ((size[i] + 2 * pad[i] - dilation[i] * (kernel[i] - 1) - 1) // stride[i] + 1 for i in (0, 1))
    if min(height, width) < 1:
        raise SkipError("the kernel is larger than the padded input")
    return row.size("n"), row.size("c_in"), size, (height, width), kernel, stride


def _conv(row: _Cells) -> Shape:
    gradient_of = _GRADIENTS.get(row.word("pass", ("forward", *_GRADIENTS), "forward"))
    shape = Conv(*_window(row), row.size("c_out"), row.size("groups", 1), row.pair("dil", 1), row.residuals)
    if shape.channels % shape.groups or shape.filters % shape.groups:
        raise SkipError("groups does not divide the channels")
    return ConvGradient(**vars(shape), of=gradient_of) if gradient_of else shape


def _matmul(row: _Cells) -> Shape:
    return MatMul(row.size("batch", 1), row.size("m"), row.size("n"), row.size("k"), row.residuals)


def _attention(row: _Cells) -> Shape:
    heads, dim = row.size("heads"), row.size("head_dim")
    kv_heads = row.size("kv_heads", heads)
    if heads % kv_heads:
        raise SkipError("kv_heads does not divide heads")
    causal = row.word("causal", ("0", "1", "false", "true"), "0") in ("1", "true")
    return Attention(row.size("batch"), heads, kv_heads, row.size("q_len"), row.size("kv_len"), dim, dim, causal)


def _rowwise(row: _Cells) -> Shape:
    return Rows(row.size("rows"), row.size("cols"), _ROW_PASSES[row.word("op", _ROW_PASSES)])


def _elementwise(row: _Cells) -> Shape:
    return Pointwise(row.size("elements"), row.size("elements") * row.size("inputs"))


# The columns that a table needs. The first family that it satisfies is its own.
_FAMILIES: dict[str, tuple[str, Callable[[_Cells], Shape]]] = {
    "conv2d": ("n c_in h w c_out kh kw", _conv),
    "pool": ("op n c_in h w kh kw", lambda row: Pool(*_window(row))),
    "matmul": ("m n k", _matmul),
    "attention": ("batch q_len kv_len heads head_dim", _attention),
    "rowwise": ("op rows cols", _rowwise),
    "elementwise": ("elements inputs", _elementwise),
}


def lacking_columns(table: Table) -> tuple[str, list[str]]:
    """The family of kernels that the header comes closest to, and the columns of that family which it lacks."""
    needed = {name: ["dtype", *columns.split()] for name, (columns, _) in _FAMILIES.items()}
    lacking = {name: [column for column in needed[name] if column not in table.columns] for name in needed}
    name = min(needed, key=lambda name: len(lacking[name]) / len(needed[name]))
    return name, lacking[name]


def import_kernel_table(table: Table, source: str, store: Store, device: Device | None) -> Tally:
    """The table must lack no columns. `device` stands in for a missing or empty device column."""
    tally, seen, (_, read_shape) = Tally(source), Counter[str](), _FAMILIES[lacking_columns(table)[0]]
    device_named = functools.cache(functools.partial(row_device, default=device))

    def measurement(cells: dict[str, str]) -> Measurement:
        row = _Cells(table, cells)
        shape, spec, dtype = read_shape(row), device_named(row.get("device", "")), row.word("dtype", DTYPES)
        if row.get("weight_dtype", "").lower() not in ("", dtype):
            raise SkipError("weight_dtype differs from dtype, and a kernel's record holds only one")
        library, layout, latency = row.get("runtime", "").lower(), row.get("layout", "").upper(), row.latency
        operation = (row.get("op") or row.get("epilogue") or "none").lower()
        key = record_id(repr((source, spec.name, library, shape, dtype, operation, layout, latency)), seen)
        runtime = "tvm" if library.startswith("tvm") else "vendor"
        return Measurement(key, source, spec, runtime, library, shape, dtype, operation, layout, latency)

    tally.added = store.add(tally.read_table(table, measurement))
    return tally


def row_device(name: str, default: Device | None) -> Device:
    if not name and default:
        return default
    try:
        return default if default and name.lower() == default.name.lower() else find_device(name)
    except DeviceError:
        raise SkipError(f"unknown device '{name}' (pass its spec with --device)") from None
