"""When each kernel of a model runs, and what they come to together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.in_model import Kernel
from cdmpp.e2e.pricing.interval import Interval
from cdmpp.e2e.pricing.price import Price


@dataclass(frozen=True)
class TimedKernel:
    task: Task
    price: Price  # in the model
    alone: Kernel
    start_us: float
    duration_us: float  # longer than the price where it shares the device
    unit: str
    critical: bool
    position: int  # in the graph's own order, which neither names nor times change
    phase: str | None = None  # the name of its part of the plan
    runs: int = 1


@dataclass(frozen=True)
class Timeline:
    kernels: tuple[TimedKernel, ...]  # in the order that they start
    latency_us: float
    critical_path_us: float
    interval: Interval
    macs: int
    peak_memory_bytes: int
    dtype: str  # of most of the work
    fallback_share: float
    unmeasured_share: float  # of the latency, in kinds of kernel and dtypes that were never timed on this device
    widened: str | None  # the model's own 8-bit type, if the device runs those kernels in a wider one
    lower_fp16_peak: bool  # fp16 products accumulate in fp32, and the device is slower at that

    @property
    def interval_us(self) -> tuple[float, float]:
        low, high = self.interval.factors
        return self.latency_us * low, self.latency_us * high


def in_turn(phases: Sequence[tuple[str | None, Timeline, int]]) -> Timeline:
    """Each phase runs a number of times. Its kernels are listed once, where they first start."""
    if [(name, runs) for name, _, runs in phases] == [(None, 1)]:
        return phases[0][1]
    kernels, latency, fallback, unmeasured = [], 0.0, 0.0, 0.0
    for phase, part, runs in phases:
        kernels += [replace(x, start_us=latency + x.start_us, phase=phase, runs=runs) for x in part.kernels if runs]
        latency += part.latency_us * runs
        fallback += part.latency_us * runs * part.fallback_share
        unmeasured += part.latency_us * runs * part.unmeasured_share
    first = phases[0][1]
    return replace(
        first,
        kernels=tuple(kernels),
        latency_us=latency,
        critical_path_us=sum(part.critical_path_us * runs for _, part, runs in phases),
        macs=sum(part.macs * runs for _, part, runs in phases),
        peak_memory_bytes=max(part.peak_memory_bytes for _, part, _ in phases),
        fallback_share=fallback / latency,
        unmeasured_share=unmeasured / latency,
    )
