"""`cdmpp export`."""

import codecs
import sys
from pathlib import Path

import click

from cdmpp.commands import kinds
from cdmpp.commands.common import store_option
from cdmpp.commands.outputs import Output
from cdmpp.errors import DataError
from cdmpp.files.csv_writer import write_csv
from cdmpp.files.text import plain
from cdmpp.files.writing import replacing


@click.command(short_help="Write a store as CSV.")
@store_option
@click.option("--out", type=Output(kinds.EXPORT), help="The file to write.  [default: stdout]")
def export(store: Path, out: Path | None) -> None:
    """Write every record of a store as one CSV table, which `cdmpp import` reads back.

    An --out that ends in .xz is compressed.
    """
    from cdmpp.profiler.importing.store_csv import export_rows, write_compressed
    from cdmpp.profiler.store import open_store

    with open_store(store) as live, live.snapshot() as opened:
        if not (count := len(opened)):
            raise DataError(f"The store {store} is empty.")
        if out is None:
            write_csv(export_rows(opened), sys.stdout)
            return
        with replacing(out) as file:
            if out.suffix.lower() == ".xz":
                write_compressed(opened, file)
            else:
                write_csv(export_rows(opened), codecs.getwriter("utf-8")(file))  # type: ignore[arg-type]
    click.echo(plain(f"Wrote {count:,} records to {out}."), err=True)
