"""A graph cut into kernels. That depends on little of the device, so the cuts are kept for the next one."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels import describe
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.passes.convert import converted
from cdmpp.e2e.passes.copy_outputs import copy_outputs
from cdmpp.e2e.replay.layers import borders, layer_of
from cdmpp.e2e.replay.memory import peak_memory
from cdmpp.e2e.runtimes.runtime import Runtime
from cdmpp.zoo.networks.repeats import Repeats


@dataclass(frozen=True)
class Cut:
    graph: Graph  # in the dtype that it runs in
    tasks: Dag[Task]
    flow: Dag[Task]  # the tasks, and the changes of layout between them
    repeats: Repeats
    _peaks: dict[frozenset[Task], int] = field(default_factory=dict)

    @functools.cached_property
    def layers(self) -> dict[Task, int]:
        """How many layers each task stands for."""
        if not self.repeats:
            return dict.fromkeys(self.flow, 1)
        return {task: len(self.repeats.copies(layer_of(task, self.repeats))) for task in self.flow}

    @functools.cached_property
    def macs(self) -> dict[Task, int]:
        return {task: describe.macs(task) * self.layers[task] for task in self.flow}

    def peak_memory(self, eight_bit: Collection[Task], *, in_order: bool) -> int:
        if (key := frozenset(eight_bit)) not in self._peaks:
            self._peaks[key] = peak_memory(self.graph, self.tasks, key, self.repeats, in_order=in_order)
        return self._peaks[key]


class Cutter:
    def __init__(self, graph: Graph, repeats: Repeats | None = None) -> None:
        self.graph, self._repeats = graph, repeats or Repeats()
        self._cuts: dict[object, Cut] = {}
        self._shards: dict[int, Cutter] = {}

    def sharded(self, gpus: int) -> "Cutter":
        """For the graph of one of this many GPUs."""
        if gpus > 1 and gpus not in self._shards:
            from cdmpp.e2e.passes.shard import shard

            self._shards[gpus] = Cutter(shard(self.graph, gpus), self._repeats)
        return self._shards.get(gpus, self)

    def cut(self, storage: str | None, runtime: Runtime, block: int, passes: tuple[Pass, ...] = ()) -> Cut:
        if (key := (storage, runtime.name, block, passes)) not in self._cuts:
            graph = converted(self.graph, storage)
            for graph_pass in passes:
                graph = graph_pass(graph)
            kept = borders(graph, self._repeats) if self._repeats and not runtime.fuses_across_layers else []
            tasks = runtime.fuse(replace(graph, outputs=(*graph.outputs, *kept)) if kept else graph, block)
            if all(task.kind == "view" for task in tasks):
                graph = copy_outputs(graph)
                tasks = runtime.fuse(graph, block)
            flow = tasks
            if block:
                from cdmpp.e2e.fusion.channel_blocks import with_reorders

                flow = with_reorders(tasks, graph.outputs, block)
            self._cuts[key] = Cut(graph, tasks, flow, self._repeats)
        return self._cuts[key]
