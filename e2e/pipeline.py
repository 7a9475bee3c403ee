"""The whole way from a graph to a timeline on one device."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from cdmpp.e2e import describe
from cdmpp.e2e.correction import CALL, GAP, Load, corrected_us, load_of, saved_copies, weight_mib
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.fuse import fuse
from cdmpp.e2e.graph import Graph, Node, Tensor
from cdmpp.e2e.memory import peak_memory
from cdmpp.e2e.onnxruntime.layouts import with_reorders
from cdmpp.e2e.precision import Precision
from cdmpp.e2e.price import Price, price
from cdmpp.e2e.replay import replay
from cdmpp.e2e.task import Task
from cdmpp.errors import ModelError
from cdmpp.predictor.workload import WIDTH
from cdmpp.zoo.catalogue import Device


@dataclass(frozen=True)
class Step:
    task: Task
    price: Price
    start_us: float
    phase: str | None = None  # of a decoder's work: prefill or decode
    runs: int = 1


@dataclass(frozen=True)
class Timeline:
    steps: tuple[Step, ...]  # the kernels, in the order that they start
    tasks: tuple[Task, ...]  # the views too
    latency_us: float
    interval_us: tuple[float, float]
    macs: int
    peak_memory_bytes: int
    dtype: str  # of most of the work
    fallback_share: float
    unmeasured_share: float  # of the latency, in kinds of kernel and dtypes that were never timed on this device
    widened: str | None  # the model's own 8-bit type, if the device runs those kernels in a wider one


def timeline(graph: Graph, precision: Precision, estimator: Estimator) -> Timeline:
    device, graph, constants = precision.device, precision.convert(graph), estimator.correction
    tasks = fuse(graph, estimator.runtime, block := estimator.block(device))
    if all(task.kind == "view" for task in tasks):
        graph = _copying_outputs(graph)
        tasks = fuse(graph, estimator.runtime, block)
    flow = with_reorders(tasks, graph.outputs, block) if block else tasks
    prices = price(flow, precision, estimator)
    if constants:
        loads = loads_of(flow, prices, device)
        prices = {task: replace(cost, latency_us=corrected_us(loads[task], constants)) for task, cost in prices.items()}
    gap = constants.get(GAP, device.launch_gap_us)
    spans = replay(flow, {task: cost.latency_us for task, cost in prices.items()}, gap)
    latency = max(span.end for span in spans.values()) + constants.get(CALL, 0)

    macs = {task: describe.macs(task) for task in prices}
    work, measured = Counter[str](), estimator.measured(device)
    fallback = unmeasured = 0.0
    for task, cost in prices.items():
        work[cost.workload.dtype] += macs[task] + 1
        fallback += cost.latency_us * (cost.source == "fallback")
        kinds = measured if device.is_cpu else [cost.workload.shape.kind]  # A calibration takes in every kind.
        timed = {_sibling(dtype) for kind in kinds for dtype in measured.get(kind, ())}
        unmeasured += cost.latency_us * (task.kind == "routine" or _sibling(cost.workload.dtype) not in timed)
    converted = precision.products and WIDTH[precision.products] == 1
    eight_bit = {task for task, cost in prices.items() if converted and WIDTH[cost.workload.dtype] == 1}
    (low, high), busiest = estimator.interval(device), work.most_common(1)[0][0]
    return Timeline(
        steps=tuple(Step(task, prices[task], span.start) for task, span in spans.items() if task in prices),
        tasks=tuple(flow),
        latency_us=latency,
        interval_us=(latency * low, latency * high),
        macs=sum(macs.values()),
        peak_memory_bytes=peak_memory(graph, tasks, eight_bit),
        dtype=busiest if WIDTH[busiest] == 1 else precision.products or busiest,
        fallback_share=fallback / latency,
        unmeasured_share=unmeasured / latency,
        widened=next((c.own for c in prices.values() if c.own and WIDTH[c.own] == 1 < WIDTH[c.workload.dtype]), None),
    )


def loads_of(tasks: Iterable[Task], prices: Mapping[Task, Price], device: Device) -> dict[Task, Load]:
    """`tasks` are in order, with the views. The copies that a view saves count for the kernel after it."""
    weights = sum(weight_mib(task, cost.workload) for task, cost in prices.items())
    loads, copies = {}, 0
    for task in tasks:
        copies += saved_copies(task)
        if cost := prices.get(task):
            loads[task], copies = load_of(task, cost.workload, cost.latency_us, device, weights, copies), 0
    return loads


def _copying_outputs(graph: Graph) -> Graph:
    """A model that computes nothing still has to fill the caller's buffers."""
    sources = {f"{name} (copy)": name for name in graph.outputs if graph.tensors[name].size}
    if not sources or (graph.inputs and not any(graph.tensors[name].size for name in graph.inputs)):
        raise ModelError("The model launches no kernel at these sizes: its inputs or its outputs are empty.")
    copies = tuple(Node(copy, "Cast", (name,), (copy,), {}, "Identity") for copy, name in sources.items())
    tensors = {copy: Tensor(graph.tensors[name].shape, graph.tensors[name].dtype) for copy, name in sources.items()}
    return Graph(graph.nodes + copies, {**graph.tensors, **tensors}, graph.inputs, tuple(sources))


def _sibling(dtype: str) -> str:
    """bf16 and fp16 run on the same units, so a measurement of either stands for both."""
    return "fp16" if dtype == "bf16" else dtype
