"""What one access touches under a part of its loops: elements, memory sectors and shared-memory banks."""

import functools
from collections import Counter
from collections.abc import Iterable
from math import ceil, gcd

WARP = 32
SECTOR_BYTES = 32
BANKS, BANK_BYTES = 32, 4

Stride = tuple[float, float]  # a stride in the flat buffer, and how many values it takes


def cover(steps: Iterable[Stride], gap: float = 0) -> tuple[float, float]:
    """How many elements the steps reach, and the length of one contiguous run of them.

    The steps come by rising stride. Elements in holes of up to `gap` count too, since they are fetched anyway.
    """
    total, unit, length, run = 1.0, 1.0, 1.0, 0.0
    for stride, extent in steps:
        if stride <= unit * length * 1.001 + gap:
            length += (extent - 1) * stride / unit
        else:
            total, run, unit, length = total * length, run or length, stride, extent
    return total * length, run or length


def sectors(steps: Iterable[Stride], width: int, row_bytes: int) -> tuple[float, float, int]:
    """The sectors that the steps touch on average, the bytes of one run, and the bytes that a run is aligned to."""
    count, run = cover(steps, SECTOR_BYTES / width - 1)
    size = round(run) * width
    alignment = gcd(SECTOR_BYTES, size, row_bytes if size % row_bytes else 0)
    return count / run * (run * width + SECTOR_BYTES - alignment) / SECTOR_BYTES, run * width, alignment


@functools.lru_cache(2**16)
def bank_turns(lanes: tuple[tuple[float, float, float], ...], width: int) -> int:
    """How many turns shared memory takes to serve a warp. Each of `lanes` is a stride, an extent and a period."""
    words = {
        int(sum([lane // period % ceil(extent - 1e-6) * stride for stride, extent, period in lanes]) * width)
        // BANK_BYTES
        for lane in range(WARP)
    }
    return max(Counter(word % BANKS for word in words).values())
