"""Put rows in order, and say which devices cannot be told apart."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from math import inf

from cdmpp.result import Row

SORTS = ("latency", "throughput", "cost")
# Our error on the ratio of two devices' times: `benchmarks/ranking.py` measures it, and fails if this is out of date.
RATIO_ERROR = 0.26


def score(row: Row, sort: str) -> float:
    """Lower is better."""
    if sort == "cost":
        return inf if row.cost_per_million is None else row.cost_per_million
    return (row.latency_ms or inf) if sort == "latency" else 1 / row.throughput_per_s if row.throughput_per_s else inf


def ranked(rows: Sequence[Row], sort: str) -> dict[int, Row]:
    """The rows under their old places, best first. Each is ranked among the devices for its model and case."""
    order = sorted(
        range(len(rows)), key=lambda i: (bool(rows[i].reason), score(rows[i], sort), score(rows[i], SORTS[0]))
    )
    rivals: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)
    for i in order:
        if not rows[i].reason and (own := score(rows[i], sort)) < inf:
            rivals[rows[i].model, rows[i].case][i] = own
    result = {i: rows[i] for i in order}
    for scores in rivals.values():
        for place, (i, own) in enumerate(scores.items(), 1):
            close = (
                j for j, other in scores.items() if j != i and max(own, other) <= min(own, other) * (1 + RATIO_ERROR)
            )
            result[i] = replace(rows[i], rank=place, too_close_to_call=tuple(rows[j].device for j in close))
    return result
