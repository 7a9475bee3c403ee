"""From a store to a predictor's folder."""

import hashlib
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.errors import DataError
from cdmpp.predictor.ast.compact import PROGRAM_VERSION
from cdmpp.predictor.heads import GPU_LIBRARY, GPU_SCHEDULE, HEADS
from cdmpp.predictor.learning.export import to_onnx
from cdmpp.predictor.learning.fit import Fitted, as_measured, fit
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_frames
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import NETWORK_FILE, Predictor
from cdmpp.profiler.training.card import card_files, make_card, runtime_entry, with_kept_head
from cdmpp.profiler.training.dataset import Dataset, load_datasets
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.training.splits import TRAINED_BELOW, VALIDATED_BELOW, draws_of

_FOLDS = 3
_LEAST_PER_SPLIT = 3


class _Parts(NamedTuple):
    unit: str  # of the split: workload or record
    train: Dataset
    validation: Dataset
    test: Dataset


class KernelsOnly(NamedTuple):
    """The networks once they have learned from single kernels."""

    predictor: Predictor
    members: list[Fitted]
    kernels: Samples  # of GPUs' libraries, that they were trained on
    settings: Settings
    checkpoints: Path


def train_predictor(
    store: Path,
    out: Path,
    settings: Settings,
    progress: Progress,
    runtime: str | None = None,
    keep: Path | None = None,
    then: Callable[[KernelsOnly], tuple[list[Fitted], dict[str, Any]]] | None = None,
) -> dict[str, Any]:
    """Write the predictor and return its card. An earlier predictor in `out` stays until the new one is complete.

    The predictor in `keep` gives its transformer and its `tvm` head, so that only `vendor` is trained. `then`
    takes the training further, and gives the final networks and further entries of the card.
    """
    kept = keep and _kept(keep, settings, runtime)
    datasets, dropped = load_datasets(store, settings.rows, settings.seed, progress, runtime)
    splits = {data.head: parts for data in datasets if (parts := _split(data, dropped))}
    if not splits:
        count = f"{sum(map(len, datasets))} usable {f'{runtime} ' if runtime else ''}measurements"
        raise DataError(f"{count} from {store} are too few to train on. Use at least 100 shapes or schedules.")
    checkpoints = _checkpoint_folder(out, datasets, (settings, kept and kept.fingerprint))

    folds = {name: _chip_folds(parts) for name, parts in splits.items()}
    brief = replace(settings, epochs=-(-settings.epochs // _FOLDS))
    total = settings.members * settings.epochs + sum(map(len, folds.values())) * brief.epochs
    finished: list[int] = []

    def run(training: Sequence[Dataset], recipe: Settings, frame: Network | None = None) -> Fitted:
        def on_epoch(done: int) -> None:
            progress("Training", sum(finished) + done, total)

        seed, checkpoint = settings.seed_of(len(finished)), checkpoints / f"{len(finished)}.npz"
        fitted = fit([data.samples for data in training], recipe, seed, checkpoint, on_epoch, frame=frame)
        finished.append(recipe.epochs)
        return fitted

    frames: Sequence[Network | None] = read_frames(kept, without=GPU_LIBRARY) if kept else [None] * settings.members
    members = [run([parts.train for parts in splits.values()], settings, frame) for frame in frames]
    runtimes = {
        name: _assess(members, parts, folds[name], lambda data: run([data], brief)) for name, parts in splits.items()
    }
    network = to_onnx([member.network for member in members])
    weights = sum(p.numel() for member in members for p in member.network.parameters())
    features = {name: members[0].network.head(name).names for name in members[0].network.heads}
    card = make_card(network, weights, features, store, out, settings, runtime, runtimes, dropped)
    card = with_kept_head(card, kept.card, keep) if kept and keep else card
    if then and GPU_LIBRARY in splits:
        predictor = Predictor(out, {NETWORK_FILE: network, **card_files(card)})
        final, entries = then(KernelsOnly(predictor, members, splits[GPU_LIBRARY].train.samples, settings, checkpoints))
        if final is not members:
            network = to_onnx([member.network for member in final])
            library = card["runtimes"][GPU_LIBRARY]
            library["errors"] = library["errors"] | _errors(final, splits[GPU_LIBRARY])
        card |= entries | {"network_sha256": hashlib.sha256(network).hexdigest()}
    files = {NETWORK_FILE: network, **card_files(card)}
    for name, content in files.items():
        (checkpoints / name).write_bytes(content)
    for name in files:
        (checkpoints / name).replace(out / name)
    shutil.rmtree(checkpoints)
    return card


def _kept(folder: Path, settings: Settings, runtime: str | None) -> Predictor:
    predictor = Predictor(folder)
    if runtime != "vendor":
        raise DataError("--keep-tvm trains only the vendor runtime. Add --runtime vendor.")
    if set(predictor.runtimes) - {GPU_LIBRARY} != {GPU_SCHEDULE}:
        raise DataError(f"--keep-tvm needs a predictor of GPUs with a tvm head, which {folder} is not.")
    for name in ("members", "label"):
        if (theirs := predictor.card["settings"][name]) != getattr(settings, name):
            raise DataError(f"The predictor in {folder} was trained with --{name} {theirs}. Give the same.")
    return predictor


def _split(data: Dataset, dropped: Counter[str]) -> _Parts | None:
    """A tuning log may have many records of only a few workloads. Then the split is by record."""
    for unit in ("workload", "record") if HEADS[data.head].reads_schedules else ("workload",):
        sides = np.digitize(draws_of(data, unit), (TRAINED_BELOW, VALIDATED_BELOW))
        if np.bincount(sides, minlength=3).min() >= _LEAST_PER_SPLIT:
            return _Parts(unit, *(data.take(sides == side) for side in range(3)))
    dropped[f"too few to train the {data.head} runtime on"] = len(data)
    return None


def _checkpoint_folder(out: Path, datasets: Sequence[Dataset], recipe: object) -> Path:
    """Named by all that decides the weights, so that a run never resumes from another's."""
    rows = [(data.samples.inputs.names, [row.id for row in data.rows]) for data in datasets]
    folder = out / f"unfinished-{hashlib.sha256(repr((PROGRAM_VERSION, recipe, rows)).encode()).hexdigest()[:12]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DataError(f"Cannot write to {out}: {error.strerror}.") from None
    return folder


def _chip_folds(parts: _Parts) -> list[list[str]]:
    """Deal the chips, largest first, into folds."""
    sizes, validated = Counter(parts.train.chips), set(parts.validation.chips)
    order = sorted({*sizes, *validated}, key=lambda chip: (-sizes[chip], chip))
    folds = [order[i::_FOLDS] for i in range(_FOLDS)]
    return [fold for fold in folds if validated & set(fold) and set(sizes) - set(fold)]


def _errors(members: list[Fitted], parts: _Parts) -> dict[str, dict[str, float]]:
    return {
        name: error_summary(as_measured(members, data.samples).latency_us, data.samples.latency_us)
        for name, data in (("validation", parts.validation), ("test", parts.test))
    }


def _assess(
    members: list[Fitted], parts: _Parts, folds: list[list[str]], probe: Callable[[Dataset], Fitted]
) -> dict[str, Any]:
    """The interval comes from the harder case where it can be had: workloads and chips that training never saw."""
    errors, data = _errors(members, parts), parts.validation
    predicted = np.full(len(data), np.nan) if folds else as_measured(members, data.samples).latency_us
    for fold in folds:
        fitted, unseen = probe(parts.train.take(~np.isin(parts.train.chips, fold))), np.isin(data.chips, fold)
        predicted[unseen] = as_measured([fitted], data.samples.take(unseen)).latency_us
    scored = ~np.isnan(predicted)
    if (scored & data.clear_of_overhead).sum() >= _LEAST_PER_SPLIT:
        scored &= data.clear_of_overhead
    if folds:
        errors["validation, chip left out"] = error_summary(predicted[scored], data.samples.latency_us[scored])
    ratio, vendors = data.samples.latency_us / predicted, np.array([row.device.vendor for row in data.rows])
    groups = {str(vendor): scored & (vendors == vendor) for vendor in np.unique(vendors[scored])}
    interval = {vendor: _interval(ratio[rows], data.samples.weight[rows]) for vendor, rows in groups.items()}
    return runtime_entry(parts.train, parts.unit, errors, interval)


def _interval(ratio: NDArray[np.float64], weight: NDArray[np.float64]) -> tuple[float, float]:
    low, high = np.quantile(ratio, [0.1, 0.9], weights=weight, method="inverted_cdf")
    return round(min(float(low), 1), 3), round(max(float(high), 1), 3)
