"""Run a whole model for real: in ONNX Runtime, or in TVM's virtual machine over its tasks."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx

from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.loading.load import model_inputs
from cdmpp.e2e.lowering.to_onnx import UnwritableError, to_onnx
from cdmpp.e2e.operators import RELAX, RELAY
from cdmpp.e2e.operators.onnx_inference import read_type
from cdmpp.errors import ModelError
from cdmpp.profiler.measuring import weights
from cdmpp.profiler.measuring.backends.backend import Program
from cdmpp.profiler.measuring.backends.onnxruntime import load_model
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.models import Model
from cdmpp.profiler.measuring.operands import Array, Operand, arrays, operands_of
from cdmpp.profiler.measuring.timing import WARM_UP, Budget, Timing, repeat
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.measuring.workers.process import Worker, WorkerError
from cdmpp.zoo.cpus import usable_cores

_REPEAT_S = 0.001


class Ready(NamedTuple):
    program: Program
    weights: weights.Origin
    rewritten: bool  # it runs from the graph that cdmpp made of it


class Measured(NamedTuple):
    timing: Timing
    weights: weights.Origin
    rewritten: bool


@dataclass(frozen=True)
class Plan:
    model: Model
    setup: Setup
    host: Host
    schedules: Mapping[str, str] = field(default_factory=dict)  # for tvm, by the key of the task

    def ready(self) -> Ready:
        graph, stored = self.model.graph, weights.read_stored(self.model)
        data = [name for name in graph.leaves if not graph.tensors[name].constant]
        feeds = dict(zip(data, arrays(operands_of(graph, data, {})), strict=True))
        if self.setup.runtime == "onnxruntime" and self._runs_as_it_is(stored.model):
            return self._as_it_is(stored, feeds)
        constants, origin = weights.constants_of(self.model, stored)
        if self.setup.runtime == "tvm":
            from cdmpp.profiler.measuring.backends.tvm_model import virtual_machine

            program = virtual_machine(graph, TvmBackend(self.setup, self.host), self.schedules, feeds | constants)
            return Ready(program, origin, rewritten=True)
        return Ready(load_model(self.setup, _written(graph), constants, feeds, wholly=False), origin, rewritten=True)

    def _runs_as_it_is(self, proto: onnx.ModelProto) -> bool:
        """Unless it was converted, resized, or read into operators that only cdmpp knows."""
        tensors = self.model.graph.tensors
        resized = any(
            isinstance(stated, int) and stated > 0 and stated != size
            for name, typed in model_inputs(proto).items()
            if name in self.model.graph.inputs
            for stated, size in zip(typed.shape or (), tensors[name].shape, strict=False)
        )
        # The file does not run at another batch than its graph was written for, nor with a batch written as 0.
        traced, stated = self.model.unfolded.tensors, (read_type(info.type).shape for info in proto.graph.input)
        resized |= any(traced[name].shape != tensors[name].shape for name in self.model.graph.inputs)
        resized |= any(shape and len(shape) > 1 and shape[0] == 0 for shape in stated)
        ours = any(node.domain in (RELAY, RELAX) for node in proto.graph.node)
        return not (resized or ours or self.model.converted)

    def _as_it_is(self, stored: weights.Stored, feeds: dict[str, Array]) -> Ready:
        graph, inputs = self.model.graph, model_inputs(stored.model)
        given = [name for name in inputs if name in graph.inputs and name not in feeds]  # weights that are inputs
        feeds |= dict(zip(given, arrays(operands_of(graph, given, {})), strict=True))
        for name, typed in inputs.items():
            if name not in feeds:  # Nothing reads it, but ONNX Runtime insists on it.
                shape = tuple(size if isinstance(size, int) else 1 for size in typed.shape or ())
                feeds[name] = Operand(shape, typed.dtype).array(0)
        program = load_model(self.setup, stored.model, stored.outside, {x: feeds[x] for x in inputs}, wholly=False)
        return Ready(program, stored.origin(more_random=bool(given)), rewritten=False)


async def measure(plan: Plan, seconds: float, warn: Callable[[str], None]) -> Measured:
    cores = usable_cores()
    async with holding(cores, warn):
        try:
            with contextlib.closing(Worker(cores[: plan.setup.threads])) as worker:
                return await worker.call(_measure, plan, seconds, timeout_s=float("inf"))
        except WorkerError as error:
            raise ModelError(f"{plan.model.label} does not run under {plan.setup.runtime}: {error}.") from None


def _measure(plan: Plan, seconds: float) -> Measured:
    """By the host's clock even on a GPU, since the gaps between its kernels are part of a model's latency."""
    program, origin, rewritten = plan.ready()
    repeat(program.run, WARM_UP)
    budget = Budget(_REPEAT_S, least_repeats=10, precision=0.005, most_s=5 * seconds, least_s=seconds)
    return Measured(repeat(program.run, budget), origin, rewritten)


def _written(graph: Graph) -> onnx.ModelProto:
    try:
        return to_onnx(graph)
    except UnwritableError as error:
        raise RuntimeError(f"it has to be rewritten for these flags or this format, and {error}") from None
