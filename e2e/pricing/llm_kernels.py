"""Which tasks the fitted formulas of language models' kernels price, in place of the network."""

from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import is_narrow
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.kernels.attention import cache_width
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.pricing.pricer import Pricer
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.llm_kernels.formulas import FittedKernel, fitted_times_us
from cdmpp.predictor.llm_kernels.shapes import Experts
from cdmpp.predictor.workload import Attention, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES, is_quantised, storage_of, width_of

FORMULA_KINDS = ("experts", "collective")  # They have no program, so no pricer can score them.


def formula_times_us(workloads: Mapping[Task, Workload], precision: Precision, pricer: Pricer) -> dict[Task, float]:
    """`workloads` are those of a whole graph."""
    device = precision.priced_device
    kernels = {
        task: FittedKernel(_as_engines_run(task, work, device))
        for task, work in workloads.items()
        if task.kind in FORMULA_KINDS
    }
    if pricer.head == GPU_LIBRARY:
        kernels |= _library_kernels(workloads, precision)
    if not kernels:
        return {}
    times = fitted_times_us(pricer.predictor.llm_kernels_weights, list(kernels.values()), device)
    return dict(zip(kernels, times, strict=True))


def _as_engines_run(task: Task, work: Workload, device: Device) -> Workload:
    """Matrix units that read fp4 take experts' weights as they are, against activations in fp8."""
    has_fp4_weights = any(task.tensors[name].packed == storage_of("fp4") for name in task.inputs)
    if not has_fp4_weights or is_quantised(work.dtype) or not {"fp4", "fp8"} <= set(device.dtypes):
        return work
    packing = work.packing * width_of(work.dtype) / width_of("fp8")
    weights_read = cast(Experts, work.shape).weights_read
    return replace(work, dtype="fp8", packing=packing, extra_traffic=int((packing - 1) * weights_read))


def _library_kernels(workloads: Mapping[Task, Workload], precision: Precision) -> dict[Task, FittedKernel]:
    """Quantised products and latent attention.

    Outside a decoder, an engine calibrates integer activations and convolutional networks ahead of time, so that each
    kernel writes what the next one reads. The network prices those products.
    """
    is_decoder = precision.has_cache or any(
        isinstance(x.shape, Attention) and x.shape.causal for x in workloads.values()
    )
    if not is_decoder and any(task.kind == "conv" for task in workloads):
        return {}
    kernels = {}
    for task, work in workloads.items():
        if isinstance(work.shape, Attention) and work.shape.is_latent:
            if is_decoder or work.shape.q_len == 1:
                packing = min(1, cache_width(task) / width_of(work.dtype))
                kernels[task] = FittedKernel(replace(work, packing=packing))
        elif task.kind == "matmul" and (products := task.having(ops.PRODUCTS)):
            operands = [task.tensors[name] for name in products[0].inputs[:2]]
            if not any(x.constant for x in operands):
                continue
            if not is_quantised(work.dtype):
                if any(x.constant and x.packed for x in operands) and work.packing < 1:
                    kernels[task] = FittedKernel(work)
            elif is_decoder or "float" in DTYPES[work.dtype].storage:
                # Where the graph quantises the activations itself, that is another kernel's work.
                arrives_narrow = all(x.constant or x.packed or is_narrow(x.dtype) for x in operands)
                kernels[task] = FittedKernel(work, quantises=not arrives_narrow)
    return kernels
