"""Which calibration a machine and a way of running belong to."""

import contextlib

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.host import Host, Setup, has_figures_of
from cdmpp.zoo.calibrated import Calibration, calibrated_folders, read_calibrated
from cdmpp.zoo.catalogue import Device


def calibration_of(device: Device | None, runtime: str | None) -> Calibration | None:
    """The device's measured calibration under the runtime, or its first if no runtime is given."""
    found = read_calibrated(device.folder).runtimes if device and device.folder else {}
    return next((x for name, x in found.items() if x.setup and runtime in (None, name)), None)


def ran_on(calibration: Calibration, host: Host, setup: Setup) -> bool:
    """The hardware and the threads count, and not the version of the runtime."""
    theirs, how = calibration.host or {}, calibration.setup or {}
    same_host = all(theirs.get(key) == getattr(host, key) for key in ("cpu_id", "vector_bytes", "gpu"))
    if same_host and host.gpu:
        figures = {key: theirs[key] for key in ("gpu_sms", "gpu_bytes") if key in theirs}
        same_host = host._replace(**figures).gpu_part == host.gpu_part
    return same_host and all(how.get(key) == getattr(setup, key) for key in ("runtime", "provider", "threads"))


def calibrated_for(host: Host, setup: Setup) -> Device | None:
    """The named device that was last calibrated on this host with this setup."""
    found = []
    for folder in calibrated_folders():
        with contextlib.suppress(DeviceError):
            calibrated = read_calibrated(folder)
            if (calibration := calibrated.runtimes.get(setup.runtime)) and ran_on(calibration, host, setup):
                found.append((str(calibration.about.get("calibrated_at")), calibrated.device))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def is_this_machine(device: Device | None, found: Device | None, host: Host, setup: Setup) -> bool:
    """Whether an estimate for `device` can be held against a run here. `found` is what the host was taken for."""
    if calibration := calibration_of(device, setup.runtime):
        return ran_on(calibration, host, setup)
    if device and device.is_cpu:
        return not device.folder and setup.provider == "cpu"
    return device == found if found else bool(device and host.gpu and has_figures_of(host, device))
