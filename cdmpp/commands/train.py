"""`cdmpp train`."""

from importlib.util import find_spec
from pathlib import Path

import click

from cdmpp.commands.common import format_option, progress_bars, store_option
from cdmpp.errors import Error
from cdmpp.predictor.settings import Settings
from cdmpp.render import Column, Report, show
from cdmpp.result import FORMAT_VERSION


@click.command(short_help="Train a predictor on a store.", context_settings={"show_default": True})
@store_option
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True, help="The predictor's folder.")
@click.option("--seed", type=click.IntRange(0, 2**31), default=Settings.seed)
@click.option("--rows", type=click.IntRange(1), default=Settings.rows, help="The most measurements to use.")
@click.option("--epochs", type=click.IntRange(1), default=Settings.epochs)
@click.option("--members", type=click.IntRange(1), default=Settings.members, help="Networks to average.")
@format_option
def train(store: Path, out: Path, format_name: str, seed: int, rows: int, epochs: int, members: int) -> None:
    """Train a predictor on a store's measurements. After an interruption, the same command goes on where it was."""
    if not (find_spec("torch") and find_spec("onnxscript")):
        raise Error('Training needs PyTorch and onnxscript. In a clone of cdmpp, run: pip install ".[train]"')
    from cdmpp.profiler.training import train_predictor

    with progress_bars() as progress:
        card = train_predictor(store, out, Settings(seed=seed, rows=rows, epochs=epochs, members=members), progress)
    records = [{"split": split, **scores} for split, scores in card["errors"].items()]
    report = Report(
        data={"format_version": FORMAT_VERSION, "predictor": str(out), "errors": card["errors"]},
        records=records,
        title=f"Trained a predictor in {out}",
        columns=[Column("Kernels"), *(Column(title, True) for title in ("Records", "MAPE", "Median error"))],
        rows=[[r["split"], f"{r['records']:,}", f"{r['mape']:.1%}", f"{r['median_ape']:.1%}"] for r in records],
        notes=[f"Use it with: cdmpp estimate MODEL --device D --predictor {out}"],
    )
    show(report, format_name)
