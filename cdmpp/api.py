"""`cdmpp.estimate`."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx

from cdmpp.e2e.load import load
from cdmpp.e2e.onnx_file import read_onnx
from cdmpp.e2e.pipeline import Step, Timeline, choose_runtime, estimator_id, timeline
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.sizes import Sizes
from cdmpp.errors import DeviceError, ModelError
from cdmpp.predictor.trained import Predictor, shipped_predictor
from cdmpp.result import FORMAT_VERSION, Estimate, Kernel, Notice
from cdmpp.units import format_bytes
from cdmpp.zoo.catalogue import Device, find_device
from cdmpp.zoo.networks import find_network


def estimate(
    model: str | os.PathLike[str] | onnx.ModelProto,
    device: str | os.PathLike[str],
    *,
    batch: int | None = None,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtype: str | None = None,
    runtime: str | None = None,
    strict: bool = False,
    predictor: str | os.PathLike[str] | None = None,
) -> Estimate:
    """Estimate one pass of `model` on `device`, or raise a subclass of `cdmpp.Error`.

    `model` is the path of an ONNX file, "zoo:NAME" or a ModelProto, which is left unchanged. `device` is a catalogue
    name or the path of a spec. The other arguments are the flags of `cdmpp estimate`.
    """
    if not isinstance(device, str | os.PathLike):
        raise DeviceError(f"The device must be a name or a path, not {type(device).__name__}.")
    spec = find_device(device)
    runtime, precision = choose_runtime(runtime, spec), choose_precision(dtype, spec)
    trained = shipped_predictor() if predictor is None else Predictor(Path(predictor))
    label, proto, default_dims = _open(model)
    loaded = load(proto, Sizes(batch, {} if dims is None else dims, {} if shapes is None else shapes, default_dims))
    run = timeline(loaded.graph, precision, runtime, trained)
    if strict and run.fallback_share:
        raise ModelError(f"{_fallbacks(run)} --strict allows no fallback price.")

    assumptions = [*loaded.assumptions, *precision.assumptions]
    if dtype is None and run.dtype == "tf32":
        assumptions.append("fp32 convolutions and matrix products run as tf32. --dtype fp32 turns that off.")
    if trained.measured(spec) and run.unmeasured_share >= 0.25:
        assumptions.append(
            f"{run.unmeasured_share:.0%} of the time is in kinds of kernel, or dtypes, that were not measured on this"
            " part. Those follow from its spec sheet and from other devices."
        )
    return Estimate(
        format_version=FORMAT_VERSION,
        model=label,
        device=spec.name,
        device_title=spec.title,
        runtime=runtime,
        dtype=run.dtype,
        batch=loaded.batch,
        inputs={name: loaded.graph.tensors[name].shape for name in loaded.graph.inputs},
        latency_ms=round(run.latency_us / 1e3, 6),
        interval_ms=(round(run.interval_us[0] / 1e3, 6), round(run.interval_us[1] / 1e3, 6)),
        throughput_per_s=round(loaded.batch / run.latency_us * 1e6, 6),
        macs=run.macs,
        peak_memory_bytes=run.peak_memory_bytes,
        device_memory_bytes=spec.memory_bytes,
        fits=run.peak_memory_bytes <= spec.memory_bytes,
        evidence=trained.evidence(spec),
        estimator_id=estimator_id(trained, runtime, spec),
        fallback_share=run.fallback_share,
        assumptions=tuple(assumptions),
        warnings=_warnings(run, spec),
        kernels=tuple(_kernel(i, step) for i, step in enumerate(run.steps)),
    )


def _open(model: object) -> tuple[str, onnx.ModelProto, Mapping[str, int]]:
    if isinstance(model, onnx.ModelProto):
        return str(model.graph.name or "model"), model, {}
    if isinstance(model, str) and model.lower().startswith("zoo:"):
        network = find_network(model[len("zoo:") :])
        return model, network.build(), network.default_dims
    if isinstance(model, str | os.PathLike):
        return os.fspath(model), read_onnx(model), {}
    raise ModelError(f"The model must be a path or an onnx.ModelProto, not {type(model).__name__}.")


def _kernel(index: int, step: Step) -> Kernel:
    cost = step.price
    return Kernel(
        name=f"{step.task.kind}_{index}",
        kind=step.task.kind,
        dtype=cost.workload.dtype,
        nodes=step.task.node_names,
        ops=step.task.ops,
        start_us=round(step.start_us, 4),
        latency_us=round(cost.latency_us, 4),
        bound=cost.bound,
        source=cost.source,
    )


def _warnings(run: Timeline, device: Device) -> tuple[Notice, ...]:
    notices = []
    if run.fallback_share:
        advice = (
            f"Their roofline price is {run.fallback_share:.1%} of the latency. It may be far too low:"
            " for an unknown operator it counts memory traffic, and neither it nor `macs` counts arithmetic."
        )
        notices.append(Notice("fallback", f"{_fallbacks(run)} {advice}"))
    if run.peak_memory_bytes > device.memory_bytes:
        need, have = format_bytes(run.peak_memory_bytes), format_bytes(device.memory_bytes)
        notices.append(Notice("does-not-fit", f"The model needs {need} and does not fit the {have} of {device.name}."))
    return tuple(notices)


def _fallbacks(run: Timeline) -> str:
    tasks = [step.task for step in run.steps if step.price.source == "fallback"]
    counts = Counter(
        task.ops[0] if task.kind == "opaque" else f"{task.kind} in {task.tensors[task.inputs[0]].dtype}"
        for task in tasks
    )
    listed = ", ".join(f"{count} {what}" for what, count in counts.most_common())
    return f"The predictor cannot price some kernels: {listed} (the first is at the node '{tasks[0].node_names[0]}')."
