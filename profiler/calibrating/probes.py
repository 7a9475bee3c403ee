"""Whole random networks, and chains of empty kernels. Their times show what a model costs beyond its kernels."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from cdmpp.e2e.ir.graph import Graph, Node, Tensor
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.profiler.calibrating.pool import random_models
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask, runnable_task

CHAINS = (1, 257)  # kernels in each

_FIRST_SEED = 50_000  # far from those whose tasks are measured
_DEPTHS = (1, 2, 3, 4, 6)
_MOST_MACS, _MOST_WEIGHT_BYTES = 1.5e10, 2**28


class Probe(NamedTuple):
    graph: Graph
    runnable: RunnableTask


def _as_one_task(graph: Graph) -> Task:
    return Task("opaque", graph.nodes, tuple(graph.leaves), graph.outputs, graph.tensors)


def network_probes(runtime: str, dtype: str | None) -> Iterator[Probe]:
    for seed, depth in zip(itertools.count(_FIRST_SEED), itertools.cycle(_DEPTHS)):
        (model,) = random_models([seed], runtime, dtype, depth)
        task = _as_one_task(model.graph)
        weights = sum(tensor.bytes for name in task.inputs if (tensor := task.tensors[name]).constant)
        if describe.macs(task) <= _MOST_MACS and weights <= _MOST_WEIGHT_BYTES:
            yield Probe(model.graph, runnable_task(task, model.known))


def chain(length: int) -> RunnableTask:
    names = [f"x{i}" for i in range(length + 1)]
    nodes = tuple(Node(new, "Neg", (old,), (new,), {}, "Neg") for old, new in itertools.pairwise(names))
    graph = Graph(nodes, dict.fromkeys(names, Tensor((1,), "float32")), (names[0],), (names[-1],))
    return runnable_task(_as_one_task(graph), {})
