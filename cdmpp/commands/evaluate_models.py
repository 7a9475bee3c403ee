"""What `cdmpp evaluate` does with whole-model times."""

from collections import Counter
from pathlib import Path
from typing import Any

from cdmpp.commands.common import progress_bars, warn
from cdmpp.errors import DataError, counted
from cdmpp.output.render import Column, Report, Section, show
from cdmpp.predictor.trained import Predictor, shipped_predictor
from cdmpp.profiler.store import open_store
from cdmpp.profiler.whole_models.samples import samples_of
from cdmpp.profiler.whole_models.scores import ScoredTime, breakdowns, scored_samples, scores
from cdmpp.result import FORMAT_VERSION

# For each score, its title and its format
_FIGURES = {
    "records": ("Records", ","),
    "mape": ("MAPE", ".1%"),
    "median_ape": ("Median", ".1%"),
    "bias": ("Bias", "+.0%"),
    "in_interval": ("In range", ".0%"),
    "tau": ("Tau", ".3f"),
}
_NO_SCHEDULES = {"ranked_tasks": 0, **dict.fromkeys(("pairwise", "top1", "top5", "top1_by_latency"))}


def evaluate_models(run: dict[str, Any], runtime: str | None, plot: Path | None, format_name: str) -> None:
    """`run` has the store, the predictor, the split and the device, as the JSON gives them."""
    predictor = None if run["predictor"] == "shipped" else Predictor(Path(run["predictor"]))
    split, skipped = run["split"], Counter[str]()

    def is_scored(device: str) -> bool:
        return run["device"] in (None, device)

    with open_store(Path(run["store"])) as store, progress_bars() as progress:
        # A fit learns from every device, even if only one is scored.
        times = (x for x in store.model_times() if runtime in (None, x.runtime) and (split or is_scored(x.device.name)))
        samples = samples_of(store, times, predictor, progress, skipped)
    rows = scored_samples(samples, predictor or shipped_predictor(), split)
    if not (rows := [row for row in rows if is_scored(row.sample.time.device.name)]):
        why = "".join(f" Skipped {count:,}: {reason}." for reason, count in skipped.most_common(2))
        raise DataError(f"{run['store']} has no such whole-model time that can be scored.{why}")

    report = _report(rows, run, skipped)
    show(report, format_name)
    if seen := sum(row.was_fitted for row in rows):
        what, advice = ("network was", "the errors in its card") if split else ("constants were", "--split source")
        warn(f"The {what} fitted on the sources of {counted(seen, 'time')} here. Judge by {advice}.")
    if plot:
        from cdmpp.output.plot import draw

        devices, sources = ([row.sample.time.device.name for row in rows], [row.sample.time.source for row in rows])
        times_us = [row.sample.time.latency_us for row in rows], [row.estimated_us for row in rows]
        draw(*times_us, (devices, sources), f"{report.title} (MAPE {report.data['mape']:.1%})", plot)


def _report(rows: list[ScoredTime], run: dict[str, Any], skipped: Counter[str]) -> Report:
    total, parts = scores(rows), breakdowns(rows)
    numbers = [Column(title, True) for title, _ in _FIGURES.values()]

    def line(name: str, own: dict[str, Any]) -> list[str]:
        return [name, *("" if own[key] is None else f"{own[key]:{form}}" for key, (_, form) in _FIGURES.items())]

    sections = [Section("", [Column(""), *numbers], [line("all", total)])]
    sections += [
        Section("", [Column(column.capitalize(), wraps=True), *numbers], [line(*group) for group in groups.items()])
        for column, groups in parts.items()
        if len(groups) > 1
    ]
    notes = [f"Skipped {count:,}: {reason}." for reason, count in skipped.most_common()]
    if total["tau"] is not None:
        notes.append("Tau is Kendall's, among the models that one source timed in one way on one device.")
    breakdown = {column: {name: own | _NO_SCHEDULES for name, own in parts[column].items()} for column in parts}
    left_out = f", each with its {run['split']} left out of the fit" if run["split"] else ""
    return Report(
        data={"format_version": FORMAT_VERSION, **total, **_NO_SCHEDULES, **run}
        | {"breakdown": breakdown, "skipped": dict(skipped)},
        records=[
            {"by": column, "name": name, **own}
            for column, groups in {"all": {"all": total}, **parts}.items()
            for name, own in groups.items()
        ],
        title=f"Whole models of {run['store']}{left_out}",
        sections=sections,
        notes=notes,
    )
