"""`cdmpp train`."""

from collections import Counter
from pathlib import Path
from typing import Any

import click

from cdmpp.commands import kinds
from cdmpp.commands.common import format_option, progress_bars, store_option, warn
from cdmpp.commands.outputs import Output
from cdmpp.commands.training_flags import has_only_model_times, require_extra, training_options
from cdmpp.errors import DataError, Error
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.settings import Settings
from cdmpp.result import FORMAT_VERSION

_GRADIENTS = "gradients"  # in the place of a runtime, in the report
_COLUMNS = (
    Column("Runtime"),
    Column("Scored on"),
    *(Column(title, True) for title in ("Records", "MAPE", "Median error")),
)


@click.command(short_help="Train a predictor on a store.", context_settings={"show_default": True})
@store_option
@click.option("--out", type=Output(kinds.PREDICTOR, updates="keep"), required=True, help="The predictor's folder.")
@click.option(
    "--keep-tvm",
    "keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="With --runtime vendor: take the transformer and the tvm head from this predictor.",
)
@click.option(
    "--gradients",
    "gradients_only",
    is_flag=True,
    help="Fit only the gradients of convolutions. The rest stays as it is in --out, or else is the shipped predictor.",
)
@training_options
@format_option
def train(
    store: Path,
    out: Path,
    keep: Path | None,
    gradients_only: bool,
    runtime: str | None,
    format_name: str,
    **settings: Any,
) -> None:
    """Train a predictor on a store's measurements. After an interruption, the same command goes on where it was.

    Kernels train the network, backward convolutions fit a factor on its times, and whole-model times fit each
    runtime's constants. They teach the network too, if that helps on times that it did not see. Without kernels,
    the network is the shipped one.
    """
    from cdmpp.predictor.trained import CARD_FILE, Predictor, shipped_predictor
    from cdmpp.profiler.training.card import learning_text
    from cdmpp.profiler.training.gradient_run import train_gradients
    from cdmpp.profiler.whole_models.refit import refit

    recipe = Settings(**settings)
    if gradients_only:
        if keep or runtime not in (None, GPU_LIBRARY):
            flag = "--keep-tvm" if keep else f"--runtime {runtime}"
            raise Error(f"--gradients fits only the backward convolutions of GPU libraries. Leave {flag} out.")
        network, skipped = Predictor(out) if (out / CARD_FILE).exists() else shipped_predictor(), Counter[str]()
        entry = train_gradients(store, network, out, recipe, skipped, required=True)
        show(_report(out, {_GRADIENTS: entry["errors"]}, skipped), format_name)
        return

    card: dict[str, Any] = {"runtimes": {}, "dropped": {}}
    skipped = Counter[str]()
    with progress_bars() as progress:
        if not has_only_model_times(store, runtime):
            require_extra("train", "Training")
            from cdmpp.profiler.training.run import train_predictor
            from cdmpp.profiler.whole_models.learning import ModelLearning

            card = train_predictor(
                store, out, recipe, progress, runtime, keep, ModelLearning(store, runtime, progress, skipped)
            )
        skipped += Counter(card["dropped"])
        if GPU_LIBRARY in card["runtimes"]:
            fits = card.get("whole_models", {})
        else:
            fits = refit(
                store, Predictor(out) if card["runtimes"] else shipped_predictor(), out, runtime, progress, skipped
            )
    if not card["runtimes"] and not fits:
        raise DataError(f"{store} has no whole-model time that can be fitted: {skipped.most_common(1)[0][0]}.")
    errors = {name: dict(entry["errors"]) for name, entry in card["runtimes"].items()}
    for name, entry in fits.items():
        errors.setdefault(name, {}).update({f"whole models, {by} left out": x for by, x in entry["errors"].items()})
    if GPU_LIBRARY in card["runtimes"] and (
        entry := train_gradients(store, Predictor(out), out, recipe, skipped, required=False)
    ):
        errors[_GRADIENTS] = entry["errors"]
    show(_report(out, errors, skipped, learning_text(card)), format_name)
    for name in (name for name, entry in card["runtimes"].items() if entry["split"] == "record"):
        warn(f"The {name} records have too few workloads to hold some out. Errors on new workloads will be larger.")


def _report(out: Path, errors: dict[str, dict[str, Any]], skipped: Counter[str], *notes: str) -> Report:
    records = [{"runtime": name, "split": split, **scores} for name in errors for split, scores in errors[name].items()]
    rows = [
        [r["runtime"], r["split"], f"{r['records']:,}", f"{r['mape']:.1%}", f"{r['median_ape']:.1%}"] for r in records
    ]
    return Report(
        data={"format_version": FORMAT_VERSION, "predictor": str(out), "errors": errors, "skipped": dict(skipped)},
        records=records,
        title=f"Trained a predictor in {out}",
        sections=[Section("", _COLUMNS, rows)],
        notes=[
            *filter(None, notes),
            *(f"Set aside {count:,}: {reason}." for reason, count in skipped.items()),
            f"Use it with: cdmpp estimate MODEL --device D --predictor {out}",
        ],
    )
