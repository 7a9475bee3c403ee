"""Changed kernels, laid out for people. In a terminal they are a list, so that long names are not cut in pieces."""

from collections.abc import Iterator, Sequence

from cdmpp.comparing.changes import Change
from cdmpp.estimating.costs import Cost
from cdmpp.output.quantities import format_number, natural
from cdmpp.output.render import Column, Section
from cdmpp.output.repeats import with_count

_COLUMNS = (
    Column("Change"),
    Column("Layer", wraps=True),
    *(Column(title, numeric=True) for title in ("Was us", "Now us", "Difference us")),
    Column("Kernel", wraps=True),
)


def change_section(caption: str, groups: Sequence[Sequence[Change]]) -> Section:
    """A row for each group of `repeated_changes`, with the times of all its kernels."""
    rows = [
        [
            group[0].status,
            _layer([change.latest for change in group]),
            *(_total(side) for side in zip(*group, strict=True)),
            signed(sum(change.delta_us for change in group)),
            "; ".join(_details(group[0])),
        ]
        for group in groups
    ]
    width = max((len(row[4]) for row in rows), default=0)
    entries = [
        (f"{row[4]:>{width}} us  {row[0]:7}  ", [row[1], *_details(group[0])])
        for group, row in zip(groups, rows, strict=True)
    ]
    return Section(caption, _COLUMNS, rows, in_terminal=Section(caption, entries=entries))


def cost_section(caption: str, groups: Sequence[Sequence[Cost]]) -> Section:
    rows = [[_layer(group), _total(group), group[0].shape] for group in groups]
    width = max(len(row[1]) for row in rows)
    entries = [(f"{time:>{width}} us  ", [layer, shape]) for layer, time, shape in rows]
    columns = Column("Layer", wraps=True), Column("us", numeric=True), Column("Kernel", wraps=True)
    return Section(caption, columns, rows, in_terminal=Section(caption, entries=entries))


def describe(section: Section) -> Iterator[str]:
    """One of the sections above, as plain lines."""
    yield section.caption
    yield from (lead + "; ".join(texts) for lead, texts in (section.in_terminal or section).entries)


def signed(value: float) -> str:
    return f"+{format_number(value)}" if value > 0 else format_number(value)


def _layer(repeats: Sequence[Cost]) -> str:
    return with_count(min((cost.layer for cost in repeats), key=natural), len(repeats))


def _total(repeats: Sequence[Cost | None]) -> str:
    return format_number(sum(cost.total_us for cost in repeats if cost)) if repeats[0] else ""


def _details(change: Change) -> list[str]:
    if change.old is None or change.new is None:
        return [f"{change.latest.shape}: {change.latest.ops}"]
    old, new = (
        {"shape": x.shape, "dtype": x.dtype, "ops": x.ops, "runs": f"{x.runs} runs"} for x in (change.old, change.new)
    )
    if not (differing := [name for name in new if old[name].lower() != new[name].lower()]):
        return [change.new.shape]
    return [f"{when} {', '.join(side[name] for name in differing)}" for when, side in (("was", old), ("now", new))]
