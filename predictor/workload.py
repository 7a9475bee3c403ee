"""What a kernel has to do, whoever spelt it: the common form of a fused task and of a measured table row.

A shape holds the geometry alone, so that one reference program serves every dtype and device. Sizes count elements.
A new kind of kernel is a subclass of `Shape` here, and a case in e2e/kernels/describe.py that gives it to a task.
"""

import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, log, prod
from typing import ClassVar, NamedTuple

from cdmpp.zoo.dtypes import width_of

RoundUp = Callable[[int], int]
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


class Form(NamedTuple):
    """What the head for GPU libraries reads of a shape. Sizes are bounded, so that no size identifies a kernel."""

    log_n: float = 0.0
    log_input_channels: float = log(64)
    log_batch: float = 0.0
    log_window: float = 0.0
    log_stride: float = 0.0
    log_row_bytes: float = 0.0
    causal: float = 0.0
    log_m: float = 0.0


_SHAPES: dict[str, type["Shape"]] = {}  # by stored name


@dataclass(frozen=True)
class Shape(ABC):
    """A kind of kernel gives `stored_as`, `kinds`, `nest` and `traffic`, and overrides whatever else differs."""

    # Its name in stores and caches, then its fields in their stored order. Only add to the end.
    stored_as: ClassVar[tuple[str, ...]]
    kinds: ClassVar[dict[str, bool]]  # the values of `kind`, and whether each runs on matrix units
    usual_tile: ClassVar[Tiling] = Tiling(128, 128)

    def __init_subclass__(cls) -> None:
        if "stored_as" in vars(cls):
            _SHAPES[cls.stored_as[0]] = cls

    @property
    @abstractmethod
    def nest(self) -> Nest: ...

    @property
    @abstractmethod
    def traffic(self) -> int:
        """The elements that it reads and writes."""

    @property
    def kind(self) -> str:
        return next(iter(self.kinds))

    @property
    def on_matrix_units(self) -> bool:
        return self.kinds[self.kind]

    @property
    def flops(self) -> int:
        return prod(self.nest) * (2 if self.on_matrix_units else 1)

    @property
    def vector_ops(self) -> int:
        """Those that it needs beside its main loop."""
        return 0

    @property
    def window_area(self) -> int:
        return 1

    @property
    def runs(self) -> Pair:
        """The lengths of the contiguous runs that it reads and writes. Their alignment sets the width of a load."""
        return self.nest.n, self.nest.n

    def tile(self) -> Tiling:
        return self.usual_tile

    def form(self, width: float) -> Form:
        """`width` is the bytes of an element."""
        log_m = _bounded_log(self.nest.m, 1, 4096) if self.on_matrix_units else 0.0
        return Form(log_n=_bounded_log(self.nest.n, 1, 1024), log_m=log_m)

    def padded(self, up: RoundUp) -> tuple["Shape", int]:
        """The shape with its contiguous axes rounded up, and the elements of the activations that this moves."""
        return self, 0

    def plain(self) -> "Shape":
        """The form that the predictor sees. See `canonical`."""
        return self

    def text(self) -> str:
        """Its sizes, for people. Empty if its task's tensors say them better."""
        return ""


@dataclass(frozen=True)
class Window(Shape):
    """A window that slides over images. Axes before the last are merged into the height."""

    usual_tile = Tiling(64, 32)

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

    @property
    def window_area(self) -> int:
        return prod(self.kernel)

    def form(self, width: float) -> Form:
        return super().form(width)._replace(log_window=log(self.window_area), log_stride=log(prod(self.stride)))


_WINDOW_FIELDS = ("batch", "channels", "size", "out", "kernel", "stride")


@dataclass(frozen=True)
class Conv(Window):
    stored_as: ClassVar[tuple[str, ...]] = ("Conv", *_WINDOW_FIELDS, "filters", "groups", "dilation", "residuals")
    kinds: ClassVar = {"conv": True, "grouped-conv": True, "depthwise-conv": False}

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

    @property
    def runs(self) -> Pair:
        return (self.channels // self.groups, self.nest.n) if self.on_matrix_units else super().runs

    def tile(self) -> Tiling:
        return MatMul.usual_tile if self.on_matrix_units else self.usual_tile

    def form(self, width: float) -> Form:
        form = super().form(width)
        if self.on_matrix_units:
            return form._replace(log_input_channels=_bounded_log(self.runs[0], 1, 64))
        return form._replace(log_window=_bounded_log(self.window_area, 1, 7 * 7))  # No larger one was measured.

    def padded(self, up: RoundUp) -> tuple[Shape, int]:
        groups, read, written = self.groups, self.channels // self.groups, self.filters // self.groups
        if self.kind == "depthwise-conv" or self.channels == self.filters == 1:
            channels, pixels = up(self.channels), self.input_elements // self.channels + self.pixels
            padded = replace(self, channels=channels, groups=channels, filters=written * channels)
            return padded, _moved(up, (self.channels, pixels))
        if (groups * up(read), groups * up(written)) == (self.channels, self.filters):
            return self, 0
        padded = replace(self, channels=groups * up(read), filters=groups * up(written))
        return padded, _moved(up, (read, self.input_elements // read), (written, groups * self.pixels))

    def plain(self) -> Shape:
        return MatMul(*self.nest) if self.kernel == (1, 1) and self.groups == 1 else replace(self, residuals=0)


@dataclass(frozen=True)
class ConvGradient(Conv):
    """A kernel of the backward pass. Its sizes are those of the forward convolution.

    The network sees that convolution, and predictor/gradients.py gives a factor on its time.
    """

    stored_as = ("ConvGradient", *Conv.stored_as[1:], "of")
    directions: ClassVar = ("input", "weight")

    of: str = "input"  # one of `directions`

    def __post_init__(self) -> None:
        if self.of not in self.directions:
            raise ValueError(f"A convolution has no gradient of '{self.of}'.")

    @property
    def forward(self) -> Conv:
        return Conv(**{name: value for name, value in vars(self).items() if name != "of"})

    def plain(self) -> Shape:
        return self.forward.plain()


@dataclass(frozen=True)
class MatMul(Shape):
    stored_as = ("MatMul", "batch", "m", "n", "k", "residuals")
    kinds: ClassVar = {"matmul": True}

    batch: int
    m: int
    n: int
    k: int
    residuals: int = 0

    @property
    def nest(self) -> Nest:
        return Nest(self.batch, self.m, self.n, self.k)

    @property
    def traffic(self) -> int:
        return self.batch * ((self.m + self.n) * self.k + self.m * self.n * (1 + self.residuals))

    @property
    def runs(self) -> Pair:
        return self.k, self.n

    def form(self, width: float) -> Form:
        return super().form(width)._replace(log_batch=_bounded_log(self.batch, 1, 4))

    def padded(self, up: RoundUp) -> tuple[Shape, int]:
        rows, n, k = self.batch * self.m, up(self.n), up(self.k)
        if (n, k) == (self.n, self.k):
            return self, 0
        return replace(self, n=n, k=k), _moved(up, (self.k, rows), (self.n, rows))

    def plain(self) -> Shape:
        return replace(self, residuals=0)

    def text(self) -> str:
        one = f"{self.m}x{self.k} by {self.k}x{self.n}"
        return f"{self.batch} of {one}" if self.batch > 1 else one


@dataclass(frozen=True)
class Attention(Shape):
    """Softmax(Q K') V in one kernel: the scores never reach memory."""

    stored_as = ("Attention", "batch", "heads", "kv_heads", "q_len", "kv_len", "head_dim", "value_dim", "causal")
    kinds: ClassVar = {"attention": True}
    _SOFTMAX_OPS = 4  # for each score: scale, maximum, exponential and sum
    MOST_ROTARY_DIM: ClassVar = 64  # by which latent attention's keys are wider than its values
    _LEAST_LATENT_VALUES = 128
    _LEAST_SHARED_LATENT = 256

    batch: int
    heads: int
    kv_heads: int
    q_len: int
    kv_len: int
    head_dim: int
    value_dim: int
    causal: bool = False

    @property
    def nest(self) -> Nest:
        queries = self.q_len * self.heads // self.kv_heads
        return Nest(self.batch * self.kv_heads, queries, self.value_dim, self.kv_len)

    @property
    def is_latent(self) -> bool:
        """Latent attention's keys are as wide as its values and a rotary part."""
        rotary_dim = self.head_dim - self.value_dim
        return self.value_dim >= self._LEAST_LATENT_VALUES and 0 < rotary_dim <= self.MOST_ROTARY_DIM

    @property
    def shares_latent(self) -> bool:
        """The values are the latent itself, so a kernel reads them as a part of the keys."""
        return self.is_latent and self.value_dim >= self._LEAST_SHARED_LATENT

    @property
    def cache_elements(self) -> int:
        width = self.head_dim if self.shares_latent else self.head_dim + self.value_dim
        return self.batch * self.kv_heads * self.kv_len * width

    @property
    def scores(self) -> int:
        hidden = min(self.q_len, self.kv_len) * (min(self.q_len, self.kv_len) - 1) // 2 if self.causal else 0
        return self.batch * self.heads * (self.q_len * self.kv_len - hidden)

    @property
    def flops(self) -> int:
        return 2 * self.scores * (self.head_dim + self.value_dim)

    @property
    def vector_ops(self) -> int:
        return self._SOFTMAX_OPS * self.scores

    @property
    def traffic(self) -> int:
        return self.batch * self.heads * self.q_len * (self.head_dim + self.value_dim) + self.cache_elements

    def tile(self) -> Tiling:
        return self.usual_tile._replace(n=self.value_dim)

    def form(self, width: float) -> Form:
        return super().form(width)._replace(causal=float(self.causal and self.q_len > 1))

    def padded(self, up: RoundUp) -> tuple[Shape, int]:
        tokens = self.traffic // (self.head_dim + self.value_dim)
        wider = replace(self, head_dim=up(self.head_dim), value_dim=up(self.value_dim))
        return wider, _moved(up, (self.head_dim, tokens), (self.value_dim, tokens))

    def text(self) -> str:
        return f"{self.batch * self.heads} heads of {self.head_dim}, {self.q_len} by {self.kv_len}"


@dataclass(frozen=True)
class Rows(Shape):
    """Reductions along rows: softmax, the normalisations, global pooling."""

    stored_as = ("Rows", "rows", "cols", "passes", "inputs", "reduced")
    kinds: ClassVar = {"rows": False}
    _ELEMENTS_PER_BLOCK = 1024

    rows: int
    cols: int
    passes: int  # reductions for each row
    inputs: int = 1  # tensors of rows by cols that are read
    reduced: bool = False  # the output is one value for each row

    @property
    def nest(self) -> Nest:
        return Nest(1, self.rows, self.cols, self.passes)

    @property
    def traffic(self) -> int:
        return self.rows * (self.cols * self.inputs + (1 if self.reduced else self.cols))

    def tile(self) -> Tiling:
        return Tiling(max(1, self._ELEMENTS_PER_BLOCK // self.cols), self.cols)

    def form(self, width: float) -> Form:
        return super().form(width)._replace(log_row_bytes=_bounded_log(self.cols * width, 64, 2**16))

    def padded(self, up: RoundUp) -> tuple[Shape, int]:
        return replace(self, cols=up(self.cols)), _moved(up, (self.cols, self.traffic // self.cols))

    def text(self) -> str:
        return f"{self.rows}x{self.cols}"


@dataclass(frozen=True)
class Pool(Window):
    stored_as = ("Pool", *_WINDOW_FIELDS)
    kinds: ClassVar = {"pool": False}

    @property
    def nest(self) -> Nest:
        return Nest(1, self.pixels, self.channels, prod(self.kernel))

    @property
    def traffic(self) -> int:
        return self.input_elements + self.pixels * self.channels

    def padded(self, up: RoundUp) -> tuple[Shape, int]:
        return replace(self, channels=up(self.channels)), _moved(up, (self.channels, self.traffic // self.channels))


@dataclass(frozen=True)
class Pointwise(Shape):
    """A single pass over the output: arithmetic, copies, transposes, gathers."""

    stored_as = ("Pointwise", "elements", "reads")
    kinds: ClassVar = {"pointwise": False}
    usual_tile = Tiling(1, 1024)
    flops = 0
    runs = 32, 32  # It has no rows, so every load is aligned.

    elements: int
    reads: int

    @property
    def nest(self) -> Nest:
        return Nest(1, 1, self.elements, 1)

    @property
    def traffic(self) -> int:
        return self.elements + self.reads

    def form(self, width: float) -> Form:
        return Form()


_ON_MATRIX_UNITS = {kind: on_matrix for shape in _SHAPES.values() for kind, on_matrix in shape.kinds.items()}
KINDS = tuple(_ON_MATRIX_UNITS)
MATRIX_KINDS = tuple(kind for kind in KINDS if _ON_MATRIX_UNITS[kind])


@dataclass(frozen=True)
class Workload:
    shape: Shape
    dtype: str
    epilogue_ops: int = 0  # fused pointwise operators for each output element
    extra_traffic: int = 0  # elements beyond the shape's own, such as a mask; below zero where inputs are broadcast
    packing: float = 1.0  # the weights' bytes over what they would take in `dtype`; `extra_traffic` allows for it too

    @property
    def bytes(self) -> int:
        return ceil((self.shape.traffic + self.extra_traffic) * width_of(self.dtype))


@functools.lru_cache(2048)
def canonical(workload: Workload) -> Workload:
    """The form that the predictor sees, for measured rows and models alike.

    With channels last, a 1x1 convolution is a matrix product, so measurements of either teach both. A residual counts
    as traffic only: few sources have any, and in the program it would tell the network which source a row is from.
    """
    shape = workload.shape.plain()
    return replace(workload, shape=shape, extra_traffic=workload.extra_traffic + workload.shape.traffic - shape.traffic)


def reference_tiling(shape: Shape) -> Tiling:
    """How a library would cut the output into thread blocks. No device or dtype changes it, so one AST serves all."""
    tile, nest = shape.tile(), shape.nest
    return Tiling(min(tile.m, nest.m), min(tile.n, nest.n))


def shape_key(shape: Shape) -> str:
    """The text that names a shape in the store and in caches."""
    name, *fields = shape.stored_as
    return json.dumps([name, *(getattr(shape, field) for field in fields)], separators=(",", ":"))


def parse_shape(key: str) -> Shape:
    name, *values = json.loads(key)
    given = zip(_SHAPES[name].stored_as[1 : 1 + len(values)], values, strict=True)
    return _SHAPES[name](**{field: tuple(value) if isinstance(value, list) else value for field, value in given})


def _moved(up: RoundUp, *axes: Pair) -> int:
    """The elements along those axes that padding lengthens. Each axis is a length, and a number of runs."""
    return sum(length * runs for length, runs in axes if up(length) != length)


def _bounded_log(value: float, low: float, high: float) -> float:
    return log(min(max(value, low), high))


def ceil_div(a: int, b: float) -> int:
    return int(-(-a // b))
