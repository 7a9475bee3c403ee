"""`cdmpp import`."""

import functools
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from cdmpp.commands.common import format_option, growing_store_option, progress_bars, warn
from cdmpp.errors import DataError, counted
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.importing.inputs import ImportedFile

_COUNTS = {"added": "Added", "already_stored": "Already stored", "skipped": "Skipped"}
_MOST_REASONS = 20
_TABLES = ("table", "models", "export")


@click.command("import", short_help="Add measured latencies and tuning logs to a store.")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(path_type=Path))
@growing_store_option
@click.option(
    "--device", metavar="D", help="The device of logs and of rows that name none, or the spec of one that rows name."
)
@format_option
def import_(paths: tuple[Path, ...], store: Path, device: str | None, format_name: str) -> None:
    """Add CSV tables of kernel or whole-model times, exports, Ansor logs and MetaSchedule databases to a store.

    A path is a file, a folder, or a tar or zip archive. Importing a measurement again adds nothing.
    """
    from cdmpp.profiler.importing.inputs import find_inputs, import_inputs
    from cdmpp.profiler.store import open_store

    spec, inputs = find_device(device) if device else None, find_inputs(paths)
    with open_store(store, create=True) as opened, progress_bars() as progress:
        summary = import_inputs(inputs, opened, spec, functools.partial(progress, "Importing"))
        total = len(opened)

    damage = [f"{path} could not be read in full: {reason}." for path, reason in summary.damage.items()]
    skips = _skips(summary.files)
    if not any(file.tally.valid for file in summary.files):
        why = " ".join([*damage[:1], *skips[:1]]) or "The inputs have no rows or records."
        raise DataError(f"Nothing could be imported. {why}")
    for message in [*(f"{message} What could be read is kept." for message in damage), *skips]:
        warn(message)
    entries = _entries(summary.files)
    has_logs = any(file.format not in _TABLES for file in summary.files)
    labels = {"path": "Input", "device": "Device"} if has_logs else {"path": "Table"}
    columns = [Column(title, wraps=key == "path") for key, title in labels.items()]
    columns += [Column(title, True) for title in _COUNTS.values()]
    rows = [[*(entry[key] or "" for key in labels), *(f"{entry[key]:,}" for key in _COUNTS)] for entry in entries]
    report = Report(
        data={
            "format_version": FORMAT_VERSION,
            "store": str(store),
            "records": total,
            "tables": entries,
            "damaged": [{"path": str(path), "reason": reason} for path, reason in summary.damage.items()],
        },
        records=[{key: entry[key] for key in ("path", *_COUNTS, "device")} for entry in entries],
        title=f"Added {sum(entry['added'] for entry in entries):,} measurements. {store} holds {total:,}.",
        sections=[Section("", columns, rows)],
        notes=_notes(summary.files),
    )
    show(report, format_name)


def _entries(files: list["ImportedFile"]) -> list[dict[str, Any]]:
    """An entry of the report for each table, database, archive or folder of logs, and for each device in it."""
    groups: dict[tuple[Path, str, str | None], list[ImportedFile]] = {}
    devices = {(_place(file), file.format): file.tally.device for file in files if file.tally.device}
    for file in files:
        # A log whose runs all failed has no device, and needs no row of its own.
        key = _place(file), file.format
        groups.setdefault((*key, file.tally.device or devices.get(key)), []).append(file)
    entries = []
    for (place, form, device), group in groups.items():
        added, valid = sum(file.tally.added for file in group), sum(file.tally.valid for file in group)
        reasons = sum((file.tally.skipped for file in group), Counter[str]())
        entries.append(
            {
                "path": str(group[0].path if len(group) == 1 else place),
                **dict(zip(_COUNTS, (added, valid - added, reasons.total()), strict=True)),
                "reasons": dict(reasons),
                "format": form,
                "device": device,
                "files": len(group),
            }
        )
    return entries


def _place(file: "ImportedFile") -> Path:
    return file.path.parent if file.format == "ansor" and not file.archived else file.path


def _skips(files: list["ImportedFile"]) -> list[str]:
    """Warnings about what was skipped. Logs come by the hundred and fail alike, so their reasons are summed."""
    messages: list[str] = []
    logs: dict[str, list[ImportedFile]] = {}
    unlisted = 0
    for file in files:
        for index, (reason, count) in enumerate(file.tally.skipped.items()):
            if file.format not in _TABLES:
                logs.setdefault(reason, []).append(file)
            elif index < _MOST_REASONS:
                line = file.tally.first_line[reason]
                messages.append(f"{file.name}: skipped {count:,} of its rows, from line {line}: {reason}.")
            else:
                unlisted += count
    counts = Counter({reason: sum(file.tally.skipped[reason] for file in group) for reason, group in logs.items()})
    # What the user can mend comes first.
    reasons = sorted(counts, key=lambda reason: ("--device" not in reason, -counts[reason]))
    for reason in reasons[:_MOST_REASONS]:
        first, *others = logs[reason]
        where = f"{first.name}, from line {first.tally.first_line[reason]}"
        more = f", and {counted(len(others), 'more file')}" if others else ""
        messages.append(f"Skipped {counted(counts[reason], 'record')}: {reason}. In {where}{more}.")
    if rest := unlisted + sum(counts[reason] for reason in reasons[_MOST_REASONS:]):
        messages.append(f"Skipped {rest:,} more for other reasons, which --format json lists.")
    return messages


def _notes(files: list["ImportedFile"]) -> list[str]:
    from cdmpp.profiler.sources import SOURCES

    unknown = {file.tally.source for file in files if file.format == "table" and file.tally.valid} - set(SOURCES)
    return [
        *(
            f"The folder's name, '{source}', is no known source, so its times count as device time without launch cost."
            for source in sorted(unknown)
        ),
        *(
            f"{device} is nominal: the log gives its cores and vector bits, and its other figures are assumed."
            for device in sorted({file.tally.device or "" for file in files})
            if device.startswith("cpu-")
        ),
    ]
