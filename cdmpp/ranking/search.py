"""One row's search for its largest batch, and what stopped it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cdmpp.errors import ModelError
from cdmpp.estimating.model import Run
from cdmpp.ranking.batches import largest_batch

_OUT_OF_REACH = 1e3  # the load of a batch that the model cannot take


class Found(NamedTuple):
    run: Run
    refusal: str | None = None  # why the next batch could not be estimated, which leaves the largest unknown
    bound_by_memory: bool = False


def search(run: Callable[[int | None], Run], limit_ms: float, usable_bytes: int, choices: Sequence[int]) -> Found:
    """Among the `choices`, or any batch without them. If none will do, the run is of the smallest that can be had."""
    runs: dict[int, Run] = {}
    refusals: dict[int, ModelError] = {}

    def time_load(batch: int) -> float:
        return round(runs[batch].outcome.timeline.latency_us / 1e3, 6) / limit_ms

    def load(batch: int) -> float:
        try:
            runs[batch] = run(batch)
        except ModelError as error:
            refusals[batch] = error
            return _OUT_OF_REACH
        return max(time_load(batch), runs[batch].outcome.timeline.peak_memory_bytes / usable_bytes)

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
