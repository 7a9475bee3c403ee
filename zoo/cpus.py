"""CPUs as devices. No spec sheet is asked for: the cores and the vector width are found, and the rest is nominal."""

import functools
import math
import os
import platform
from dataclasses import replace
from pathlib import Path

from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.device import CPU_VENDOR
from cdmpp.zoo.spec import parse_device

THIS_CPU = "cpu"  # the name of the device that stands for this machine's

_GHZ, _FMA_UNITS = 3, 2


@functools.cache
def nominal_cpu(cores: int, vector_bytes: int) -> Device:
    """All but the cores and the vector width is assumed. Stores hold these figures, so they must not change."""
    spec = {
        "vendor": CPU_VENDOR,
        "target": "llvm",
        "sm_count": cores,
        "boost_mhz": _GHZ * 1000,
        "memory_gb": 32,
        "bandwidth_gbs": 50,
        "l2_mb": 2 * cores,  # the last level, as on a GPU
        "shared_kb_per_sm": 32,  # the first level
        "tdp_w": 125,
        "launch_gap_us": 0,
        "peak_tflops": {"fp32": cores * _FMA_UNITS * 2 * (vector_bytes / 4) * _GHZ / 1000},
    }
    return parse_device(spec, f"cpu-{cores}x{8 * vector_bytes}", (CPU_VENDOR,))


def lanes_of(device: Device) -> int:
    """The fp32 values in a vector."""
    return max(1, round(device.peak_tflops["fp32"] * 1e6 / (device.sm_count * device.boost_mhz * _FMA_UNITS * 2)))


def this_cpu(cores: int | None = None) -> Device:
    info = cpu_info()
    device = nominal_cpu(cores or len(usable_cores()), vector_bytes_of(info))
    return replace(device, name=THIS_CPU, title=cpu_name(info), memory_gb=memory_gb() or device.memory_gb)


def cpu_info() -> dict[str, str]:
    first = _read("/proc/cpuinfo").partition("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}


def cpu_name(info: dict[str, str]) -> str:
    return info.get("model name") or platform.processor() or platform.machine()


def vector_bytes_of(info: dict[str, str]) -> int:
    flags = info.get("flags", "").split()
    return 64 if "avx512f" in flags else 32 if "avx2" in flags else 16


def memory_gb() -> float:
    """0 where the system does not tell."""
    try:
        return round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, 1)
    except (AttributeError, ValueError, OSError):
        return 0


def usable_cores() -> list[int]:
    """One hardware thread of each core that `taskset` allows, and no more than a container's quota can feed."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    first: dict[str, int] = {}
    for cpu in allowed:
        first.setdefault(_read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu)
    quota, _, period = _read("/sys/fs/cgroup/cpu.max").partition(" ")
    return list(first.values())[: max(1, math.floor(int(quota) / int(period))) if quota.isdecimal() else None]


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
