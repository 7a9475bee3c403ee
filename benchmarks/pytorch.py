"""Score the PyTorch runtimes against published latencies, as `cdmpp evaluate` does, under every split at once.

    python benchmarks/pytorch.py [FOLDER] [--write]

`--write` also puts the constants and intervals of a fit to all the rows into the shipped predictor's card.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from itertools import repeat

import numpy as np
from published import add_folder, imported
from scipy.stats import kendalltau
from support.printing import print_table

from cdmpp.commands.common import progress_bars
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import SHIPPED, shipped_predictor
from cdmpp.profiler.store import ModelTime, open_store
from cdmpp.profiler.training.card import card_files
from cdmpp.profiler.training.selection import grouped
from cdmpp.profiler.whole_models.fit import LEFT_OUT, RuntimeFit
from cdmpp.profiler.whole_models.samples import samples_of
from cdmpp.profiler.whole_models.scores import BREAKDOWNS, ScoredTime, taus


def breakdown(title: str, key: Callable[[ModelTime], str], fit: RuntimeFit) -> None:
    """A row is inside if the interval of the other sources' errors holds it."""
    names, sources = np.array([key(sample.time) for sample in fit.samples]), fit.groups["source"]
    ratios = fit.ratios("whole-model")
    low, high = np.array([np.quantile(ratios[sources != source], [0.1, 0.9]) for source in sources]).T
    inside, (lowest, highest) = (low <= ratios) & (ratios <= high), fit.intervals()["whole-model"]
    errors = [np.abs(fit.left_out_us(by) / fit.measured - 1) for by in LEFT_OUT]
    shares = (*errors, (lowest <= ratios) & (ratios <= highest), inside)
    parts = {name: names == name for name in np.unique(names).tolist()}
    rows = ([name, str(own.sum()), *(f"{x[own].mean():.1%}" for x in shares)] for name, own in parts.items())
    print_table([title, "Rows", *(f"Without its {by}" for by in LEFT_OUT), "In range", "In the others' range"], rows)


def orders(fit: RuntimeFit, source: str) -> None:
    rows = [
        x
        for x in map(ScoredTime, fit.samples, fit.left_out_us("family"), repeat(False))
        if x.sample.time.source == source
    ]

    def table(row: ScoredTime) -> str:
        time = row.sample.time
        return repr(
            (time.device.name, time.runtime, [time.settings.get(x) for x in ("dtype", "autocast", "layout", "train")])
        )

    whole = [
        kendalltau([x.estimated_us for x in own], [x.sample.time.latency_us for x in own]).statistic
        for own in grouped(rows, table).values()
    ]
    print(f"Kendall's tau on {source}: {np.mean(whole):.3f} within a table, {np.mean(taus(rows)):.3f} within a batch.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    with imported(args.folder, ("pytorch/latencies.csv",)) as path, open_store(path) as store, progress_bars() as bars:
        samples = samples_of(store, store.model_times(), None, bars, skipped := Counter[str](), as_new_chip=args.write)
    assert not skipped, skipped
    fit = RuntimeFit(find_runtime("torch-eager"), samples)
    breakdown("Rows", lambda time: "all", fit)
    for name in ("runtime", "source", "device"):
        breakdown(name.capitalize(), BREAKDOWNS[name], fit)
    orders(fit, "timm")
    if args.write:
        card = shipped_predictor().card
        fits = card["whole_models"] | {fit.runtime.name: fit.card_entry()}
        for name, content in card_files(card | {"whole_models": fits}).items():
            (SHIPPED / name).write_bytes(content)


if __name__ == "__main__":
    main()
