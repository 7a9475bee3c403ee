"""Train without any part that has one chip, and score that chip's matrix products.

    python benchmarks/left_out_chips.py STORE [--members N] [--epochs N]

The store comes from: cdmpp import kernels/ zoo/measurements/cdmpp --store STORE
The exit code is 1 if a target is missed.
"""

import argparse
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from support.boosted_trees import grow, predict_with_trees
from support.printing import print_table, quiet, verdict
from support.schedule_data import datasets_of

from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.evaluation import scorable
from cdmpp.profiler.training.holdout import predict, train_members
from cdmpp.profiler.training.splits import Split

# The start of the scored parts' names, their compiler target, and the largest MAPE.
TARGETS = {"a100": ("sm_80", 0.12), "h100": ("sm_90", 0.12), "l40s": ("sm_89", 0.17), "t4": ("sm_75", 0.17)}


def split(data: Dataset, name: str) -> Split:
    """A 1x1 convolution is trained on as a product, but is not scored as one."""
    products = np.array([row.shape.kind == "matmul" for row in data.rows])
    test = data.take(products & np.char.startswith(data.devices, name))
    return Split(data.take(data.chips != TARGETS[name][0]), scorable(test, Counter()))


def score(name: str, sides: Split, settings: Settings) -> tuple[float, list[list[str]]]:
    ours = predict(train_members(sides, settings, quiet, name), sides.test)
    trees = predict_with_trees(grow(sides.train), sides.test)
    groups = np.array([f"{row.source} {row.dtype}" for row in sides.test.rows])
    parts = {"all": np.ones(len(groups), bool)} | {x: groups == x for x in np.unique(groups)}
    table = []
    for title, rows in parts.items():
        own, theirs = ours.take(rows).scores(), trees.take(rows).scores()
        errors = f"{own['mape']:.1%}", f"{own['bias']:+.0%}", f"{theirs['mape']:.1%}"
        table.append([name, title, str(rows.sum()), *errors])
    return ours.scores()["mape"], table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    for flag, default in (("members", 2), ("epochs", 15)):
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    datasets = datasets_of(parser, args.store, Settings.rows, "vendor")
    splits = {name: split(data, name) for data in datasets for name in TARGETS}
    if not splits or not all(all(sides) for sides in splits.values()):
        parser.error(f"{args.store} needs matrix products timed on {', '.join(TARGETS)}")
    settings = Settings(members=args.members, epochs=args.epochs)
    scores = {name: score(name, sides, settings) for name, sides in splits.items()}
    rows = (row for _, table in scores.values() for row in table)
    print_table(["Device", "Products", "Rows", "MAPE", "Bias", "Boosted trees' MAPE"], rows, labels=2)
    return verdict({f"{most:.0%} on {name}": scores[name][0] <= most for name, (_, most) in TARGETS.items()})


if __name__ == "__main__":
    sys.exit(main())
