"""Print one report in any of the four formats. Whatever a model or a spec names stays plain text in each."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import click

from cdmpp.profiler.csv_writer import write_csv
from cdmpp.zoo.text import plain

FORMATS = ("table", "json", "csv", "markdown")

_NARROWEST = 8  # of a column that wraps, with the gap beside it


class Column(NamedTuple):
    title: str
    numeric: bool = False
    wraps: bool = False  # gives way in a narrow terminal


class Section(NamedTuple):
    """A table, or lines whose indentation matters."""

    caption: str
    columns: Sequence[Column] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()


@dataclass(frozen=True)
class Report:
    data: Mapping[str, Any]  # for JSON
    records: Sequence[Mapping[str, object]]  # for CSV
    title: str  # this and the rest are for people
    facts: Sequence[tuple[str, str]] = ()
    sections: Sequence[Section] = ()
    notes: Sequence[str] = ()


def show(report: Report, format_name: str) -> None:
    if format_name == "table":
        _print_table(report)
    elif format_name == "json":
        click.echo(json.dumps(report.data, indent=2))
    else:
        click.echo(_csv(report.records) if format_name == "csv" else _markdown(report), nl=False)


def _csv(records: Sequence[Mapping[str, object]]) -> str:
    write_csv(records, out := io.StringIO())
    return out.getvalue()


def _markdown(report: Report) -> str:
    def text(value: str) -> str:
        # An underscore within a word is no emphasis. Dots and colons are broken up where they would make a link.
        special = r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
        escaped = re.sub(special, r"\\\g<0>", plain(value))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    blocks = [f"### {text(report.title)}", "\n".join(f"- **{name}:** {text(value)}" for name, value in report.facts)]
    for caption, columns, rows, lines in report.sections:
        if rows:
            rule = f"|{'|'.join('--:' if column.numeric else '---' for column in columns)}|"
            blocks += [text(caption), "\n".join([row([column.title for column in columns]), rule, *map(row, rows)])]
        if lines:
            blocks += [text(caption), "\n".join(f"    {plain(line)}" for line in lines)]
    return "\n\n".join(filter(None, [*blocks, *map(text, report.notes)])) + "\n"


def _print_table(report: Report) -> None:
    from rich import box
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(highlight=False)
    width = console.width
    console.begin_capture()
    console.print(Text(plain(report.title), style="bold"))
    if report.facts:
        facts = Table.grid(padding=(0, 2))
        facts.add_column(style="dim", no_wrap=True)
        facts.add_column(overflow="fold")
        for name, value in report.facts:
            facts.add_row(name, Text(plain(value)))
        console.print("", facts)
    for caption, columns, rows, lines in report.sections:
        if rows or lines:
            console.print(Text(f"\n{plain(caption)}" if caption else ""))
        if rows:
            table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for column in columns:
                justify = "right" if column.numeric else "left"
                table.add_column(column.title, justify=justify, no_wrap=not column.wraps, overflow="fold")  # type: ignore[arg-type]
            for cells in rows:
                table.add_row(*(Text(plain(cell)) for cell in cells))
            # In too narrow a terminal, rich would cut the ends off numbers.
            fixed = [i for i, column in enumerate(columns) if not column.wraps]
            needed = sum(max(cell_len(plain(row[i])) for row in [[c.title for c in columns], *rows]) for i in fixed)
            console.width = max(width, needed + 2 * (len(fixed) - 1) + _NARROWEST * (len(columns) - len(fixed)))
            console.print(table)
            console.width = width
        for line in lines:
            console.print(Text(plain(line)), soft_wrap=True)
    if report.notes:
        console.print(Text("\n" + "\n".join(map(plain, report.notes)), style="dim"))
    click.echo("\n".join(line.rstrip() for line in console.end_capture().splitlines()), color=console.is_terminal)
