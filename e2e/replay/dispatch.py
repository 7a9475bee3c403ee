"""A device's execution units: which one runs a kernel, and how much of the device the kernel leaves to others."""

from collections.abc import Mapping

from cdmpp.e2e.ir.dag import Dag
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.price import Price
from cdmpp.e2e.replay.queues import STREAM, Job, Span, replay, replay_in_turn
from cdmpp.predictor.workload import MATRIX_KINDS, Tiling, reference_tiling
from cdmpp.zoo.catalogue import Device

LINK = "link"  # the unit that joins a GPU to its peers
MOST_STREAMS = 32  # A GPU has no more hardware queues.
_SMALL_TILE = Tiling(64, 64)  # A library takes one such for a product that large tiles would spread over few SMs.


def engine_of(cost: Price, device: Device) -> str:
    return STREAM if not device.engines else "matrix" if cost.workload.shape.kind in MATRIX_KINDS else "vector"


def unit_name(task: Task, cost: Price, device: Device, span: Span) -> str:
    """A collective takes its turn on a stream like any kernel, but its work is the link's."""
    return LINK if task.kind == "collective" else f"{engine_of(cost, device)} {span.unit}"


def dispatch(
    flow: Dag[Task], prices: Mapping[Task, Price], device: Device, streams: int, gap: float
) -> dict[Task, Span]:
    """The quickest replay on up to `streams` streams. An engine would leave a stream unused that did harm."""
    if streams == 1 and not device.engines:
        return replay_in_turn(flow, {task: cost.latency_us for task, cost in prices.items()}, gap)
    jobs = {task: _job(task, cost, device) for task, cost in prices.items()}
    replays = []
    for count in range(1, min(streams, MOST_STREAMS) + 1):
        units = {engine: count * number for engine, number in (device.engines or {STREAM: 1}).items()}
        replays.append(spans := replay(flow, jobs, gap, units))
        if all(span.unit + 1 < units[jobs[task].engine] for task, span in spans.items()):
            break
    return min(replays, key=lambda spans: round(max(span.end for span in spans.values()), 6))


def _job(task: Task, cost: Price, device: Device) -> Job:
    """A kernel holds the SMs that it has blocks for, however well it uses them, for all its time but the launch."""
    if device.is_cpu:  # Each kernel takes every thread.
        return Job(cost.latency_us)
    if task.kind == "collective":
        return Job(cost.latency_us, engine_of(cost, device))
    shape, roof, time = cost.workload.shape, cost.roof, cost.latency_us
    tiling = _SMALL_TILE if shape.kind in MATRIX_KINDS else reference_tiling(shape)
    held = min(1.0, tiling.blocks(shape.nest) / device.sm_count) * (1 - roof.launch / time)
    return Job(time, engine_of(cost, device), min(1.0, max(held, roof.compute / time)), min(1.0, roof.memory / time))
