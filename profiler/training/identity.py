"""What a measured row is: its kind of kernel, its dtype, and the fixed number that puts it on one side of a split."""

import functools
import hashlib
from typing import NamedTuple

from cdmpp.e2e.ir.graph import FLOAT_DTYPES
from cdmpp.e2e.schedules.ansor.sketches import kind_of
from cdmpp.e2e.schedules.computation import computation
from cdmpp.predictor.workload import Shape, Workload, canonical, shape_key


class Identity(NamedTuple):
    kind: str
    dtype: str
    draw: float  # near twins share it, on every device


def draw(text: str) -> float:
    """From 0 to 1."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def kernel_identity(shape: Shape, dtype: str) -> Identity:
    """Neither the dtype nor a residual changes the draw."""
    plain = canonical(Workload(shape, dtype)).shape
    return Identity(plain.kind, dtype, draw(f"split {shape_key(plain)}"))


@functools.lru_cache(1024)
def schedule_identity(form: str, workload: str) -> Identity:
    """Ansor's workloads share a draw if their main loops have the same extents, whatever is padded or fused."""
    if form == "ansor":
        dtype, stages = computation(workload)
        main = max(stages, key=lambda stage: len(stage.reduction))
        return Identity(kind_of(workload), FLOAT_DTYPES.get(dtype, dtype), draw(f"split {main.shape} {main.reduction}"))
    from cdmpp.e2e.schedules.metaschedule.recognise import workload_of
    from cdmpp.e2e.schedules.metaschedule.traces import load_workload

    known = workload_of(load_workload(workload))
    return kernel_identity(known.shape, known.dtype) if known else Identity("other", "other", draw(workload))
