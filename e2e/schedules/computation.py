"""The computations that Ansor's steps schedule, as plain data.

Stages and axes come in the order of TVM's operator library, because a step names them by number. A computation's key
is the JSON list of a builder's name and arguments. Stores hold these keys, so a builder may only gain optional ones.
"""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Sizes = Sequence[int]
Pads = Sequence[Sequence[int]]  # before and after, for each axis of a window

# What a stage does with the values that it reads. `pad` gives its reader's neutral value outside the tensor,
# `product` sums products over the reduction axes, and `scale` divides by the size of the window that was summed.
Operation = Literal["input", "pad", "product", "sum", "max", "add", "relu", "scale"]


class Term(NamedTuple):
    """`axis // divisor * scale`."""

    axis: int
    scale: int = 1
    divisor: int = 1


class Read(NamedTuple):
    stage: str
    indices: tuple[tuple[Term, ...], ...]  # a sum of terms for each dimension


@dataclass(frozen=True)
class Stage:
    name: str
    operation: Operation
    shape: tuple[int, ...]
    reduction: tuple[int, ...] = ()  # these axes are numbered after those of the shape
    reads: tuple[Read, ...] = ()
    before: tuple[int, ...] = ()  # a pad's offset in each dimension


class Computation(NamedTuple):
    dtype: str  # TVM's name for it
    stages: tuple[Stage, ...]  # the last is the output


def computation_key(builder: str, dtype: str, *arguments: object) -> str:
    return json.dumps([builder, dtype, *arguments], separators=(",", ":"))


@functools.lru_cache(1024)
def computation(key: str) -> Computation:
    builder, dtype, *arguments = json.loads(key)
    return Computation(dtype, tuple(_BUILDERS[builder](*arguments)))


def conv(
    image: Sizes, filters: int, kernel: Sizes, stride: Sizes, pads: Pads, dilation: Sizes, groups: int, after: list[str]
) -> list[Stage]:
    """Channels first. Groups, if any, are an axis of their own, which leaves the layout in memory as it is."""
    batch, channels, *size = image
    outer = (batch, groups) if groups > 1 else (batch,)
    data = _padded((*outer, channels // groups, *size), pads)
    out = (*outer, filters // groups, *_window_counts(size, kernel, stride, pads, dilation))
    channel, taps = len(out), range(len(out) + 1, len(out) + 1 + len(kernel))
    window = _window(range(len(outer) + 1, len(out)), taps, stride, dilation)
    weight = Stage("weight", "input", (*out[1 : len(outer) + 1], channels // groups, *kernel))
    reads = (
        Read("pad", _plain(*range(len(outer)), channel) + window),
        Read("weight", _plain(*range(1, len(outer) + 1), channel, *taps)),
    )
    return _then([*data, weight, Stage("conv", "product", out, (channels // groups, *kernel), reads)], after)


def depthwise(
    image: Sizes, multiplier: int, kernel: Sizes, stride: Sizes, pads: Pads, dilation: Sizes, after: list[str]
) -> list[Stage]:
    batch, channels, *size = image
    out = (batch, channels * multiplier, *_window_counts(size, kernel, stride, pads, dilation))
    source = ((Term(0),), (Term(1, 1, multiplier),), *_window((2, 3), (4, 5), stride, dilation))
    reads = Read("pad", source), Read("weight", ((Term(1),), (), *_plain(4, 5)))
    weight = Stage("weight", "input", (out[1], 1, *kernel))
    return _then([*_padded(image, pads), weight, Stage("conv", "product", out, tuple(kernel), reads)], after)


def depthwise_channels_last(image: Sizes, multiplier: int, kernel: Sizes, stride: Sizes, pads: Pads) -> list[Stage]:
    batch, *size, channels = image
    out = (batch, *_window_counts(size, kernel, stride, pads, (1, 1)), channels * multiplier)
    source = ((Term(0),), *_window((1, 2), (4, 5), stride, (1, 1)), (Term(3, 1, multiplier),))
    reads = Read("pad", source), Read("weight", _plain(4, 5, 3))
    weight = Stage("weight", "input", (*kernel, out[3]))
    return [*_padded(image, [*pads, (0, 0)]), weight, Stage("conv", "product", out, tuple(kernel), reads)]


def matmul(batch: Sizes, m: int, n: int, k: int, after: list[str]) -> list[Stage]:
    """`batch` holds one size or none."""
    outer, row = range(len(batch)), len(batch)
    reads = Read("left", _plain(*outer, row, row + 2)), Read("right", _plain(*outer, row + 2, row + 1))
    inputs = [Stage("left", "input", (*batch, m, k)), Stage("right", "input", (*batch, k, n))]
    return _then([*inputs, Stage("matmul", "product", (*batch, m, n), (k,), reads)], after)


def pool(mean: bool, image: Sizes, kernel: Sizes, stride: Sizes, pads: Pads) -> list[Stage]:
    data = _padded(image, pads)[: 2 if any(map(any, pads)) else 1]
    out = (*image[:2], *_window_counts(image[2:], kernel, stride, pads, (1, 1)))
    read = Read(data[-1].name, _plain(0, 1) + _window((2, 3), (4, 5), stride, (1, 1)))
    stages = [*data, Stage("pool", "sum" if mean else "max", out, tuple(kernel), (read,))]
    return _then(stages, ["scale"]) if mean else stages


def reduce(shape: Sizes, axes: Sizes, keep: bool) -> list[Stage]:
    """A sum over some axes. With `keep` they stay in the output, with size 1."""
    kept = [i for i in range(len(shape)) if keep or i not in axes]
    out = tuple(1 if i in axes else shape[i] for i in kept)
    index = [len(out) + axes.index(i) if i in axes else kept.index(i) for i in range(len(shape))]
    total = Stage("total", "sum", out, tuple(shape[i] for i in axes), (Read("data", _plain(*index)),))
    return [Stage("data", "input", tuple(shape)), total]


def pointwise(shape: Sizes, operations: list[str]) -> list[Stage]:
    return _then([Stage("data", "input", tuple(shape))], operations)


_BUILDERS: dict[str, Callable[..., list[Stage]]] = {
    "conv": conv,
    "depthwise": depthwise,
    "depthwise_channels_last": depthwise_channels_last,
    "matmul": matmul,
    "pool": pool,
    "reduce": reduce,
    "pointwise": pointwise,
}
_POINTWISE: dict[str, Operation] = {"add": "add", "relu": "relu", "scale": "scale"}


def _then(stages: list[Stage], operations: list[str]) -> list[Stage]:
    """Pointwise stages. Each `add` brings an input of the output's shape."""
    for number, operation in enumerate(operations):
        sources, shape = [stages[-1].name], stages[-1].shape
        if operation == "add":
            sources.append(f"addend{number}")
            stages.append(Stage(sources[-1], "input", shape))
        reads = tuple(Read(source, _plain(*range(len(shape)))) for source in sources)
        stages.append(Stage(f"{operation}{number}", _POINTWISE[operation], shape, (), reads))
    return stages


def _padded(shape: Sizes, pads: Pads) -> list[Stage]:
    """The pads belong to the last dimensions."""
    pads = [*[(0, 0)] * (len(shape) - len(pads)), *pads]
    padded = tuple(size + sum(pad) for size, pad in zip(shape, pads, strict=True))
    read = Read("data", _plain(*range(len(shape))))
    return [Stage("data", "input", tuple(shape)), Stage("pad", "pad", padded, (), (read,), tuple(p[0] for p in pads))]


def _window_counts(size: Sizes, kernel: Sizes, stride: Sizes, pads: Pads, dilation: Sizes) -> list[int]:
    axes = zip(size, kernel, stride, pads, dilation, strict=True)
    return [(length + sum(pad) - gap * (taps - 1) - 1) // step + 1 for length, taps, step, pad, gap in axes]


def _window(points: Sizes, taps: Sizes, stride: Sizes, dilation: Sizes) -> tuple[tuple[Term, ...], ...]:
    axes = zip(points, taps, stride, dilation, strict=True)
    return tuple((Term(point, step), Term(tap, gap)) for point, tap, step, gap in axes)


def _plain(*axes: int) -> tuple[tuple[Term, ...], ...]:
    return tuple((Term(axis),) for axis in axes)
