"""`cdmpp evaluate`."""

import math
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from cdmpp.commands import kinds
from cdmpp.commands.common import format_option, predictor_option, progress_bars, store_option, warn
from cdmpp.commands.outputs import Output
from cdmpp.commands.training_flags import has_only_model_times, require_extra, training_options
from cdmpp.errors import DataError, Error
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.predictor.settings import Settings
from cdmpp.result import FORMAT_VERSION
from cdmpp.zoo.lookup import find_device

if TYPE_CHECKING:
    from cdmpp.profiler.training.evaluation import Outcomes

_ERRORS = {"mape": "MAPE", "median_ape": "Median", "within_10": "In 10%", "within_20": "In 20%"}
_RANKINGS = {"pairwise": "Pairs", "top1": "Top-1", "top5": "Top-5"}
_KERNEL_SPLITS, _MODEL_SPLITS = ("record", "workload", "device"), ("source", "family", "chip")
_TRAINING_FLAGS = ("epochs", "members", "label", "cmd_weight")


@click.command(short_help="Score a predictor on a store's measurements.", context_settings={"show_default": True})
@store_option
@predictor_option
@click.option(
    "--split",
    type=click.Choice((*_KERNEL_SPLITS, *_MODEL_SPLITS), case_sensitive=False),
    help="Train afresh on one side, and score the other. The last three split whole-model times.",
)
@click.option("--whole-models", is_flag=True, help="Score the whole-model times, though the store has kernels too.")
@click.option("--gradients", is_flag=True, help="Score the backward convolutions. A --split fits only their factors.")
@click.option("--device", metavar="D", help="Score only this device. Under --split device, it is the one left out.")
@click.option("--tasks", type=click.IntRange(0), default=0, help="Fine-tune on this many of the left-out device.")
@click.option(
    "--sampling",
    type=click.Choice(("kmeans", "random"), case_sensitive=False),
    default="kmeans",
    help="How --tasks are chosen.",
)
@click.option("--cmd", "cmd_weight", type=click.FloatRange(0, 100), default=0.0, help="The CMD regulariser's weight.")
@training_options
@click.option("--plot", type=Output(kinds.PLOT), help="Draw predicted against measured here.")
@format_option
def evaluate(
    store: Path,
    predictor: str | None,
    split: str | None,
    whole_models: bool,
    gradients: bool,
    device: str | None,
    tasks: int,
    sampling: str,
    runtime: str | None,
    plot: Path | None,
    format_name: str,
    **choices: Any,
) -> None:
    """Score a predictor on a store's measurements, or score the training recipe under a split.

    With both --predictor and --split workload, only workloads that the predictor's training held out are scored.
    Whole-model times are scored as `estimate` gives them, or by fits that leave out each source, family or chip.
    """
    from cdmpp.predictor.trained import SHIPPED, SHIPPED_FOR_CPUS, Predictor, shipped_predictor
    from cdmpp.profiler.training.dataset import NOT_CHOSEN, load_datasets, stored_device
    from cdmpp.profiler.training.evaluation import MAYBE_TRAINED, joined, score_predictor

    afresh, settings = split in _KERNEL_SPLITS and predictor is None, Settings(**choices)
    _check_flags(split, afresh)
    if plot:
        require_extra("plot", "--plot")
        from cdmpp.output.plot import check_path, draw

        check_path(plot)
    name = None if device is None else stored_device(store, device) or find_device(device).name
    subject = None if afresh else predictor or "shipped"
    run: dict[str, Any] = {"store": str(store), "predictor": subject, "split": split, "device": name, "tasks": tasks}
    only_models = split is None and not gradients and has_only_model_times(store, runtime)
    if whole_models or split in _MODEL_SPLITS or only_models:
        from cdmpp.commands.evaluate_models import evaluate_models

        evaluate_models(run, runtime, plot, format_name)
        return
    run["gradients"] = gradients
    trained = [shipped_predictor(SHIPPED), shipped_predictor(SHIPPED_FOR_CPUS)]
    trained = [] if afresh else trained if predictor is None else [Predictor(Path(predictor))]
    with progress_bars() as progress:
        if gradients:
            from cdmpp.profiler.training.gradient_run import score_gradients

            network = trained[0] if trained else shipped_predictor()
            parts, skipped = score_gradients(store, network, split, name, settings, progress, afresh=afresh)
        elif trained:
            with_programs = trained[0].reads_reference_programs
            datasets, skipped = load_datasets(
                store, settings.rows, settings.seed, progress, runtime, name, with_programs=with_programs
            )
            parts = score_predictor(trained, datasets, split is not None, skipped)
        else:
            from cdmpp.profiler.training.holdout import Protocol, score_protocol

            datasets, skipped = load_datasets(store, settings.rows, settings.seed, progress, runtime)
            parts = score_protocol(datasets, Protocol(str(split), name, tasks, sampling), settings, progress, skipped)
    if not parts:
        reasons = sorted(skipped.items(), key=lambda item: (item[0] == NOT_CHOSEN, -item[1]))
        what = " ".join(filter(None, (runtime, "gradient" if gradients else "measurement", name and f"of {name}")))
        why = "".join(f" Skipped {count:,}: {reason}." for reason, count in reasons[:2])
        raise DataError(f"{store} has no {what} that can be scored.{why}")

    outcomes = joined(parts)
    report = _report(outcomes, run, skipped)
    show(report, format_name)
    if seen := int((outcomes.exposure == MAYBE_TRAINED).sum()):
        warn(f"The predictor may have been trained on {seen:,} of these records. Judge it by those held out.")
    if plot:
        draw(
            outcomes.measured_us,
            outcomes.latency_us,
            (outcomes.device, outcomes.kind),
            f"{report.title} (MAPE {report.data['mape']:.1%})",
            plot,
        )


def _check_flags(split: str | None, afresh: bool) -> None:
    context = click.get_current_context()
    given = {
        parameter.name: parameter.opts[0]
        for parameter in context.command.params
        if context.get_parameter_source(str(parameter.name)) is not ParameterSource.DEFAULT
    }
    if "gradients" in given:
        others = [given[name] for name in ("whole_models", "runtime", "tasks", *_TRAINING_FLAGS) if name in given]
        if others or split in _MODEL_SPLITS:
            raise Error(f"{others[0] if others else f'--split {split}'} does not apply to --gradients.")
    if "whole_models" in given and split in _KERNEL_SPLITS:
        raise Error(f"--split {split} splits kernels. Whole models take source, family or chip.")
    if split in ("record", "device") and not afresh:
        raise Error(f"--split {split} trains afresh, so it cannot score --predictor. Leave one of the two out.")
    if not afresh and (flag := next((given[name] for name in _TRAINING_FLAGS if name in given), None)):
        raise Error(f"{flag} applies to training afresh, which takes --split and no --predictor.")
    if "tasks" in given and split != "device":
        raise Error("--tasks applies to --split device.")
    if "sampling" in given and not context.params["tasks"]:
        raise Error("--sampling applies to --tasks.")
    if math.isnan(context.params["cmd_weight"]):
        raise Error("--cmd must be a number from 0 to 100.")
    if afresh and "gradients" not in given:
        require_extra("train", "--split")


def _report(outcomes: "Outcomes", run: dict[str, Any], skipped: Counter[str]) -> Report:
    from cdmpp.profiler.training.evaluation import BREAKDOWNS

    total, breakdown = outcomes.scores(), {column: outcomes.scores_by(column) for column in BREAKDOWNS}
    figures = _ERRORS | (_RANKINGS if total["ranked_tasks"] else {})
    numbers = [Column(title, True) for title in ("Records", *figures.values())]

    def row(name: str, scores: dict[str, Any]) -> list[str]:
        forms = {key: ".1%" if key in _ERRORS else ".3f" for key in figures}
        return [
            name,
            f"{scores['records']:,}",
            *("" if scores[k] is None else f"{scores[k]:{forms[k]}}" for k in forms),
        ]

    sections = [Section("", [Column(""), *numbers], [row("all", total)])]
    sections += [
        Section("", [Column(column.capitalize(), wraps=True), *numbers], [row(*group) for group in groups.items()])
        for column, groups in breakdown.items()
        if len(groups) > 1
    ]
    subject = {None: "Fresh factors" if run["gradients"] else "Fresh networks", "shipped": "The shipped predictor"}.get(
        run["predictor"], run["predictor"]
    )
    phrases = {"split": ", split by {}", "tasks": ", with {} tasks", "device": ", scored on {}"}
    protocol = "".join(phrase.format(run[key]) for key, phrase in phrases.items() if run[key])
    notes = [f"Skipped {count:,}: {reason}." for reason, count in skipped.most_common()]
    if total["ranked_tasks"]:
        notes.append(
            f"Over {total['ranked_tasks']:,} tasks, Pairs is the share of pairs of schedules put in the right order,"
            " and Top-k is the best time over the best of the predictor's first k picks."
        )
    return Report(
        data={"format_version": FORMAT_VERSION, **total, **run, "breakdown": breakdown, "skipped": dict(skipped)},
        records=[
            {"by": column, "name": name, **scores}
            for column, groups in {"all": {"all": total}, **breakdown}.items()
            for name, scores in groups.items()
        ],
        title=f"{subject} on {run['store']}{protocol}",
        sections=sections,
        notes=notes,
    )
