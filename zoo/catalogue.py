"""Device specs: the shipped catalogue and users' own TOML files, which share one format."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from cdmpp.errors import DeviceError
from cdmpp.files.documents import Document, DocumentError, Place, decimal, folded
from cdmpp.files.text import decode
from cdmpp.zoo.dtypes import DTYPES

FORMAT_VERSION = 1
OTHER_VENDOR = "other"  # an accelerator that is no GPU of a vendor that the predictor knows
VENDORS = ("nvidia", "amd", OTHER_VENDOR)
ENGINES = ("matrix", "vector")
CPU_VENDOR = "cpu"  # No spec file has it: `cpus.py` makes these devices.
# Kernels queued back to back have a floor of 4 us on an A100 (AIChipBenchmark), of which the kernel itself
# takes 2.5 us (AIConfigurator).
LAUNCH_GAP_US = 1.5
FP16_FP32ACC = "fp16_fp32acc"  # among the peaks: that of fp16 products which accumulate in fp32
PEAKS = (*DTYPES, "fp32_matrix", FP16_FP32ACC)
# Copies of pinned memory, as recalled from CUDA's bandwidthTest and trtexec. None was measured for this project.
COPY_START_US = 5.0
LINK_EFFICIENCY = 0.78  # PCIe 3.0, 4.0 and 5.0 x16 reach about 12.5, 25 and 50 GB/s of their 16, 32 and 64.
UNIFIED_COPY_SHARE = 0.4  # of the bandwidth, since a copy within one memory both reads and writes it
UNIFIED_COPY_MOST_GBS = 36.0  # The copy engine of a Xavier or an Orin goes no faster.
# What is ranked unless devices are named: parts that are sold or rented today, one for each chip and power class.
CURRENT = (
    *("b200-sxm", "h200-sxm", "h100-sxm", "a100-sxm4-80gb", "a30", "rtx-pro-6000-server", "l40s", "a10", "l4", "t4"),
    *("rtx-5090", "rtx-4090", "mi300x", "mi210", "jetson-agx-orin", "jetson-orin-nano"),
)

_REQUIRED = ("sm_count", "boost_mhz", "memory_gb", "bandwidth_gbs", "l2_mb", "tdp_w")
_OPTIONAL = ("base_mhz", "shared_kb_per_sm", "launch_gap_us")
_LABELS = ("name", "title", "architecture", "target", "notes")
_DETAILS = ("driver_memory_mib", "host_link_gbs", "unified_memory")
_TABLES = ("peak_tflops", "engines", "sources")
_KEYS = (*_REQUIRED, *_OPTIONAL, *_DETAILS, *_LABELS, *_TABLES, "format_version", "vendor", "aliases")
_UNIFIED_TARGETS = ("sm_32", "sm_53", "sm_62", "sm_72", "sm_87", "sm_101", "sm_110", "sm_121")  # Jetsons and the GB10
_MOST_ENGINES, _LARGEST = 1024, 1e8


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
    target: str
    aliases: tuple[str, ...] = field(compare=False)
    sources: Mapping[str, str] = field(compare=False)
    notes: str = field(compare=False)
    folder: Path | None = field(default=None, compare=False)  # of a calibrated device
    engines: Mapping[str, int] = field(default_factory=dict, hash=False)  # none, or the number of each of ENGINES
    # These are None where the spec does not say. They move no kernel's time, and do not tell one part from another.
    driver_memory_mib: float | None = field(default=None, compare=False)  # the total that CUDA or ROCm shows
    host_link_gbs: float | None = field(default=None, compare=False)  # nominal, in one direction
    unified_memory: bool | None = field(default=None, compare=False)

    @property
    def is_cpu(self) -> bool:
        return self.vendor == CPU_VENDOR

    @property
    def is_modern(self) -> bool:
        """Of Ampere, CDNA or later: its matrix units take every dtype. A spec may show that in either of two ways."""
        late_target = re.fullmatch(r"sm_([89]\d|\d{3})|gfx(908|90a|9[45]\w|1[1-9]\w\w)", self.target)
        return bool(late_target or self.peak_tflops.keys() & {"tf32", "bf16", "fp8"})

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

    @property
    def fp16_fp32acc_tflops(self) -> float | None:
        """The fp16 peak with fp32 accumulation, which GeForce cards run at half the rate. None without fp16.

        Where the spec does not say, bf16 and tf32 show it, since they always accumulate in fp32.
        """
        peaks = self.peak_tflops
        if "fp16" not in peaks:
            return None
        if FP16_FP32ACC in peaks:
            return min(peaks[FP16_FP32ACC], peaks["fp16"])
        if self.vendor == "amd":  # An MI100's bf16 is slower for a reason of its own.
            return peaks["fp16"]
        if "bf16" in peaks:
            return min(peaks["bf16"], peaks["fp16"])
        # At the full rate fp16 is twice tf32, and on a GeForce four times.
        halved = self.vendor == "nvidia" and peaks["fp16"] > 3 * peaks.get("tf32", math.inf)
        return peaks["fp16"] / 2 if halved else peaks["fp16"]

    @property
    def sums_slower_in_fp32(self) -> bool:
        return self.fp16_fp32acc_tflops != self.peak_tflops.get("fp16")

    @property
    def shares_host_memory(self) -> bool:
        """Whether it is a GPU without memory of its own, such as a Jetson."""
        return self.target in _UNIFIED_TARGETS if self.unified_memory is None else self.unified_memory

    @property
    def transfer_gbs(self) -> float:
        """The rate that a large copy reaches. A spec without a link gets PCIe x16 of its generation."""
        if self.shares_host_memory:
            return min(UNIFIED_COPY_SHARE * self.bandwidth_gbs, UNIFIED_COPY_MOST_GBS)
        has_pcie_5 = re.fullmatch(r"sm_(9\d|\d{3})|gfx(9[45]\w|12\w\w)", self.target)
        return LINK_EFFICIENCY * (self.host_link_gbs or (64 if has_pcie_5 else 32 if self.is_modern else 16))

    def transfer_us(self, byte_count: float) -> float:
        """One copy in one direction between the device and the host's pinned memory."""
        if self.is_cpu or not byte_count:
            return 0.0
        return COPY_START_US + byte_count / (self.transfer_gbs * 1e3)

    def spec(self) -> dict[str, Any]:
        """Every figure that it states, as a valid spec."""
        details = {key: getattr(self, key) for key in _DETAILS if getattr(self, key) is not None}
        return self.figures() | {"peak_tflops": dict(self.peak_tflops)} | details

    def figures(self) -> dict[str, Any]:
        """What identifies a part, with its target, as a valid spec. Stores and predictors hold it: add no key."""
        peaks = {name: peak for name, peak in self.peak_tflops.items() if name != FP16_FP32ACC}
        numbers = {key: getattr(self, key) for key in _REQUIRED + _OPTIONAL}
        engines = {"engines": dict(self.engines)} if self.engines else {}
        return {"vendor": self.vendor, **numbers, "peak_tflops": peaks, **engines}


@functools.cache
def catalogue() -> tuple[Device, ...]:
    return tuple(map(_shipped, _shipped_texts()))


@functools.cache
def by_name() -> dict[str, Device]:
    return {name: device for device in catalogue() for name in (device.name, *device.aliases)}


def shipped_device(name: str) -> Device | None:
    """As `by_name` has it, but only the specs that mention the name are parsed."""
    mentions = (_shipped(path) for path, text in _shipped_texts().items() if f'"{name}"' in text)
    return next((device for device in mentions if name in (device.name, *device.aliases)), None)


def completed(device: Device) -> Device:
    """If it has the figures of a catalogue part, under any name, that part supplies what it does not state."""
    same_chip = (_shipped(path) for path, text in _shipped_texts().items() if f'"{device.target}"' in text)
    part = next((part for part in same_chip if part.figures() == device.figures()), None)
    if part is None:
        return device
    details = {key: getattr(part, key) for key in _DETAILS if getattr(device, key) is None}
    return replace(device, peak_tflops={**part.peak_tflops, **device.peak_tflops}, **details)


@functools.cache
def _shipped_texts() -> dict[Path, str]:
    paths = (Path(__file__).parent / "devices").glob("*.toml")
    return {path: path.read_text("utf-8") for path in sorted(paths, key=lambda path: path.stem)}


@functools.cache
def _shipped(path: Path) -> Device:
    return _parse(path, _shipped_texts()[path])


def read_spec_file(path: Path) -> Device:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DeviceError(f"Cannot read the device spec {path}: {error.strerror}.") from None
    return completed(_parse(path, decode(data)))


def _parse(path: Path, text: str) -> Device:
    document = Document(f"Device spec {path}", text)
    try:
        return _plausible(parse_device(document.toml(), path.stem))
    except DocumentError as error:
        raise DeviceError(document.explain(error)) from None


def _plausible(device: Device) -> Device:
    """Who writes decimal commas writes a thousand as 1.000, and a data sheet may give its clocks in GHz."""
    for key in ("boost_mhz", "base_mhz", "bandwidth_gbs"):
        value = getattr(device, key)
        if value < 10 and (key != "bandwidth_gbs" or round(value, 2) != value == round(value, 3)):
            raise DocumentError(f"{key} is only {value:g}. Is {1000 * value:g} meant?", (key,))
    return device


def parse_device(table: Mapping[str, Any], default_name: str, vendors: tuple[str, ...] = VENDORS) -> Device:
    version = _number(("format_version",), folded(table, ()).get("format_version", FORMAT_VERSION))
    if version != FORMAT_VERSION:
        advice = f"this cdmpp reads {FORMAT_VERSION}. Upgrade cdmpp."
        raise DocumentError(f"format_version is {version:g}, and {advice}", ("format_version",))
    _refuse_misplaced(spec := folded(table, (), _KEYS))
    _require(spec, (), (*_REQUIRED, "vendor", "peak_tflops"))
    peaks = _figures(spec, "peak_tflops", PEAKS, ("fp32",))
    engines = _figures(spec, "engines", ENGINES, ENGINES) if "engines" in spec else {}
    vendor = _typed(spec, "vendor", str).strip().lower()
    if vendor not in vendors:
        known = f"only nvidia and amd GPUs. For any other accelerator, say {OTHER_VENDOR}."
        raise DocumentError(f"vendor is '{vendor}', but the predictor knows {known}", ("vendor",))
    defaults = {"base_mhz": spec["boost_mhz"], "shared_kb_per_sm": 64, "launch_gap_us": LAUNCH_GAP_US}
    numbers = {key: _number((key,), {**defaults, **spec}[key]) for key in _REQUIRED + _OPTIONAL}
    sm_count = _whole(("sm_count",), numbers.pop("sm_count"))
    labels = {key: _typed(spec, key, str) for key in _LABELS}
    labels["name"] = labels["name"].strip() or default_name
    labels["target"] = _target(labels["target"])
    labels["title"] = labels["title"] or labels["name"]
    return Device(
        vendor=vendor,
        sm_count=sm_count,
        peak_tflops=peaks,
        engines={kind: _whole(("engines", kind), engines[kind], _MOST_ENGINES) for kind in sorted(engines)},
        aliases=tuple(map(str, _typed(spec, "aliases", list))),
        sources={source: str(figures) for source, figures in _typed(spec, "sources", dict).items()},
        **{**numbers, **labels, **_details(spec)},
    )


def _details(spec: Mapping[str, Any]) -> dict[str, Any]:
    numbers = {key: _number((key,), spec[key]) for key in ("driver_memory_mib", "host_link_gbs") if key in spec}
    return numbers | {"unified_memory": _typed(spec, "unified_memory", bool) if "unified_memory" in spec else None}


def _target(text: str) -> str:
    """NVIDIA's are also written sm86, SM 8.6, 8.6 and sm_90a."""
    text = text.strip().lower()
    match = re.fullmatch(r"(?:sm|compute)?[ _-]?(\d\d?)[.,]?(\d)[af]?", text)
    return f"sm_{match[1]}{match[2]}" if match else text


def _refuse_misplaced(spec: Mapping[str, Any]) -> None:
    for name in ("peak_tflops", "engines"):
        for key in folded(spec.get(name, {}), (name,)).keys() & _KEYS:
            raise DocumentError(f"unknown key '{name}.{key}'. Move it above the first [table].", (name, key))


def _figures(spec: Mapping[str, Any], name: str, known: tuple[str, ...], required: tuple[str, ...]) -> dict[str, float]:
    _require(table := folded(spec[name], (name,), known), (name,), required)
    return {key: _number((name, key), value) for key, value in table.items()}


def _require(table: Mapping[str, Any], place: tuple[str, ...], keys: tuple[str, ...]) -> None:
    if missing := [".".join([*place, key]) for key in keys if key not in table]:
        raise DocumentError(f"it lacks {', '.join(missing)}.", place)


def _typed(spec: Mapping[str, Any], key: str, kind: type) -> Any:
    value = spec.get(key, kind())
    if not isinstance(value, kind):
        wanted = {"str": "text in quotes", "list": "a list", "dict": "a table", "bool": "true or false"}[kind.__name__]
        raise DocumentError(f"{key} must be {wanted}, not {value!r}.", (key,))
    return value


def _number(place: Place, value: object) -> float:
    key = ".".join(map(str, place))
    if isinstance(value, str):
        try:
            value = decimal(value)
        except ValueError as error:
            raise DocumentError(f"{key} must be a number without a unit: {error}.", place) from None
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < math.inf:
        raise DocumentError(f"{key} must be a number, not {value!r}.", place)
    if value < 0 or (value == 0 and key != "launch_gap_us"):
        raise DocumentError(f"{key} must be above zero, not {value}.", place)
    if value and not 1 / _LARGEST <= value <= _LARGEST:
        raise DocumentError(f"{key} is beyond any device.", place)
    return float(value)


def _whole(place: Place, value: float, most: float = math.inf) -> int:
    if not value.is_integer() or value > most:
        limit = f" up to {most}" * (value > most)
        raise DocumentError(f"{'.'.join(map(str, place))} must be a whole number{limit}, not {value:g}.", place)
    return int(value)
