"""Calibrated devices: each is a folder with all that an estimate on it needs. docs/formats.md has the format."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import platformdirs

from cdmpp.errors import DeviceError, Error
from cdmpp.files.documents import Document, DocumentError
from cdmpp.files.text import decode
from cdmpp.zoo.catalogue import Device, completed
from cdmpp.zoo.device import CPU_VENDOR, VENDORS
from cdmpp.zoo.spec import parse_device

FORMAT_VERSION = 1
DEVICE_FILE = "device.json"
NAME = re.compile(r"[a-z0-9]([a-z0-9.-]{0,62}[a-z0-9])?")


@dataclass(frozen=True)
class Calibration:
    """Of one device under one runtime."""

    predictor: str | None  # the subfolder of its own. None: a shipped one serves.
    block: int
    correction: Mapping[str, float]
    interval: tuple[float, float]
    error: Mapping[str, float]  # on held-back tasks, or on whole models left out in turn
    setup: Mapping[str, Any] | None  # this and the host are None if nothing ran here
    host: Mapping[str, Any] | None
    about: Mapping[str, Any]  # how it was made. No latency depends on it.


@dataclass(frozen=True)
class Calibrated:
    folder: Path
    device: Device
    runtimes: Mapping[str, Calibration]


def devices_folder() -> Path:
    home = os.environ.get("CDMPP_HOME")
    return (Path(home).expanduser() if home else platformdirs.user_data_path("cdmpp")) / "devices"


def calibrated_folders() -> Iterator[Path]:
    return (path.parent for path in sorted(devices_folder().glob(f"*/{DEVICE_FILE}")))


def read_calibrated(folder: Path) -> Calibrated:
    path = folder / DEVICE_FILE
    try:
        document = Document(f"The calibrated device {path}", decode(path.read_bytes()))
        data = document.json()
        if data["format_version"] > FORMAT_VERSION:
            raise DeviceError(f"it has format {data['format_version']}; this cdmpp reads {FORMAT_VERSION}. Upgrade it.")
        device = completed(parse_device(data["spec"], folder.name, (*VENDORS, CPU_VENDOR)))
        runtimes = {str(name): _calibration(entry) for name, entry in data["runtimes"].items()}
        if not runtimes:
            raise DeviceError("it names no runtime.")
    except OSError as error:
        raise DeviceError(f"Cannot read the calibrated device {path}: {error.strerror}.") from None
    except DocumentError as error:
        raise DeviceError(document.explain(error)) from None
    except Error as error:
        raise DeviceError(f"{document.label}: {error}") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DeviceError(f"{path} is damaged, or is not a calibrated device.") from None
    return Calibrated(folder, replace(device, folder=folder), runtimes)


def _calibration(entry: Mapping[str, Any]) -> Calibration:
    low, high = map(float, entry["interval"])
    correction, error = ({name: float(value) for name, value in entry[key].items()} for key in ("correction", "error"))
    if entry["predictor"] is not None and not NAME.fullmatch(entry["predictor"]):
        raise ValueError(entry["predictor"])
    setup, host = (entry[key] and dict(entry[key]) for key in ("setup", "host"))
    return Calibration(
        entry["predictor"], int(entry["block"]), correction, (low, high), error, setup, host, dict(entry["about"])
    )


def calibrated_text(device: Device, runtimes: Mapping[str, Calibration]) -> str:
    labels = {key: getattr(device, key) for key in ("name", "title", "architecture", "target")}
    entries = {name: vars(runtimes[name]) for name in sorted(runtimes)}
    data = {"format_version": FORMAT_VERSION, "spec": labels | device.spec(), "runtimes": entries}
    return json.dumps(data, indent=1) + "\n"
