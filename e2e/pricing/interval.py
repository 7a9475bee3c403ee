"""An estimate's 80% range, and what widens it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cdmpp.predictor.workload import Workload
from cdmpp.zoo.dtypes import is_quantised, measured_as

Factors = tuple[float, float]  # on the latency: the low end and the high one

_LEAST_FAR_SHARE = 0.05  # below this, far tasks are not worth naming
_FEWEST_ROWS = 20  # that make a kind of kernel known in a dtype


class Interval(NamedTuple):
    usual: Factors
    far: Factors  # of tasks far from the training data
    weak_evidence: str | None = None  # the device's, if `usual` is wider for it
    far_share: float = 0.0  # of the latency

    @property
    def factors(self) -> Factors:
        (low, high), (far_low, far_high) = self.usual, widest(self.usual, self.far)
        return low + self.far_share * (far_low - low), high + self.far_share * (far_high - high)

    @property
    def reasons(self) -> tuple[str, ...]:
        is_widened = self.far_share >= _LEAST_FAR_SHARE and self.factors != self.usual
        return tuple(filter(None, (self.weak_evidence, "far-tasks" if is_widened else None)))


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
