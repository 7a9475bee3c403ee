"""What kernels cost inside a model on a calibrated device, beyond their time alone. A few constants say it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cdmpp.e2e.ir.task import Task
from cdmpp.predictor.roofline import Roofline
from cdmpp.predictor.workload import MATRIX_KINDS, Workload

# These are microseconds. Every other constant is the logarithm of a factor on a trait.
CALL = "call_us"  # of a whole run
ALONE = "alone_us"  # of a run of one empty kernel
GAP = "gap_us"  # between two kernels
COPY = "copy_us"  # for each part of a concatenation, which the fusion rules take as free and an engine may not
COLD = "cold_us_per_mib"  # of weights that have left the cache since the last run

_CACHE_MIB = 16
_LEAST_SHARE = 0.1  # of a kernel's time, that is left when the call around it is taken off
_FAMILIES = {"rows": "light", "pool": "light", "pointwise": "light", "attention": "matmul"}


class Load(NamedTuple):
    """One kernel, as a correction sees it."""

    latency_us: float
    traits: Mapping[str, float]
    cold_mib: float
    copies: int


def weight_mib(task: Task, work: Workload) -> float:
    """A lookup reads only a few rows of its table."""
    stored = sum(task.tensors[name].bytes for name in task.inputs if task.tensors[name].constant)
    return min(stored, work.bytes) / 2**20


def saved_copies(task: Task) -> int:
    return sum(len(node.inputs) for node in task.nodes if node.op == "Concat")


def load_of(task: Task, work: Workload, latency_us: float, roof: Roofline, model_mib: float, copies: int) -> Load:
    kind, own_mib = work.shape.kind, weight_mib(task, work)
    evicted = model_mib / (model_mib + _CACHE_MIB)
    traits = {
        "all": 1.0,
        _FAMILIES.get(kind, kind): 1.0,
        work.dtype: float(kind in MATRIX_KINDS),
        "short": roof.launch / roof.base,
        "memory-bound": roof.memory / (roof.memory + roof.tiled + roof.launch),
        "residual": float(task.kind == "conv" and sum(not task.tensors[x].constant for x in task.inputs) > 1),
    }
    # Weights that overflow the cache by themselves were cold in the kernel's own timing too.
    return Load(latency_us, traits, evicted * own_mib * _CACHE_MIB / (own_mib + _CACHE_MIB), copies)


def corrected_us(load: Load, constants: Mapping[str, float]) -> float:
    own = max(load.latency_us - constants.get(ALONE, 0), _LEAST_SHARE * load.latency_us)
    factor = math.exp(sum(constants.get(trait, 0) * value for trait, value in load.traits.items()))
    return own * factor + constants.get(COLD, 0) * load.cold_mib + constants.get(COPY, 0) * load.copies
