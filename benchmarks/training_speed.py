"""Compare training speed with the CDMPP paper's configuration, and the error that each reaches in equal time.

    python benchmarks/training_speed.py STORE

Run it on an idle machine. Our network trains first, and the paper's then gets as long as that took. All train on the
programs with four leaves, under the split by workload. The exit code is 1 if a target is missed.
"""

import sys
import time
from typing import NamedTuple

import torch
from support.boosted_trees import TREES, grow, predict_with_trees
from support.paper_network import LEAVES, PaperNetwork, train_for
from support.printing import percent, print_table, verdict
from support.schedule_data import arguments

from cdmpp.predictor.learning.fit import as_measured, fit
from cdmpp.predictor.metrics import Times, error_summary
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.splits import by_workload


class Run(NamedTuple):
    weights: str
    samples: int
    seconds: float
    predicted_us: Times


def main() -> int:
    args = arguments(__doc__, epochs=Settings.epochs)
    train, test = by_workload(args.data.take((args.data.samples.inputs.positions > 0).sum(1) == LEAVES))

    def weights(network: torch.nn.Module) -> str:
        return f"{sum(p.numel() for p in network.parameters()):,}"

    start = time.perf_counter()
    fitted = fit([train.samples], Settings(epochs=args.epochs), seed=0)
    took = time.perf_counter() - start
    ours = Run(weights(fitted.network), args.epochs * len(train), took, as_measured([fitted], test.samples).latency_us)

    network, start = PaperNetwork(train.samples), time.perf_counter()
    seen = train_for(ours.seconds, network, train.samples)
    paper = Run(weights(network), seen, time.perf_counter() - start, network.predict(test.samples.inputs))

    start = time.perf_counter()
    booster = grow(train)
    trees = Run("", TREES * len(train), time.perf_counter() - start, predict_with_trees(booster, test).latency_us)

    runs = {"cdmpp, one network": ours, "The paper's configuration": paper, "XGBoost, a pass for each tree": trees}
    errors = {name: error_summary(run.predicted_us, test.samples.latency_us) for name, run in runs.items()}
    print(f"{len(train):,} records to train on and {len(test):,} to test on, with {torch.get_num_threads()} threads.\n")
    rows = []
    for name, run in runs.items():
        speed = f"{run.seconds:.0f}", f"{run.samples / run.seconds:,.0f}"
        rows.append([name, run.weights, *speed, *percent(errors[name], "mape", "median_ape")])
    print_table(["Model", "Weights", "Seconds", "Samples a second", "MAPE", "Median"], rows)
    ratio = ours.samples / ours.seconds / (paper.samples / paper.seconds)
    our_mape, paper_mape, _ = (scores["mape"] for scores in errors.values())
    return verdict(
        {
            f"at least 10 times the paper's samples a second (it is {ratio:.0f} times)": ratio >= 10,
            "a lower MAPE in equal time": our_mape < paper_mape,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
