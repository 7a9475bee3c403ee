"""`footprint.py` for many programs at once, with the same arithmetic in the same order."""

import numpy as np
from numpy.typing import NDArray

from cdmpp.predictor.ast.batch_loops import Each
from cdmpp.predictor.ast.footprint import BANK_BYTES, BANKS, SECTOR_BYTES, WARP


def cover(strides: Each, extents: Each, gap: Each) -> tuple[Each, Each]:
    """The steps are along the first axis. One with a stride of 0 is left out."""
    total, unit, length = np.ones((3, *strides.shape[1:]))
    run = np.zeros(strides.shape[1:])
    for stride, extent, reach in zip(strides, extents, (extents - 1) * strides, strict=True):
        apart = stride > unit * length * 1.001 + gap
        ended = apart * length
        total = total * np.maximum(ended, 1)
        run = run + ended * (run == 0)
        length = np.where(apart, extent, length + reach / unit)
        unit = np.maximum(unit, stride * apart)
    return total * length, np.where(run, run, length)


def sectors(count: Each, run: Each, width: int, row_bytes: NDArray[np.int64]) -> tuple[Each, Each, Each]:
    """From a cover whose gap is a sector."""
    size = np.rint(run).astype(np.int64) * width
    alignment = common_power(SECTOR_BYTES | size | np.where(size % row_bytes, row_bytes, 0))
    return count / run * (run * width + SECTOR_BYTES - alignment) / SECTOR_BYTES, run * width, alignment


def common_power(bits: NDArray[np.int64]) -> Each:
    """The greatest common divisor of a power of two and other numbers, from their bitwise or."""
    return (bits & -bits).astype(np.float64)


def bank_turns(strides: Each, extents: Each, periods: Each, width: int) -> Each:
    programs = strides.shape[1]
    places = np.zeros((programs, WARP))
    for stride, extent, period in zip(strides, extents, periods, strict=True):
        if (rows := stride.nonzero()[0]).size:
            distinct, which = np.unique(period[rows], return_inverse=True)
            trips = (np.arange(WARP) // distinct[:, None]).astype(np.int32)[which]
            places[rows] += trips % np.ceil(extent[rows, None] - 1e-6).astype(np.int32) * stride[rows, None]
    words = np.sort((places * width).astype(np.int64) // BANK_BYTES)
    banks = words % BANKS + BANKS * np.arange(programs)[:, None]
    repeated = banks[:, 1:][words[:, 1:] == words[:, :-1]]
    turns = np.bincount(banks.ravel(), minlength=programs * BANKS) - np.bincount(repeated, minlength=programs * BANKS)
    return np.asarray(turns.reshape(programs, BANKS).max(1), np.float64)
