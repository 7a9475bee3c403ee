"""Put rows in order, and say which devices cannot be told apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import expm1, inf, log, sqrt
from statistics import fmean

from cdmpp.result import Row

SORTS = ("latency", "throughput", "cost")
# Two estimates of one model err alike, so the error on their ratio is only this share of the width of their ranges,
# in logarithms. `benchmarks/ranking.py` measures it, and fails if this is out of date.
RATIO_SHARE = 0.37


def too_close_margin(*intervals: Sequence[float]) -> float:
    """The share by which estimates with these ranges must differ, for their order to be trusted."""
    return expm1(RATIO_SHARE * sqrt(fmean(log(high / low) ** 2 for low, high in intervals)))


def cost_of(row: Row) -> float | None:
    """For a million output tokens of a language model, or else for a million inferences."""
    return row.cost_per_million if row.cost_per_million_tokens is None else row.cost_per_million_tokens


def rate_of(row: Row, *, per_gpu: bool = False) -> float | None:
    """Output tokens a second of a language model, or else inferences."""
    rate = row.tokens_per_s or row.throughput_per_s
    return rate / row.gpus if per_gpu and rate and row.gpus else rate


def score(row: Row, sort: str, *, per_gpu: bool = False) -> float:
    """Lower is better."""
    if sort == "cost":
        return inf if (cost := cost_of(row)) is None else cost
    if sort == "latency":
        return row.p95_ms or row.latency_ms or inf
    if row.replicas:  # Every fleet carries the same load, so the one with the fewest GPUs does most with each.
        return row.replicas * (row.gpus or 1)
    return 1 / rate if (rate := rate_of(row, per_gpu=per_gpu)) else inf


def _is_close(ratio: float, sort: str, *rows: Row) -> bool:
    """A fleet's size and cost are beyond doubt if it needs no more replicas at the top of the range."""
    if sort != "latency" and ratio != 1 and all(row.replicas and row.replicas == row.replicas_at_top for row in rows):
        return False
    return max(ratio, 1 / ratio) <= 1 + too_close_margin(*(row.interval_ms for row in rows if row.interval_ms))


def ranked(rows: Sequence[Row], sort: str, *, per_gpu: bool = False) -> dict[int, Row]:
    """The rows under their old places, best first. Each is ranked among the devices for its model and case."""
    tie_break = "throughput" if per_gpu else "latency"
    own_scores = [score(row, sort, per_gpu=per_gpu) for row in rows]
    order = sorted(
        range(len(rows)),
        key=lambda i: (bool(rows[i].reason), own_scores[i], score(rows[i], tie_break, per_gpu=per_gpu)),
    )
    rivals: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for i in order:
        if not rows[i].reason and (own := own_scores[i]) < inf:
            rivals[rows[i].model, rows[i].case][i] = own
    result = {i: rows[i] for i in order}
    for scores in rivals.values():
        for place, (i, own) in enumerate(scores.items(), 1):
            close = (j for j, other in scores.items() if j != i and _is_close(own / other, sort, rows[i], rows[j]))
            result[i] = replace(rows[i], rank=place, too_close_to_call=tuple(rows[j].device for j in close))
    return result
