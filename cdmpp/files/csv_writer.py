"""Write CSV whose text stays text, in a terminal and in a spreadsheet."""

import csv
from collections.abc import Iterable, Mapping
from typing import TextIO

from cdmpp.files.text import plain


def write_csv(records: Iterable[Mapping[str, object]], file: TextIO) -> None:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return str(value).lower() if isinstance(value, bool) else value
        # A spreadsheet would run these as formulas.
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + plain(value)

    writer = csv.writer(file, lineterminator="\n")
    for number, record in enumerate(records):
        writer.writerows([*[record] * (not number), map(cell, record.values())])
