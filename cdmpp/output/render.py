"""Print one report in any of the four formats. Whatever a model or a spec names stays plain text in each."""

import io
import json
import os
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from cdmpp.files.csv_writer import write_csv
from cdmpp.files.text import plain

if TYPE_CHECKING:
    from rich.console import Console

FORMATS = ("table", "json", "csv", "markdown")

_NARROWEST = 8  # of a column that wraps, with the gap beside it


class Column(NamedTuple):
    title: str
    numeric: bool = False
    wraps: bool = False  # gives way in a narrow terminal


class Section(NamedTuple):
    """A table, lines whose indentation matters, or entries: each a lead with paragraphs that hang beside it."""

    caption: str
    columns: Sequence[Column] = ()
    rows: Sequence[Sequence[str]] = ()
    lines: Sequence[str] = ()
    entries: Sequence[tuple[str, Sequence[str]]] = ()  # for a terminal only
    in_terminal: "Section | None" = None  # what a terminal shows instead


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
        click.echo(_csv(report.records) if format_name == "csv" else markdown(report), nl=False)


def _csv(records: Sequence[Mapping[str, object]]) -> str:
    write_csv(records, out := io.StringIO())
    return out.getvalue()


def markdown(report: Report) -> str:
    def text(value: str) -> str:
        # An underscore within a word is no emphasis. Dots and colons are broken up where they would make a link.
        special = r"[\\`*\[\]|~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
        escaped = re.sub(special, r"\\\g<0>", plain(value))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    def row(cells: Sequence[str]) -> str:
        return f"| {' | '.join(map(text, cells))} |"

    blocks = [f"### {text(report.title)}", "\n".join(f"- **{name}:** {text(value)}" for name, value in report.facts)]
    for caption, columns, rows, lines, *_ in report.sections:
        if rows:
            rule = f"|{'|'.join('--:' if column.numeric else '---' for column in columns)}|"
            blocks += [text(caption), "\n".join([row([column.title for column in columns]), rule, *map(row, rows)])]
        if lines:
            blocks += [text(caption), "\n".join(f"    {plain(line)}" for line in lines)]
    return "\n\n".join(filter(None, [*blocks, *map(text, report.notes)])) + "\n"


def console_for(*, stderr: bool) -> "Console":
    """Under NO_COLOR, rich would still write bold and faint text."""
    from rich.console import Console

    return Console(stderr=stderr, highlight=False, color_system=None if os.environ.get("NO_COLOR") else "auto")


def _hanging(lead: str, paragraphs: Sequence[str], width: int) -> Iterator[str]:
    """A word that is too long for its place moves to the left before it is broken."""
    for text in map(plain, paragraphs):
        indent = max(0, min(len(lead), width - max(map(len, text.split()), default=0)))
        if indent < len(lead) and lead.strip():
            yield lead
        first = lead if indent == len(lead) else " " * indent
        yield from textwrap.wrap(
            text, max(width, 20), initial_indent=first, subsequent_indent=" " * indent, break_on_hyphens=False
        )
        lead = " " * len(lead)


def _print_table(report: Report) -> None:
    from rich import box
    from rich.cells import cell_len
    from rich.table import Table
    from rich.text import Text

    console = console_for(stderr=False)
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
    for caption, columns, rows, lines, entries, _ in (section.in_terminal or section for section in report.sections):
        if rows or lines or entries:
            console.print(Text(f"\n{plain(caption)}" if caption else ""))
        if rows:
            # In too narrow a terminal, rich would cut the ends off numbers.
            fixed = [i for i, column in enumerate(columns) if not column.wraps]
            needed = sum(max(cell_len(plain(row[i])) for row in [[c.title for c in columns], *rows]) for i in fixed)
            needed += _NARROWEST * (len(columns) - len(fixed))
            gap = 2 if needed + 2 * (len(fixed) - 1) <= width else 1
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, padding=(0, gap - 1)
            )
            for column in columns:
                justify = "right" if column.numeric else "left"
                table.add_column(column.title, justify=justify, no_wrap=not column.wraps, overflow="fold")  # type: ignore[arg-type]
            for cells in rows:
                table.add_row(*(Text(plain(cell)) for cell in cells))
            console.width = max(width, needed + gap * (len(fixed) - 1))
            console.print(table)
            console.width = width
        for line in [*lines, *(line for entry in entries for line in _hanging(*entry, width))]:
            console.print(Text(plain(line)), soft_wrap=True)
    if report.notes:
        console.print(Text("\n" + "\n".join(map(plain, report.notes)), style="dim"))
    click.echo("\n".join(line.rstrip() for line in console.end_capture().splitlines()), color=console.is_terminal)
