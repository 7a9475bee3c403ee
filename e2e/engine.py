"""What kernels cost inside a compiled engine, beyond their time alone. The constants were fitted on whole models.

A factor depends on no bandwidth, peak rate or size, and an added time never grows with a rate or falls with the work.
So the constants keep the order of two estimates that the predictor gives.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from cdmpp.e2e.correction import saved_copies
from cdmpp.e2e.price import Price
from cdmpp.e2e.task import Task
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.predictor.workload import MATRIX_KINDS, Conv
from cdmpp.zoo.catalogue import Device

# Each is the logarithm of a factor on the kernels that it names.
FACTORS = {
    "all": "Every kernel: an engine tunes its choice of kernels, and pays for cold caches",
    "depthwise": "Depthwise convolutions, which are measured on few parts",
    "winograd": "Dense 3x3 convolutions of stride 1 in fp32, for which an engine picks Winograd",
    "old-grouped": "Grouped convolutions before Ampere, which engines run group by group",
    "joined": "Passes over a concatenation, whose parts an engine first copies together",
}
# Each is a multiple of a time that is added.
TERMS = {
    "old-tensor": "The time at the peak rate, on Volta's and Turing's tensor cores, which no asynchronous copy feeds",
    "tf32": "The time at the fp16 peak, for tf32 products, whose operands are rounded on their way in",
    "parts": "A launch, for each part of a concatenation",
    "jetson": "A microsecond, for each launch by a Jetson's slow host",
}
_JETSONS = ("sm_53", "sm_62", "sm_72", "sm_87")


class InEngine(NamedTuple):
    alone_us: float
    floor_us: float
    traits: tuple[bool, ...]  # for each of FACTORS
    terms_us: tuple[float, ...]  # for each of TERMS


def engine_view(tasks: Iterable[Task], prices: Mapping[Task, Price], device: Device) -> dict[Task, InEngine]:
    """`tasks` are in order, with the views, whose parts count for the kernel after them. Fallbacks are left out."""
    old = device.vendor == "nvidia" and "bf16" not in device.peak_tflops
    jetson, half = device.target in _JETSONS, device.peak_tflops.get("fp16", math.inf) * 1e6
    kernels, parts = {}, 0
    for task in tasks:
        parts += (own := saved_copies(task))
        if not (cost := prices.get(task)) or not cost.programs:
            continue
        shape, dtype, roof = cost.workload.shape, cost.workload.dtype, cost.roof
        kind, matrix = shape.kind, shape.kind in MATRIX_KINDS
        dense = isinstance(shape, Conv) and (kind, shape.kernel, shape.stride) == ("conv", (3, 3), (1, 1))
        traits = True, kind == "depthwise-conv", dense and dtype == "fp32", old and kind == "grouped-conv", own > 0
        terms = (
            roof.compute * (old and matrix and uses_tensor_cores(device, dtype)),
            shape.flops / half * (matrix and dtype == "tf32"),
            roof.launch * parts,
            jetson * sum(count for _, count in cost.programs),
        )
        kernels[task], parts = InEngine(cost.latency_us, roof.floor, traits, terms), 0
    return kernels


def in_engine(
    tasks: Iterable[Task], prices: Mapping[Task, Price], device: Device, constants: Mapping[str, float]
) -> dict[Task, Price]:
    factors, terms = ([constants[name] for name in names] for names in (FACTORS, TERMS))
    changed = dict(prices)
    for task, kernel in engine_view(tasks, prices, device).items():
        factor = math.exp(sum(value for value, applies in zip(factors, kernel.traits, strict=True) if applies))
        added = sum(value * time for value, time in zip(terms, kernel.terms_us, strict=True))
        changed[task] = replace(prices[task], latency_us=max(kernel.alone_us * factor, kernel.floor_us) + added)
    return changed
