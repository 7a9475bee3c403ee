"""An engine pads unaligned channels, where that is quicker than a library's slow path for them."""

import functools
from dataclasses import replace
from math import gcd
from typing import NamedTuple

from cdmpp.predictor.workload import WIDTH, Attention, Conv, MatMul, Pool, Rows, Shape, Workload
from cdmpp.zoo.catalogue import Device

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
def paddings(workload: Workload) -> tuple[Padded, ...]:
    """The workload as it is, and then padded to each alignment that it lacks.

    The largest shapes short of those that are aligned as it is come too, with no copy. It can be no slower than they
    are, which evens out the predictor's dips among the odd sizes that few measurements have.
    """
    shape, width = workload.shape, WIDTH[workload.dtype]
    options = {shape: 0}
    for multiple in (size // width for size in _ALIGNMENTS):
        padded, copied = _padded(shape, multiple)
        options.setdefault(padded, copied)
        options.setdefault(_padded(shape, multiple, keep_alignment=True)[0], 0)
    return tuple(Padded(replace(workload, shape=padded), copied * width) for padded, copied in options.items())


def _padded(shape: Shape, multiple: int, *, keep_alignment: bool = False) -> tuple[Shape, int]:
    """The shape with its contiguous axes rounded up, and the elements of the activations that have such an axis."""

    def up(size: int) -> int:
        if size % multiple == 0:
            return size
        return size + -size % multiple - (gcd(size, multiple) if keep_alignment else 0)

    def copied(*axes: tuple[int, int]) -> int:
        return sum(length * runs for length, runs in axes if length % multiple)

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
