"""From a store to a predictor's folder."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdmpp.errors import DataError
from cdmpp.predictor.compact_ast import PROGRAM_VERSION
from cdmpp.predictor.export import to_onnx
from cdmpp.predictor.fit import Fitted, as_measured, fit
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.samples import Samples
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import CARD_FILE, NETWORK_FILE
from cdmpp.profiler.card import card_text, make_card
from cdmpp.profiler.dataset import Progress, to_samples
from cdmpp.profiler.selection import grouped, select, split_of, usable
from cdmpp.profiler.store import Measurement, open_store

Mask = NDArray[np.bool]

_FOLDS = 3
_LEAST_PER_SPLIT = 3
# A row says little about its kernel where the harness's overhead may be more than this share of it.
_MOST_OVERHEAD = 0.2


def train_predictor(store: Path, out: Path, settings: Settings, progress: Progress) -> dict[str, Any]:
    """Write the predictor and return its card. An earlier predictor in `out` stays until the new one is complete."""
    progress("Choosing measurements", 0, 1)
    with open_store(store) as opened:
        candidates, dropped = usable(opened.measurements("vendor"))
    rows = select(candidates, settings.rows, settings.seed)
    split = np.array([split_of(row.shape) for row in rows])
    train, validation, test = (split == name for name in ("train", "validation", "test"))
    if min(train.sum(), validation.sum(), test.sum()) < _LEAST_PER_SPLIT:
        raise DataError(
            f"{len(rows)} usable measurements from {store} are too few to train on. Use at least 100 shapes."
        )
    checkpoints = _checkpoint_folder(out, rows, settings)
    progress("Choosing measurements", 1, 1)
    samples = to_samples(rows, progress)

    folds = _device_folds(rows, train, validation)
    jobs = [train] * settings.members + [train & ~fold for fold in folds]
    fitted = []
    for job, mask in enumerate(jobs):

        def on_epoch(done: int, job: int = job) -> None:
            progress("Training", job * settings.epochs + done, len(jobs) * settings.epochs)

        seed = settings.seed * len(jobs) + job
        fitted.append(fit(samples.take(mask), settings, seed, checkpoints / f"{job}.npz", on_epoch))
    members, probes = fitted[: settings.members], fitted[settings.members :]

    errors = {name: _score(members, samples.take(split == name)) for name in ("validation", "test")}
    # The interval comes from the harder case where it can be had: shapes and chips that training never saw.
    predicted = np.full(len(samples), np.nan)
    for models, mask in [([probe], fold) for probe, fold in zip(probes, folds, strict=True)] or [(members, validation)]:
        predicted[mask & validation] = as_measured(models, samples.take(mask & validation))
    scored = _clear_of_overhead(samples, ~np.isnan(predicted))
    if folds:
        errors["validation, chip left out"] = error_summary(predicted[scored], samples.latency_us[scored])
    vendors = np.array([row.device.vendor for row in rows])
    interval = {
        str(name): _interval(samples, predicted, scored & (vendors == name)) for name in np.unique(vendors[scored])
    }

    network = to_onnx([member.network for member in members], samples.inputs)
    card = make_card(
        network=network,
        store=store,
        out=out,
        settings=settings,
        rows=[row for row, used in zip(rows, train, strict=True) if used],
        dropped=dropped,
        weights=sum(p.numel() for member in members for p in member.network.parameters()),
        errors=errors,
        interval=interval,
    )
    files = {
        NETWORK_FILE: network,
        CARD_FILE: f"{json.dumps(card, indent=1)}\n".encode(),
        "CARD.md": card_text(card).encode(),
    }
    for name, content in files.items():
        (checkpoints / name).write_bytes(content)
    for name in files:
        (checkpoints / name).replace(out / name)
    shutil.rmtree(checkpoints)
    return card


def _checkpoint_folder(out: Path, rows: Sequence[Measurement], settings: Settings) -> Path:
    """Named by all that decides the weights, so that a run never resumes from another's."""
    digest = hashlib.sha256(repr((PROGRAM_VERSION, settings, [row.id for row in rows])).encode()).hexdigest()
    folder = out / f"unfinished-{digest[:12]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error.strerror}.") from None
    return folder


def _device_folds(rows: Sequence[Measurement], train: Mask, validation: Mask) -> list[Mask]:
    """Deal the chips, largest first, into folds. Parts with one compiler target count as one chip."""

    def chip(row: Measurement) -> str:
        return row.device.target or row.device.name

    sizes = {name: len(members) for name, members in grouped(rows, chip).items()}
    fold_of = {name: i % _FOLDS for i, name in enumerate(sorted(sizes, key=lambda name: (-sizes[name], name)))}
    numbers = np.array([fold_of[chip(row)] for row in rows])
    folds = [numbers == number for number in range(_FOLDS)]
    return [fold for fold in folds if (fold & validation).any() and (train & ~fold).any()]


def _score(members: list[Fitted], samples: Samples) -> dict[str, float]:
    return error_summary(as_measured(members, samples), samples.latency_us)


def _clear_of_overhead(samples: Samples, rows: Mask) -> Mask:
    """The overhead of a harness that was left out with its chip is unknown, so rows that it may dominate are too."""
    clear = rows & (samples.overhead_limit_us <= _MOST_OVERHEAD * samples.latency_us)
    return clear if clear.sum() >= _LEAST_PER_SPLIT else rows


def _interval(samples: Samples, predicted: NDArray[np.float64], rows: Mask) -> tuple[float, float]:
    ratio = samples.latency_us[rows] / predicted[rows]
    low, high = np.quantile(ratio, [0.1, 0.9], weights=samples.weight[rows], method="inverted_cdf")
    return round(min(float(low), 1), 3), round(max(float(high), 1), 3)
