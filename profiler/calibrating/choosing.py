"""Choose the tasks to measure next: those nearest the centres of KMeans's clusters."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from sklearn.preprocessing import minmax_scale

from cdmpp.e2e.kernels import describe
from cdmpp.e2e.pricing.cpu_library import call_of
from cdmpp.predictor.inputs import call_inputs
from cdmpp.predictor.learning.task_sampling import nearest_to_clusters
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.zoo.cpus import nominal_cpu

_CHOICE = 3  # tasks that are clustered for each that is measured
_MOST_AT_ONCE = 300
_COST_POWER = 0.5  # A task that takes a hundred times as long draws ten times as many clusters.


def representatives(runnables: Sequence[RunnableTask], count: int, seed: int) -> list[RunnableTask]:
    """`count` tasks, the costliest first. Tasks are told apart by their operators and shapes, under any runtime."""
    if count >= len(runnables):
        return sorted(runnables, key=lambda runnable: -describe.macs(runnable.task))
    calls = [call_of(x.task, describe.workload(x.task, describe.own_dtype(x.task) or "fp32")) for x in runnables]
    inputs = call_inputs(calls, [nominal_cpu(1, 64)] * len(calls))
    points, tasks = minmax_scale(inputs.task), np.arange(len(calls))
    return [runnables[i] for i in nearest_to_clusters(points, tasks, count, seed, inputs.base_us**_COST_POWER)]


def chosen_from(pool: Iterator[RunnableTask], at_first: int) -> Iterator[RunnableTask]:
    """An endless supply. Each clustering is of tasks that are new, and twice as large as the last."""
    for seed in itertools.count():
        count = min(at_first * 2**seed, _MOST_AT_ONCE)
        chosen = representatives(list(itertools.islice(pool, _CHOICE * count)), count, seed)
        yield from (chosen[i] for i in np.random.default_rng(seed).permutation(len(chosen)))
