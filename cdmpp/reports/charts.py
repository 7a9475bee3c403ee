"""The geometry of a report's charts. Positions are percentages, from the left and from the top."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from cdmpp.estimating.model import Study
from cdmpp.output.quantities import format_number, natural
from cdmpp.output.repeats import repeated_kernels
from cdmpp.predictor.workload import MATRIX_KINDS
from cdmpp.result import Kernel
from cdmpp.zoo.catalogue import Device

Ticks = list[tuple[float, str]]

MOST_REPEATS_DRAWN = 8  # A kernel with more repeats is drawn once.


class TimelineBar(NamedTuple):
    left: float
    width: float
    kernel: Kernel | None  # None for a stretch of repeats of kernels that are already drawn
    kernels: int  # that the bar stands for


class TimelineChart(NamedTuple):
    caption: str
    lanes: dict[str, list[TimelineBar]]
    ticks: Ticks


class RooflineChart(NamedTuple):
    points: list[tuple[float, float, Kernel, int]]  # each with the number of kernels that it stands for
    roofs: list[tuple[str, float, float, float]]  # a label, the slope's height at the left, and the ridge
    x_ticks: Ticks
    y_ticks: Ticks
    left_out: int
    above: dict[str, str]  # why a kernel is above its roof, by its name


class LogAxis:
    """Whole decades around some values."""

    def __init__(self, values: Iterable[float]) -> None:
        powers = [math.log10(value) for value in values]
        self.low, self.high = math.floor(min(powers) - 0.05), math.ceil(max(powers) + 0.05)

    def __call__(self, value: float) -> float:
        return round(100 * (math.log10(value) - self.low) / (self.high - self.low), 3)

    @property
    def ticks(self) -> Ticks:
        return [(self(10.0**power), format_number(10.0**power, 1)) for power in range(self.low, self.high + 1)]


def _drawn(kernels: Sequence[Kernel]) -> dict[str, int]:
    """The names of the kernels to draw, each with the number that it stands for."""
    counts: dict[str, int] = {}
    for group in repeated_kernels(kernels):
        counts |= {group[0].name: len(group)} if len(group) > MOST_REPEATS_DRAWN else {x.name: 1 for x in group}
    return counts


def _lane(kernels: Sequence[Kernel], drawn: Mapping[str, int], start_us: float, length_us: float) -> list[TimelineBar]:
    def place(first: Kernel, last: Kernel) -> tuple[float, float]:
        width_us = last.start_us - first.start_us + last.latency_us
        return round(100 * (first.start_us - start_us) / length_us, 5), round(100 * width_us / length_us, 5)

    bars = []
    for is_drawn, members in groupby(kernels, lambda kernel: kernel.name in drawn):
        stretch = list(members)
        if is_drawn:
            bars += [TimelineBar(*place(x, x), x, drawn[x.name]) for x in stretch]
        else:
            bars.append(TimelineBar(*place(stretch[0], stretch[-1]), None, len(stretch)))
    return bars


def timelines(kernels: Sequence[Kernel], least_us: float = 0) -> list[TimelineChart]:
    """A decoder has one for each phase. `least_us` puts two models on one scale."""
    found, drawn = [], _drawn(kernels)
    for phase in dict.fromkeys(kernel.phase for kernel in kernels):
        own = [kernel for kernel in kernels if kernel.phase == phase]
        start = min(kernel.start_us for kernel in own)
        length = max(0 if phase else least_us, *(kernel.start_us + kernel.latency_us - start for kernel in own))
        units = sorted({x.unit for x in own}, key=natural)
        lanes = {unit: _lane([x for x in own if x.unit == unit], drawn, start, length) for unit in units}
        decade = 10.0 ** math.floor(math.log10(length / 8))
        step = next(x * decade for x in (1, 2, 5, 10) if x * decade >= length / 8)
        scale, unit = (1e3, "ms") if step >= 1e3 else (1, "us")
        ticks = [
            (100 * i * step / length, f"{i * step / scale:g} {unit}") for i in range(int(0.95 * length / step) + 1)
        ]
        found.append(
            TimelineChart(f"{phase}, run {own[0].runs} times" if own[0].runs > 1 else phase or "", lanes, ticks)
        )
    return found


def roofline(study: Study) -> RooflineChart:
    """TFLOPS against operations for each byte. A kernel that only moves data has no place in it."""
    device, kernels = study.device, [x for x in study.estimate.kernels if x.flops and x.bytes]
    dtypes = {x.dtype for x in kernels if x.kind in MATRIX_KINDS and x.dtype in device.dtypes}
    peaks = {device.peak_tflops["fp32"]: "fp32"} | {device.matrix_tflops(dtype): dtype for dtype in sorted(dtypes)}
    slope = device.bandwidth_gbs / 1e3
    drawn = _drawn(kernels)
    places = [(x.flops / x.bytes, x.flops / x.latency_us / 1e6, x) for x in kernels if x.name in drawn]
    across = LogAxis([*(x for x, _, _ in places), *(peak / slope for peak in peaks)])
    up = LogAxis([*(y for _, y, _ in places), *peaks, slope * 10.0**across.low])
    edge = 100 - up(slope * 10.0**across.low)
    return RooflineChart(
        [(across(x), 100 - up(y), kernel, drawn[kernel.name]) for x, y, kernel in places],
        [(f"{dtype} {peak:g} TFLOPS", edge, across(peak / slope), 100 - up(peak)) for peak, dtype in peaks.items()],
        across.ticks,
        [(100 - place, label) for place, label in up.ticks],
        len(study.estimate.kernels) - len(kernels),
        {x.name: why for _, _, x in places if (why := _why_above(x, study.device))},
    )


def _why_above(kernel: Kernel, device: Device) -> str | None:
    on_matrix_units = kernel.kind in MATRIX_KINDS and kernel.dtype in device.dtypes
    peak = device.matrix_tflops(kernel.dtype) if on_matrix_units else max(device.peak_tflops.values())
    if kernel.flops / kernel.latency_us / 1e6 > peak:
        return "a library can skip arithmetic that is counted here, as with Winograd's convolution or a causal mask"
    if kernel.bytes / kernel.latency_us / 1e3 > device.bandwidth_gbs:
        return "part of the data is still in the cache, which is quicker than the memory that the slope stands for"
    return None
