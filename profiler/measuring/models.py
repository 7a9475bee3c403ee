"""A model as it is to be run: read, sized and converted, with what it takes to find its weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import onnx

from cdmpp.e2e.case import Case
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.fusion.channel_blocks import with_reorders
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.loading.load import Loaded
from cdmpp.e2e.loading.network import load_several
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.operators.onnx_inference import Value
from cdmpp.e2e.passes.convert import converted
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.errors import Error
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.operands import Array, random_values
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask, runnable_task
from cdmpp.zoo.dtypes import is_quantised
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import unrolled


@dataclass(frozen=True)
class RunnableModel:
    label: str
    proto: onnx.ModelProto  # without its large weights
    graph: Graph
    unfolded: Graph  # with the nodes that work on weights alone
    known: Mapping[str, Value]  # the small constants
    batch: int
    converted: bool
    assumptions: tuple[str, ...]
    warnings: tuple[tuple[str, str], ...]  # each a code and a message
    frozen: frozenset[str] | None = None  # the constants that are not trained, if the model says so
    case: Case = field(default_factory=Case)  # how PyTorch is to run it
    module_shapes: Mapping[str, tuple[int, ...]] | None = None  # of the inputs, if `label` names a PyTorch module

    @property
    def quantised(self) -> bool:
        return any(tensor.packed for tensor in self.graph.tensors.values())

    def random_inputs(self) -> dict[str, Array]:
        return random_values(self.graph, [name for name in self.graph.leaves if not self.graph.tensors[name].constant])


def read_models(names: Iterable[str], sizes: Sizes, dtype: str | None, setup: Setup) -> list[RunnableModel]:
    if dtype and is_quantised(dtype):
        raise Error(f"--dtype {dtype} cannot apply: a real run needs the scales of a model that was quantised.")
    if dtype == "tf32" and not setup.tf32:
        raise Error(
            f"--dtype tf32 cannot apply: {setup.runtime} does not run it on {setup.provider}. Use --dtype fp32."
        )
    opened = [(label, unrolled(network)) for label, network in (open_model(x, may_run_code=True) for x in names)]
    loaded = load_several([network for _, network in opened], sizes)
    return [model_of(*source, one, dtype) for source, one in zip(opened, loaded, strict=True)]


def model_of(label: str, network: Network, loaded: Loaded, dtype: str | None) -> RunnableModel:
    graph = converted(loaded.graph, dtype.replace("tf32", "fp32")) if dtype else loaded.graph
    return RunnableModel(
        label=label,
        proto=network.model,
        graph=graph,
        unfolded=loaded.traced.graph,
        known=dict(loaded.traced.values),
        batch=loaded.batch,
        converted=graph.tensors != loaded.graph.tensors,
        assumptions=(*network.assumptions, *loaded.assumptions),
        warnings=(*network.warnings, *loaded.warnings),
        frozen=loaded.frozen,
        module_shapes=loaded.module_shapes,
    )


def runnable_tasks(models: Iterable[RunnableModel], runtime: str, block: int = 0) -> list[RunnableTask]:
    """The distinct tasks that launch a kernel."""
    runnables: dict[str, RunnableTask] = {}
    chosen = find_runtime(runtime)
    for model in models:
        graph = model.graph
        for graph_pass in chosen.passes(model.case):
            graph = graph_pass(graph)
        for task in with_reorders(chosen.fuse(graph, block), graph.outputs, block):
            if task.kind != "view" and task.key not in runnables:
                runnables[task.key] = runnable_task(task, model.known)
    return list(runnables.values())
