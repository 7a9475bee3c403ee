"""The formulas of a language model's kernels. All have one form, in microseconds:

    weighted serial terms + hypot(weighted memory terms, weighted compute terms)

Each term is a time that the spec sheet gives. None falls as the work grows or rises with a device's rates, and no
weight is negative, so sizes and devices that were never measured stay plausible. Cards store the weights by name, so
a name must keep its meaning.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from cdmpp.predictor.llm_kernels.shapes import Collective, Experts
from cdmpp.predictor.roofline import STEP_BYTES, Column, Work, roofline_columns
from cdmpp.predictor.workload import Attention, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import is_quantised, width_of

FormulaWeights = Mapping[str, Mapping[str, float]]  # by formula and term

_HALF_BYTES = 2  # Around a quantised product, activations have 16 bits.
# Rough rates of one SM in a cycle. They only keep the weights near 1.
_UNPACKED_PER_CYCLE = 64
_OPERAND_BYTES_PER_CYCLE = 8192  # that the matrix units take in
_LOADED_BYTES_PER_CYCLE = 64
_CYCLES_PER_STEP = 20  # of a main loop that has nothing to overlap with
_CYCLES_PER_ROW = 200  # of a thread block that finds one row's scale
_QUERIES_IN_A_BLOCK = 64
_MOST_KEYS_IN_A_BLOCK = 1024  # A step's longer cache is split among thread blocks.
_LEAST_SPLITTING_KB = 200  # of shared memory. NVIDIA's kernels that split the cache need Hopper's.


class FittedKernel(NamedTuple):
    workload: Workload  # For attention, its `packing` is that of the cache.
    quantises: bool = False  # it must first quantise its activations


class Terms(NamedTuple):
    """Each has an entry for each kernel."""

    serial: dict[str, Column]
    memory: dict[str, Column]
    compute: dict[str, Column]

    def times_us(self, weights: Mapping[str, float], target: str = "") -> Column:
        serial, memory, compute = (
            weights.get(factor_name(target, part), 1) * sum((weights[name] * x for name, x in terms.items()), 0.0)
            for part, terms in self._asdict().items()
        )
        return np.asarray(serial + np.hypot(memory, compute))


def factor_name(target: str, part: str) -> str:
    """Libraries have other kernels for each compiler target, so a measured one has a factor on each part of Terms."""
    return f"{target} {part}"


def formula_of(kernel: FittedKernel, device: Device) -> str:
    match shape := kernel.workload.shape:
        case Collective():
            if device.link_gbs is None:
                return "pcie"
            return "all-reduce" if shape.reduces else "all-gather"
        case Experts():
            return "experts"
        case Attention():
            return "shared-latent" if shape.shares_latent else "expanded-latent"
    return "product"


def fitted_times_us(weights: FormulaWeights, kernels: Sequence[FittedKernel], device: Device) -> list[float]:
    names, times = np.array([formula_of(kernel, device) for kernel in kernels]), np.zeros(len(kernels))
    for name in set(names.tolist()):
        places = np.flatnonzero(names == name).tolist()
        own = [kernels[place] for place in places]
        floor = roofline_columns(Work.of([kernel.workload for kernel in own], device), device)[-1]
        times[places] = np.maximum(FORMULAS[name](own, device).times_us(weights[name], device.target), floor)
    return list(times.tolist())


def _product_terms(kernels: Sequence[FittedKernel], device: Device) -> Terms:
    work = Work.of([kernel.workload for kernel in kernels], device)
    launch, arithmetic, tiled, _, _ = roofline_columns(work, device)
    quantises, unpacks = np.array([kernel.quantises for kernel in kernels]), _unpacks(kernels)
    weights, inputs, outputs = (work.batch * size for size in (work.n * work.k, work.m * work.k, work.m * work.n))
    weight_bytes = weights * work.width * work.packing
    return Terms(
        serial={
            "launch": np.where(quantises, 2 * launch, launch),  # Quantising is a kernel of its own.
            "quantising": np.where(quantises, _memory_us(inputs * (_HALF_BYTES + work.width), device), 0),
            "quantising_rows": np.where(quantises, _sm_us(work.batch * work.m * _CYCLES_PER_ROW, device), 0),
            "quantising_loads": np.where(quantises, _sm_us(inputs * _HALF_BYTES / _LOADED_BYTES_PER_CYCLE, device), 0),
            "output": _memory_us(outputs * _HALF_BYTES, device),
            "stores": _sm_us(outputs * _HALF_BYTES / _LOADED_BYTES_PER_CYCLE, device),
        },
        memory={
            "bytes": _memory_us(weight_bytes + inputs * work.width + outputs * _HALF_BYTES, device),
            "loads": _sm_us(weight_bytes / _LOADED_BYTES_PER_CYCLE, device),
        },
        compute={
            "tiled": np.where(unpacks, 0, tiled),
            "arithmetic": np.where(unpacks, 0, arithmetic),
            "steps": np.where(unpacks, 0, _steps_us(work.k * work.width, device)),
            "unpacking_tiled": np.where(unpacks, tiled, 0),
            "unpacking_steps": np.where(unpacks, _steps_us(work.k * work.width, device), 0),
            "unpacking": np.where(unpacks, _sm_us(weights / _UNPACKED_PER_CYCLE, device), 0),
        },
    )


def _experts_terms(kernels: Sequence[FittedKernel], device: Device) -> Terms:
    work = Work.of([kernel.workload for kernel in kernels], device)
    shapes = [cast(Experts, kernel.workload.shape) for kernel in kernels]
    reached, rows, hidden, up, inner = np.array(
        [(x.reached, x.tokens * x.chosen, x.hidden, x.up, x.inner) for x in shapes], float
    ).T
    launch, arithmetic, _, _, _ = roofline_columns(work, device)
    each = work._replace(batch=reached, m=rows / reached)
    tiled = sum(roofline_columns(each._replace(n=n, k=k), device)[2] for n, k in ((up, hidden), (hidden, inner)))
    quantises, unpacks = np.array([is_quantised(x.workload.dtype) for x in kernels]), _unpacks(kernels)
    unpacks = np.where(quantises, 0, unpacks)  # Matrix units that multiply 8 by 4 bits need no unpacking.
    weights = reached * hidden * (up + inner)
    weight_bytes = weights * work.width * work.packing
    activation_bytes = np.maximum(work.width, _HALF_BYTES) * rows
    return Terms(
        serial={
            "launch": launch,
            "quantising_launch": np.where(quantises, launch, 0),
            "start": np.ones(len(launch)),
            "gathering": _memory_us(activation_bytes * hidden, device),
            "activation": _memory_us(activation_bytes * (up + inner), device),
            "rows": _sm_us(activation_bytes * hidden / _LOADED_BYTES_PER_CYCLE, device),
            "steps": _steps_us(hidden + inner, device),
            "unpacking_launch": np.where(unpacks, launch, 0),
        },
        memory={
            "bytes": _memory_us(weight_bytes, device),
            "loads": _sm_us(weight_bytes / _LOADED_BYTES_PER_CYCLE, device),
        },
        compute={
            "tiled": np.asarray(tiled),
            "arithmetic": arithmetic,
            "operands": _sm_us(work.flops * work.width / _OPERAND_BYTES_PER_CYCLE, device),
            "quantised_arithmetic": np.where(quantises, arithmetic, 0),
            "unpacking_arithmetic": np.where(unpacks, arithmetic, 0),
            "unpacking": np.where(unpacks, _sm_us(weights / _UNPACKED_PER_CYCLE, device), 0),
        },
    )


def _latent_terms(kernels: Sequence[FittedKernel], device: Device) -> Terms:
    workloads = [kernel.workload for kernel in kernels]
    work = Work.of(workloads, device)
    # Over an 8-bit cache, a kernel may compute in fp8.
    narrow = [replace(x, dtype="fp8") if x.packing < 1 and "fp8" in device.dtypes else x for x in workloads]
    launch, arithmetic, tiled, _, _ = roofline_columns(work, device)
    _, narrow_arithmetic, narrow_tiled, _, _ = roofline_columns(Work.of(narrow, device), device)
    shapes = [cast(Attention, x.shape) for x in workloads]
    head_dim, cache_elements = np.array([(x.head_dim, x.cache_elements) for x in shapes], float).T
    cache_bytes = cache_elements * work.width * work.packing
    is_unsplit = device.vendor == "nvidia" and device.shared_kb_per_sm < _LEAST_SPLITTING_KB
    return Terms(
        serial={
            "launch": launch,
            "start": np.ones(len(launch)),
            "quantising_launch": np.where(work.packing < 1, launch, 0),
            "heads": _sm_us(work.batch * np.ceil(work.m / _QUERIES_IN_A_BLOCK) * _CYCLES_PER_ROW, device),
            "queries": _memory_us(work.batch * work.m * (head_dim + work.n) * work.width, device),
            "steps": _steps_us(np.minimum(work.k, _MOST_KEYS_IN_A_BLOCK) * work.width, device),
        },
        memory={
            "bytes": _memory_us(cache_bytes, device),
            "loads": _sm_us(cache_bytes / _LOADED_BYTES_PER_CYCLE, device),
        },
        compute={
            "tiled": tiled,
            "arithmetic": arithmetic,
            "narrow_tiled": narrow_tiled,
            "narrow_arithmetic": narrow_arithmetic,
            "unsplit_steps": np.where(is_unsplit, _steps_us(work.k * work.width, device), 0),
        },
    )


def _link_terms(kernels: Sequence[FittedKernel], device: Device) -> Terms:
    gpus, sent_bytes, result_bytes = _messages(kernels)
    assert device.link_gbs is not None
    # Without a switch, a GPU uses only its links to the others that take part.
    gbs = np.minimum(device.link_gbs, (device.peer_link_gbs or device.link_gbs) * np.maximum(gpus - 1, 1))
    wire = sent_bytes / (gbs * 1e3)
    # A message of middling size fills only some of the channels, and so costs more for each byte.
    moving = {"wire": wire, "ramp": np.sqrt(wire), "result": result_bytes / (gbs * 1e3)}
    return Terms({}, moving, {"start": np.ones(len(gpus)), "peers": gpus - 1})


def _pcie_terms(kernels: Sequence[FittedKernel], device: Device) -> Terms:
    gpus, sent_bytes, _ = _messages(kernels)
    wire = sent_bytes / (device.transfer_gbs * 1e3)
    # More than two GPUs share the host's bridges.
    terms = {"start": np.ones(len(gpus)), "peers": gpus - 1, "wire": wire, "sharing": wire * np.maximum(gpus - 2, 0)}
    return Terms(terms, {}, {})


def _messages(kernels: Sequence[FittedKernel]) -> Column:
    """Three rows: the GPUs, the bytes that each sends, and those of the result."""
    shapes = [(cast(Collective, x.workload.shape), width_of(x.workload.dtype)) for x in kernels]
    return np.array([(x.gpus, x.sent * width, x.elements * width) for x, width in shapes], float).T


def _unpacks(kernels: Sequence[FittedKernel]) -> Column:
    """Whether the weights are narrower than the arithmetic."""
    return np.array([kernel.workload.packing < 1 for kernel in kernels])


def _memory_us(byte_count: Column, device: Device) -> Column:
    return byte_count / (device.bandwidth_gbs * 1e3)


def _sm_us(cycles: Column, device: Device) -> Column:
    return cycles / (device.sm_count * device.boost_mhz)


def _steps_us(row_bytes: Column, device: Device) -> Column:
    return _CYCLES_PER_STEP * row_bytes / STEP_BYTES / device.boost_mhz


FORMULAS: dict[str, Callable[[Sequence[FittedKernel], Device], Terms]] = {
    "product": _product_terms,
    "experts": _experts_terms,
    "shared-latent": _latent_terms,
    "expanded-latent": _latent_terms,
    "all-reduce": _link_terms,
    "all-gather": _link_terms,
    "pcie": _pcie_terms,
}
