"""What each part of the network is worth on libraries' kernels.

    python benchmarks/library_ablations.py STORE [--epochs N]

Each run trains one network on kernels alone. All are scored on the validation workloads, since this table chooses the
default: once with every chip in training, and once on chips that are left out, two at a time.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from support.printing import print_table, quiet
from support.schedule_data import datasets_of, validation_split

from cdmpp.predictor.heads.library import TILING
from cdmpp.predictor.inputs import FeatureNames
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset, kernel_dataset
from cdmpp.profiler.training.evaluation import scorable
from cdmpp.profiler.training.holdout import predict, train_members
from cdmpp.profiler.training.splits import Split

LEFT_OUT = (("sm_80", "sm_89"), ("sm_75", "sm_90"))
# Whether it reads the tilings and the reference program's compact AST, and its layers of transformer.
VARIANTS = {
    "Tilings": (True, False, 0),
    "Neither": (False, False, 0),
    "The AST": (False, True, 1),
    "The AST, without the transformer": (False, True, 0),
}


def reading(data: Dataset, *, tilings: bool, ast: bool) -> Dataset:
    inputs = data.samples.inputs
    task = tuple(name for name in inputs.names.task if tilings or not name.startswith(TILING))
    inputs = inputs.select(FeatureNames(inputs.names.leaves if ast else (), task, inputs.names.device))
    return replace(data, samples=replace(data.samples, inputs=inputs, twins=inputs))


def mape(train: Dataset, test: Dataset, settings: Settings) -> float:
    split = Split(train, scorable(test, Counter()))
    return float(predict(train_members(split, settings, quiet, ""), split.test).scores()["mape"])


def table(data: Dataset, epochs: int) -> Iterator[list[str]]:
    for name, (tilings, ast, layers) in VARIANTS.items():
        settings = Settings(members=1, epochs=epochs, layers=layers)
        train, test = validation_split(reading(data, tilings=tilings, ast=ast))
        new_chips = [
            mape(train.take(~np.isin(train.chips, chips)), test.take(np.isin(test.chips, chips)), settings)
            for chips in LEFT_OUT
        ]
        yield [name, *(f"{x:.1%}" for x in (mape(train, test, settings), *new_chips))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--epochs", type=int, default=8, help="default: 8")
    args = parser.parse_args()
    (data,) = datasets_of(parser, args.store, Settings.rows, "vendor")
    header = ["The network reads", "New workloads", *(f"Without {' and '.join(chips)}" for chips in LEFT_OUT)]
    print_table(header, table(kernel_dataset(list(data.rows), quiet, with_programs=True), args.epochs))


if __name__ == "__main__":
    main()
