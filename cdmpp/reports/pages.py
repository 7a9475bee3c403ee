"""The pages of `--report`. Each is one file that loads nothing else, and escapes every name."""

import base64
import functools
import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
from markupsafe import Markup

from cdmpp import __version__
from cdmpp.estimating.model import Study
from cdmpp.files.text import plain
from cdmpp.output.quantities import TimeUnit, format_number, format_runs, format_time, kernel_unit
from cdmpp.output.render import Column, Report, Section
from cdmpp.output.repeats import repeated_kernels, total_us, wildcard
from cdmpp.ranking.notes import has_token_target
from cdmpp.ranking.order import cost_of, rate_of
from cdmpp.ranking.tables import figures, places
from cdmpp.reports import breakdown, charts
from cdmpp.result import Estimate, Kernel, Ranking, Row

_TEMPLATES = Path(__file__).with_name("templates")
_MOST_CHARTS, _MOST_BARS, _MOST_WARNINGS = 12, 60, 20
_REPEATS_NAMED = 3


def estimate_page(study: Study, report: Report) -> str:
    return _render("estimate.html", report, [study.estimate], study=study)


def diff_page(old: Study, new: Study, report: Report) -> str:
    longest_us = 1e3 * max(old.estimate.latency_ms, new.estimate.latency_ms)
    return _render("diff.html", report, [old.estimate, new.estimate], old=old, new=new, longest_us=longest_us)


def rank_page(ranking: Ranking, studies: Mapping[int, Study], report: Report) -> str:
    place, fields = places(ranking.rows), figures(ranking, ranking.rows, copies=True)
    columns = [Column("Place", numeric=True), Column("Model", wraps=True), Column("Case"), Column("Device")]
    columns += [*(column for column, _ in fields), Column("Dtype"), Column("Reason", wraps=True)]
    rows = [
        [place[x], x.model, x.case, x.device, *(cell(x) for _, cell in fields), x.dtype or "", x.reason or ""]
        for x in ranking
    ]
    used = [i for i in range(len(columns)) if any(row[i] for row in rows)]
    if len({row.model for row in ranking}) == 1:  # The title names it.
        used.remove(1)
    table = Section("", [columns[i] for i in used], [[row[i] for i in used] for row in rows])
    groups, one_device = defaultdict(list), len({row.device for row in ranking}) == 1
    for row in (row for row in ranking if not row.reason):
        case = ", ".join(filter(None, (row.model, row.case)))
        groups[row.device if one_device else case].append((case if one_device else row.device, row))
    bars = [_bars(caption, members[:_MOST_BARS], ranking) for caption, members in list(groups.items())[:_MOST_CHARTS]]
    details = [(ranking[i], study) for i, study in studies.items()]
    return _render("rank.html", report, ranking.rows, table=table, bars=bars, details=details, ranking=ranking)


def _bars(caption: str, members: Sequence[tuple[str, Row]], ranking: Ranking) -> dict[str, Any]:
    """The figure that the rows are sorted by, with its range."""
    per_gpu, rate, million = has_token_target(ranking), "per second", "per million"
    if all(row.tokens_per_s for _, row in members):
        rate, million = "tokens per second for each GPU" if per_gpu else "tokens per second", "per million tokens"
    unit = {"latency": "ms", "throughput": rate, "cost": f"{ranking.currency or 'cost'} {million}"}[ranking.sort]
    if ranking.requests_per_s:
        return _fleet_bars(caption, members, ranking)
    marks = []
    for label, row in members:
        values = {"latency": row.latency_ms, "throughput": rate_of(row, per_gpu=per_gpu), "cost": cost_of(row)}
        if (value := values[ranking.sort]) and row.interval_ms and row.latency_ms:
            factors = [(end / row.latency_ms) ** (-1 if ranking.sort == "throughput" else 1) for end in row.interval_ms]
            marks.append((label, value, value * min(factors), value * max(factors), row.evidence))
    return _chart(caption, f"{unit}, with the 80% range", unit, marks)


def _fleet_bars(caption: str, members: Sequence[tuple[str, Row]], ranking: Ranking) -> dict[str, Any]:
    unit, marks = f"{ranking.currency or 'cost'} an hour" if ranking.sort == "cost" else "GPUs", []
    for label, row in members:
        if row.replicas and (value := row.cost_per_hour if ranking.sort == "cost" else row.replicas * (row.gpus or 1)):
            marks.append(
                (label, value, value, value * (row.replicas_at_top or row.replicas) / row.replicas, row.evidence)
            )
    return _chart(caption, f"{unit}, up to what the top of the 80% range needs", unit, marks)


def _chart(caption: str, legend: str, unit: str, marks: Sequence[tuple[Any, ...]]) -> dict[str, Any]:
    axis = charts.LogAxis([end for mark in marks for end in mark[2:4]] or [1])
    return {"caption": caption, "legend": legend, "unit": unit, "axis": axis, "marks": marks}


def _kernel_table(result: Estimate) -> Section:
    whole_us, unit = total_us(result.kernels), kernel_unit(*(x.latency_us for x in result.kernels))
    figures = ("Count", f"Start {unit.name}", unit.name, "Share", "TFLOPS", "GB/s")
    columns = [Column("Kernel"), *(Column(title, numeric=True) for title in figures)]
    columns += [*map(Column, ("Bound", "Dtype", "Critical")), *(Column(x, wraps=True) for x in ("Shape", "Nodes"))]
    return Section("", columns, [_kernel_row(group, whole_us, unit) for group in repeated_kernels(result.kernels)])


def _kernel_row(repeats: Sequence[Kernel], whole_us: float, unit: TimeUnit) -> list[str]:
    """The first kernel stands for its repeats. The time is their mean, and the share is that of all."""
    first, mean_us = repeats[0], fmean(x.latency_us for x in repeats)
    nodes = [", ".join(x.nodes) for x in repeats]
    return [
        f"{first.name} (fallback)" if first.source == "fallback" else first.name,
        f"{len(repeats):,}",
        f"{first.start_us / 1e3 / unit.ms:,.1f}",
        format_runs(mean_us, first.runs, unit),
        f"{total_us(repeats) / whole_us:.2%}",
        format_number(first.flops / mean_us / 1e6) if first.flops else "",
        format_number(first.bytes / mean_us / 1e3),
        first.bound,
        first.dtype,
        "yes" if any(x.critical for x in repeats) else "no",
        first.shape,
        "; ".join(nodes) if len(nodes) <= _REPEATS_NAMED else wildcard(nodes),
    ]


def _render(template: str, report: Report, results: Sequence[Estimate | Row], **values: Any) -> str:
    style, script = ((_TEMPLATES / name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    own = {"style": Markup(style), "script": Markup(script), "script_digest": digest, "version": __version__}
    return _environment().get_template(template).render(report=report, warnings=_warnings(results), **own, **values)


def _warnings(results: Sequence[Estimate | Row]) -> list[str]:
    """One of each code comes before any second one, so that many rows that do not fit cannot crowd out a fallback."""
    notices = list(dict.fromkeys(notice for result in results for notice in result.warnings))
    firsts = {notice.code: notice for notice in reversed(notices)}
    messages = [notice.message for notice in sorted(notices, key=lambda notice: notice != firsts[notice.code])]
    if (more := len(messages) - _MOST_WARNINGS) > 0:
        return [*messages[:_MOST_WARNINGS], f"{more:,} more warnings are in --format json."]
    return messages


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: plain(value) if type(value) is str else value,
    )
    environment.filters |= {"number": format_number, "time": format_time}
    environment.globals |= {"charts": charts, "breakdown": breakdown, "kernel_table": _kernel_table}
    return environment
