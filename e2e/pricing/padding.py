"""The forms of a kernel that an engine chooses among. Above all it pads unaligned channels, if that is quicker."""

import functools
from collections.abc import Callable
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from cdmpp.predictor.workload import Attention, Conv, MatMul, Pool, Rows, Shape, Workload
from cdmpp.zoo.catalogue import Device
from cdmpp.zoo.dtypes import width_of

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


@functools.lru_cache(4096)
def engine_options(workload: Workload) -> tuple[Padded, ...]:
    """An engine that may use tf32 tries fp32 too, which some cards run as quickly."""
    if workload.dtype == "tf32":
        return _paddings(workload) + _paddings(replace(workload, dtype="fp32"))
    return _paddings(workload)


def _paddings(workload: Workload) -> tuple[Padded, ...]:
    """The workload as it is, and then padded to each alignment that it lacks."""
    shape, width = workload.shape, width_of(workload.dtype)
    options = {shape: 0}
    for multiple in (size // width for size in _ALIGNMENTS):
        for rounding in (_aligned, _aligned_if_long):
            options.setdefault(*_padded(shape, functools.partial(rounding, multiple)))
        # It is no slower than a larger kernel that is as badly aligned. That evens out the predictor's dips among the
        # odd sizes, which few measurements have.
        options.setdefault(_padded(shape, functools.partial(_nearly_aligned, multiple))[0], 0)
    return tuple(Padded(replace(workload, shape=padded), copied * width) for padded, copied in options.items())


def _aligned(multiple: int, size: int) -> int:
    return size + -size % multiple


def _aligned_if_long(multiple: int, size: int) -> int:
    """A short axis, such as an image's three channels, only reaches the next power of two."""
    return min(_aligned(multiple, size), 1 << (size - 1).bit_length())


def _nearly_aligned(multiple: int, size: int) -> int:
    """The largest size short of the next multiple that is aligned as this one is."""
    return _aligned(multiple, size) - gcd(size, multiple) if size % multiple else size


def _padded(shape: Shape, up: Callable[[int], int]) -> tuple[Shape, int]:
    """The shape with its contiguous axes rounded up, and the elements of the activations whose axis that changes."""

    def copied(*axes: tuple[int, int]) -> int:
        return sum(length * runs for length, runs in axes if up(length) != length)

    match shape:
        case MatMul():
            rows = shape.batch * shape.m
            return replace(shape, n=up(shape.n), k=up(shape.k)), copied((shape.k, rows), (shape.n, rows))
        case Conv(kind="depthwise-conv") | Conv(channels=1, filters=1):
            channels, pixels = up(shape.channels), shape.input_elements // shape.channels + shape.pixels
            padded = replace(
                shape, channels=channels, groups=channels, filters=shape.filters // shape.groups * channels
            )
            return padded, copied((shape.channels, pixels))
        case Conv():
            groups = shape.groups
            read, written = shape.channels // groups, shape.filters // groups
            padded = replace(shape, channels=groups * up(read), filters=groups * up(written))
            return padded, copied((read, shape.input_elements // read), (written, groups * shape.pixels))
        case Pool():
            return replace(shape, channels=up(shape.channels)), copied(
                (shape.channels, shape.traffic // shape.channels)
            )
        case Attention():
            tokens = shape.traffic // (shape.head_dim + shape.value_dim)
            wider = replace(shape, head_dim=up(shape.head_dim), value_dim=up(shape.value_dim))
            return wider, copied((shape.head_dim, tokens), (shape.value_dim, tokens))
        case Rows():
            return replace(shape, cols=up(shape.cols)), copied((shape.cols, shape.traffic // shape.cols))
    return shape, 0
