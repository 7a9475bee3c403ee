"""How much of a device's memory a model can have: what the driver offers, less what is taken before it loads."""

from typing import NamedTuple

from cdmpp.zoo.catalogue import Device

_MIB = 2**20

# The share of the nameplate size that a driver offers, rounded down from the catalogue's parts.
_OFFERED = 0.975
_OFFERED_WITH_INLINE_ECC = 0.91  # GDDR up to GDDR6 keeps its check bits in a sixteenth of the memory. HBM does not.
_OFFERED_IF_UNIFIED = 0.93  # Firmware keeps the rest.
_LEAST_PLAUSIBLE = 0.8
_FREE_ECC_TARGETS = ("sm_60", "sm_70", "sm_80", "sm_90", "sm_100", "sm_103", "sm_120")  # chips with HBM or GDDR7


class _Reserve(NamedTuple):
    fixed_mib: int
    share: float
    most_share: float  # A small device runs leaner software.

    def out_of(self, offered: int) -> int:
        return int(min(self.fixed_mib * _MIB + self.share * offered, self.most_share * offered))


# PyTorch's CUDA context takes 0.47 GiB on an A100 (stas00/ml-engineering). The rest, for workspaces, is an allowance.
_CONTEXT_AND_WORKSPACE = _Reserve(768, 0.005, 0.2)
_SYSTEM = _Reserve(512, 0.05, 0.35)  # an allowance for Linux without a desktop


def usable_memory_bytes(device: Device) -> int:
    offered = offered_bytes(device)
    system = _SYSTEM.out_of(offered) if device.is_cpu or device.shares_host_memory else 0
    context = 0 if device.is_cpu else _CONTEXT_AND_WORKSPACE.out_of(offered)
    return offered - system - context


def offered_bytes(device: Device) -> int:
    """The total that the driver shows a program, or on a CPU the system."""
    return stated_bytes(device) or int(device.memory_bytes * _usual_share(device))


def stated_bytes(device: Device) -> int | None:
    """The spec's `driver_memory_mib`, unless it is of another size of memory, as in a spec adapted from another."""
    stated = int((device.driver_memory_mib or 0) * _MIB)
    return stated if _LEAST_PLAUSIBLE * device.memory_bytes <= stated <= device.memory_bytes else None


def _usual_share(device: Device) -> float:
    """An NVIDIA card with GDDR is taken to have ECC on, as servers do, unless its rates show a GeForce."""
    if device.is_cpu:
        return 1
    if device.shares_host_memory:
        return _OFFERED_IF_UNIFIED
    if device.vendor != "nvidia" or device.target in _FREE_ECC_TARGETS or device.sums_slower_in_fp32:
        return _OFFERED
    return _OFFERED_WITH_INLINE_ECC
