"""A graph cut into kernels. That depends on little of the device, so the cuts are kept for the next one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field

import networkx as nx

from cdmpp.e2e.fusion.channel_blocks import with_reorders
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.passes.convert import converted
from cdmpp.e2e.passes.copy_outputs import copy_outputs
from cdmpp.e2e.replay.memory import peak_memory
from cdmpp.e2e.runtimes.runtime import Runtime


@dataclass(frozen=True)
class Cut:
    graph: Graph  # in the dtype that it runs in
    tasks: "nx.DiGraph[Task]"
    flow: "nx.DiGraph[Task]"  # the tasks, and the changes of layout between them
    _peaks: dict[frozenset[Task], int] = field(default_factory=dict)

    @functools.cached_property
    def macs(self) -> dict[Task, int]:
        return {task: describe.macs(task) for task in self.flow}

    def peak_memory(self, eight_bit: Collection[Task], *, in_order: bool) -> int:
        if (key := frozenset(eight_bit)) not in self._peaks:
            self._peaks[key] = peak_memory(self.graph, self.tasks, key, in_order=in_order)
        return self._peaks[key]


class Cutter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._cuts: dict[object, Cut] = {}

    def cut(self, storage: str | None, runtime: Runtime, block: int, passes: tuple[Pass, ...] = ()) -> Cut:
        if (key := (storage, runtime.name, block, passes)) not in self._cuts:
            graph = converted(self._graph, storage)
            for graph_pass in passes:
                graph = graph_pass(graph)
            tasks = runtime.fuse(graph, block)
            if all(task.kind == "view" for task in tasks):
                graph = copy_outputs(graph)
                tasks = runtime.fuse(graph, block)
            self._cuts[key] = Cut(graph, tasks, with_reorders(tasks, graph.outputs, block) if block else tasks)
        return self._cuts[key]
