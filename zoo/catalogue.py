"""Device specs: the shipped catalogue and users' own TOML files, which share one format."""

import functools
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cdmpp.errors import DeviceError, suggestion
from cdmpp.zoo.text import decode

FORMAT_VERSION = 1
DTYPES = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8")
VENDORS = ("nvidia", "amd")
CPU_VENDOR = "cpu"  # No spec file has it: `cpus.py` makes these devices.
# Kernels queued back to back have a floor of 4 us on an A100 (AIChipBenchmark), of which the kernel itself
# takes 2.5 us (AIConfigurator).
LAUNCH_GAP_US = 1.5

_REQUIRED = ("sm_count", "boost_mhz", "memory_gb", "bandwidth_gbs", "l2_mb", "tdp_w")
_OPTIONAL = ("base_mhz", "shared_kb_per_sm", "launch_gap_us")
_LABELS = ("name", "title", "architecture", "target", "notes")
_KEYS = (*_REQUIRED, *_OPTIONAL, *_LABELS, "format_version", "vendor", "aliases", "peak_tflops", "sources")


@dataclass(frozen=True)
class Device:
    """A GPU as its spec sheet describes it, or a nominal CPU. Two devices are equal if their names and figures are."""

    name: str
    vendor: str
    sm_count: int
    boost_mhz: float
    base_mhz: float
    memory_gb: float
    bandwidth_gbs: float
    l2_mb: float
    shared_kb_per_sm: float
    tdp_w: float
    launch_gap_us: float
    peak_tflops: Mapping[str, float] = field(hash=False)
    title: str = field(compare=False)
    architecture: str = field(compare=False)
    target: str = field(compare=False)
    aliases: tuple[str, ...] = field(compare=False)
    sources: Mapping[str, str] = field(compare=False)
    notes: str = field(compare=False)
    folder: Path | None = field(default=None, compare=False)  # of a calibrated device

    @property
    def is_cpu(self) -> bool:
        return self.vendor == CPU_VENDOR

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(dtype for dtype in DTYPES if dtype in self.peak_tflops)

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * 2**30)

    def matrix_tflops(self, dtype: str) -> float:
        """The dense peak of matrix products. AMD's matrix cores run fp32 faster than its vector units."""
        if dtype == "fp32":
            return self.peak_tflops.get("fp32_matrix", self.peak_tflops["fp32"])
        return self.peak_tflops[dtype]

    def figures(self) -> dict[str, Any]:
        """All that an estimate depends on, as a valid spec."""
        numbers = {key: getattr(self, key) for key in _REQUIRED + _OPTIONAL}
        return {"vendor": self.vendor, **numbers, "peak_tflops": dict(self.peak_tflops)}


@functools.cache
def catalogue() -> tuple[Device, ...]:
    paths = (Path(__file__).parent / "devices").glob("*.toml")
    return tuple(read_spec_file(path) for path in sorted(paths, key=lambda path: path.stem))


@functools.cache
def by_name() -> dict[str, Device]:
    return {name: device for device in catalogue() for name in (device.name, *device.aliases)}


def read_spec_file(path: Path) -> Device:
    try:
        return parse_device(tomllib.loads(decode(path.read_bytes())), path.stem)
    except OSError as error:
        raise DeviceError(f"Cannot read the device spec {path}: {error.strerror}.") from None
    except tomllib.TOMLDecodeError as error:
        raise DeviceError(f"The device spec {path} is not valid TOML: {error}.") from None
    except DeviceError as error:
        raise DeviceError(f"Device spec {path}: {error}") from None


def parse_device(spec: Mapping[str, Any], default_name: str, vendors: tuple[str, ...] = VENDORS) -> Device:
    version = _number("format_version", spec.get("format_version", FORMAT_VERSION))
    if version != FORMAT_VERSION:
        raise DeviceError(f"format_version is {version:g}, and this cdmpp reads {FORMAT_VERSION}. Upgrade cdmpp.")
    _check_keys(spec, _KEYS, (*_REQUIRED, "vendor", "peak_tflops"), "")
    peaks = _typed(spec, "peak_tflops", dict)
    _check_keys(peaks, (*DTYPES, "fp32_matrix"), ("fp32",), "peak_tflops.")
    vendor = _typed(spec, "vendor", str).strip().lower()
    if vendor not in vendors:
        raise DeviceError(f"vendor is '{vendor}', but the predictor knows only {' and '.join(VENDORS)} GPUs.")
    defaults = {"base_mhz": spec["boost_mhz"], "shared_kb_per_sm": 64, "launch_gap_us": LAUNCH_GAP_US}
    numbers = {key: _number(key, {**defaults, **spec}[key]) for key in _REQUIRED + _OPTIONAL}
    sm_count = numbers.pop("sm_count")
    if not sm_count.is_integer():
        raise DeviceError(f"sm_count must be a whole number, not {sm_count}.")
    labels = {key: _typed(spec, key, str) for key in _LABELS}
    labels["name"] = labels["name"] or default_name
    labels["title"] = labels["title"] or labels["name"]
    return Device(
        vendor=vendor,
        sm_count=int(sm_count),
        peak_tflops={key: _number(f"peak_tflops.{key}", value) for key, value in peaks.items()},
        aliases=tuple(map(str, _typed(spec, "aliases", list))),
        sources={source: str(figures) for source, figures in _typed(spec, "sources", dict).items()},
        **{**numbers, **labels},
    )


def _check_keys(table: Mapping[str, Any], known: tuple[str, ...], required: tuple[str, ...], prefix: str) -> None:
    for key in table:
        if key not in known:
            hint = " Move it above the first [table]." if key in _KEYS else suggestion(key.lower(), known)
            raise DeviceError(f"unknown key '{prefix}{key}'.{hint}")
    if missing := [prefix + key for key in required if key not in table]:
        raise DeviceError(f"it lacks {', '.join(missing)}.")


def _typed(spec: Mapping[str, Any], key: str, kind: type) -> Any:
    value = spec.get(key, kind())
    if not isinstance(value, kind):
        wanted = {"str": "text in quotes", "list": "a list", "dict": "a table"}[kind.__name__]
        raise DeviceError(f"{key} must be {wanted}, not {value!r}.")
    return value


def _number(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise DeviceError(f"{key} must be a number without quotes or a unit, not {value!r}.")
    if value < 0 or (value == 0 and key != "launch_gap_us"):
        raise DeviceError(f"{key} must be above zero, not {value}.")
    return float(value)
