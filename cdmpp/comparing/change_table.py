"""Changed kernels, laid out for people. In a terminal they are a list, so that long names are not cut in pieces."""

from collections.abc import Iterator, Sequence

from cdmpp.comparing.changes import Change
from cdmpp.estimating.costs import Cost
from cdmpp.output.quantities import TimeUnit, kernel_unit, natural
from cdmpp.output.render import Column, Section
from cdmpp.output.repeats import with_count


def change_section(caption: str, groups: Sequence[Sequence[Change]]) -> Section:
    """A row for each group of `repeated_changes`, with the times of all its kernels."""
    deltas_us = [sum(change.delta_us for change in group) for group in groups]
    unit = kernel_unit(*deltas_us)
    rows = [
        [
            group[0].status,
            _layer([change.latest for change in group]),
            *(_total(side, unit) for side in zip(*group, strict=True)),
            _signed(delta_us, unit),
            "; ".join(_details(group[0])),
        ]
        for group, delta_us in zip(groups, deltas_us, strict=True)
    ]
    width = max((len(row[4]) for row in rows), default=0)
    entries = [
        (f"{row[4]:>{width}} {unit.name}  {row[0]:7}  ", [row[1], *_details(group[0])])
        for group, row in zip(groups, rows, strict=True)
    ]
    times = (Column(f"{title} {unit.name}", numeric=True) for title in ("Was", "Now", "Difference"))
    columns = Column("Change"), Column("Layer", wraps=True), *times, Column("Kernel", wraps=True)
    return Section(caption, columns, rows, in_terminal=Section(caption, entries=entries))


def cost_section(caption: str, groups: Sequence[Sequence[Cost]]) -> Section:
    unit = kernel_unit(*(sum(cost.total_us for cost in group) for group in groups))
    rows = [[_layer(group), _total(group, unit), group[0].shape] for group in groups]
    width = max(len(row[1]) for row in rows)
    entries = [(f"{time:>{width}} {unit.name}  ", [layer, shape]) for layer, time, shape in rows]
    columns = Column("Layer", wraps=True), Column(unit.name, numeric=True), Column("Kernel", wraps=True)
    return Section(caption, columns, rows, in_terminal=Section(caption, entries=entries))


def describe(section: Section) -> Iterator[str]:
    """One of the sections above, as plain lines."""
    yield section.caption
    yield from (lead + "; ".join(texts) for lead, texts in (section.in_terminal or section).entries)


def signed_time(time_us: float) -> str:
    return f"{_signed(time_us, unit := kernel_unit(time_us))} {unit.name}"


def _signed(time_us: float, unit: TimeUnit) -> str:
    return f"+{unit.number(time_us / 1e3)}" if time_us > 0 else unit.number(time_us / 1e3)


def _layer(repeats: Sequence[Cost]) -> str:
    return with_count(min((cost.layer for cost in repeats), key=natural), len(repeats))


def _total(repeats: Sequence[Cost | None], unit: TimeUnit) -> str:
    return unit.number(sum(cost.total_us for cost in repeats if cost) / 1e3) if repeats[0] else ""


def _details(change: Change) -> list[str]:
    if change.old is None or change.new is None:
        return [f"{change.latest.shape}: {change.latest.ops}"]
    old, new = (
        {"shape": x.shape, "dtype": x.dtype, "ops": x.ops, "runs": f"{x.runs} runs"} for x in (change.old, change.new)
    )
    if not (differing := [name for name in new if old[name].lower() != new[name].lower()]):
        return [change.new.shape]
    return [f"{when} {', '.join(side[name] for name in differing)}" for when, side in (("was", old), ("now", new))]
