"""Which device a tuning log was measured on. A log holds only a compiler target, which many parts share."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from cdmpp.errors import SkipError
from cdmpp.profiler.importing.gpu_names import describes, words_of
from cdmpp.zoo.catalogue import Device, catalogue
from cdmpp.zoo.cpus import nominal_cpu
from cdmpp.zoo.device import CPU_VENDOR

_VENDORS = {"cuda": "nvidia", "rocm": "amd", "llvm": CPU_VENDOR}
# Beside a part's name, these tell which of its variants is meant.
_VARIANT = r"(?:\d+gb|sxm\d?|pcie|nvl|dgxs|hbm\de?|ti|laptop|mobile(?!-net)|max-?q|workstation|ada|blackwell|mig)"


class Target(NamedTuple):
    kind: str  # empty if the record names none
    architecture: str
    cores: int
    vector_bytes: int

    def fits(self, device: Device) -> bool:
        if self.kind and _VENDORS.get(self.kind) != device.vendor:
            return False
        if device.vendor == CPU_VENDOR:
            return self.cores > 0 and device == nominal_cpu(self.cores, self.vector_bytes)
        return not (self.architecture and device.target) or _plain(self.architecture) == _plain(device.target)

    def __str__(self) -> str:
        return f"{self.kind} {self.architecture}".strip()


class _Mention(NamedTuple):
    text: str
    device: Device
    exact: bool  # Otherwise it names a variant of the device that the catalogue lacks, or could be several.


class LogDevice:
    """The device of one file: the one given, or else the first that its path and a record's target agree on."""

    def __init__(self, given: Device | None, names: Sequence[str]) -> None:
        self.device = given
        self._named = [mentions for name in reversed(names) if (mentions := _mentions_in(name))]
        self._fitting: set[Target] = set()

    def of(self, target: Target) -> Device:
        self.device = self.device or self._choose(target)
        if target not in self._fitting and not target.fits(self.device):
            raise SkipError(f"the target {target} contradicts the device {self.device.name}")
        self._fitting.add(target)
        return self.device

    def _choose(self, target: Target) -> Device:
        if target.kind == "llvm":
            if not (0 < target.cores < 2**16 and 0 < target.vector_bytes < 2**16):
                raise SkipError("an llvm target without its number of cores or vector width")
            return nominal_cpu(target.cores, target.vector_bytes)
        if target.kind and target.kind not in _VENDORS:
            raise SkipError(f"the target {target.kind} is not one of {', '.join(_VENDORS)}")
        for mentions in self._named:
            fitting = [mention for mention in mentions if target.fits(mention.device)]
            if near := next((mention for mention in fitting if not mention.exact), None):
                raise SkipError(f"the path names {near.text}, which is only near {near.device.name} (pass --device)")
            match list(dict.fromkeys(mention.device for mention in fitting)):
                case [device]:
                    return device
                case [first, second, *_]:
                    raise SkipError(f"the path names both {first.name} and {second.name} (pass --device)")
        if self._named:
            named = self._named[0][0].device
            raise SkipError(f"the path names {named.name}, but the target is {target} (pass --device)")
        raise SkipError("the path names no device (pass --device)")


def _plain(architecture: str) -> str:
    """The architecture without the feature suffixes of `sm_90a` and `gfx90a:xnack-`."""
    return re.sub(r"^(sm_\d+)[a-z]$|:.*", r"\1", architecture.lower())


@functools.lru_cache(1024)
def _mentions_in(name: str) -> list[_Mention]:
    """The devices that a name holds as whole words. The longest wins, so `a100-pcie-40gb` is not also `a100`."""
    devices = {alias: device for device in catalogue() for alias in (device.name, *device.aliases)}
    aliases = "|".join(map(re.escape, sorted(devices, key=len, reverse=True)))
    words = re.sub(r"[\W_]+", "-", name.lower())
    words = re.sub(r"\b(\d+)-?g(?:i?b)?\b", r"\1gb", words)
    found = re.finditer(rf"\b(?:{_VARIANT}-)*({aliases})(?:-{_VARIANT})*\b", words)
    return [_mention(match[0], devices[match[1]]) for match in found]


def _mention(text: str, aliased: Device) -> _Mention:
    """`a100-80gb-pcie` starts with an alias of the SXM part, and is the PCIe card."""
    described = [device for device in catalogue() if describes(words_of(text), device)]
    if aliased not in described and len(described) == 1:
        return _Mention(text, described[0], exact=True)
    return _Mention(text, aliased, exact=aliased in described)
