"""When each kernel of a model runs, and what they come to together."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from cdmpp.e2e.ir.graph import Operator
from cdmpp.e2e.ir.records import record
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.in_model import Kernel
from cdmpp.e2e.pricing.interval import Interval, sumprod
from cdmpp.e2e.pricing.price import Price
from cdmpp.e2e.replay.layers import layer_of
from cdmpp.zoo.networks.repeats import Repeats


@record
class TimedKernel:
    task: Task
    price: Price  # in the model
    alone: Kernel
    start_us: float
    duration_us: float  # longer than the price where it shares the device
    unit: str
    critical: bool
    position: int  # in the graph's own order, which neither names nor times change
    phase: str | None = None  # the name of its part of the plan, or of a training step
    runs: int = 1  # of its phase
    layers: int = 1  # how many layers of the model it stands for
    offsets_us: tuple[float, ...] = (0.0,)  # from `start_us` to its start in each of those layers


@dataclass(frozen=True)
class Timeline:
    kernels: tuple[TimedKernel, ...]  # in the order that they start, with those of a repeated layer once
    latency_us: float
    critical_path_us: float
    interval: Interval
    macs: int
    peak_memory_bytes: int
    dtype: str  # of most of the work
    fallback_share: float
    unmeasured_share: float  # of the latency, in kinds of kernel and dtypes that were never timed on this device
    widened: str | None  # the model's own 8-bit type, if the device runs those kernels in a wider one
    host_wait_us: float  # in which the device stands idle, because the host has not issued the next kernel
    lower_fp16_peak: bool  # fp16 products accumulate in fp32, and the device is slower at that


def written_out(kernels: Sequence[TimedKernel], repeats: Repeats) -> Iterator[tuple[TimedKernel, str, str]]:
    """Each kernel once for each layer that it stands for, with its written layer and that layer."""
    for _, group in groupby(kernels, key=lambda kernel: kernel.phase):
        phase = list(group)
        layers = [layer_of(kernel.task, repeats) for kernel in phase]
        yield from ((phase[index], layers[index], copy) for index, copy in repeats.order(layers))


def by_operator(kernels: Iterable[TimedKernel]) -> Iterator[TimedKernel]:
    """One for each of PyTorch's calls, with the time and the work of the further kernels that run within it."""
    calls: dict[tuple[Operator, str | None], list[TimedKernel]] = defaultdict(list)
    for kernel in kernels:
        operator = kernel.task.operator
        calls[operator.within or operator, kernel.phase].append(kernel)
    for own in calls.values():
        main = next((kernel for kernel in own if not kernel.task.operator.within), own[0])
        prices = [kernel.price for kernel in own]
        price = replace(
            main.price,
            latency_us=sum(x.latency_us for x in prices),
            programs=main.price.programs and tuple(program for x in prices for program in x.programs),
            flops=sum(x.flops for x in prices),
            bytes=sum(x.bytes for x in prices),
            bound="host" if any(x.bound == "host" for x in prices) else main.price.bound,
        )
        first = own[0]
        yield replace(
            main, price=price, start_us=first.start_us, offsets_us=first.offsets_us, duration_us=price.latency_us
        )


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
    first, weights = phases[0][1], [part.latency_us * runs / latency for _, part, runs in phases]
    shares = zip(*(part.interval.shares for _, part, _ in phases), strict=True)
    return replace(
        first,
        kernels=tuple(kernels),
        latency_us=latency,
        interval=first.interval._replace(shares=tuple(sumprod(weights, own) for own in shares)),
        critical_path_us=sum(part.critical_path_us * runs for _, part, runs in phases),
        macs=sum(part.macs * runs for _, part, runs in phases),
        peak_memory_bytes=max(part.peak_memory_bytes for _, part, _ in phases),
        host_wait_us=sum(part.host_wait_us * runs for _, part, runs in phases),
        fallback_share=fallback / latency,
        unmeasured_share=unmeasured / latency,
    )
