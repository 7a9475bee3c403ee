"""Write CSV whose text stays text, in a terminal and in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Mapping
from typing import TextIO

from cdmpp.files.text import plain

# A spreadsheet would run such text, so it gets an apostrophe in front. So does text that already looks marked.
FORMULA = re.compile(r"'*\s*[=+@-]")


def write_csv(records: Iterable[Mapping[str, object]], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    for number, record in enumerate(records):
        if number == 0:
            writer.writerow(record.keys())
        writer.writerow(map(_cell, record.values()))


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return str(value).lower() if isinstance(value, bool) else value
    return f"'{plain(value)}" if FORMULA.match(value) else plain(value)
