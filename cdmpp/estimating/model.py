"""A model that is opened once, and then estimated at any number of cases on any number of devices."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from cdmpp.e2e.case import Case
from cdmpp.e2e.estimator import Estimator, choose_estimator
from cdmpp.e2e.formats.names import HUB
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import format_shape
from cdmpp.e2e.ir.task import Task, per_structure
from cdmpp.e2e.kernels.describe import shape_of
from cdmpp.e2e.loading.shared_flags import Flag, skipping_strays
from cdmpp.e2e.pricing.interval import Interval
from cdmpp.e2e.replay.timeline import TimedKernel, by_operator, written_out
from cdmpp.e2e.request import Graphs, Outcome, Request
from cdmpp.e2e.transfer import transfer_us
from cdmpp.errors import DeviceError, Error, ModelError, some_of
from cdmpp.estimating import notices
from cdmpp.estimating.costs import Cost
from cdmpp.predictor.workload import Conv, ConvGradient, Pool
from cdmpp.result import FORMAT_VERSION, Estimate, ExplainedProgram, Kernel
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import Repeats, all_inputs

PathLike = str | os.PathLike[str]

_NODES_IN_A_LAYER = 4


class Target(NamedTuple):
    device: Device
    estimator: Estimator


def device_of(device: object) -> Device:
    if not isinstance(device, str | os.PathLike | Device):
        raise DeviceError(f"The device must be a name or a path, not {type(device).__name__}.")
    return device if isinstance(device, Device) else find_device(device)


def target_of(
    device: object, runtime: str | None = None, predictor: PathLike | None = None, database: PathLike | None = None
) -> Target:
    spec = device_of(device)
    estimator = choose_estimator(spec, runtime, predictor, database)
    if estimator.has_stale_correction:
        from cdmpp.profiler.calibrating.from_timings import refitted

        estimator = refitted(estimator, spec)
    return Target(spec, estimator)


@dataclass(frozen=True)
class Study:
    """An estimate, with what diffs and reports need beside it."""

    estimate: Estimate
    device: Device
    costs: tuple[Cost, ...]  # in the graph's order


class OpenModel:
    def __init__(self, model: Any, example_inputs: Any = None, label: str | None = None) -> None:
        self._model, self._example_inputs = model, example_inputs
        self._opened: dict[bool, tuple[Network, Graphs]] = {}  # by whether it is built for serving
        # A Hub model is a module under PyTorch and else a serving graph, so it is opened once the runtime is known.
        self._is_on_hub = isinstance(model, str) and model.lower().startswith(HUB)
        self._serving = self._is_on_hub
        own_label: str = model if self._is_on_hub else self._open()
        self.label = label or own_label
        self.strays: dict[Flag, str] = {}  # the flags that name nothing in this model, each with its message

    def _open(self) -> str:
        label, network = open_model(self._model, self._example_inputs, may_run_code=True, serving=self._serving)
        self._opened[self._serving] = network, Graphs()
        return label

    @property
    def network(self) -> Network:
        """As the latest run had it."""
        if self._serving not in self._opened:
            self._open()
        return self._opened[self._serving][0]

    def run(self, target: Target, case: Case, *, strict: bool = False, shared: bool = False) -> "Run":
        """If the case is `shared` with other models, flags that name nothing in this one are noted and left out."""
        self._serving = self._is_on_hub and not (target.estimator.runtime.is_pytorch or case.train)
        network, graphs = self.network, self._opened[self._serving][1]

        def attempt(own: Case) -> Run:
            request = Request(network, own, target.device, target.estimator, graphs)
            return Run(self.label, own, request, request.run())

        run = skipping_strays(attempt, case, self.strays) if shared else attempt(case)
        if strict and run.outcome.timeline.fallback_share:
            raise ModelError(f"{notices.fallbacks(run.outcome.timeline)} --strict allows no fallback price.")
        return run

    def run_among_others(self, target: Target, case: Case, *, strict: bool) -> "Run":
        """An error then has to say which model it is about."""
        try:
            return self.run(target, case, strict=strict, shared=True)
        except Error as error:
            raise type(error)(f"{self.label}: {error}") from None


class _Listed(NamedTuple):
    """A kernel in one of the layers that it stands for."""

    name: str
    timed: TimedKernel
    start_us: float
    layer: str  # the prefix of the written layer's names
    copy: str  # and of this one's

    def renamed(self, nodes: tuple[str, ...]) -> tuple[str, ...]:
        return nodes if self.layer == self.copy else tuple([name.replace(self.layer, self.copy, 1) for name in nodes])


@dataclass(frozen=True)
class Run:
    label: str
    case: Case  # without the flags that were left out
    request: Request
    outcome: Outcome

    def estimate(self, *, kernels: bool = True, explain: str | None = None) -> Estimate:
        request, outcome, device = self.request, self.outcome, self.request.device
        loaded, run, generation, estimator = outcome.loaded, outcome.timeline, outcome.generation, request.estimator
        usable = estimator.runtime.usable_bytes(device)
        return Estimate(
            format_version=FORMAT_VERSION,
            model=self.label,
            device=device.name,
            device_title=device.title,
            runtime=estimator.runtime.name,
            dtype=run.dtype,
            weight_dtype=request.weight_dtype,
            batch=loaded.batch,
            streams=int(request.case.streams),
            inputs=self.inputs,
            latency_ms=_ms(run.latency_us),
            interval_ms=_range_ms(run.latency_us, run.interval),
            interval_widened_by=run.interval.reasons,
            critical_path_ms=_ms(min(run.critical_path_us, run.latency_us)),
            transfer_ms=_ms(transfer_us(request.written.model, outcome, device)),
            throughput_per_s=round(loaded.batch / run.latency_us * 1e6, 6),
            prompt_tokens=generation.prompt_tokens if generation else None,
            output_tokens=generation.output_tokens if generation else None,
            ttft_ms=_ms(generation.first_token_us) if generation else None,
            tpot_ms=_ms(generation.next_token_us) if generation else None,
            kv_cache_bytes=generation.kv_cache_bytes if generation else None,
            macs=run.macs,
            peak_memory_bytes=run.peak_memory_bytes,
            device_memory_bytes=device.memory_bytes,
            usable_memory_bytes=usable,
            fits=run.peak_memory_bytes <= usable,
            evidence=estimator.evidence(device),
            estimator_id=estimator.fingerprint(device),
            fallback_share=run.fallback_share,
            assumptions=tuple(notices.assumptions(request, outcome)),
            warnings=tuple(notices.warnings(request, outcome)),
            kernels=tuple(self._kernels()) if kernels else (),
            explanation=() if explain is None else tuple(self._explained(explain)),
            gpus=int(request.case.gpus),
            kv_dtype=request.types.kv_dtype or (generation.kv_dtype if generation else None),
            tokens_per_s=round(loaded.batch * generation.output_tokens / run.latency_us * 1e6, 6)
            if generation
            else None,
            ttft_interval_ms=_range_ms(generation.first_token_us, outcome.interval("ttft_ms")) if generation else None,
            tpot_interval_ms=_range_ms(generation.next_token_us, outcome.interval("tpot_ms")) if generation else None,
        )

    def study(self, explain: str | None = None) -> Study:
        return Study(self.estimate(explain=explain), self.request.device, tuple(self._costs()))

    @property
    def inputs(self) -> dict[str, tuple[int, ...]]:
        """The shapes of the whole model's inputs, with the cache of every layer."""
        graph = self.outcome.loaded.graph
        return {name: graph.tensors[own].shape for name, own in all_inputs(self.request.written, graph.inputs).items()}

    @functools.cached_property
    def _written(self) -> list[TimedKernel]:
        kernels = self.outcome.timeline.kernels
        return list(by_operator(kernels) if self.request.estimator.runtime.is_pytorch else kernels)

    @functools.cached_property
    def _listed(self) -> list[_Listed]:
        """Every kernel of every layer, in the order that they start."""
        listed, seen = [], defaultdict[TimedKernel, int](int)
        for index, (timed, layer, copy) in enumerate(written_out(self._written, self._repeats)):
            start_us = timed.start_us + timed.offsets_us[seen[timed]]
            seen[timed] += 1
            listed.append(_Listed(f"{timed.task.kind}_{index}", timed, start_us, layer, copy))
        return listed

    @property
    def _repeats(self) -> Repeats:
        return Repeats(self.request.written.repeats)

    def _kernels(self) -> Iterator[Kernel]:
        firsts: dict[TimedKernel, Kernel] = {}
        for x in self._listed:
            if first := firsts.get(x.timed):
                yield _copied(first, x)
            else:
                yield firsts.setdefault(x.timed, _kernel(x))

    def _costs(self) -> Iterator[Cost]:
        written = {timed: _cost(timed) for timed in self._written}
        listed = {(x.timed, x.copy): x for x in self._listed}
        in_graph = sorted(self._written, key=lambda timed: (timed.phase == "decode", timed.position))
        for timed, layer, copy in written_out(in_graph, self._repeats):
            cost, own = written[timed], listed[timed, copy]
            yield cost._replace(layer=cost.layer.replace(layer, copy), kernel=own.name, nodes=own.renamed(cost.nodes))

    def _explained(self, wanted: str) -> Iterator[ExplainedProgram]:
        from cdmpp.estimating.explanation import explained

        holders = [x for x in self._listed if wanted in x.renamed(x.timed.task.node_names)]
        if holders and all(x.name != wanted for x in self._listed):
            written = wanted.replace(holders[0].copy, holders[0].layer, 1)
            return explained(written, {x.name: x.timed for x in holders})
        return explained(wanted, {x.name: x.timed for x in self._listed})


def _ms(microseconds: float) -> float:
    return round(microseconds / 1e3, 6)


def _range_ms(microseconds: float, interval: Interval) -> tuple[float, float]:
    low, high = interval.factors
    return _ms(microseconds * low), _ms(microseconds * high)


def _kernel(listed: _Listed) -> Kernel:
    timed, task, cost = listed.timed, listed.timed.task, listed.timed.price
    return Kernel(
        name=listed.name,
        kind=task.kind,
        dtype=cost.workload.dtype,
        nodes=listed.renamed(task.node_names),
        ops=task.ops,
        start_us=round(listed.start_us, 4),
        latency_us=round(timed.duration_us, 4),
        bound=cost.bound,
        source=cost.source,
        phase=timed.phase,
        runs=timed.runs,
        schedule=cost.programs[0][0].origin if cost.programs else None,
        shape=_shape_text(task),
        flops=cost.flops,
        bytes=cost.bytes,
        unit=timed.unit,
        critical=timed.critical,
    )


def _copied(first: Kernel, listed: _Listed) -> Kernel:
    """The kernel of a repeated layer's first copy, in a further one."""
    kernel = object.__new__(Kernel)  # A frozen class sets its fields one by one, which is slow for thousands.
    nodes = listed.renamed(listed.timed.task.node_names)
    vars(kernel).update(vars(first), name=listed.name, nodes=nodes, start_us=round(listed.start_us, 4))
    return kernel


def _cost(timed: TimedKernel) -> Cost:
    task, price = timed.task, timed.price
    main = task.having(ops.CONTRACTIONS | ops.POOLS) or task.nodes
    layer = some_of(list(dict.fromkeys(node.name for node in main)), _NODES_IN_A_LAYER)
    latency = round(price.latency_us, 4)
    return Cost(
        layer, " ".join(task.ops), _shape_text(task), price.workload.dtype, latency, timed.runs, None, task.node_names
    )


@per_structure
def _shape_text(task: Task) -> str:
    match shape := shape_of(task):
        case ConvGradient():
            text = f"{format_shape(shape.kernel)}, gradient of {format_shape(task.tensors[task.outputs[0]].shape)}"
        case Conv() | Pool():
            (node,) = task.having(ops.CONVOLUTIONS | ops.POOLS)
            source, out = (format_shape(task.tensors[name].shape) for name in (node.inputs[0], node.output))
            groups = f" in {shape.groups} groups" if isinstance(shape, Conv) and shape.groups > 1 else ""
            text = f"{format_shape(tuple(node.attrs['kernel']))}{groups}, {source} to {out}"
        case _:
            text = shape.text() or format_shape(task.tensors[task.outputs[0]].shape)
    return f"{task.kind} {text}"
