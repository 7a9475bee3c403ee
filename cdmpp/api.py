"""`cdmpp.estimate`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from cdmpp import notices
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.formats.sources import open_model
from cdmpp.e2e.pipeline import Step
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.request import Request
from cdmpp.e2e.sizes import Sizes
from cdmpp.errors import DeviceError, ModelError
from cdmpp.explanation import explained
from cdmpp.result import FORMAT_VERSION, Estimate, Kernel
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.finding import find_device


def estimate(
    model: Any,
    device: str | os.PathLike[str] | Device,
    *,
    batch: int | None = None,
    dims: Mapping[str, int | str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    dtype: str | None = None,
    runtime: str | None = None,
    strict: bool = False,
    predictor: str | os.PathLike[str] | None = None,
    weight_dtype: str | None = None,
    prompt_tokens: int | None = None,
    output_tokens: int | None = None,
    example_inputs: Any = None,
    database: str | os.PathLike[str] | None = None,
    explain: str | None = None,
) -> Estimate:
    """Estimate how long `model` takes on `device`, or raise a subclass of `cdmpp.Error`.

    `model` is the path of a model file, "zoo:NAME", an `onnx.ModelProto`, a Relax `tvm.IRModule`, or a
    `torch.nn.Module` with `example_inputs`. It is left unchanged. `device` is a name, or the path of a spec or of
    a calibrated device. The other arguments are the flags of `cdmpp estimate`.
    """
    if not isinstance(device, str | os.PathLike | Device):
        raise DeviceError(f"The device must be a name or a path, not {type(device).__name__}.")
    spec = device if isinstance(device, Device) else find_device(device)
    estimator = choose_estimator(spec, runtime, predictor, database)
    label, network = open_model(model, example_inputs)
    sizes = Sizes(batch, {} if dims is None else dims, {} if shapes is None else shapes, network.default_dims)
    precision = choose_precision(dtype, spec, estimator.runtime, network.dtype)
    request = Request(network, sizes, weight_dtype or network.weight_dtype, precision, estimator)
    outcome = request.run((prompt_tokens, output_tokens))
    loaded, run, generation = outcome.loaded, outcome.timeline, outcome.generation
    if strict and run.fallback_share:
        raise ModelError(f"{notices.fallbacks(run)} --strict allows no fallback price.")
    steps = {f"{step.task.kind}_{index}": step for index, step in enumerate(run.steps)}
    return Estimate(
        format_version=FORMAT_VERSION,
        model=label,
        device=spec.name,
        device_title=spec.title,
        runtime=estimator.runtime,
        dtype=run.dtype,
        weight_dtype=request.weight_dtype,
        batch=loaded.batch,
        inputs={name: loaded.graph.tensors[name].shape for name in loaded.graph.inputs},
        latency_ms=_ms(run.latency_us),
        interval_ms=(_ms(run.interval_us[0]), _ms(run.interval_us[1])),
        throughput_per_s=round(loaded.batch / run.latency_us * 1e6, 6),
        prompt_tokens=generation.prompt_tokens if generation else None,
        output_tokens=generation.output_tokens if generation else None,
        ttft_ms=_ms(generation.first_token_us) if generation else None,
        tpot_ms=_ms(generation.next_token_us) if generation else None,
        kv_cache_bytes=generation.kv_cache_bytes if generation else None,
        macs=run.macs,
        peak_memory_bytes=run.peak_memory_bytes,
        device_memory_bytes=spec.memory_bytes,
        fits=run.peak_memory_bytes <= spec.memory_bytes,
        evidence=estimator.evidence(spec),
        estimator_id=estimator.fingerprint(spec),
        fallback_share=run.fallback_share,
        assumptions=tuple(notices.assumptions(request, outcome)),
        warnings=tuple(notices.warnings(request, outcome)),
        kernels=tuple(_kernel(name, step) for name, step in steps.items()),
        explanation=() if explain is None else tuple(explained(explain, steps)),
    )


def _ms(microseconds: float) -> float:
    return round(microseconds / 1e3, 6)


def _kernel(name: str, step: Step) -> Kernel:
    cost = step.price
    return Kernel(
        name=name,
        kind=step.task.kind,
        dtype=cost.workload.dtype,
        nodes=step.task.node_names,
        ops=step.task.ops,
        start_us=round(step.start_us, 4),
        latency_us=round(cost.latency_us, 4),
        bound=cost.bound,
        source=cost.source,
        phase=step.phase,
        runs=step.runs,
        schedule=cost.programs[0][0].origin if cost.programs else None,
    )
