"""A report as a piece of HTML, for a notebook. Whatever a model or a spec names stays plain text."""

from collections.abc import Iterable, Sequence
from html import escape

from cdmpp.files.text import plain
from cdmpp.output.render import Column, Report, Section
from cdmpp.result import Notice

_MOST_ROWS, _MOST_SECTIONS, _MOST_WARNINGS = 60, 12, 10


def html(report: Report, warnings: Iterable[Notice] = ()) -> str:
    facts = "".join(_row("td", fact, [Column("")] * 2) for fact in report.facts)
    parts = [f"<p><b>{_text(report.title)}</b></p>", f"<table>{facts}</table>" if facts else ""]
    parts += map(_section, report.sections[:_MOST_SECTIONS])
    notes = [*report.notes, *[*dict.fromkeys(f"Warning: {notice.message}" for notice in warnings)][:_MOST_WARNINGS]]
    if (more := len(report.sections) - _MOST_SECTIONS) > 0:
        notes.insert(0, f"{more:,} more tables are not shown.")
    # The classes keep MathJax from reading what lies between two dollar signs.
    body = "".join([*parts, *(f"<p><small>{_text(note)}</small></p>" for note in notes)])
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _section(section: Section) -> str:
    if not section.rows:
        return ""
    head = _row("th", [column.title for column in section.columns], section.columns)
    body = "".join(_row("td", cells, section.columns) for cells in section.rows[:_MOST_ROWS])
    more = f"<p>{len(section.rows) - _MOST_ROWS:,} more rows are not shown.</p>" if section.rows[_MOST_ROWS:] else ""
    return f"<p>{_text(section.caption)}</p><table><thead>{head}</thead><tbody>{body}</tbody></table>{more}"


def _row(tag: str, cells: Sequence[str], columns: Sequence[Column]) -> str:
    styles = ("text-align:right" if x.numeric else "text-align:left;white-space:pre-wrap" for x in columns)
    return (
        "<tr>" + "".join(f'<{tag} style="{x}">{_text(y)}</{tag}>' for x, y in zip(styles, cells, strict=True)) + "</tr>"
    )


def _text(value: str) -> str:
    return escape(plain(value))
