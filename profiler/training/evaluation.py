"""Predictions beside their measurements, and the scores of any part of them. This needs no torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.heads import HEADS
from cdmpp.predictor.inputs import Prediction, Selection, taken
from cdmpp.predictor.metrics import Times, error_summary, ranking_summary
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.training.dataset import Dataset, Numbers
from cdmpp.profiler.training.splits import TRAINED_BELOW, draws_of

Names = NDArray[np.str_]

BREAKDOWNS = ("runtime", "device", "kind", "exposure")
HELD_OUT, MAYBE_TRAINED = "held out", "may be in training"


@dataclass(frozen=True)
class Outcomes:
    runtime: Names  # the head, as reports call it
    device: Names
    kind: Names
    exposure: Names
    task: Numbers
    measured_us: Times
    latency_us: Times
    cautious_us: Times

    def take(self, rows: Selection) -> "Outcomes":
        return replace(self, **taken(self, rows))

    def scores(self) -> dict[str, Any]:
        ranked = self.take(np.isin(self.runtime, [head.name for head in HEADS.values() if head.reads_schedules]))
        ranking = ranking_summary(Prediction(ranked.latency_us, ranked.cautious_us), ranked.measured_us, ranked.task)
        return error_summary(self.latency_us, self.measured_us) | ranking

    def scores_by(self, column: str) -> dict[str, dict[str, Any]]:
        names = getattr(self, column)
        return {str(name): self.take(names == name).scores() for name in np.unique(names)}


def outcomes(data: Dataset, prediction: Prediction, maybe_trained: NDArray[np.bool] | bool = False) -> Outcomes:
    exposure = np.where(np.broadcast_to(maybe_trained, len(data)), MAYBE_TRAINED, HELD_OUT)
    labels = np.full(len(data), data.head), data.devices, data.kinds, exposure
    return Outcomes(*labels, data.tasks, data.samples.latency_us, *prediction)


def joined(parts: Sequence[Outcomes]) -> Outcomes:
    return Outcomes(*(np.concatenate([getattr(part, field.name) for part in parts]) for field in fields(Outcomes)))


def scorable(data: Dataset, skipped: Counter[str]) -> Dataset:
    clear = data.clear_of_overhead
    skipped += Counter({"the timing harness's overhead may be over a fifth of the time": int((~clear).sum())})
    return data.take(clear)


def score_predictor(
    predictors: Sequence[Predictor], datasets: Sequence[Dataset], held_out_only: bool, skipped: Counter[str]
) -> list[Outcomes]:
    """A card lists no records. So a record counts as trained on if its device was, and its draw is on that side."""
    parts = []
    for data in datasets:
        if not (predictor := next((x for x in predictors if data.head in x.runtimes), None)):
            skipped[f"the predictor has no basis for the {data.head} runtime"] += len(data)
            continue
        entry = predictor.card["runtimes"][data.head]
        if held_out_only:
            # After a split by record, any workload may have been seen.
            unseen = (data.workload_draw >= TRAINED_BELOW) & (entry["split"] == "workload")
            skipped += Counter({"the predictor may have been trained on the workload": int((~unseen).sum())})
            data = data.take(unseen)
        if data := scorable(data, skipped):
            known = np.isin(data.devices, list(entry["devices"]))
            maybe_trained = known & (draws_of(data, entry["split"]) < TRAINED_BELOW)
            parts.append(outcomes(data, predictor.predict(data.samples.inputs), maybe_trained))
    return parts
