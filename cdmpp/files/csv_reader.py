"""The one reader of users' tables: CSV as spreadsheets save it, in any common encoding and with any separator."""

import csv
import functools
import io
import itertools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from cdmpp.errors import DataError
from cdmpp.files.documents import key_of
from cdmpp.files.text import decode

_HEADER_WITHIN = 20  # lines
_SEPARATORS = ",;\t|"
_END = "\0"  # No decoded text has it, so a cell takes it in only through a quote that is never closed.
_NAME_AND_NUMBER = re.compile(rf"^[^\n#{_SEPARATORS}]*\w\"?([{_SEPARATORS}])[ \"]*[^\d\n]{{0,4}}\d", re.MULTILINE)


@dataclass(frozen=True)
class Table:
    label: str  # the file, for messages
    columns: tuple[str, ...]  # lower case, with underscores for spaces
    separator: str
    first_line: int  # that of the header, if it has one
    text: str

    def __post_init__(self) -> None:
        if repeated := [column for column, count in Counter(self.columns).items() if column and count > 1]:
            raise DataError(f"{self.label} has two columns named {repeated[0]}.")

    def rows(self) -> Iterator[tuple[int, dict[str, str] | None]]:
        """Each row's line and cells. A row that is cut off, or has the wrong number of cells, gives None."""
        used = max(i for i, column in enumerate(self.columns, 1) if column)
        for line, cells in _records(io.StringIO(self.text), self.separator, self.first_line):
            if cells is None:
                if self.text.rstrip().count("\n") >= line:
                    raise DataError(f"{self.label}, line {line}: a quote is never closed, and hides the rows below.")
                yield line, None
            elif self._is_data(cells):
                whole = len(cells) >= used and not any(cells[len(self.columns) :])
                yield line, dict(zip(self.columns, cells, strict=False)) if whole else None

    def _is_data(self, cells: list[str]) -> bool:
        """Not an empty row, a rule, a comment or the header, which tables that were joined repeat."""
        if not any(cell.strip("-:") for cell in cells) or cells[0].startswith(("#", "```")):
            return False
        return key_of(cells[0]) != self.columns[0] or tuple(map(key_of, cells)) != self.columns

    def number(self, cell: str, *, whole: bool = False) -> float:
        """Read a number with either decimal mark and any thousands separators. An ambiguous one is a ValueError."""
        if cell.isdecimal():
            return int(cell)
        cell = cell.replace(" ", "").replace("\N{MINUS SIGN}", "-")
        mark, grouping = (",", ".") if self._decimal_comma else (".", ",")
        if re.fullmatch(rf"[1-9]\d{{0,2}}([{grouping}]\d{{3}})+([{mark}]\d*)?", cell):
            if not whole and mark not in cell and cell.count(grouping) == 1:
                raise ValueError("the separator could mark decimals or thousands")
            cell = cell.replace(grouping, "")
        return float(cell.replace(",", "."))

    @functools.cached_property
    def _decimal_comma(self) -> bool:
        """Semicolons imply it if any number has a comma. Elsewhere it takes a comma that cannot be for thousands."""
        decimals = r"\d+" if self.separator == ";" else r"(\d\d?|\d{4,})"
        # Only a cell that is one number counts, since a text or a list can have a comma between digits too.
        pattern = re.compile(rf"[-+]?[\d. ]+,{decimals}([eE][-+]?\d+)?")
        return any(
            pattern.fullmatch(cell) for _, cells in self.rows() for cell in (cells or {}).values() if "," in cell
        )


def parse_table(
    data: bytes, label: str, keys: Sequence[str], *, with_one_of: Sequence[str] = (), unnamed: tuple[str, ...] = ()
) -> Table | None:
    """The table whose header has the first of `keys` that any header has, or None. Titles may stand above it.

    The header must also have a column of `with_one_of`, if that is given.
    With `unnamed`, rows of a name and a number make a table too. Those are its columns if it has no header.
    """
    csv.field_size_limit(min(sys.maxsize, 2**31 - 1))
    text = unicodedata.normalize("NFKC", decode(data))
    lines = list(itertools.islice(io.StringIO(text), _HEADER_WITHIN))
    headers = [(_header(lines, mark, line), mark, line) for line in range(1, len(lines) + 1) for mark in _SEPARATORS]
    for key, (columns, separator, line) in itertools.product(keys, headers):
        others = set(columns) - {"", key}  # A title fills one cell, and so has none.
        if key in columns and others.intersection(with_one_of or others):
            return Table(label, columns, separator, line, text)
    if not unnamed or not (first_row := _NAME_AND_NUMBER.search(text)):
        return None
    separator, above = first_row[1], text[: first_row.start()]
    line = above.rstrip(f" \n{_SEPARATORS}").count("\n") + 1
    columns = _header(io.StringIO(above), separator, line)
    if any(columns[1:]):
        return Table(label, columns, separator, line, text)
    return Table(label, unnamed, separator, above.count("\n") + 1, text)


def _header(lines: Iterable[str], separator: str, line: int) -> tuple[str, ...]:
    """The columns that a line would name."""
    _, cells = next(_records(lines, separator, line), (line, None))
    return tuple(map(key_of, cells or ()))


def _records(lines: Iterable[str], separator: str, first_line: int) -> Iterator[tuple[int, list[str] | None]]:
    """The line on which each begins, and its cells, or None if the text ends inside its quotes."""
    rest = itertools.chain(itertools.islice(lines, first_line - 1, None), [_END])
    reader, line = csv.reader(rest, delimiter=separator, skipinitialspace=True), first_line
    for cells in reader:
        if cells != [_END]:
            yield line, None if cells and cells[-1].endswith(_END) else [cell.strip() for cell in cells]
        line = first_line + reader.line_num
