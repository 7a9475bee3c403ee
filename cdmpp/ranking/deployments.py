"""Find how many GPUs a language model needs, and the GPUs and batch that serve it most cheaply, in few estimates."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple, Protocol

from cdmpp.errors import Error
from cdmpp.result import Estimate
from cdmpp.zoo.catalogue import Device

GPU_COUNTS = (1, 2, 4, 8)
# Every batch up to 15, then eight for each doubling. All devices choose among these, so that they share graphs.
BATCH_LADDER = (*range(1, 8), *(step << doublings for doublings in range(12) for step in range(8, 16)))
_PROBE_BATCH = 32  # the second batch that is tried, which gives the slopes of time and memory
_TIME_SLACK = 1.05  # Times are not quite linear, so a batch that is forecast this far over a target is still tried.
_LEAST_GAIN = 1.01  # in the rate for each GPU, that is worth another estimate


class Deployment(NamedTuple):
    batch: int
    gpus: int


def usual_gpu_counts(device: Device) -> tuple[int, ...]:
    """A machine has only one CPU or integrated GPU to split a model over."""
    return GPU_COUNTS[:1] if device.is_cpu or device.shares_host_memory else GPU_COUNTS


def cannot_fit(gpus: int, known: Mapping[int, Estimate]) -> bool:
    """`known` has estimates by their number of GPUs. At best, more GPUs share the memory evenly."""
    return any(x.peak_memory_bytes * fewer > x.usable_memory_bytes * gpus for fewer, x in known.items() if fewer < gpus)


def fewest_gpus(
    estimate: Callable[[int], Estimate], counts: Sequence[int], enough: Callable[[Estimate], bool] = lambda x: x.fits
) -> int:
    """The first of the rising `counts` that is enough, or else the last that the model allows."""
    known, refusals = dict[int, Estimate](), list[Error]()
    for gpus in counts:
        if gpus != counts[-1] and cannot_fit(gpus, known):
            continue
        try:
            known[gpus] = estimate(gpus)
        except Error as error:
            refusals.append(error)
            continue
        if enough(known[gpus]):
            break
    if not known:
        raise refusals[0]
    return max(known)


@dataclass
class DeploymentSearch:
    """One device's search for the most requests a second for each GPU, which at any price is also the cheapest.

    The caller estimates what `wanted` names, and puts the result in `tried`, until nothing more is wanted.
    """

    limits_ms: Mapping[str, float]  # by the field of an estimate that each bounds
    counts: Sequence[int]  # of GPUs, rising
    batches: Sequence[int] = BATCH_LADDER  # rising
    tried: dict[Deployment, Estimate | Error] = field(default_factory=dict)

    def wanted(self) -> Deployment | None:
        """The smallest batch on each number of GPUs, then a probe on each, then whatever has the best forecast."""
        smallest = {x.gpus: estimate for x, estimate in self._estimates().items() if x.batch == self.batches[0]}
        for gpus in self.counts:
            first = Deployment(self.batches[0], gpus)
            if first not in self.tried and (gpus == self.counts[-1] or not cannot_fit(gpus, smallest)):
                return first
        forecasts = dict(x for gpus in smallest if self._meets(smallest[gpus]) for x in self._forecasts(gpus))
        if not forecasts:
            return None
        promising = max(forecasts, key=forecasts.__getitem__)
        return promising if forecasts[promising] > _LEAST_GAIN * max(self._rates().values()) else None

    def best(self) -> Deployment:
        """If none fits and meets the targets, the one that comes nearest. If all were refused, raise why."""
        if rates := self._rates():
            return max(rates, key=rates.__getitem__)
        if not (estimates := self._estimates()):
            raise next(x for x in self.tried.values() if isinstance(x, Error))
        if fitting := [x for x in estimates if estimates[x].fits]:
            return min(fitting, key=lambda x: self._time_load(estimates[x]))
        return max(estimates)

    def _estimates(self) -> dict[Deployment, Estimate]:
        return {x: estimate for x, estimate in self.tried.items() if not isinstance(estimate, Error)}

    def _time_load(self, estimate: Estimate) -> float:
        return float(max(getattr(estimate, name) / limit for name, limit in self.limits_ms.items()))

    def _meets(self, estimate: Estimate | Error) -> bool:
        return not isinstance(estimate, Error) and estimate.fits and self._time_load(estimate) <= 1

    def _rates(self) -> dict[Deployment, float]:
        """Requests a millisecond for each GPU, of those that fit and meet the targets."""
        return {x: x.batch / own.latency_ms / x.gpus for x, own in self._estimates().items() if self._meets(own)}

    def _forecasts(self, gpus: int) -> Iterator[tuple[Deployment, float]]:
        """The batch to try next on so many GPUs, if a larger one may do, with the best rate to be hoped for."""
        tried = {x.batch: result for x, result in self.tried.items() if x.gpus == gpus}
        low = max(batch for batch in tried if self._meets(tried[batch]))
        high = min((batch for batch in tried if batch > low), default=inf)
        if not (untried := [batch for batch in self.batches if low < batch < high]):
            return
        known = {x.batch: estimate for x, estimate in self._estimates().items() if x.gpus == gpus}
        if len(known) == 1:
            yield Deployment(min(untried, key=lambda batch: abs(batch - _PROBE_BATCH)), gpus), inf
            return
        below = max((batch for batch in known if batch < low), default=0)
        lines = [_Line(known[low], known[int(other)]) for other in (high, below) if other in known]
        # Times bend upwards, so the line to a larger batch may forecast too much, and that from a smaller too little.
        hopes = [
            batch / line.at("latency_ms", batch) / gpus
            for line in lines
            for batch in untried
            if self._should_do(line, batch, _TIME_SLACK)
        ]
        if hopes:
            batch = max((x for x in untried if self._should_do(lines[0], x)), default=untried[0])
            yield Deployment(batch, gpus), max(hopes)

    def _should_do(self, line: "_Line", batch: int, slack: float = 1) -> bool:
        fits = line.at("peak_memory_bytes", batch) <= line.start.usable_memory_bytes
        return fits and all(line.at(name, batch) <= slack * ms for name, ms in self.limits_ms.items())


class _Line(NamedTuple):
    """Forecasts a figure at any batch, from its values at two."""

    start: Estimate
    end: Estimate

    def at(self, name: str, batch: int) -> float:
        slope = (getattr(self.end, name) - getattr(self.start, name)) / (self.end.batch - self.start.batch)
        return float(getattr(self.start, name) + max(0, slope) * (batch - self.start.batch))


class Search(Protocol):
    tried: dict[Deployment, Estimate | Error]

    def wanted(self) -> Deployment | None: ...


def search_together(searches: Sequence[Search], estimate: Callable[[int, Deployment], Estimate]) -> None:
    """Carry out the searches, each known by its index. Those that want the same sizes get them in a row."""
    wanted = [search.wanted() for search in searches]
    while deployment := min(filter(None, wanted), default=None):
        for i in [i for i, own in enumerate(wanted) if own == deployment]:
            try:
                searches[i].tried[deployment] = estimate(i, deployment)
            except Error as error:
                searches[i].tried[deployment] = error
            wanted[i] = searches[i].wanted()
