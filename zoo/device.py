"""A device and its figures. Each is one field, from which a spec's keys, their limits and `cdmpp devices` follow."""

import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from cdmpp.zoo.dtypes import DTYPES

OTHER_VENDOR = "other"  # an accelerator that is no GPU of a vendor that the predictor knows
VENDORS = ("nvidia", "amd", OTHER_VENDOR)
CPU_VENDOR = "cpu"  # No spec file has it: `cpus.py` makes these devices.
FP16_FP32ACC = "fp16_fp32acc"  # among the peaks: that of fp16 products which accumulate in fp32
# Stored digests cover just these peaks, so the list never grows. Any other peak is an optional figure.
_IDENTIFYING_PEAKS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "fp32_matrix")

# Copies of pinned memory, as recalled from CUDA's bandwidthTest and trtexec. None was measured for this project.
_COPY_START_US = 5.0
_PCIE_X16_GBS = {3: 16, 4: 32, 5: 64}  # by generation
_LINK_EFFICIENCY = 0.78  # Those reach about 12.5, 25 and 50 GB/s.
_UNIFIED_COPY_SHARE = 0.4  # of the bandwidth, since a copy within one memory both reads and writes it
_UNIFIED_COPY_MOST_GBS = 36.0  # The copy engine of a Xavier or an Orin goes no faster.
_UNIFIED_TARGETS = ("sm_32", "sm_53", "sm_62", "sm_72", "sm_87", "sm_101", "sm_110", "sm_121")  # Jetsons and the GB10


def _label(default: Any = "", *, compare: bool = False) -> Any:
    return field(default=default, compare=compare, metadata={"role": "label"})


def _figure(default: Any = MISSING, *, may_be_zero: bool = False) -> Any:
    """Cards, stores and baselines know a device by a digest of these, so a new figure must be an `_optional` one."""
    return field(default=default, metadata={"role": "figure", "may_be_zero": may_be_zero})


def _optional(caption: str = "", unit: str = "", *, may_be_zero: bool = False) -> Any:
    """None where a spec does not say, and no part of a device's identity. A caption gives it a line in `devices`."""
    metadata = {"role": "optional", "may_be_zero": may_be_zero, "caption": caption, "unit": unit}
    return field(default=None, compare=False, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Device:
    """A GPU as its spec sheet describes it, or a nominal CPU. Two devices are equal if their names and figures are."""

    name: str = _label(compare=True)
    title: str = _label()
    architecture: str = _label()
    target: str = _label(compare=True)
    notes: str = _label()
    aliases: tuple[str, ...] = _label(())
    vendor: str = _figure()
    sm_count: int = _figure()
    boost_mhz: float = _figure()
    memory_gb: float = _figure()
    bandwidth_gbs: float = _figure()
    l2_mb: float = _figure()
    tdp_w: float = _figure()
    base_mhz: float = _figure()  # A spec that leaves it out gets the boost clock.
    shared_kb_per_sm: float = _figure(64.0)
    # Kernels queued back to back have a floor of 4 us on an A100 (AIChipBenchmark), of which the kernel itself
    # takes 2.5 us (AIConfigurator).
    launch_gap_us: float = _figure(1.5, may_be_zero=True)
    driver_memory_mib: float | None = _optional()  # the total that CUDA or ROCm shows
    host_link_gbs: float | None = _optional()  # nominal, in one direction
    unified_memory: bool | None = _optional()
    link_gbs: float | None = _optional("Links to its peers", "GB/s")  # all together, in one direction. None is PCIe.
    peer_link_gbs: float | None = _optional("Link to one peer", "GB/s")  # where no switch joins them
    host_us_per_operator: float | None = _optional("Host time for an operator", "us", may_be_zero=True)
    peak_tflops: Mapping[str, float] = field(hash=False)  # by `peak_names`
    engines: Mapping[str, int] = field(default_factory=dict, hash=False)  # none, or the number of each kind
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)
    folder: Path | None = field(default=None, compare=False)  # of a calibrated device, and no key of a spec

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

    def with_peak(self, dtype: str, tflops: float) -> "Device":
        return replace(self, peak_tflops={**self.peak_tflops, dtype: tflops})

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
            return min(_UNIFIED_COPY_SHARE * self.bandwidth_gbs, _UNIFIED_COPY_MOST_GBS)
        has_pcie_5 = re.fullmatch(r"sm_(9\d|\d{3})|gfx(9[45]\w|12\w\w)", self.target)
        generation = 5 if has_pcie_5 else 4 if self.is_modern else 3
        return _LINK_EFFICIENCY * (self.host_link_gbs or _PCIE_X16_GBS[generation])

    def transfer_us(self, byte_count: float) -> float:
        """One copy in one direction between the device and the host's pinned memory."""
        if self.is_cpu or not byte_count:
            return 0.0
        return _COPY_START_US + byte_count / (self.transfer_gbs * 1e3)

    def values(self, role: str) -> dict[str, Any]:
        """Of the fields that are a "label", an identifying "figure", or an "optional" one."""
        return {name: getattr(self, name) for name in fields_of(role)}

    def spec(self) -> dict[str, Any]:
        """Every figure that it states, as a valid spec."""
        stated = {name: value for name, value in self.values("optional").items() if value is not None}
        return self.figures() | {"peak_tflops": dict(self.peak_tflops)} | stated

    def figures(self) -> dict[str, Any]:
        """What identifies a part, with its target, as a valid spec."""
        peaks = {name: peak for name, peak in self.peak_tflops.items() if name in _IDENTIFYING_PEAKS}
        engines = {"engines": dict(self.engines)} if self.engines else {}
        return {**self.values("figure"), "peak_tflops": peaks, **engines}


def fields_of(*roles: str) -> dict[str, Field[Any]]:
    return {x.name: x for x in fields(Device) if x.metadata.get("role") in roles}


def peak_names() -> tuple[str, ...]:
    return *DTYPES, "fp32_matrix", FP16_FP32ACC
