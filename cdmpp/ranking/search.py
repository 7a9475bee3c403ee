"""One row's search for its largest batch, and what stopped it."""

from collections.abc import Callable, Sequence
from math import inf
from typing import NamedTuple

from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.errors import ModelError
from cdmpp.estimating.model import Run
from cdmpp.ranking.batches import largest_batch
from cdmpp.ranking.pipeline import PipelineRun
from cdmpp.ranking.queueing import Fleet
from cdmpp.ranking.targets import Targets

AnyRun = Run | PipelineRun

_OUT_OF_REACH = 1e3  # the load of a batch that the model cannot take


class Found(NamedTuple):
    run: AnyRun
    refusal: str | None = None  # why the next batch could not be estimated, which leaves the largest unknown
    bound_by_memory: bool = False
    fleet: Fleet | None = None  # that carries the load, if there is one
    replicas_at_top: int | None = None


def search(run: Callable[[int | None], AnyRun], targets: Targets, usable_bytes: int, choices: Sequence[int]) -> Found:
    """Among the `choices`, or any batch without them. If none will do, the run is of the smallest that can be had."""
    runs: dict[int, AnyRun] = {}
    refusals: dict[int, ModelError] = {}

    def timelines(batch: int) -> list[Timeline]:
        own = runs[batch]
        return [x.outcome.timeline for x in (own.runs if isinstance(own, PipelineRun) else [own])]

    def time_load(batch: int) -> float:
        times_us = (x.latency_us * (x.interval.factors[1] if targets.hold_at == "top" else 1) for x in timelines(batch))
        return round(sum(round(time / 1e3, 6) for time in times_us), 6) / (targets.max_batch_under_ms or inf)

    def load(batch: int) -> float:
        try:
            runs[batch] = run(batch)
        except ModelError as error:
            refusals[batch] = error
            return _OUT_OF_REACH
        return max(time_load(batch), sum(x.peak_memory_bytes for x in timelines(batch)) / usable_bytes)

    best = next((x for x in sorted(choices, reverse=True) if load(x) <= 1), 0) if choices else largest_batch(load)
    shown = best or min(choices, default=1)
    if choices and shown in refusals:
        raise refusals[shown]
    found = runs.get(shown) or run(None)  # A model that refuses a batch of 1 may still run at its own.
    # Only the next batch decides. One further on may have been refused while a nearer one missed the target.
    following = min((batch for batch in (*runs, *refusals) if batch > best), default=None)
    if following in refusals:
        return Found(found, f"Batch {following:,} could not be estimated. {refusals[following]}")
    return Found(found, bound_by_memory=bool(best) and following in runs and time_load(following) <= 1)
