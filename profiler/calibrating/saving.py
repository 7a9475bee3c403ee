"""Write a calibrated device. One rename makes the change, so that a run that stops leaves the earlier one whole."""

import hashlib
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from cdmpp.e2e.runtimes import runtime_names
from cdmpp.errors import DeviceError
from cdmpp.files.writing import replacing, write_text
from cdmpp.zoo.calibrated import DEVICE_FILE, NAME, Calibration, calibrated_text, devices_folder, read_calibrated
from cdmpp.zoo.catalogue import Device, by_name
from cdmpp.zoo.cpus import THIS_CPU
from cdmpp.zoo.lookup import slug_of

_OWN_FOLDER = re.compile(rf"({'|'.join(runtime_names())})-[0-9a-f]{{10}}")


def place_of(name: str, out: Path | None) -> tuple[str, Path]:
    """The device's name, and its folder, which is checked now so that no measuring is in vain."""
    slug = slug_of(name)
    if not NAME.fullmatch(slug) or slug.endswith(".toml"):
        raise DeviceError(f"'{name}' cannot name a device. Use up to 64 letters, digits, dots and hyphens.")
    folder = out or devices_folder() / slug
    if (slug in by_name() or slug == THIS_CPU) and not (devices_folder() / slug / DEVICE_FILE).is_file():
        raise DeviceError(f"'{name}' is a built-in device. Choose a name of your own, such as my-{slug}.")
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise DeviceError(f"Cannot write the device to {folder}: {existing} is not a folder that can be written.")
    return slug, folder


def kept_calibrations(folder: Path, device: Device, runtime: str) -> dict[str, Calibration]:
    """The folder's calibrations under other runtimes. They stay, and so have to be of the same device."""
    if not (folder / DEVICE_FILE).exists():
        return {}
    earlier = read_calibrated(folder)
    others = {name: calibration for name, calibration in earlier.runtimes.items() if name != runtime}
    if others and _hardware(earlier.device) != _hardware(device):
        raise DeviceError(
            f"{folder} holds a calibration under {' and '.join(others)} of other hardware or other --threads."
            " Choose another name, or delete that folder."
        )
    return others


def save(
    folder: Path, device: Device, runtime: str, calibration: Calibration, files: Mapping[str, bytes]
) -> Calibration:
    """`files` are those of its predictor, if it has its own."""
    runtimes = kept_calibrations(folder, device, runtime)
    if runtimes:  # They may have been calibrated in further dtypes.
        device = replace(device, peak_tflops={**read_calibrated(folder).device.peak_tflops, **device.peak_tflops})
    content = hashlib.sha256(b"".join(files.values())).hexdigest()
    runtimes[runtime] = replace(calibration, predictor=f"{runtime}-{content[:10]}" if files else None)
    for name, data in files.items():
        with replacing(folder / str(runtimes[runtime].predictor) / name) as file:
            file.write(data)
    write_text(folder / DEVICE_FILE, calibrated_text(device, runtimes))
    for path in folder.iterdir():
        if _OWN_FOLDER.fullmatch(path.name) and all(path.name != kept.predictor for kept in runtimes.values()):
            shutil.rmtree(path, ignore_errors=True)
    return runtimes[runtime]


def files_in(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir()) if path.is_file()}


def _hardware(device: Device) -> object:
    comparable = {"peak_tflops": device.peak_tflops["fp32"], "memory_gb": round(device.memory_gb)}
    return device.figures() | comparable, device.title
