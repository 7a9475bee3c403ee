"""An estimate's 80% range, and what widens it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cdmpp.predictor.workload import Workload
from cdmpp.zoo.dtypes import is_quantised, measured_as

Factors = tuple[float, float]  # on the latency: the low end and the high one

# What an estimate's time goes to. Each has its own error: large products are known best, and hosts differ most.
TIME_CLASSES = ("products", "short", "host", "other")

_LEAST_FAR_SHARE = 0.05  # below this, far tasks are not worth naming
_FEWEST_ROWS = 20  # that make a kind of kernel known in a dtype


class Interval(NamedTuple):
    usual: Factors
    far: Factors  # of tasks far from the training data
    weak_evidence: str | None = None  # the device's, if `usual` is wider for it
    far_share: float = 0.0  # of the latency
    by_class: tuple[Factors, ...] = ()  # in place of `usual`, for each of TIME_CLASSES
    shares: tuple[float, ...] = ()  # of the latency in each of those

    @property
    def near(self) -> Factors:
        """Of this estimate, if none of its tasks were far."""
        if not self.by_class or not self.shares:
            return self.usual
        low, high = (sumprod(self.shares, ends) for ends in zip(*self.by_class, strict=True))
        return low, high

    @property
    def factors(self) -> Factors:
        low, high = near = self.near
        far_low, far_high = widest(near, self.far)
        return low + self.far_share * (far_low - low), high + self.far_share * (far_high - high)

    @property
    def reasons(self) -> tuple[str, ...]:
        is_widened = self.far_share >= _LEAST_FAR_SHARE and self.factors != self.near
        return tuple(filter(None, (self.weak_evidence, "far-tasks" if is_widened else None)))


def time_class(kind: str, bound: str) -> str:
    """Of a kernel, by the kind of its workload."""
    if bound in ("host", "launch"):
        return "host" if bound == "host" else "short"
    return "products" if kind in ("conv", "matmul") else "other"


def sumprod(first: Iterable[float], second: Iterable[float]) -> float:
    return sum(a * b for a, b in zip(first, second, strict=True))


def widest(first: Sequence[float], second: Sequence[float]) -> Factors:
    return min(first[0], second[0]), max(first[1], second[1])


def reach_of(workloads: Iterable[Workload]) -> dict[str, dict[str, Any]]:
    """For each kind of kernel, the dtypes that training has enough of, and the largest of each size."""
    found: dict[str, list[Workload]] = {}
    for work in workloads:
        found.setdefault(work.shape.kind, []).append(work)
    reach = {}
    for kind, own in sorted(found.items()):
        dtypes = [measured_as(work.dtype) for work in own]
        reach[kind] = {
            "dtypes": sorted(dtype for dtype in set(dtypes) if dtypes.count(dtype) >= _FEWEST_ROWS),
            "largest": list(map(max, zip(*map(_sizes, own), strict=True))),
        }
    return reach


def is_far(workload: Workload, trained: Mapping[str, Any]) -> bool:
    """No device has timings of its kind in its dtype, it is larger than all of those, or its weights are packed."""
    if not trained:
        return False
    if not (known := trained.get(workload.shape.kind)) or measured_as(workload.dtype) not in known["dtypes"]:
        return True
    packed = workload.packing < 1 and not is_quantised(workload.dtype)
    return packed or any(size > most for size, most in zip(_sizes(workload), known["largest"], strict=True))


def _sizes(workload: Workload) -> tuple[int, ...]:
    """The outputs, the steps for each, and the window."""
    shape, nest = workload.shape, workload.shape.nest
    return nest.batch * nest.m * nest.n, nest.k, shape.window_area
