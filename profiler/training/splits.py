"""Cut a dataset by record, by workload or by device. No cut reads a latency."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.errors import DataError
from cdmpp.profiler.training.dataset import Dataset

# A predictor learns from the draws below the first, and is validated on those below the second.
TRAINED_BELOW, VALIDATED_BELOW = 0.8, 0.9


class Split(NamedTuple):
    train: Dataset
    test: Dataset


def draws_of(data: Dataset, unit: str) -> NDArray[np.float64]:
    return data.record_draw if unit == "record" else data.workload_draw


def by_record(data: Dataset) -> Split:
    """The paper's 8:1:1. The middle tenth is for validation, and is on neither side."""
    first, second = (_cut(data, "record", at) for at in (TRAINED_BELOW, VALIDATED_BELOW))
    return Split(data.take(data.record_draw < first), data.take(data.record_draw >= second))


def by_workload(data: Dataset, at: float = TRAINED_BELOW) -> Split:
    held_out = data.workload_draw >= _cut(data, "workload", at)
    return Split(data.take(~held_out), data.take(held_out))


def by_device(data: Dataset, name: str) -> Split:
    """Other parts with the device's chip are on neither side."""
    test = data.take(data.devices == name)
    others = data.chips != test.chips[0]
    if not others.any():
        raise DataError(f"a split by device needs two chips, and the {data.head} records all have that of {name}")
    return Split(data.take(others), test)


def by_sampled_tasks(data: Dataset, count: int, sampling: str, seed: int) -> Split:
    """Of one device's records: those of the tasks to measure, and those of all tasks that are no near twin of one."""
    from cdmpp.predictor.learning.task_sampling import sample_tasks

    if sampling == "random":
        tasks = np.random.default_rng(seed).permutation(np.unique(data.tasks))[:count].tolist()
    else:
        tasks = sample_tasks(data.samples.inputs, data.tasks, count, seed)
    measured = np.isin(data.tasks, tasks)
    others = ~np.isin(data.workload_draw, data.workload_draw[measured])
    if not others.any():
        raise DataError(f"--tasks {count} leaves none of the {len(set(data.tasks))} on {data.devices[0]} to test on")
    return Split(data.take(measured), data.take(others))


def _cut(data: Dataset, unit: str, at: float) -> float:
    """In a small store the cut moves, as little as it takes to leave something on each side."""
    draws = np.unique(draws_of(data, unit))
    if len(draws) < 2:
        raise DataError(f"a split by {unit} needs two different {unit}s, and the {data.head} records have one")
    return float(np.clip(at, draws[1], draws[-1]))
