"""What the benchmarks of the schedule predictor share: their arguments and their records."""

import argparse
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from cdmpp.commands.common import progress_bars
from cdmpp.errors import Error
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset, load_datasets
from cdmpp.profiler.training.splits import TRAINED_BELOW, Split, by_workload

GPUS = ("v100-sxm2-16gb", "k80", "mi50")
CMD_WEIGHT = 0.05
VALIDATED_FROM = 0.65  # ablations are scored on the workloads with draws from here to TRAINED_BELOW


def arguments(description: str | None, brief: str | None = None, **counts: int) -> argparse.Namespace:
    """`data` holds the store's records. `brief` is the help of `--brief`, and each count is a flag's default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path, help="from: cdmpp import schedules/ --store STORE")
    if brief:
        parser.add_argument("--brief", action="store_true", help=brief)
    for name, default in {"rows": Settings.rows, **counts}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    args.data = gpu_schedules(parser, args.store, args.rows)
    return args


def datasets_of(parser: argparse.ArgumentParser, store: Path, rows: int, runtime: str | None = None) -> list[Dataset]:
    try:
        with progress_bars() as progress:
            return load_datasets(store, rows, 0, progress, runtime)[0]
    except Error as error:
        parser.error(str(error))


def gpu_schedules(parser: argparse.ArgumentParser, store: Path, rows: int) -> Dataset:
    datasets = datasets_of(parser, store, rows, "tvm")
    if not datasets or not set(GPUS) <= set(datasets[0].devices):
        parser.error(f"{store} needs schedules timed on {', '.join(GPUS)}")
    return datasets[0]


def validation_split(data: Dataset) -> Split:
    """It leaves out the workloads that a split by workload tests on."""
    return by_workload(by_workload(data).train, VALIDATED_FROM)


def in_validation(data: Dataset) -> NDArray[np.bool]:
    return (data.workload_draw >= VALIDATED_FROM) & (data.workload_draw < TRAINED_BELOW)
