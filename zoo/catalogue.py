"""The shipped devices, each a spec in devices/, and users' own spec files."""

import functools
from dataclasses import replace
from pathlib import Path

from cdmpp.errors import DeviceError
from cdmpp.files.text import decode
from cdmpp.zoo.device import Device as Device
from cdmpp.zoo.spec import parse_spec_file

# What is ranked unless devices are named: parts that are sold or rented today, one for each chip and power class.
CURRENT = (
    *("b300", "b200-sxm", "h200-sxm", "h100-sxm", "a100-sxm4-80gb", "a30", "rtx-pro-6000-server", "l40s", "a10"),
    *("l4", "t4", "rtx-5090", "rtx-4090", "mi355x", "mi300x", "mi210", "jetson-agx-orin", "jetson-orin-nano"),
)


@functools.cache
def catalogue() -> tuple[Device, ...]:
    return tuple(map(_shipped, _shipped_texts()))


@functools.cache
def by_name() -> dict[str, Device]:
    return {name: device for device in catalogue() for name in (device.name, *device.aliases)}


@functools.lru_cache(256)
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
    unstated = {key: value for key, value in part.values("optional").items() if getattr(device, key) is None}
    return replace(device, peak_tflops={**part.peak_tflops, **device.peak_tflops}, **unstated)


@functools.cache
def _shipped_texts() -> dict[Path, str]:
    paths = (Path(__file__).parent / "devices").glob("*.toml")
    return {path: path.read_text("utf-8") for path in sorted(paths, key=lambda path: path.stem)}


@functools.cache
def _shipped(path: Path) -> Device:
    return parse_spec_file(path, _shipped_texts()[path])


def read_spec_file(path: Path) -> Device:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise DeviceError(f"Cannot read the device spec {path}: {error.strerror}.") from None
    return completed(parse_spec_file(path, decode(data)))
