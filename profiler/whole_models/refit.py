"""Give a predictor the constants and intervals that a store's whole-model times call for."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.pricing.interval import widest
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.files.writing import replacing
from cdmpp.predictor.trained import NETWORK_FILE, Predictor
from cdmpp.profiler.store import open_store
from cdmpp.profiler.training.card import card_files
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.whole_models.fit import RuntimeFit, Sample
from cdmpp.profiler.whole_models.samples import fits_of, samples_of

_FEWEST_FOR_INTERVAL = 50  # Fewer times cannot show that the error is smaller than it was.


def refit(
    store_path: Path, predictor: Predictor, out: Path, runtime: str | None, progress: Progress, skipped: Counter[str]
) -> dict[str, dict[str, Any]]:
    """Write the predictor to `out`, with its network as it is. Return the card's new entries, by runtime."""
    samples = priced_times(store_path, predictor, runtime, progress, skipped)
    if not (entries := card_entries(fits_of(samples, predictor), predictor)):
        return {}
    card = predictor.card | {"whole_models": predictor.card.get("whole_models", {}) | entries}
    for name, content in {NETWORK_FILE: predictor.network, **card_files(card)}.items():
        with replacing(out / name) as file:
            file.write(content)
    return entries


def priced_times(
    store_path: Path,
    predictor: Predictor,
    runtime: str | None,
    progress: Progress,
    skipped: Counter[str],
    *,
    to_learn: bool = False,
) -> list[Sample]:
    """Those of a runtime that has constants to fit."""
    with open_store(store_path) as store:
        times = [time for time in store.model_times() if runtime in (None, time.runtime)]
        skipped.update(f"{x.runtime} has no constants to fit" for x in times if not find_runtime(x.runtime).terms)
        times = [time for time in times if find_runtime(time.runtime).terms]
        return samples_of(store, times, predictor, progress, skipped, as_new_chip=True, to_learn=to_learn)


def card_entries(fits: Mapping[str, RuntimeFit], predictor: Predictor) -> dict[str, dict[str, Any]]:
    entries = {}
    for name, fit in fits.items():
        entry = entries[name] = fit.card_entry()
        if len(fit.samples) < _FEWEST_FOR_INTERVAL:
            before = Estimator(fit.runtime, predictor).constants_fit["interval"]
            entry["interval"] = {evidence: widest(own, before[evidence]) for evidence, own in entry["interval"].items()}
    return entries
