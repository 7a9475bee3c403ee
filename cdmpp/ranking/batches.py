"""Find the largest batch that meets a latency target, in few estimates."""

from collections.abc import Callable

MOST_BATCH = 2**20
BOUND_BY_MEMORY = "Memory, not the latency target, bounds this batch."
_ALIGNMENTS = (2, 4, 8, 16, 32, 64, 128)
_LEAST_LOAD = 1 / 64  # A lighter load says too little about a much larger batch.
_NEAR = 1.15  # Beyond a batch that is this far over the limit, none dips under it again.


def largest_batch(load: Callable[[int], float]) -> int:
    """The largest batch whose `load` is at most 1, or 0. The load grows about evenly, but dips where tiles fill up."""
    loads: dict[int, float] = {}

    def meets(batch: int) -> bool:
        if batch not in loads:
            loads[batch] = load(batch)
        return loads[batch] <= 1

    low = int(meets(1))
    while True:
        slow = False
        while low < MOST_BATCH and (high := min((x for x in loads if x > low), default=None)) != low + 1:
            batch = _guess(low, high, loads, halve=slow)
            gap, low = (high or 0) - low, batch if meets(batch) else low
            slow = high is not None and not slow and 2 * min(x - low for x in [*loads, high + 1] if x > low) > gap
        if low == MOST_BATCH:
            return low
        for batch in sorted({(low + 1) // step * step + step for step in _ALIGNMENTS} | {low + 2}):
            if max(value for x, value in loads.items() if low < x < batch) > _NEAR or batch > MOST_BATCH:
                return low
            if meets(batch):
                low = batch
                break
        else:
            return low


def _guess(low: int, high: int | None, loads: dict[int, float], *, halve: bool) -> int:
    """Between the two by a straight line, or by halves if that has just gained little."""
    if high is None:
        return min(MOST_BATCH, max(2 * low, int(2 * low / max(loads[low], _LEAST_LOAD))))
    share = 0.5 if halve else (1 - loads[low]) / (loads[high] - loads[low])
    return min(max(low + int(share * (high - low)), low + 1), high - 1)
