"""What a kernel has to do, whoever spelt it: the common form of a fused task and of a measured table row.

A shape holds the geometry alone, so that one reference program serves every dtype and device. Sizes count elements.
"""

import functools
import json
from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

from cdmpp.zoo.dtypes import width_of

KINDS = ("conv", "grouped-conv", "depthwise-conv", "matmul", "attention", "rows", "pool", "pointwise")
MATRIX_KINDS = ("conv", "grouped-conv", "matmul", "attention")

Pair = tuple[int, int]


class Nest(NamedTuple):
    """A kernel seen as `batch` outputs of m by n points, each of which takes k steps."""

    batch: int
    m: int
    n: int
    k: int


class Tiling(NamedTuple):
    """The schedule of a reference program: the part of a nest's m and n that one thread block computes."""

    m: int
    n: int

    def blocks(self, nest: Nest) -> int:
        return nest.batch * ceil_div(nest.m, self.m) * ceil_div(nest.n, self.n)


@dataclass(frozen=True)
class Window:
    """A window that slides over images. Axes before the last are merged into the height."""

    batch: int
    channels: int
    size: Pair
    out: Pair
    kernel: Pair
    stride: Pair

    @property
    def pixels(self) -> int:
        return self.batch * prod(self.out)

    @property
    def input_elements(self) -> int:
        """What the windows touch: a strided 1x1 kernel skips most of its input."""
        axes = zip(self.size, self.out, self.kernel, strict=True)
        return self.batch * self.channels * prod(min(size, out * kernel) for size, out, kernel in axes)


@dataclass(frozen=True)
class Conv(Window):
    filters: int
    groups: int = 1
    dilation: Pair = (1, 1)
    residuals: int = 0  # further inputs as large as the output

    @property
    def kind(self) -> str:
        if self.groups == 1:
            return "conv"
        return "depthwise-conv" if self.groups == self.channels else "grouped-conv"

    @property
    def nest(self) -> Nest:
        k = self.channels // self.groups * prod(self.kernel)
        if self.kind == "depthwise-conv":
            return Nest(1, self.pixels, self.filters, k)
        return Nest(self.groups, self.pixels, self.filters // self.groups, k)

    @property
    def flops(self) -> int:
        return 2 * prod(self.nest)

    @property
    def traffic(self) -> int:
        return self.input_elements + self.filters * (self.nest.k + self.pixels * (1 + self.residuals))


@dataclass(frozen=True)
class Pool(Window):
    kind = "pool"

    @property
    def nest(self) -> Nest:
        return Nest(1, self.pixels, self.channels, prod(self.kernel))

    @property
    def flops(self) -> int:
        return prod(self.nest)

    @property
    def traffic(self) -> int:
        return self.input_elements + self.pixels * self.channels


@dataclass(frozen=True)
class MatMul:
    batch: int
    m: int
    n: int
    k: int
    residuals: int = 0
    kind = "matmul"

    @property
    def nest(self) -> Nest:
        return Nest(self.batch, self.m, self.n, self.k)

    @property
    def flops(self) -> int:
        return 2 * prod(self.nest)

    @property
    def traffic(self) -> int:
        return self.batch * ((self.m + self.n) * self.k + self.m * self.n * (1 + self.residuals))


@dataclass(frozen=True)
class Attention:
    """Softmax(Q K') V in one kernel: the scores never reach memory."""

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    causal: bool = False
    kind = "attention"

    @property
    def nest(self) -> Nest:
        queries = self.q_len * self.heads // self.kv_heads
        return Nest(self.batch * self.kv_heads, queries, self.value_dim, self.kv_len)

    @property
    def scores(self) -> int:
        hidden = min(self.q_len, self.kv_len) * (min(self.q_len, self.kv_len) - 1) // 2 if self.causal else 0
        return self.batch * self.heads * (self.q_len * self.kv_len - hidden)

    @property
    def flops(self) -> int:
        return 2 * self.scores * (self.head_dim + self.value_dim)

    @property
    def traffic(self) -> int:
        return self.batch * (self.head_dim + self.value_dim) * (self.heads * self.q_len + self.kv_heads * self.kv_len)


@dataclass(frozen=True)
class Rows:
    """Reductions along rows: softmax, the normalisations, global pooling."""

    rows: int
    cols: int
    passes: int  # reductions for each row
    inputs: int = 1  # tensors of rows by cols that are read
    reduced: bool = False  # the output is one value for each row
    kind = "rows"

    @property
    def nest(self) -> Nest:
        return Nest(1, self.rows, self.cols, self.passes)

    @property
    def flops(self) -> int:
        return prod(self.nest)

    @property
    def traffic(self) -> int:
        return self.rows * (self.cols * self.inputs + (1 if self.reduced else self.cols))


@dataclass(frozen=True)
class Pointwise:
    """A single pass over the output: arithmetic, copies, transposes, gathers."""

    elements: int
    reads: int
    kind = "pointwise"
    flops = 0

    @property
    def nest(self) -> Nest:
        return Nest(1, 1, self.elements, 1)

    @property
    def traffic(self) -> int:
        return self.elements + self.reads


Shape = Conv | Pool | MatMul | Attention | Rows | Pointwise
_SHAPES: dict[str, type[Shape]] = {cls.__name__: cls for cls in (Conv, Pool, MatMul, Attention, Rows, Pointwise)}


@dataclass(frozen=True)
class Workload:
    shape: Shape
    dtype: str
    epilogue_ops: int = 0  # fused pointwise operators for each output element
    extra_traffic: int = 0  # elements beyond the shape's own, such as a mask; below zero where inputs are broadcast
    packing: float = 1.0  # the weights' bytes over what they would take in `dtype`; `extra_traffic` allows for it too

    @property
    def bytes(self) -> int:
        return (self.shape.traffic + self.extra_traffic) * width_of(self.dtype)


@functools.lru_cache(4096)
def canonical(workload: Workload) -> Workload:
    """The form that the predictor sees, for measured rows and models alike.

    With channels last, a 1x1 convolution is a matrix product, so measurements of either teach both. A residual counts
    as traffic only: few sources have any, and in the program it would tell the network which source a row is from.
    """
    shape = workload.shape
    if isinstance(shape, Conv) and shape.kernel == (1, 1) and shape.groups == 1:
        shape = MatMul(*shape.nest)
    elif isinstance(shape, Conv | MatMul):
        shape = replace(shape, residuals=0)
    return replace(workload, shape=shape, extra_traffic=workload.extra_traffic + workload.shape.traffic - shape.traffic)


def shape_key(shape: Shape) -> str:
    """The text that names a shape in the store and in caches."""
    return json.dumps([type(shape).__name__, *vars(shape).values()], separators=(",", ":"))


def parse_shape(key: str) -> Shape:
    name, *values = json.loads(key)
    fields = [tuple(value) if isinstance(value, list) else value for value in values]
    return _SHAPES[name](*fields)  # type: ignore[arg-type]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
