"""A ranking, laid out for people."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace

from cdmpp.output.quantities import format_bytes, format_count, format_number, interval_columns, natural, time_unit
from cdmpp.output.render import Column, Report, Section
from cdmpp.output.repeats import grouped
from cdmpp.ranking.notes import has_token_target, in_tokens, names_evidence_in_a_note, notes_on
from cdmpp.ranking.order import cost_of
from cdmpp.result import Ranking, Row, transfer_matters

_SHOWN_IN_MILLIONS = 1e6

Field = tuple[Column, Callable[[Row], str]]
_BATCH: Field = Column("Batch", numeric=True), lambda row: f"{row.batch or ''}"
_GPUS: Field = Column("GPUs", numeric=True), lambda row: f"{row.gpus or ''}"
_EVIDENCE_FIELD: Field = Column("Evidence"), lambda row: row.evidence or ""


def rank_report(ranking: Ranking) -> Report:
    rows = ranking.rows
    models, devices = (list(dict.fromkeys(getattr(row, name) for row in rows)) for name in ("model", "device"))
    if len(devices) == 1 < len(rows):
        labels: list[Field] = [(Column("Model", wraps=True), lambda row: row.model)] if len(models) > 1 else []
        if len({row.case for row in rows}) > 1:
            labels.append((Column("Case", wraps=True), lambda row: row.case))
        # Models may differ in the batch that they were exported for, or that an open one defaults to.
        cases = grouped((row for row in rows if row.latency_ms), lambda row: row.case)
        mixed = any(len({row.batch for row in group}) > 1 for group in cases) and not _chooses_batch(ranking)
        batch = [_BATCH] if mixed else []
        sections = [_section("", rows, [*labels, *batch, *figures(ranking, rows)], len(labels))]
    else:
        order = {model: i for i, model in enumerate(models)}
        reasons = {group[0].model: {x.reason for x in group} for group in grouped(rows, lambda row: row.model)}
        broken = {model for model, texts in reasons.items() if len(texts) == 1 and None not in texts}
        shown = (replace(row, case="") if row.model in broken else row for row in rows)
        groups = grouped(shown, lambda row: (row.model, row.case))
        groups.sort(key=lambda group: (order[group[0].model], natural(group[0].case)))
        sections = [_devices(ranking, group, named=len(models) > 1) for group in groups]
    what = models[0] if len(models) == 1 else f"{len(models):,} models"
    where = f"{rows[0].device_title} ({devices[0]})" if len(devices) == 1 else f"{len(devices)} devices"
    return Report(
        data=ranking.to_dict(),
        records=[_record(row) for row in rows],
        title=f"{what} on {where}{_target(ranking)}, {_first(ranking)} first",
        sections=sections,
        notes=list(notes_on(ranking)),
    )


def _chooses_batch(ranking: Ranking) -> bool:
    return bool(
        ranking.max_batch_under_ms or ranking.requests_per_s or ranking.largest_batch or has_token_target(ranking)
    )


def _target(ranking: Ranking) -> str:
    limit, top = ranking.max_batch_under_ms, " at the top of the range" if ranking.hold_at == "top" else ""
    load = f", for {ranking.requests_per_s:,.10g} requests a second" if ranking.requests_per_s else ""
    if has_token_target(ranking):
        limits = {"the first token": ranking.max_ttft_ms, "each further token": ranking.max_tpot_ms, "a request": limit}
        return f"{load}, within " + " and ".join(f"{ms:g} ms for {what}" for what, ms in limits.items() if ms) + top
    if load:
        return f"{load}, 95% within {limit:g} ms{top}" if limit else load + top
    if limit:
        return f", each at its largest batch within {limit:g} ms{top}"
    return ", each at the largest batch that fits" if ranking.largest_batch else ""


def _first(ranking: Ranking) -> str:
    if ranking.sort == "throughput" and ranking.requests_per_s:
        return "smallest fleet"
    if ranking.sort == "throughput" and has_token_target(ranking):
        return "most tokens a second for each GPU"
    return {"latency": "fastest", "throughput": "highest throughput", "cost": "cheapest"}[ranking.sort]


def places(rows: Sequence[Row]) -> dict[Row, str]:
    """A row's place, or the range of places that it shares with devices too close to call."""
    ranks = {(row.model, row.case, row.device): row.rank for row in rows}
    spans = {row: [ranks[row.model, row.case, x] or 0 for x in (row.device, *row.too_close_to_call)] for row in rows}
    return {row: "-".join(map(str, sorted({min(span), max(span)}))) if row.rank else "" for row, span in spans.items()}


def figures(ranking: Ranking, rows: Sequence[Row], *, copies: bool = False) -> list[Field]:
    """`copies` says that the table has room for their column. A terminal has none beside models' names or costs."""
    fields: list[Field] = [_GPUS] if in_tokens(rows) or any((row.gpus or 1) > 1 for row in rows) else []
    if _chooses_batch(ranking):
        fields.append(_BATCH)
    if ranking.requests_per_s:
        return [*fields, *_fleet_figures(ranking, rows), _EVIDENCE_FIELD]
    if in_tokens(rows):
        return [*fields, *_token_figures(ranking, rows), _EVIDENCE_FIELD]
    unit = time_unit(*(row.latency_ms for row in rows if row.latency_ms))
    fields += [
        (Column(unit.name, numeric=True), lambda row: unit.number(row.latency_ms) if row.latency_ms else ""),
        (Column("80% range", numeric=True), lambda row: unit.span(row.interval_ms or ())),
        _number("Per s", "throughput_per_s"),
    ]
    if copies and any(map(transfer_matters, ranking)):
        fields.append(_number("Copy ms", "transfer_ms"))
    if _is_priced(ranking):
        fields.append(_cost(ranking))
    if ranking.largest_batch and not _is_priced(ranking):
        fields.append((Column("Memory", numeric=True), lambda row: format_bytes(row.peak_memory_bytes or 0)))
    if not _chooses_batch(ranking) and not _is_priced(ranking):  # The row's reason says it too.
        fields.append((Column("Fits"), lambda row: {True: "yes", False: "no", None: ""}[row.fits]))
    return [*fields, _EVIDENCE_FIELD]


def _fleet_figures(ranking: Ranking, rows: Sequence[Row]) -> list[Field]:
    def time(title: str, name: str) -> Field:
        unit = time_unit(*filter(None, (getattr(row, name) for row in rows if row.replicas)))
        return Column(
            f"{title} {unit.name}", numeric=True
        ), lambda x: unit.number(getattr(x, name)) if x.replicas else ""

    def replicas(row: Row) -> str:
        if not row.replicas or ranking.hold_at == "top":
            return f"{row.replicas:,}" if row.replicas else ""
        return f"{row.replicas:,} ({row.replicas_at_top:,})" if row.replicas_at_top else f"{row.replicas:,} (none)"

    fields: list[Field] = [(Column("Replicas", numeric=True), replicas)]
    if in_tokens(rows):
        fields += [time("First", "ttft_p95_ms"), time("Next", "tpot_ms"), time("p95", "p95_ms")]
    else:
        fields += [time("Fill", "fill_ms"), time("p95", "p95_ms")]
        fields.append((Column("Used", numeric=True), lambda row: f"{row.utilisation:.0%}" if row.replicas else ""))
    if _is_priced(ranking):
        column = Column(f"{ranking.currency or 'Cost'}/h", numeric=True)
        fields.append((column, lambda row: "" if row.cost_per_hour is None else f"{row.cost_per_hour:,.2f}"))
    return fields


def _token_figures(ranking: Ranking, rows: Sequence[Row]) -> list[Field]:
    def time(title: str, name: str, interval: str) -> Field:
        """A time with its range."""
        unit = time_unit(*(getattr(row, name) for row in rows if not row.reason))

        def cell(row: Row) -> str:
            if (value := getattr(row, name)) is None:
                return ""
            return f"{unit.number(value)} ({unit.span(getattr(row, interval))})"

        return Column(f"{title} {unit.name}", numeric=True), cell

    fields = [time("Request", "latency_ms", "interval_ms")] if ranking.max_batch_under_ms else []
    fields += [
        time("First token", "ttft_ms", "ttft_interval_ms"),
        time("Next", "tpot_ms", "tpot_interval_ms"),
        _number("Tok/s", "tokens_per_s"),
    ]
    return [*fields, _cost(ranking)] if _is_priced(ranking) else fields


def _number(title: str, name: str) -> Field:
    def cell(row: Row) -> str:
        if (value := getattr(row, name)) is None:
            return ""
        return format_number(value) if value < _SHOWN_IN_MILLIONS else format_count(round(value))

    return Column(title, numeric=True), cell


def _cost(ranking: Ranking) -> Field:
    column = Column(f"{ranking.currency or 'Cost'}/1M", numeric=True)
    return column, lambda row: "" if (cost := cost_of(row)) is None else format_number(cost)


def _is_priced(ranking: Ranking) -> bool:
    return any(row.price_per_hour is not None for row in ranking)


def _devices(ranking: Ranking, rows: Sequence[Row], *, named: bool) -> Section:
    place, needs = places(rows), [row.peak_memory_bytes for row in rows if row.peak_memory_bytes]
    caption = ", ".join(filter(None, [rows[0].model if named else "", rows[0].case]))
    if needs and not _chooses_batch(ranking):
        caption = f"{caption}: needs" if caption else "Needs"
        caption += f" {' to '.join(dict.fromkeys(map(format_bytes, (min(needs), max(needs)))))}"
        if any((row.gpus or 1) > 1 for row in rows):
            caption += " on each GPU"
    alike = len(rows) > 1 and not needs and len({row.reason for row in rows}) == 1
    labels: list[Field] = [
        (Column("Place", numeric=True), place.__getitem__),
        (Column("Device"), lambda row: "every device" if alike else row.device),
    ]
    fields = [*labels, *figures(ranking, rows, copies=not _is_priced(ranking))]
    if names_evidence_in_a_note(ranking):
        fields.remove(_EVIDENCE_FIELD)
    return _section(caption, rows[:1] if alike else rows, fields, len(labels))


def _section(caption: str, rows: Sequence[Row], fields: Sequence[Field], labels: int) -> Section:
    """A terminal has no room for a column of reasons, so there a reason takes the place of the row's figures."""
    columns, cells = [column for column, _ in fields], [[cell(row) for _, cell in fields] for row in rows]
    if not any(row.reason for row in rows):
        return Section(caption, columns, cells)
    pairs = list(zip(rows, cells, strict=True))
    named = [(", ".join(filter(None, line[:labels])), row.reason) for row, line in pairs if row.reason]
    entries = [("    -  ", [why if why.startswith(f"{name} ") else f"{name}: {why}"]) for name, why in named]
    narrow = Section(caption, columns, [line for row, line in pairs if not row.reason], entries=entries)
    wide = [[*line, row.reason or ""] for row, line in pairs]
    return Section(caption, [*columns, Column("Reason", wraps=True)], wide, in_terminal=narrow)


def _record(row: Row) -> dict[str, object]:
    record: dict[str, object] = {}
    for name, value in vars(row).items():
        if name.endswith("interval_ms"):
            record |= interval_columns(name, value)
        elif name != "assumptions":
            record[name] = value
    codes = " ".join(notice.code for notice in row.warnings)
    return record | {
        "dims": json.dumps(row.dims, default=int),
        "interval_widened_by": " ".join(row.interval_widened_by),
        "too_close_to_call": " ".join(row.too_close_to_call),
        "warnings": codes,
    }
