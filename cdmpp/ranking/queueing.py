"""How long a request waits for a fleet of replicas, if requests arrive at random (a Poisson process).

With a batch of 1, a request goes to the first free replica: the M/D/c queue, as solved by Franx (2001). With a larger
one, the replicas take turns. A batch fills for the service time over the number of replicas, and then leaves with the
requests that are waiting, or as many as it holds: Bailey's bulk queue (1954). A batch that is not full is charged as a
full one. Under both rules more load never shortens a wait, so a fleet also holds at any lighter load.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

PERCENTILE = 0.95
MOST_UTILISATION = 0.9  # Beyond this, a small error in the load or the estimate makes the queue grow without end.
_MOST_LEFT_OVER = 96  # At that utilisation, more are left waiting once in a hundred million turns.
_HALVINGS = 30


class Fleet(NamedTuple):
    requests_per_s: float
    service_ms: float  # of a batch
    batch: int
    replicas: int

    @property
    def utilisation(self) -> float:
        """The share of the batches' places that are taken."""
        return self.requests_per_s / 1e3 * self.service_ms / (self.batch * self.replicas)

    @property
    def fill_ms(self) -> float:
        """For which a batch stays open."""
        return self.service_ms / self.replicas if self.batch > 1 else 0.0

    def share_within(self, wait_ms: float) -> float:
        """Of the requests, whose batch starts at most this long after they arrive."""
        rate, turn_ms = self.requests_per_s / 1e3, self.fill_ms or self.service_ms
        places = self.batch if self.batch > 1 else self.replicas  # that become free in a turn
        shares, ahead = _left_over(rate * turn_ms, places), np.arange(_MOST_LEFT_OVER)
        turns, rest_ms = divmod(wait_ms, turn_ms)
        if self.batch == 1:
            return float(shares @ _fewer_than((turns + 1) * places - ahead, rate * (turn_ms - rest_ms)))
        # A request that arrives in the last `rest_ms` of a turn has time for one more.
        early, whole = rate * (turn_ms - rest_ms), rate * turn_ms
        room, more_room = turns * places - ahead, (turns + 1) * places - ahead
        return float(shares @ (_served(room, early) + _served(more_room, whole) - _served(more_room, early)) / whole)

    def holds(self, wait_ms: float) -> bool:
        if self.utilisation > MOST_UTILISATION:
            return False
        return math.isinf(wait_ms) or self.share_within(wait_ms) >= PERCENTILE

    @property
    def wait_ms(self) -> float:
        """At the PERCENTILE, for the batch to fill and for a place in one."""
        if self.share_within(0) >= PERCENTILE:
            return 0.0
        low, high = 0.0, self.service_ms / self.replicas
        while self.share_within(high) < PERCENTILE:
            low, high = high, 2 * high
        for _ in range(_HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if self.share_within(middle) >= PERCENTILE else (middle, high)
        return high


def smallest_fleet(requests_per_s: float, service_ms: float, batch: int, wait_ms: float) -> Fleet | None:
    """With the fewest replicas that keep the wait within `wait_ms`. None if no number does."""
    if wait_ms <= 0:
        return None
    fleet = functools.partial(Fleet, requests_per_s, service_ms, batch)
    too_few = max(0, math.ceil(fleet(1).utilisation / MOST_UTILISATION) - 2)
    step = 1
    while not fleet(too_few + step).holds(wait_ms):
        too_few, step = too_few + step, 2 * step
    while step > 1:
        step //= 2
        if not fleet(too_few + step).holds(wait_ms):
            too_few += step
    return fleet(too_few + 1)


@functools.lru_cache(64)
def _left_over(arrivals: float, places: int) -> NDArray[np.float64]:
    """The long-run distribution of the requests that a turn leaves waiting. `arrivals` is their mean in a turn."""
    waiting, most = np.arange(_MOST_LEFT_OVER), _MOST_LEFT_OVER
    at_most = _fewer_than(places + np.arange(1 - most, most) + 1.0, arrivals)  # by how much the number may grow
    moves = np.diff(at_most[waiting[None, :] - waiting[:, None] + most - 1][:, :-1], prepend=0, append=1)
    equations = moves.T - np.eye(most)
    equations[0] = 1  # The shares add up to 1, in place of one balance that the others imply.
    return np.asarray(np.linalg.solve(equations, np.eye(most)[0]), np.float64)


def _fewer_than(counts: NDArray[np.floating], mean: float) -> NDArray[np.float64]:
    """The chance that fewer requests than each of these arrive."""
    from scipy.special import gammaincc

    return np.where(counts > 0, gammaincc(np.maximum(counts, 1), mean), 0.0)


def _served(room: NDArray[np.floating], mean: float) -> NDArray[np.float64]:
    """How many of the arriving requests find room, on average."""
    return np.asarray(mean * _fewer_than(room - 1, mean) + np.maximum(room, 0) * (1 - _fewer_than(room, mean)))
