"""The kernels that time_kernels.py times: random shapes over the ranges that networks use, none taken from a model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from random import Random

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

STORAGE = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "int8": torch.int8,
}
MOST_ELEMENTS = 2**29  # in the operands and the output of one case

# Rough rates of a Hopper card. They only keep the cases to a sensible size.
_OPS_PER_US = {"fp32": 4e7, "tf32": 3e8, "fp16": 6e8, "bf16": 6e8, "int8": 9e8}
_BYTES_PER_US = 2.5e6
_LONGEST_US = 1500
_TINY_US = 0.3  # under this, every kernel takes the same time, so most such cases are passed over

_WINDOWS = {(3, 3): 58, (1, 1): 28, (5, 5): 5, (7, 7): 2, (1, 7): 2, (7, 1): 2, (1, 3): 1, (3, 1): 1}  # with weights

Sizes = tuple[int, ...]


@dataclass(frozen=True)
class Case:
    table: str
    library: str
    dtype: str
    columns: dict[str, int | str]
    call: Callable[..., Tensor]
    operands: Sequence[Sizes]  # as they lie in memory
    output: int  # elements
    flops: int = 0
    indices: int = 0  # if not 0, `call` also takes this many random row numbers of the first operand

    @property
    def elements(self) -> int:
        return self.output + sum(map(prod, self.operands))

    @property
    def rough_us(self) -> float:
        return max(self.flops / _OPS_PER_US[self.dtype], self.elements * STORAGE[self.dtype].itemsize / _BYTES_PER_US)


Draw = Callable[[Random], list[Case]]  # one shape, in one or more dtypes or libraries


def cases(draw: Draw, rng: Random) -> Iterator[Case]:
    """An endless run of one family's cases, without those that are too large."""
    while True:
        drawn = draw(rng)
        if drawn[0].rough_us > _TINY_US or rng.random() < 0.3:
            yield from (case for case in drawn if case.rough_us < _LONGEST_US and case.elements <= MOST_ELEMENTS)


def _size(rng: Random, least: int, most: int, multiple: int = 1) -> int:
    value = math.exp(rng.uniform(math.log(least), math.log(most)))
    return max(1, round(value / multiple)) * multiple


def _width(rng: Random, least: int, most: int, odd: float = 0.07) -> int:
    """A count of channels or features: mostly aligned, as designers choose them."""
    value = _size(rng, least, most)
    if rng.random() < odd:
        return value
    if rng.random() < 0.3:
        return int(2 ** round(math.log2(value)))
    multiple = rng.choice([step for step in (8, 16, 32, 64, 64) if step <= max(8, value)])
    return max(1, round(value / multiple)) * multiple


def _batch(rng: Random) -> int:
    if rng.random() < 0.35:
        return 1
    return 2 ** rng.randint(1, 8) if rng.random() < 0.8 else _size(rng, 2, 256)


def _image(rng: Random, least: int, most: int) -> tuple[int, int]:
    height = _size(rng, least, most)
    return height, height if rng.random() < 0.85 else max(least, round(height * rng.uniform(0.6, 1.7)))


def _feature_map(rng: Random) -> tuple[int, int, int]:
    """Height, width and channels. Networks widen as their images shrink."""
    height, width = _image(rng, 6, 256)
    return height, width, _width(rng, max(8, 600 // height), min(2560, 36000 // height))


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def _conv(
    rng: Random, image: Sizes, filters: int, kernel: Sizes, stride: int, groups: int = 1, patches: bool = False
) -> list[Case]:
    batch, (height, width, channels) = _batch(rng), image
    dilation = rng.choice((2, 4)) if kernel == (3, 3) and stride == 1 and rng.random() < 0.04 else 1
    pad = [0 if patches else dilation * (side // 2) for side in kernel]
    out = [(image[i] + 2 * pad[i] - dilation * (kernel[i] - 1) - 1) // stride + 1 for i in (0, 1)]
    columns: dict[str, int | str] = {"n": batch, "c_in": channels, "h": height, "w": width, "c_out": filters}
    columns |= {"kh": kernel[0], "kw": kernel[1], "stride_h": stride, "stride_w": stride}
    columns |= {"pad_h": pad[0], "pad_w": pad[1], "dil_h": dilation, "dil_w": dilation, "groups": groups}
    columns |= {"layout": "NHWC", "epilogue": "none", "pass": "forward"}

    def call(data: Tensor, weight: Tensor) -> Tensor:
        return functional.conv2d(_channels_last(data), _channels_last(weight), None, stride, pad, dilation, groups)

    weights, output = (filters, *kernel, channels // groups), batch * prod(out) * filters
    flops = 2 * output * prod(weights[1:])
    case = Case("conv2d", "cudnn", "fp16", columns, call, [(batch, *image), weights], output, flops)
    chances = {"fp16": 1.0, "tf32": 0.65, "fp32": 0.2}
    return [replace(case, dtype=dtype) for dtype, chance in chances.items() if rng.random() < chance]


def _dense_conv(rng: Random) -> list[Case]:
    if rng.random() < 0.12:
        side, stride = rng.choice(((3, 1), (3, 2), (3, 2), (5, 2), (7, 2), (7, 2), (11, 4), (4, 4), (16, 16)))
        photo, filters = (*_image(rng, 64, 800), 3), _width(rng, 16, 1024 if side == 16 else 128)
        return _conv(rng, photo, filters, (side, side), stride, patches=side == stride)
    image = _feature_map(rng)
    (kernel,) = rng.choices(list(_WINDOWS), list(_WINDOWS.values()))
    filters = image[2] if rng.random() < 0.3 else _width(rng, max(8, image[2] // 5), min(4096, image[2] * 5))
    return _conv(rng, image, filters, kernel, 2 if rng.random() < 0.22 else 1)


def _depthwise_conv(rng: Random) -> list[Case]:
    image, side = _feature_map(rng), rng.choice((3, 3, 3, 5, 5, 7))
    return _conv(rng, image, image[2], (side, side), rng.choice((1, 1, 2)), groups=image[2])


def _grouped_conv(rng: Random) -> list[Case]:
    height, width, channels = _feature_map(rng)
    each = rng.choice([count for count in (4, 8, 16, 24, 32, 48, 64, 128) if count <= max(4, channels // 2)])
    groups = max(2, channels // each)
    groups = 2 ** round(math.log2(groups)) if rng.random() < 0.6 else groups
    side, filters = rng.choice((3, 3, 3, 3, 1)), groups * each * rng.choice((1, 1, 1, 2))
    return _conv(rng, (height, width, groups * each), filters, (side, side), rng.choice((1, 1, 1, 2)), groups)


def _product(dtype: str, call: Callable[..., Tensor], operands: list[Sizes], *sizes: int) -> list[Case]:
    columns: dict[str, int | str] = {**dict(zip(("batch", "m", "n", "k"), sizes, strict=True)), "epilogue": "none"}
    return [Case("matmul", "cublas", dtype, columns, call, operands, prod(sizes[:3]), 2 * prod(sizes))]


def _gemm(rng: Random) -> list[Case]:
    dtype = rng.choices(("tf32", "fp16", "fp32"), (5, 4, 1))[0]
    m = _size(rng, 1, 65536) if rng.random() < 0.6 else 2 ** rng.randint(0, 16)
    n, k = _width(rng, 32, 32768, odd=0.1), _width(rng, 32, 16384)
    return _product(dtype, functional.linear, [(m, k), (n, k)], 1, m, n, k)


def _int8_gemm(rng: Random) -> list[Case]:
    """PyTorch wants more than 16 rows, and cuBLAS is fast only with k innermost in both operands."""
    m, n, k = _size(rng, 24, 65536, 8), _size(rng, 64, 16384, 32), _size(rng, 64, 16384, 64)
    return _product("int8", lambda a, b: torch._int_mm(a, b.T), [(m, k), (n, k)], 1, m, n, k)


def _batched_matmul(rng: Random) -> list[Case]:
    """Mostly the two products of attention that is not fused."""
    dtype, batch = rng.choice(("fp16", "fp16", "bf16", "tf32", "tf32")), _size(rng, 2, 2048)
    length, dim = _width(rng, 32, 2048, odd=0.2), rng.choice((32, 48, 64, 64, 80, 96, 128))
    other = _size(rng, 1, 2048), _width(rng, 16, 2048), _width(rng, 16, 2048)
    m, n, k = rng.choice(((length, length, dim), (length, dim, length), other))
    if (n, k) == (dim, length):
        return _product(dtype, torch.bmm, [(batch, m, k), (batch, k, n)], batch, m, n, k)
    return _product(dtype, lambda a, b: torch.bmm(a, b.mT), [(batch, m, k), (batch, n, k)], batch, m, n, k)


_ATTENTION = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "cutlass": SDPBackend.EFFICIENT_ATTENTION,
}


def _attend(library: str, *operands: Tensor) -> Tensor:
    query, key, value = (operand.transpose(1, 2) for operand in operands)
    with sdpa_kernel(_ATTENTION[library]):
        return functional.scaled_dot_product_attention(query, key, value)


def _attention(rng: Random, dtype: str, libraries: Sequence[str]) -> list[Case]:
    batch, heads, dim = _batch(rng), _size(rng, 2, 32), rng.choice((32, 40, 64, 64, 64, 80, 96, 128, 128))
    queries = _width(rng, 49, 1024 if rng.random() < 0.7 else 8192, odd=0.5)
    keys = queries if rng.random() < 0.85 else _width(rng, 49, 2048, odd=0.5)
    columns: dict[str, int | str] = {"batch": batch, "q_len": queries, "kv_len": keys, "heads": heads}
    columns |= {"kv_heads": heads, "head_dim": dim, "causal": 0}
    operands = [(batch, length, heads, dim) for length in (queries, keys, keys)]
    output = prod(operands[0])
    return [
        Case("attention", name, dtype, columns, partial(_attend, name), operands, output, 4 * output * keys)
        for name in libraries
    ]


def _pytorch_attention(rng: Random) -> list[Case]:
    dtype = rng.choice(("fp16", "fp16", "fp16", "bf16", "fp32"))
    return _attention(rng, dtype, ["cutlass" if dtype == "fp32" else "flash"])


def _cudnn_attention(rng: Random) -> list[Case]:
    """cuDNN compiles a kernel for each shape, so it gets through few. FlashAttention runs them too, for comparison."""
    return _attention(rng, "fp16", ["cudnn", "flash"])


def _rowwise(rng: Random) -> list[Case]:
    dtype, op = rng.choice(("fp16", "fp16", "bf16", "fp32", "fp32")), rng.choice(("softmax", "layernorm"))
    rows = _size(rng, 1, 2**20)
    cols = _width(rng, 32, 32768, odd=0.25) if op == "softmax" else _width(rng, 64, 8192)
    columns: dict[str, int | str] = {"op": op, "rows": rows, "cols": cols}
    case = Case("rowwise", "pytorch", dtype, columns, lambda data: data.softmax(-1), [(rows, cols)], rows * cols)
    if op == "softmax":
        return [case]

    def normalise(data: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return functional.layer_norm(data, (cols,), scale, shift)

    return [replace(case, call=normalise, operands=[(rows, cols), (cols,), (cols,)])]


def _pool(rng: Random) -> list[Case]:
    batch, (height, width, channels), op = _batch(rng), _feature_map(rng), rng.choice(("max", "avg"))
    side, stride, pad = rng.choice(((2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1), (5, 1, 2)))
    whole = op == "avg" and max(height, width) <= 64 and rng.random() < 0.4
    kh, kw, stride, pad = (height, width, 1, 0) if whole else (side, side, stride, pad)
    columns: dict[str, int | str] = {"op": op, "n": batch, "c_in": channels, "h": height, "w": width, "kh": kh}
    columns |= {"kw": kw, "stride_h": stride, "stride_w": stride, "pad_h": pad, "pad_w": pad, "layout": "NHWC"}

    def call(data: Tensor) -> Tensor:
        if whole:
            return data.mean((1, 2))
        if op == "max":
            return functional.max_pool2d(_channels_last(data), side, stride, pad)
        return functional.avg_pool2d(_channels_last(data), side, stride, pad)

    output = batch * channels * ((height + 2 * pad - kh) // stride + 1) * ((width + 2 * pad - kw) // stride + 1)
    dtype = rng.choice(("fp16", "fp32"))
    return [Case("pool", "pytorch", dtype, columns, call, [(batch, height, width, channels)], output)]


def _single_pass(rng: Random, op: str, call: Callable[..., Tensor], operands: list[Sizes], output: int) -> Case:
    columns: dict[str, int | str] = {"op": op, "elements": output, "inputs": sum(map(prod, operands)) // output}
    return Case("elementwise", "pytorch", rng.choice(("fp16", "fp32")), columns, call, operands, output)


_ARITHMETIC: dict[str, tuple[Callable[..., Tensor], int]] = {
    "relu": (torch.relu, 1),
    "sigmoid": (torch.sigmoid, 1),
    "gelu": (functional.gelu, 1),
    "add": (torch.add, 2),
    "mul": (torch.mul, 2),
    "addcmul": (torch.addcmul, 3),
}


def _elementwise(rng: Random) -> list[Case]:
    op, elements = rng.choice(list(_ARITHMETIC)), _size(rng, 2**10, 2**28, 64)
    call, inputs = _ARITHMETIC[op]
    return [_single_pass(rng, op, call, [(elements,)] * inputs, elements)]


def _movement(rng: Random) -> list[Case]:
    """Copies and short sums that read a whole multiple of what they write, as an elementwise row says."""
    outer, rows, cols, parts = _batch(rng), _size(rng, 16, 16384), _width(rng, 32, 2048, odd=0), rng.randint(2, 4)
    block, elements = (outer, rows, cols), outer * rows * cols
    gather = _single_pass(rng, "gather", lambda data, index: data[index], [(outer * rows, cols)], elements)
    options = [
        _single_pass(rng, "transpose", lambda data: data.mT.contiguous(), [block], elements),
        _single_pass(rng, "concat", lambda *blocks: torch.cat(blocks, -1), [block] * parts, elements * parts),
        _single_pass(rng, "sum", lambda data: data.sum(0), [(parts, *block)], elements),
        replace(gather, indices=outer * rows),
    ]
    return [rng.choice(options)]


# Each family's share of the time. Convolutions need the most, because cuDNN tunes itself for every shape.
FAMILIES: dict[str, tuple[Draw, float]] = {
    "dense conv": (_dense_conv, 37),
    "depthwise conv": (_depthwise_conv, 14),
    "grouped conv": (_grouped_conv, 11),
    "gemm": (_gemm, 9),
    "int8 gemm": (_int8_gemm, 2.5),
    "batched matmul": (_batched_matmul, 5),
    "pytorch attention": (_pytorch_attention, 3),
    "cudnn attention": (_cudnn_attention, 10),
    "rowwise": (_rowwise, 3),
    "pool": (_pool, 2),
    "elementwise": (_elementwise, 2),
    "movement": (_movement, 1.5),
}
