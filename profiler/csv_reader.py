"""Read CSV as spreadsheets save it: any common encoding or separator, titles above the header, empty rows."""

import csv
import functools
import io
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from cdmpp.errors import DataError
from cdmpp.zoo.documents import key_of
from cdmpp.zoo.text import decode

_HEADER_WITHIN = 20  # lines


@dataclass(frozen=True)
class Table:
    columns: tuple[str, ...]  # lower case, with underscores for spaces
    separator: str
    header_line: int
    text: str

    def rows(self) -> Iterator[tuple[int, dict[str, str] | None]]:
        """Each line's number and cells. A line with the wrong number of cells gives None."""
        reader = csv.reader(io.StringIO(self.text), delimiter=self.separator, skipinitialspace=True)
        used = max(i for i, column in enumerate(self.columns, 1) if column)
        for raw in reader:
            cells = [cell.strip() for cell in raw]
            if reader.line_num <= self.header_line or not any(cells) or cells[0].startswith(("#", "```")):
                continue
            if cells[0].lower() == self.columns[0] and tuple(map(key_of, cells)) == self.columns:
                continue
            whole = len(cells) >= used and not any(cells[len(self.columns) :])
            yield reader.line_num, dict(zip(self.columns, cells, strict=False)) if whole else None

    def refuse_repeated_columns(self, path: str) -> None:
        if repeated := [column for column, count in Counter(self.columns).items() if column and count > 1]:
            raise DataError(f"{path} has two columns named {repeated[0]}.")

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


def parse_table(data: bytes, key_column: str) -> Table | None:
    """The table whose header has `key_column`, or None if the data has no such header."""
    text = unicodedata.normalize("NFKC", decode(data))
    for number, line in enumerate(itertools.islice(io.StringIO(text), _HEADER_WITHIN), 1):
        for separator in ",;\t|" if key_column in key_of(line) else "":
            columns = tuple(map(key_of, next(csv.reader([line], delimiter=separator, skipinitialspace=True))))
            if key_column in columns:
                return Table(columns, separator, number, text)
    return None
