"""Train or score the factors of convolutions' gradients on a store. The network stays as it is."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cdmpp.errors import DataError
from cdmpp.files.writing import replacing
from cdmpp.predictor.gradients import GradientWeights, gradient_factors
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.inputs import Prediction
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import NETWORK_FILE, Predictor
from cdmpp.predictor.workload import ConvGradient, Workload
from cdmpp.profiler.training.card import card_files, with_gradients
from cdmpp.profiler.training.dataset import NOT_CHOSEN, Dataset, kernel_dataset
from cdmpp.profiler.training.evaluation import Outcomes, outcomes, scorable
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.training.gradient_fit import (
    GradientPairs,
    fit_weights,
    gradient_entry,
    gradient_pairs,
    stored_convolutions,
)
from cdmpp.profiler.training.selection import grouped, select_gradients, usable
from cdmpp.profiler.training.splits import TRAINED_BELOW, by_record, by_workload


def train_gradients(
    store: Path, predictor: Predictor, out: Path, settings: Settings, skipped: Counter[str], *, required: bool
) -> dict[str, Any]:
    """Write the predictor to `out` with new factors, and return its card's entry for them.

    Unless they are `required`, a store with too few gradients gives an empty entry, and nothing is written.
    """
    dropped = Counter[str]()
    pairs = gradient_pairs(stored_convolutions(store), settings, dropped)
    skipped += dropped
    try:
        entry = gradient_entry(pairs, dropped)
    except DataError as error:
        if required:
            raise DataError(f"In the training split of {store}, {error}.") from None
        skipped += Counter({str(error): len(pairs.rows)})
        return {}
    card = with_gradients(predictor.card, entry, store, out, settings)
    for name, content in {NETWORK_FILE: predictor.network, **card_files(card)}.items():
        with replacing(out / name) as file:
            file.write(content)
    return entry


def score_gradients(
    store: Path,
    predictor: Predictor,
    split: str | None,
    device: str | None,
    settings: Settings,
    progress: Progress,
    *,
    afresh: bool,
) -> tuple[list[Outcomes], Counter[str]]:
    """Score whole times: the network's for the forward convolution, times the factor. Also count what was skipped.

    `afresh` fits new factors on one side of the split. The network is the predictor's even then.
    """
    if GPU_LIBRARY not in predictor.runtimes:
        raise DataError(f"The predictor has no basis for the {GPU_LIBRARY} runtime, which prices gradients.")
    convolutions = stored_convolutions(store)
    wanted = [x for x in convolutions if isinstance(x.shape, ConvGradient) and device in (None, x.device.name)]
    chosen = select_gradients(wanted, settings.rows, settings.seed)
    rows, skipped = usable(chosen)
    skipped += Counter({NOT_CHOSEN: len(wanted) - len(chosen)})
    if not rows:
        return [], skipped
    data = kernel_dataset(rows, progress, with_programs=predictor.reads_reference_programs)
    if afresh:
        sides = list(_fresh_fits(data, gradient_pairs(convolutions, settings, Counter()), str(split), skipped))
    elif split:
        unseen = data.workload_draw >= TRAINED_BELOW
        skipped += Counter({"the predictor may have been trained on the workload": int((~unseen).sum())})
        sides = [(predictor.gradient_entry["weights"], data.take(unseen))]
    else:
        sides = [(predictor.gradient_entry["weights"], data)]
    trained_devices = [] if afresh else predictor.gradient_entry["devices"]
    parts = []
    for weights, side in sides:
        if test := scorable(side, skipped):
            maybe_trained = np.isin(test.devices, trained_devices) & (test.workload_draw < TRAINED_BELOW)
            kinds = np.array([f"{row.shape.kind}, {row.shape.of} gradient" for row in test.rows])
            parts.append(outcomes(replace(test, kinds=kinds), _predict(predictor, weights, test), maybe_trained))
    return parts, skipped


def _fresh_fits(
    data: Dataset, pairs: GradientPairs, split: str, skipped: Counter[str]
) -> Iterator[tuple[GradientWeights, Dataset]]:
    """Each side to score, with the weights that the other pairs give."""
    if split == "device":
        tests = [data.take(data.chips == chip) for chip in np.unique(data.chips)]
    else:
        tests = [(by_record if split == "record" else by_workload)(data).test]
    for test in tests:
        if split == "device":
            held_out = pairs.chip == test.chips[0]
        elif split == "workload":
            held_out = pairs.workload_draw >= test.workload_draw.min()
        else:
            held_out = np.isin([row.id for row in pairs.rows], [row.id for row in test.rows])
        try:
            yield fit_weights(pairs.take(~held_out)), test
        except DataError as error:
            skipped[str(error)] += len(test)


def _predict(predictor: Predictor, weights: GradientWeights, data: Dataset) -> Prediction:
    factors = np.empty(len(data))
    for device, places in grouped(range(len(data)), lambda place: data.rows[place].device).items():
        factors[places] = gradient_factors(weights, [Workload(x.shape, x.dtype) for x in data.rows[places]], device)
    inputs = data.samples.inputs
    latency_us = np.maximum(predictor.predict(inputs).latency_us * factors, inputs.floor_us)
    return Prediction(latency_us, latency_us)
