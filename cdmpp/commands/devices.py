"""`cdmpp devices`."""

from typing import Any

import click

from cdmpp.commands.common import format_option
from cdmpp.render import Column, Report, Section, show
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.catalogue import DTYPES, catalogue
from cdmpp.zoo.finding import find_device

_LABELS = ("name", "title", "architecture", "target", "notes")


@click.command(short_help="List the devices, or describe one.")
@click.argument("name", required=False, metavar="[D]")
@click.option(
    "--runtime", type=str.lower, metavar="R", default="vendor", help="Whose evidence to show.  [default: vendor]"
)
@format_option
def devices(name: str | None, runtime: str, format_name: str) -> None:
    """List the catalogue, or describe the device D, with the evidence behind each entry."""
    from cdmpp.predictor.trained import shipped_predictor

    predictor = shipped_predictor()
    predictor.require(runtime)
    entries = [
        {
            **{label: getattr(device, label) for label in _LABELS},
            "aliases": list(device.aliases),
            **device.figures(),
            "evidence": predictor.evidence(device, runtime),
            "training_rows": predictor.measured(device, runtime),
            "sources": dict(device.sources),
        }
        for device in (catalogue() if name is None else [find_device(name)])
    ]
    page = _listing(entries) if name is None else _details(entries[0])
    data = {"format_version": FORMAT_VERSION, "runtime": runtime, "devices": entries}
    show(Report(data, [_record(entry) for entry in entries], **page), format_name)


def _record(entry: dict[str, Any]) -> dict[str, object]:
    flat = {key: value for key, value in entry.items() if not isinstance(value, dict)}
    peaks = {f"{dtype}_tflops": entry["peak_tflops"].get(dtype) for dtype in (*DTYPES, "fp32_matrix")}
    return flat | {"aliases": " ".join(entry["aliases"])} | peaks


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
        "notes": ["fp32 and fp16 are dense peaks in TFLOPS. `cdmpp devices NAME` gives every figure and its source."],
    }


def _details(entry: dict[str, Any]) -> dict[str, Any]:
    measured = "; ".join(f"{kind} in {', '.join(rows)}" for kind, rows in entry["training_rows"].items())
    facts = [
        ("Aliases", ", ".join(entry["aliases"])),
        ("Architecture", " ".join(filter(None, (entry["vendor"], entry["architecture"], entry["target"])))),
        ("SMs", f"{entry['sm_count']} at {entry['base_mhz']:g} to {entry['boost_mhz']:g} MHz"),
        ("Memory", f"{entry['memory_gb']:g} GiB at {entry['bandwidth_gbs']:g} GB/s"),
        ("On chip", f"{entry['l2_mb']:g} MiB of L2, {entry['shared_kb_per_sm']:g} KiB shared in each SM"),
        ("Power", f"{entry['tdp_w']:g} W"),
        ("Peak TFLOPS", ", ".join(f"{dtype} {peak:g}" for dtype, peak in entry["peak_tflops"].items())),
        ("Launch gap", f"{entry['launch_gap_us']:g} us"),
        ("Evidence", entry["evidence"]),
        ("Measured", measured),
        ("Notes", entry["notes"]),
    ]
    columns = [Column("Source", wraps=True), Column("Figures", wraps=True)]
    return {
        "title": f"{entry['title']} ({entry['name']})",
        "facts": [(name, value) for name, value in facts if value],
        "sections": [Section("", columns, list(entry["sources"].items()))],
    }
