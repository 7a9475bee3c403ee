"""What kernels cost inside a compiled engine, beyond their time alone. The constants were fitted on whole models.

A factor depends on no bandwidth or peak rate, and an added time never grows with a rate or falls with the work.
So the constants keep the order of two estimates that the predictor gives.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from cdmpp.e2e import ops
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.precision import Precision
from cdmpp.e2e.price import Price, price
from cdmpp.e2e.task import Task, per_task
from cdmpp.predictor.roofline import uses_tensor_cores
from cdmpp.predictor.workload import MATRIX_KINDS, Attention, Shape

# Each is the logarithm of a factor on the kernels that it names. The last has a ceiling, so its place matters.
FACTORS = {
    "all": "Every kernel: an engine tunes its choice of kernels, and pays for cold caches",
    "joined": "Passes over a concatenation, whose parts an engine first copies together",
    "old-depthwise": "Depthwise convolutions before Ampere, for which engines had no tuned kernels",
    "old-grouped": "Grouped convolutions before Ampere, which engines run group by group",
    "tf32": "tf32 products, which engines fuse and tune less, but at most to their time in fp32, which engines try too",
}
# Each is a multiple of a time that is added.
TERMS = {
    "old-tensor": "The time at the peak rate, on Volta's and Turing's tensor cores, which no asynchronous copy feeds",
    "head": "The time of one head of attention, of up to 512 tokens, on one SM: fused kernels do not split a head",
    "jetson": "A microsecond, for each launch by a Jetson's slow host",
}
_JETSONS = ("sm_53", "sm_62", "sm_72", "sm_87")
_UNSPLIT_TOKENS = 512


class InEngine(NamedTuple):
    alone_us: float
    in_fp32_us: float  # of a tf32 product; of any other kernel, its time alone
    floor_us: float
    traits: tuple[bool, ...]  # for each of FACTORS
    terms_us: tuple[float, ...]  # for each of TERMS


def engine_view(prices: Mapping[Task, Price], precision: Precision, estimator: Estimator) -> dict[Task, InEngine]:
    """Fallbacks are left out."""
    device = precision.device
    tf32 = [task for task, cost in prices.items() if cost.workload.dtype == "tf32"]
    in_fp32 = price(tf32, replace(precision, products="fp32"), estimator) if tf32 else {}
    old = device.vendor == "nvidia" and not device.is_modern
    kernels = {}
    for task, cost in prices.items():
        if not cost.programs:
            continue
        shape, dtype = cost.workload.shape, cost.workload.dtype
        kind, matrix = shape.kind, shape.kind in MATRIX_KINDS
        depthwise, grouped = old and kind == "depthwise-conv", old and kind == "grouped-conv"
        traits = True, _joins(task), depthwise, grouped, task in in_fp32
        terms = (
            cost.roof.compute * (old and matrix and uses_tensor_cores(device, dtype)),
            _head_flops(shape) * device.sm_count / device.matrix_tflops(dtype) / 1e6,
            (device.target in _JETSONS) * sum(count for _, count in cost.programs),
        )
        kernels[task] = InEngine(cost.latency_us, in_fp32.get(task, cost).latency_us, cost.roof.floor, traits, terms)
    return kernels


def in_engine(
    prices: Mapping[Task, Price], precision: Precision, estimator: Estimator, constants: Mapping[str, float]
) -> dict[Task, Price]:
    factors, terms = ([constants[name] for name in names] for names in (FACTORS, TERMS))
    changed = dict(prices)
    for task, kernel in engine_view(prices, precision, estimator).items():
        factor = math.exp(sum(value for value, applies in zip(factors, kernel.traits, strict=True) if applies))
        added = sum(value * time for value, time in zip(terms, kernel.terms_us, strict=True))
        ceiling = kernel.in_fp32_us * math.exp(-constants["tf32"] * kernel.traits[-1])
        time = max(min(kernel.alone_us, ceiling) * factor, kernel.floor_us)
        changed[task] = replace(prices[task], latency_us=time + added)
    return changed


@per_task
def _joins(task: Task) -> bool:
    """Parts that the kernel computes itself, as in a rotary embedding, need no copy."""
    computed = {node.output for node in task.having(ops.POINTWISE)}
    return any(computed.isdisjoint(node.inputs) for node in task.nodes if node.op == "Concat")


def _head_flops(shape: Shape) -> int:
    if not isinstance(shape, Attention):
        return 0
    scores = min(shape.q_len, _UNSPLIT_TOKENS) * min(shape.kv_len, _UNSPLIT_TOKENS)
    return 2 * scores * (shape.head_dim + shape.value_dim)
