"""What an hour of each device costs."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path

from cdmpp.errors import DataError, DeviceError
from cdmpp.estimating.model import device_of
from cdmpp.files.csv_reader import Table, parse_table
from cdmpp.files.text import file_name
from cdmpp.zoo.catalogue import Device

_DEVICE_COLUMNS = ("device", "gpu", "device_name", "gpu_name", "gpu_type", "accelerator", "hardware", "name")
_PRICE = re.compile(r"price|cost|[$\u20ac\xa3]|(?<![a-z])(rate|usd|eur|gbp|hourly|per_hour)(?![a-z])")
_HOURLY = re.compile(r"hour|(?<![a-z0-9])hr?(?![a-z])")
_OTHER_PERIOD = re.compile(
    r"second|minute|day|daily|week|month|year|annu|token|(?<![a-z])(s|sec|min|d|wk|mo|mth|y|yr)(?![a-z])|\d_?h(?!\d)"
)
_TEXT_COLUMN = re.compile("note|comment|remark|region|provider|source|currency|unit")
_SIGNS = {"$": "USD", "US$": "USD", "\u20ac": "EUR", "\xa3": "GBP"}
_CURRENCY = r"US\$|[$\u20ac\xa3\xa5\u20b9]|[A-Z]{3}"
_AMOUNT = re.compile(
    rf"({_CURRENCY})?\s*([-+\u2212]?[\d.,][\d., ]*(?:E[-+]?\d+)?)\s*({_CURRENCY})?\s*(?:(?:/|PER)\s*(?:H|HR|HOUR))?"
)
_NO_PRICE = ("", "-", "n/a", "na")


@dataclass
class Prices:
    per_hour: dict[Device, float] = field(default_factory=dict)
    currency: str | None = None
    warnings: list[str] = field(default_factory=list)


def read_prices(source: object) -> Prices:
    if isinstance(source, str | os.PathLike):
        return _from_file(Path(source))
    if not isinstance(source, Mapping):
        raise DataError("prices must be the path of a CSV file, or a mapping such as {'a100': 3.67}.")
    for name, price in source.items():
        if isinstance(price, bool) or not isinstance(price, Real) or not 0 <= float(price) < math.inf:
            raise DataError(f"The price of {name} must be a number, zero or more, not {price!r}.")
    return Prices({device_of(name): float(price) for name, price in source.items()})


def _from_file(path: Path) -> Prices:
    try:
        table, names, column = _table(path.expanduser().read_bytes(), path)
    except OSError as error:
        raise DataError(f"Cannot read the prices {path}: {error.strerror}.") from None
    prices, lines = Prices(), dict[Device, int]()
    for line, name, price, currency in _entries(table, names, column, path):
        if currency and prices.currency not in (None, currency):
            raise DataError(f"{path}, line {line}: this price is in {currency}, and others are in {prices.currency}.")
        prices.currency = currency or prices.currency
        try:
            device = _device(name, path.parent)
        except DeviceError as error:  # A provider's list may well have parts that the catalogue lacks.
            prices.warnings.append(f"{path}, line {line} is not used. {error}")
            continue
        if prices.per_hour.setdefault(device, price) != price:
            raise DataError(f"{path}, line {line}: {device.name} has another price on line {lines[device]}. Keep one.")
        lines.setdefault(device, line)
    if not prices.per_hour:
        raise DataError(f"{path} has no price of a known device. {' '.join(prices.warnings[:1])}".rstrip())
    stated = re.search(r"[$\u20ac\xa3]|(?<![A-Z])(USD|EUR|GBP)(?![A-Z])", column.upper())
    prices.currency = prices.currency or (_SIGNS.get(stated[0], stated[0]) if stated else None)
    return prices


def _table(data: bytes, path: Path) -> tuple[Table, str, str]:
    """The table, with the names of its columns of devices and of prices."""
    if not (table := parse_table(data, str(path), _DEVICE_COLUMNS, unnamed=("device", "price"))):
        raise DataError(f"{path} needs two columns, device and price_per_hour, with rows such as a100,3.67.")
    names = next((column for column in _DEVICE_COLUMNS if column in table.columns), table.columns[0])
    others = [column for column in table.columns if column and column != names]
    return table, names, _price_column(others, f"{path}, line {table.first_line}")


def _price_column(columns: list[str], where: str) -> str:
    priced = [column for column in columns if _PRICE.search(column)]
    usable = [column for column in priced if not _OTHER_PERIOD.search(column)]
    usable = [column for column in usable if _HOURLY.search(column)] or usable
    if len(usable) > 1:
        raise DataError(f"{where}: {' or '.join(usable[:3])} could be the price. Name one price_per_hour.")
    if not usable:
        raise DataError(
            f"{where}: {(priced or columns)[0]} is not the price of an hour. That column is price_per_hour."
        )
    return usable[0]


def _entries(table: Table, names: str, column: str, path: Path) -> Iterator[tuple[int, str, float, str | None]]:
    for line, cells in table.rows():
        where = f"{path}, line {line}"
        if cells is None:
            raise DataError(f"{where}: it does not have {len(table.columns)} cells. Is a decimal comma not in quotes?")
        if (cell := cells[column]).lower() in _NO_PRICE:
            continue
        try:
            if not (amount := _AMOUNT.fullmatch(cell.upper())):
                raise ValueError
            price = table.number(amount[2].strip())
        except ValueError as error:
            why = f": {error}" if "separator" in str(error) else ""
            raise DataError(f"{where}: the price '{cell}' is not a clear number{why}.") from None
        if not 0 <= price < math.inf or not cells[names]:
            raise DataError(f"{where}: it needs a device, and a price of zero or more.")
        after = table.columns[(table.columns.index(column) + 1) % len(table.columns)]
        split = table.separator == "," and cell.isdecimal() and cells.get(after, "").isdecimal()
        if split and (not price or _TEXT_COLUMN.search(after)):
            raise DataError(f"{where}: is the price {cell}.{cells[after]}? A decimal comma has to be in quotes here.")
        if (unit := cells.get("unit") or cells.get("period") or cells.get("per")) and _OTHER_PERIOD.search(
            unit.lower()
        ):
            raise DataError(f"{where}: the price is for '{unit}', and has to be for an hour.")
        currency = amount[1] or amount[3] or cells.get("currency", "").upper() or None
        yield line, cells[names], float(price), currency and _SIGNS.get(currency, currency)


def _device(name: str, folder: Path) -> Device:
    """A spec file counts from the table's folder, or else from the current one."""
    beside = folder / file_name(name)
    return device_of(beside if name.lower().endswith(".toml") and os.path.lexists(beside) else file_name(name))
