"""The forms of a kernel that an engine chooses among. Above all it pads unaligned channels, if that is quicker."""

import functools
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from cdmpp.predictor.workload import Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import DTYPES, width_of

_ALIGNMENTS = (4, 8, 16, 32, 64)  # in bytes: the widths of a load, and a turn of a product's main loop
# Of the padded kernel's time. The kernels on either side can read and write the padded layout, so where a copy
# would cost more than this, they do.
_MOST_FOR_COPY = 0.25


class Padded(NamedTuple):
    workload: Workload
    copied_bytes: int  # of the activations that change their layout. Weights are padded when the engine is built.

    def with_copy_us(self, kernel_us: float, device: Device) -> float:
        copy_us = 2 * self.copied_bytes / (device.bandwidth_gbs * 1e3)
        return kernel_us + min(copy_us, _MOST_FOR_COPY * kernel_us)


@functools.lru_cache(2048)
def engine_options(workload: Workload) -> tuple[Padded, ...]:
    """An engine that may use tf32 tries fp32 too, which some cards run as quickly."""
    if DTYPES[workload.dtype].storage == "float32" and workload.dtype != "fp32":
        return _paddings(workload) + _paddings(replace(workload, dtype="fp32"))
    return _paddings(workload)


def _paddings(workload: Workload) -> tuple[Padded, ...]:
    """The workload as it is, and then padded to each alignment that it lacks."""
    shape, width = workload.shape, width_of(workload.dtype)
    options = {shape: 0}
    for multiple in (int(size // width) for size in _ALIGNMENTS):
        aligned, copied = shape.padded(functools.partial(_aligned, multiple))
        if aligned is shape:  # The other roundings then change nothing either.
            continue
        options.setdefault(aligned, copied)
        options.setdefault(*shape.padded(functools.partial(_aligned_if_long, multiple)))
        # A kernel is no slower than a larger one that is as badly aligned. That evens out the predictor's dips among
        # the odd sizes, which few measurements have.
        options.setdefault(shape.padded(functools.partial(_nearly_aligned, multiple))[0], 0)
    del options[shape]
    others = (Padded(replace(workload, shape=padded), int(copied * width)) for padded, copied in options.items())
    return Padded(workload, 0), *others


def _aligned(multiple: int, size: int) -> int:
    return size + -size % multiple


def _aligned_if_long(multiple: int, size: int) -> int:
    """A short axis, such as an image's three channels, only reaches the next power of two."""
    return min(_aligned(multiple, size), 1 << (size - 1).bit_length())


def _nearly_aligned(multiple: int, size: int) -> int:
    """The largest size short of the next multiple that is aligned as this one is."""
    return _aligned(multiple, size) - gcd(size, multiple) if size % multiple else size
