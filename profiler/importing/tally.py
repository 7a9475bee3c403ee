"""Count the rows or records of one input file: those that are valid, added and skipped."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from cdmpp.errors import SkipError
from cdmpp.files.csv_reader import Table

_Entry = TypeVar("_Entry")
_Record = TypeVar("_Record")


@dataclass
class Tally:
    source: str
    device: str | None = None  # what a log was taken as; the rows of a table name their own
    added: int = 0
    valid: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    first_line: dict[str, int] = field(default_factory=dict)  # for each reason in `skipped`

    def skip(self, reason: str, line: int) -> None:
        self.skipped[reason] += 1
        self.first_line.setdefault(reason, line)

    def read(self, entries: Iterable[tuple[int, _Entry | str]], read: Callable[[_Entry], _Record]) -> Iterator[_Record]:
        """The record of each numbered entry. One is skipped if it is a reason, or if `read` raises SkipError."""
        for line, entry in entries:
            try:
                if isinstance(entry, str):
                    raise SkipError(entry)
                record = read(entry)
            except SkipError as reason:
                self.skip(str(reason), line)
            else:
                self.valid += 1
                yield record

    def read_table(self, table: Table, read: Callable[[dict[str, str]], _Record]) -> Iterator[_Record]:
        ragged = "the number of cells differs from the header's"
        return self.read(((line, cells or ragged) for line, cells in table.rows()), read)
