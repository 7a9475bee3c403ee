"""Find the device that a user names."""

import os
import re
from pathlib import Path

from cdmpp.errors import DeviceError, suggestion
from cdmpp.zoo.calibrated import DEVICE_FILE, NAME, calibrated_folders, devices_folder, read_calibrated
from cdmpp.zoo.catalogue import Device, by_name, read_spec_file, shipped_device
from cdmpp.zoo.cpus import THIS_CPU, this_cpu


def slug_of(name: str) -> str:
    return re.sub(r"[\s_]+", "-", name.strip().lower())


def find_device(name: str | os.PathLike[str]) -> Device:
    """Resolve a name or an alias in any letter case, or the path of a spec file or of a calibrated device's folder.

    A calibrated name comes first, so that it keeps its meaning when the catalogue grows.
    """
    text = os.fspath(name)
    slug, path = slug_of(text), Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib's raises on an unknown user)
    # Unlike pathlib's, these tests do not raise on overlong names.
    is_file, is_folder = os.path.isfile, os.path.isdir
    if NAME.fullmatch(slug) and is_file(devices_folder() / slug / DEVICE_FILE):
        return read_calibrated(devices_folder() / slug).device
    if device := shipped_device(slug):
        return device
    if slug == THIS_CPU:
        return this_cpu()
    if is_file(path / DEVICE_FILE) or (path.name == DEVICE_FILE and is_file(path)):
        return read_calibrated(path if is_folder(path) else path.parent).device
    if slug.endswith(".toml") or is_file(path):
        return read_spec_file(path)
    if text and is_folder(path):
        raise DeviceError(f"The folder {text} is no calibrated device: it has no {DEVICE_FILE}.")
    known = [*by_name(), THIS_CPU, *(folder.name for folder in calibrated_folders())]
    raise DeviceError(f"Unknown device '{text}'.{suggestion(slug, known)} `cdmpp devices` lists them all.")
