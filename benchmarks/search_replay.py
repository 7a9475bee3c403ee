"""Replay a search offline on the GPU logs, where the time of every candidate is known.

    python benchmarks/search_replay.py STORE

A task's logged schedules are its search space. Each round measures the 16 that a cost model ranks first, and updates
the model, up to 128 trials. The network was trained on the source GPU, without the searched workloads. XGBoost learns
only from the search's own trials, as MetaSchedule's does, but reads our features. Each figure is the best time found
over the best in the log, as a geometric mean over the tasks.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from adaptation import CASES, ROWS, source_network
from support.boosted_trees import grow, predict_with_trees
from support.printing import print_table
from support.schedule_data import gpu_schedules

from cdmpp.predictor.learning.adapt import adapt
from cdmpp.predictor.learning.fit import predicted
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.metrics import Times
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.splits import by_workload
from cdmpp.profiler.tuning.learning import online_recipe

BATCH, TRIALS, SHOWN = 16, 128, (16, 32, 64, 128)
_FEWEST_SCHEDULES, _MOST_TASKS = 256, 16

Ranker = Callable[[Dataset, Dataset], Times]  # from the trials so far, the predicted times of all candidates


def replay(task: Dataset, rank: Ranker) -> Times:
    """The best so far after each trial, over the best of all."""
    tried = np.zeros(0, np.intp)
    while len(tried) < TRIALS:
        order = np.argsort(rank(task.take(tried), task), kind="stable")
        tried = np.concatenate([tried, order[~np.isin(order, tried)][:BATCH]])
    return np.asarray(np.minimum.accumulate(task.samples.latency_us[tried]) / task.samples.latency_us.min())


def rankers(start: Network, source: Dataset, seed: int) -> Iterator[tuple[str, Ranker]]:
    def at_random(tried: Dataset, task: Dataset) -> Times:
        return np.random.default_rng(seed).random(len(task))

    def trees(tried: Dataset, task: Dataset) -> Times:
        return predict_with_trees(grow(tried, None, 50), task).latency_us if tried else at_random(tried, task)

    def network(method: str | None) -> Ranker:
        state = [start]

        def rank(tried: Dataset, task: Dataset) -> Times:
            if method and tried:
                state[0] = adapt(state[0], tried.samples, source.samples.inputs, online_recipe(method), len(tried))
            return predicted(state, task.samples.inputs).latency_us

        return rank

    yield from {"random": at_random, "XGBoost": trees, "not adapted": network(None)}.items()
    yield from ((method, network(method)) for method in ("finetune", "moses"))


def rows(data: Dataset, case: str) -> Iterator[list[str]]:
    source, target = (data.take(data.devices == name) for name in CASES[case][1:])
    unseen = by_workload(target).test
    source = source.take(~np.isin(source.workload_draw, unseen.workload_draw))
    names, sizes = np.unique(unseen.tasks, return_counts=True)
    tasks = [unseen.take(unseen.tasks == name) for name in names[sizes >= _FEWEST_SCHEDULES][:_MOST_TASKS]]
    start, found = source_network(source), dict[str, list[Times]]()
    for seed, task in enumerate(tasks):
        shuffled = task.take(np.random.default_rng(seed).permutation(len(task)))  # A log's order tells its best.
        for name, rank in rankers(start, source, seed):
            found.setdefault(name, []).append(replay(shuffled, rank))
    curves = {name: np.exp(np.log(runs).mean(0)) for name, runs in found.items()}
    for name, curve in curves.items():
        reached = np.flatnonzero(curve <= curves["XGBoost"][-1])
        label = f"{case}, {len(tasks)} tasks of {np.median([len(task) for task in tasks]):.0f}"
        yield [label, name, *(f"{curve[n - 1]:.3f}" for n in SHOWN), str(reached[0] + 1) if len(reached) else "never"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    torch.set_num_threads(1)
    data = gpu_schedules(parser, parser.parse_args().store, ROWS)
    header = ["Case", "Cost model", *(f"{n} trials" for n in SHOWN), "Trials to XGBoost's final"]
    print_table(header, (row for case in ("k80-v100", "v100-mi50") for row in rows(data, case)), labels=2)


if __name__ == "__main__":
    main()
