"""`cdmpp devices`."""

from collections.abc import Iterator
from typing import Any

import click

from cdmpp.commands.common import format_option, warn
from cdmpp.commands.completion import complete_device
from cdmpp.errors import DeviceError
from cdmpp.output.quantities import format_bytes
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.calibrated import calibrated_folders, read_calibrated
from cdmpp.zoo.catalogue import Device, catalogue
from cdmpp.zoo.device import CPU_VENDOR, fields_of, peak_names
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.usable_memory import usable_memory_bytes


@click.command(short_help="List the devices, or describe one.")
@click.argument("name", required=False, metavar="[D]", shell_complete=complete_device)
@click.option("--runtime", type=str.lower, metavar="R", help="Whose evidence to show.  [default: each device's own]")
@format_option
def devices(name: str | None, runtime: str | None, format_name: str) -> None:
    """List the catalogue and your calibrated devices, or describe the device D, with the evidence behind each."""
    entries, refusals = [], []
    for device in _every_device() if name is None else [find_device(name)]:
        try:
            entries.append(_entry(device, runtime))
        except DeviceError as error:  # In a list, a device with no basis for the runtime is left out.
            refusals.append(error)
    if not entries:
        raise refusals[0]
    page = _listing(entries) if name is None else _details(entries[0])
    data = {"format_version": FORMAT_VERSION, "runtime": entries[0]["runtime"], "devices": entries}
    show(Report(data, [_record(entry) for entry in entries], **page), format_name)


def _every_device() -> Iterator[Device]:
    yield from catalogue()
    for folder in calibrated_folders():
        try:
            yield read_calibrated(folder).device
        except DeviceError as error:
            warn(str(error))


def _entry(device: Device, runtime: str | None) -> dict[str, Any]:
    from cdmpp.e2e.estimator import choose_estimator

    estimator = choose_estimator(device, runtime)
    calibrations = read_calibrated(device.folder).runtimes if device.folder else {}
    return {
        **device.values("label"),
        "aliases": list(device.aliases),
        **device.spec(),
        **device.values("optional"),
        "unified_memory": device.shares_host_memory,
        "usable_memory_bytes": usable_memory_bytes(device),
        "transfer_gbs": None if device.is_cpu else round(device.transfer_gbs, 2),
        "evidence": estimator.evidence(device),
        "training_rows": estimator.measured(device),
        "sources": dict(device.sources),
        "runtime": estimator.runtime.name,
        "folder": device.folder and str(device.folder),
        "calibrations": {
            name: {"setup": x.setup, "base": x.about.get("base"), "error": x.error, "at": x.about.get("calibrated_at")}
            for name, x in calibrations.items()
        },
    }


def _record(entry: dict[str, Any]) -> dict[str, object]:
    last = (*fields_of("optional"), "usable_memory_bytes", "transfer_gbs")
    flat = {key: value for key, value in entry.items() if not isinstance(value, dict) and key not in last}
    peaks = {f"{dtype}_tflops": entry["peak_tflops"].get(dtype) for dtype in peak_names()}
    return flat | {"aliases": " ".join(entry["aliases"])} | peaks | {key: entry[key] for key in last}


def _listing(entries: list[dict[str, Any]]) -> dict[str, Any]:
    numbers = [Column(title, numeric=True) for title in ("GB", "GB/s", "fp32", "fp16")]
    rows = [
        [
            entry["name"],
            ", ".join(entry["aliases"]),
            *(f"{entry[key]:.0f}" for key in ("memory_gb", "bandwidth_gbs")),
            *(f"{peak:g}" if (peak := entry["peak_tflops"].get(dtype)) else "" for dtype in ("fp32", "fp16")),
            entry["evidence"],
        ]
        for entry in entries
    ]
    return {
        "title": f"{len(entries)} devices",
        "sections": [Section("", [Column("Name"), Column("Aliases", wraps=True), *numbers, Column("Evidence")], rows)],
        "notes": [
            "fp32 and fp16 are dense peaks in TFLOPS. `cdmpp devices NAME` gives every figure and its source.",
            "`cpu` is this machine's. The figures of a CPU are nominal.",
        ],
    }


def _details(entry: dict[str, Any]) -> dict[str, Any]:
    measured = "; ".join(f"{kind} in {', '.join(rows)}" for kind, rows in entry["training_rows"].items())
    usable = format_bytes(entry["usable_memory_bytes"])
    if entry["driver_memory_mib"]:
        usable += f" (the driver offers {entry['driver_memory_mib']:,.0f} MiB)"
    figures = [
        ("Aliases", ", ".join(entry["aliases"])),
        ("Architecture", " ".join(filter(None, (entry["vendor"], entry["architecture"], entry["target"])))),
        ("SMs", f"{entry['sm_count']} at {entry['base_mhz']:g} to {entry['boost_mhz']:g} MHz"),
        ("Memory", f"{entry['memory_gb']:g} GiB at {entry['bandwidth_gbs']:g} GB/s"),
        ("Usable", usable),
        ("Host copies", _link(entry)),
        ("On chip", f"{entry['l2_mb']:g} MiB of L2, {entry['shared_kb_per_sm']:g} KiB shared in each SM"),
        ("Power", f"{entry['tdp_w']:g} W"),
        ("Peak TFLOPS", ", ".join(f"{dtype} {peak:g}" for dtype, peak in entry["peak_tflops"].items())),
        ("Launch gap", f"{entry['launch_gap_us']:g} us"),
        ("Engines", ", ".join(f"{count} {kind}" for kind, count in entry.get("engines", {}).items())),
    ]
    for name, field in fields_of("optional").items():
        if field.metadata["caption"] and entry[name] is not None:
            figures.append((field.metadata["caption"], f"{entry[name]} {field.metadata['unit']}".strip()))
    if entry["vendor"] == CPU_VENDOR:  # The other figures are nominal.
        figures = [("Cores", str(entry["sm_count"])), ("Memory", f"{entry['memory_gb']:g} GiB"), ("Usable", usable)]
    facts = [
        *figures,
        ("Evidence", entry["evidence"]),
        ("Measured", measured),
        *((f"Under {runtime}", _calibration(calibration)) for runtime, calibration in entry["calibrations"].items()),
        ("Folder", entry["folder"]),
        ("Notes", entry["notes"]),
    ]
    columns = [Column("Source", wraps=True), Column("Figures", wraps=True)]
    return {
        "title": f"{entry['title']} ({entry['name']})",
        "facts": [(name, value) for name, value in facts if value],
        "sections": [Section("", columns, list(entry["sources"].items()))],
    }


def _link(entry: dict[str, Any]) -> str:
    if entry["transfer_gbs"] is None:
        return ""
    rate, nominal = f"{entry['transfer_gbs']:.1f} GB/s", entry["host_link_gbs"]
    if entry["unified_memory"]:
        return f"{rate}, within the memory that it shares with the host"
    return f"{rate} of the link's {nominal:g} GB/s" if nominal else f"{rate}, assuming PCIe x16 of its generation"


def _calibration(calibration: dict[str, Any]) -> str:
    setup, error = calibration["setup"], f"{calibration['error'].get('mape', 0):.1%} MAPE"
    if not setup:
        return f"{calibration['base']} corrected by whole-model times on {calibration['at']}; {error} left out"
    how = f"provider {setup.get('provider')}, threads {setup.get('threads')}"
    return f"calibrated on {calibration['at']} ({how}); {error} on held-back tasks"
