"""Give each workload a fixed number from 0 to 1, so that its near twins fall on one side of any split."""

import functools
import hashlib

from cdmpp.e2e.schedules.computation import computation
from cdmpp.predictor.workload import Shape, Workload, canonical, shape_key

# A predictor learns from the draws below the first, and is validated on those below the second.
TRAINED_BELOW, VALIDATED_BELOW = 0.8, 0.9


def draw(text: str) -> float:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest()) / 2**48


def shape_draw(shape: Shape) -> float:
    """The same on every device, in every dtype and with any residual."""
    return draw(f"split {shape_key(canonical(Workload(shape, 'fp32')).shape)}")


@functools.lru_cache(1024)
def schedule_draw(form: str, workload: str) -> float:
    """The same for all workloads whose main loops have the same extents, whatever is padded or fused around them."""
    if form == "ansor":
        main = max(computation(workload).stages, key=lambda stage: len(stage.reduction))
        return draw(f"split {main.shape} {main.reduction}")
    from cdmpp.e2e.schedules.recognise import workload_of
    from cdmpp.e2e.schedules.traces import load_workload

    recognised = workload_of(load_workload(workload))
    return shape_draw(recognised.shape) if recognised else draw(workload)
