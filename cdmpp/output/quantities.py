"""Numbers as people read them."""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

_LEAST_MS, _MOST_MS = 0.1, 500  # Times outside these print in another unit.
_MOST_KERNEL_MS = 10


def format_number(value: float, digits: int = 3) -> str:
    """At least so many significant digits, and never an exponent."""
    decimals = max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else 0
    return f"{value:,.{decimals}f}"


class TimeUnit(NamedTuple):
    name: str
    ms: float  # in one of it

    def number(self, time_ms: float) -> str:
        return format_number(time_ms / self.ms)

    def text(self, time_ms: float) -> str:
        return f"{self.number(time_ms)} {self.name}"

    def span(self, interval_ms: Iterable[float]) -> str:
        return "-".join(format_number(end / self.ms, 2) for end in interval_ms)


def time_unit(*times_ms: float) -> TimeUnit:
    """One that suits the shortest of these times."""
    shortest = min(times_ms, default=1)
    if shortest < _LEAST_MS:
        return TimeUnit("us", 1e-3)
    return TimeUnit("ms", 1) if shortest < _MOST_MS else TimeUnit("s", 1e3)


def format_time(time_ms: float) -> str:
    return time_unit(time_ms).text(time_ms)


def kernel_unit(*times_us: float) -> TimeUnit:
    """For a list of kernels, whose shortest are always microseconds. So it suits the longest."""
    longest_ms = max(map(abs, times_us), default=0) / 1e3
    return TimeUnit("us", 1e-3) if longest_ms < _MOST_KERNEL_MS else time_unit(longest_ms / 10)


def format_runs(latency_us: float, runs: int, unit: TimeUnit) -> str:
    time = unit.number(latency_us / 1e3)
    return f"{time} x {runs}" if runs > 1 else time


def format_change(fraction: float) -> str:
    return f"{fraction:+.{1 if abs(fraction) >= 0.001 else 3}%}" if fraction else "0%"


def interval_columns(name: str, interval: tuple[float, float] | None) -> dict[str, float | None]:
    """A field such as ttft_interval_ms in a CSV, where each end has a column."""
    stem, (low, high) = name.removesuffix("_ms"), interval or (None, None)
    return {f"{stem}_low_ms": low, f"{stem}_high_ms": high}


def natural(text: str) -> str:
    """A key that sorts "batch 8" before "batch 16"."""
    return re.sub("[0-9]+", lambda number: number[0].zfill(12), text)


def format_duration(seconds: float) -> str:
    value, unit = (
        (seconds, "s") if seconds < 120 else (seconds / 60, "min") if seconds < 7200 else (seconds / 3600, "h")
    )
    return f"{value:.0f} {unit}"


def format_bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 4)
    return f"{format_number(count / 1024**power)} {'KMGT'[power - 1]}iB" if power else f"{count} B"


def format_count(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 5)
    return f"{format_number(count / 1000**power)} {'kMGTP'[power - 1]}" if power else str(count)
