"""`cdmpp import`."""

from pathlib import Path

import click

from cdmpp.commands.common import format_option, progress_bars, store_option, warn
from cdmpp.errors import DataError
from cdmpp.render import Column, Report, show
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.catalogue import find_device

_COUNTS = ("added", "already_stored", "skipped")


@click.command("import", short_help="Add tables of kernel latencies to a store.")
@click.argument("paths", nargs=-1, required=True, metavar="PATH...", type=click.Path(path_type=Path))
@store_option
@click.option("--device", metavar="D", help="The device of rows that name none, or the spec of one that they name.")
@format_option
def import_(paths: tuple[Path, ...], store: Path, device: str | None, format_name: str) -> None:
    """Add CSV tables of measured kernels, or folders of them, to a store. Importing a row again adds nothing."""
    from cdmpp.profiler.kernel_tables import find_tables, import_table
    from cdmpp.profiler.sources import SOURCES
    from cdmpp.profiler.store import open_store

    spec, tables, results = find_device(device) if device else None, find_tables(paths), []
    with open_store(store, create=True) as opened, progress_bars() as progress:
        for done, table in enumerate(tables):
            progress("Importing", done, len(tables))
            results.append(import_table(table, opened, spec))
        progress("Importing", len(tables), len(tables))
        total = len(opened)

    skips = [
        f"{result.path}: skipped {count:,} of its rows, from line {result.first_line[reason]}: {reason}."
        for result in results
        for reason, count in result.skipped.items()
    ]
    if not any(result.valid for result in results):
        raise DataError(f"Nothing could be imported. {skips[0] if skips else 'The tables have no rows.'}")
    for message in skips:
        warn(message)
    records = [
        {"path": str(r.path), **dict(zip(_COUNTS, (r.added, r.valid - r.added, r.skipped.total()), strict=True))}
        for r in results
    ]
    detailed = [record | {"reasons": dict(r.skipped)} for record, r in zip(records, results, strict=True)]
    report = Report(
        data={"format_version": FORMAT_VERSION, "store": str(store), "records": total, "tables": detailed},
        records=records,
        title=f"Added {sum(result.added for result in results):,} measurements. {store} holds {total:,}.",
        columns=[
            Column("Table", wraps=True),
            *(Column(title, True) for title in ("Added", "Already stored", "Skipped")),
        ],
        rows=[[str(record["path"]), *(f"{record[key]:,}" for key in _COUNTS)] for record in records],
        notes=[
            f"The folder's name, '{source}', is no known source, so its times count as device time without launch cost."
            for source in sorted({result.source for result in results} - set(SOURCES))
        ],
    )
    show(report, format_name)
