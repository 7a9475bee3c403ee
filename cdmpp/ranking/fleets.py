"""Find the batch, the GPUs of a replica and the replicas that carry a load with the fewest GPUs in all."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import inf

from cdmpp.errors import Error
from cdmpp.ranking.deployments import Deployment, cannot_fit
from cdmpp.ranking.queueing import Fleet, smallest_fleet
from cdmpp.ranking.targets import HOLD_AT, Targets
from cdmpp.result import Estimate

# Two for each doubling. They do not follow the load, or more of it could need fewer GPUs.
FLEET_BATCHES = (1, *(step << doublings for doublings in range(19) for step in (2, 3)))
_SPARE_PLACES = 16  # A batch with this many over twice its arrivals is never full, so a larger one gains nothing.


def service_ms(estimate: Estimate) -> float:
    return estimate.latency_ms + estimate.transfer_ms


def allowed_wait_ms(estimate: Estimate, targets: Targets) -> float:
    """What the targets leave for waiting. It is negative if the batch misses them even without."""
    if not estimate.fits or "tpot_ms" in targets.missed(estimate):
        return -inf
    held, limits = targets.held(estimate), targets.limits_ms
    times = ((limits[name], getattr(held, name)) for name in ("latency_ms", "ttft_ms") if name in limits)
    return min((limit - time - estimate.transfer_ms for limit, time in times), default=inf)


@dataclass
class FleetSearch:
    """One device's. As with a `DeploymentSearch`, the caller estimates what is `wanted`, and puts it in `tried`.

    It sizes the fleet at both the middle and the top of the range, since a row shows both.
    """

    targets: Targets
    counts: Sequence[int]  # of a replica's GPUs, rising
    batches: Sequence[int] = FLEET_BATCHES  # rising
    tried: dict[Deployment, Estimate | Error] = field(default_factory=dict)
    _fleets: dict[tuple[Deployment, str], Fleet | None] = field(default_factory=dict)

    def wanted(self) -> Deployment | None:
        smallest = {x.gpus: estimate for x, estimate in self._estimates().items() if x.batch == self.batches[0]}
        for gpus in self.counts:
            if gpus != self.counts[-1] and cannot_fit(gpus, smallest):
                continue
            own = [x for x in self.tried if x.gpus == gpus]
            if not own and any(self._fewest_gpus(end) >= gpus for end in self._ends):
                return Deployment(self.batches[0], gpus)
            if own and any(self._may_gain(max(own), end) for end in self._ends):
                reached = self._estimates()[max(own)].batch  # A model that refuses a batch of 1 starts at its own.
                if larger := next((batch for batch in self.batches if batch > max(reached, max(own).batch)), None):
                    return Deployment(larger, gpus)
        return None

    def best(self, hold_at: str) -> tuple[Deployment, Fleet] | None:
        """Of those with the fewest GPUs, the one with the fewest replicas, and then the quickest."""
        fewest, fleets = self._fewest_gpus(hold_at), self._all(hold_at).items()
        cheapest = [(x, fleet) for x, fleet in fleets if x.gpus * fleet.replicas == fewest]
        return min(cheapest, key=lambda x: (x[1].replicas, x[1].service_ms + x[1].wait_ms), default=None)

    def replicas_at_top(self, gpus: int) -> int | None:
        """Of this many GPUs each. None if no number of those meets the targets at the top of the range."""
        return min((fleet.replicas for x, fleet in self._all("top").items() if x.gpus == gpus), default=None)

    def nearest(self) -> Deployment:
        """What to show if nothing meets the targets. If all were refused, raise why."""
        if not (estimates := self._estimates()):
            raise next(x for x in self.tried.values() if isinstance(x, Error))
        fitting = [x for x in estimates if estimates[x].fits]
        return min(fitting, key=lambda x: estimates[x].latency_ms) if fitting else max(estimates)

    def refusal(self, gpus: int) -> tuple[int, Error] | None:
        """A batch that might have needed fewer replicas, but could not be estimated."""
        return next(((x.batch, e) for x, e in self.tried.items() if x.gpus == gpus and isinstance(e, Error)), None)

    @property
    def _ends(self) -> Sequence[str]:
        return HOLD_AT[HOLD_AT.index(self.targets.hold_at) :]

    def _estimates(self) -> dict[Deployment, Estimate]:
        return {x: estimate for x, estimate in self.tried.items() if not isinstance(estimate, Error)}

    def _all(self, hold_at: str) -> dict[Deployment, Fleet]:
        targets = replace(self.targets, hold_at=hold_at)
        assert targets.requests_per_s
        for deployment, estimate in self._estimates().items():
            if (deployment, hold_at) not in self._fleets:
                service, wait = service_ms(targets.held(estimate)), allowed_wait_ms(estimate, targets)
                self._fleets[deployment, hold_at] = smallest_fleet(
                    targets.requests_per_s, service, estimate.batch, wait
                )
        return {x: fleet for (x, end), fleet in self._fleets.items() if fleet and end == hold_at}

    def _fewest_gpus(self, hold_at: str) -> float:
        return min((x.gpus * fleet.replicas for x, fleet in self._all(hold_at).items()), default=inf)

    def _may_gain(self, largest: Deployment, hold_at: str) -> bool:
        """Whether a larger batch than this may need fewer replicas, or be quicker with as few."""
        if not (fleet := self._all(hold_at).get(largest)):
            return False
        arrivals = fleet.utilisation * fleet.batch * fleet.replicas
        if fleet.batch > 2 * arrivals + _SPARE_PLACES:
            return False
        best = self.best(hold_at) if self._fewest_gpus(hold_at) <= largest.gpus else None
        return not best or fleet.service_ms < best[1].service_ms + best[1].wait_ms
