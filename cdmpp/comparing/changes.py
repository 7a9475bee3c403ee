"""Match the kernels of two models, and list those that differ.

What kernels compute, and their order, decide. Names only break ties: they may all have changed, or have moved on by
one where an exporter numbers its nodes.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from cdmpp.estimating.costs import Cost
from cdmpp.output.repeats import grouped, without_numbers

# Two predictions of one kernel can differ in their last digits, with the processor and with the rest of the batch.
ROUNDING = 1e-4
_MOST_CELLS = 50_000_000

# Two kernels of one kind score the sum of what they share. An equal kernel beats a changed one of the same name.
_TRAITS: tuple[tuple[int, Callable[[Cost], Hashable]], ...] = (
    (2, lambda cost: cost.kind),
    (2, lambda cost: cost.ops.lower()),
    (4, lambda cost: (cost.shape.lower(), cost.runs > 1)),
    (3, lambda cost: cost.layer),
)


class Change(NamedTuple):
    old: Cost | None
    new: Cost | None

    @property
    def status(self) -> str:
        return "added" if self.old is None else "removed" if self.new is None else "changed"

    @property
    def latest(self) -> Cost:
        return next(cost for cost in (self.new, self.old) if cost)

    @property
    def layer(self) -> str:
        return self.latest.layer

    @property
    def delta_us(self) -> float:
        return round((self.new.total_us if self.new else 0) - (self.old.total_us if self.old else 0), 4)

    def to_dict(self) -> dict[str, Any]:
        sides = {name: cost and cost.to_dict() for name, cost in self._asdict().items()}
        return {"status": self.status, "layer": self.layer, "delta_us": self.delta_us, **sides}


def changes(old: Sequence[Cost], new: Sequence[Cost]) -> list[Change]:
    """The largest difference first. Kernels that are the same in both are left out."""
    partner = dict(_aligned(old, new))
    # What the order kept apart has moved: an equal kernel, or else one of the same name.
    for key in (_identity, lambda cost: (cost.kind, cost.layer)):
        free, taken = defaultdict[Hashable, deque[int]](deque), set(partner.values())
        for j in (j for j in range(len(new)) if j not in taken):
            free[key(new[j])].append(j)
        for i in (i for i in range(len(old)) if i not in partner and free[key(old[i])]):
            partner[i] = free[key(old[i])].popleft()
    taken = set(partner.values())
    found = [Change(cost, new[partner[i]] if i in partner else None) for i, cost in enumerate(old)]
    found += [Change(None, cost) for j, cost in enumerate(new) if j not in taken]
    return sorted(_without_swaps([x for x in found if not _same(*x)]), key=lambda change: -abs(change.delta_us))


def repeated_changes(found: Iterable[Change]) -> list[list[Change]]:
    """The same change in each repeat of a layer is one group. The largest difference in all comes first."""
    groups = grouped(found, lambda change: tuple(cost and _repeat_key(cost) for cost in change))
    return sorted(groups, key=lambda group: -abs(sum(change.delta_us for change in group)))


def repeated_costs(costs: Iterable[Cost]) -> list[list[Cost]]:
    """The repeats of each kernel, costliest in all first."""
    return sorted(grouped(costs, _repeat_key), key=lambda group: -sum(cost.total_us for cost in group))


def _repeat_key(cost: Cost) -> Hashable:
    return _identity(cost), without_numbers([cost.layer])


def _identity(cost: Cost) -> Hashable:
    return cost.shape.lower(), cost.ops.lower(), cost.dtype.lower(), cost.runs


def _same(old: Cost | None, new: Cost | None) -> bool:
    if old is None or new is None or _identity(old) != _identity(new):
        return False
    return math.isclose(old.latency_us, new.latency_us, rel_tol=ROUNDING, abs_tol=2e-4)


def _without_swaps(found: list[Change]) -> list[Change]:
    """Branches that merely trade places look like changes from A to B and from B to A, or to and from nothing."""
    waiting = defaultdict[Hashable, list[int]](list)
    cancelled = set()
    for i, (old, new) in enumerate(found):
        sides = old and _identity(old), new and _identity(new)
        mirror = next((j for j in waiting[sides[::-1]] if _same(old, found[j].new) or _same(new, found[j].old)), None)
        if mirror is None or sides[0] == sides[1]:
            waiting[sides].append(i)
        else:
            waiting[sides[::-1]].remove(mirror)
            cancelled |= {i, mirror}
    return [change for i, change in enumerate(found) if i not in cancelled]


def _aligned(old: Sequence[Cost], new: Sequence[Cost]) -> Iterator[tuple[int, int]]:
    """The pairs, in the order of both, with the highest total score."""
    if len(old) * len(new) > _MOST_CELLS:
        i, j = len(old) // 2, len(new) // 2
        yield from _aligned(old[:i], new[:j])
        yield from ((i + a, j + b) for a, b in _aligned(old[i:], new[j:]))
        return
    codes: dict[Hashable, int] = {}
    left, right = (
        np.array([[codes.setdefault(trait(cost), len(codes)) for cost in costs] for _, trait in _TRAITS], np.int32)
        for costs in (old, new)
    )
    weights = np.array([weight for weight, _ in _TRAITS], np.int32)
    best = np.zeros((len(old) + 1, len(new) + 1), np.int32)
    for i in range(len(old)):
        equal = right == left[:, i : i + 1]
        paired = best[i, :-1] + weights @ equal * equal[0]
        best[i + 1, 1:] = np.maximum.accumulate(np.maximum(best[i, 1:], paired))
    i, j = len(old), len(new)
    while i and j:
        if best[i, j] == best[i - 1, j]:
            i -= 1
        elif best[i, j] == best[i, j - 1]:
            j -= 1
        else:
            i, j = i - 1, j - 1
            yield i, j
