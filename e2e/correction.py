"""What kernels cost inside a model on a calibrated device, beyond their time alone. A few constants say it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from cdmpp.e2e.task import Task
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.workload import MATRIX_KINDS, Workload
from cdmpp.zoo.catalogue import Device

# These are microseconds: of a whole run, of a run of one empty kernel, between two kernels, and for each MiB of weights
# that has left the cache since the last run. Every other constant is the logarithm of a factor on a trait.
CALL, ALONE, GAP, COLD = "call_us", "alone_us", "gap_us", "cold_us_per_mib"

_CACHE_MIB = 16
_LEAST_SHARE = 0.1  # of a kernel's time, that is left when the call around it is taken off
_FAMILIES = {"rows": "light", "pool": "light", "pointwise": "light", "attention": "matmul"}


class Load(NamedTuple):
    """One kernel, as a correction sees it."""

    latency_us: float
    traits: Mapping[str, float]
    cold_mib: float


def weight_mib(task: Task, work: Workload) -> float:
    """A lookup reads only a few rows of its table."""
    stored = sum(task.tensors[name].bytes for name in task.inputs if task.tensors[name].constant)
    return min(stored, work.bytes) / 2**20


def load_of(task: Task, work: Workload, latency_us: float, device: Device, model_mib: float) -> Load:
    roof, kind, own_mib = roofline(work, device), work.shape.kind, weight_mib(task, work)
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
    return Load(latency_us, traits, evicted * own_mib * _CACHE_MIB / (own_mib + _CACHE_MIB))


def corrected_us(load: Load, constants: Mapping[str, float]) -> float:
    own = max(load.latency_us - constants.get(ALONE, 0), _LEAST_SHARE * load.latency_us)
    factor = math.exp(sum(constants.get(trait, 0) * value for trait, value in load.traits.items()))
    return own * factor + constants.get(COLD, 0) * load.cold_mib
