"""What `--runtime tvm` picks among without a tuning database: schedules in the forms that Ansor gives a GPU.

The predictor has seen no other forms. This needs no TVM.
"""

import json
from collections.abc import Callable, Hashable, Sequence
from math import prod
from random import Random
from typing import Any, NamedTuple, TypeVar

from cdmpp.e2e.schedules.ansor.tile_sizes import MAX_BLOCKS, Tiles, TileSampler
from cdmpp.e2e.schedules.computation import Stage, computation, computation_key
from cdmpp.predictor.workload import Conv, MatMul, Pointwise, Pool, Rows, Window, Workload, ceil_div
from cdmpp.zoo.dtypes import DTYPES

# As in Ansor's logs: a code, a stage's number, and arguments. SP splits a loop, FSP and FFSP follow earlier splits,
# RE reorders, FU fuses, AN annotates, PR is a pragma, CA computes at, CI inlines, and CHR and CHW add caches.
AnsorStep = list[Any]

_TYPES_BY_BITS = {32: "float32", 16: "float16", 8: "int8", 4: "int8"}  # Ansor has nothing under a byte.
_MAX_INPUTS = 4
_VECTORIZE, _VTHREAD, _BLOCK, _THREAD = 2, 4, 5, 6
_WARP = 32
_THREAD_COUNTS = (32, 64, 128, 256, 512, 1024)
_UNROLL_STEPS = (0, 16, *[64] * 2, *[512] * 4, *[1024] * 4)  # each as often as it is to be drawn
_CROSS_THREAD_CHANCE = 0.7  # that the threads of a block share a long reduction
_PATIENCE = 48  # draws in a row that bring nothing new, after which a small space counts as exhausted

_Draw = TypeVar("_Draw", bound=Hashable)


class TiledDraw(NamedTuple):
    tiles: Tiles
    unroll: int


def workload_key(workload: Workload) -> str:
    """The key of the computation that stands for a task. For rows, that is one pass."""
    shape, dtype = workload.shape, _TYPES_BY_BITS[DTYPES[workload.dtype].bits]
    relu = ["relu"] if workload.epilogue_ops > 0 else []
    match shape:
        case Conv():
            image, pads = _image(shape, shape.dilation)
            window, after = (shape.kernel, shape.stride, pads, shape.dilation), ["add"] * shape.residuals + relu
            if shape.kind == "depthwise-conv":
                return computation_key("depthwise", dtype, image, shape.filters // shape.channels, *window, after)
            return computation_key("conv", dtype, image, shape.filters, *window, shape.groups, after)
        case MatMul():
            batch = [shape.batch] if shape.batch > 1 else []
            return computation_key("matmul", dtype, batch, shape.m, shape.n, shape.k, ["add"] * shape.residuals + relu)
        case Pool():
            image, pads = _image(shape, (1, 1))
            return computation_key("pool", dtype, False, image, shape.kernel, shape.stride, pads)
        case Rows():
            return computation_key("reduce", dtype, [shape.rows, shape.cols], [1], False)
        case Pointwise():
            inputs = min(round(shape.reads / shape.elements), _MAX_INPUTS)
            return computation_key("pointwise", dtype, [shape.elements], ["add"] * (inputs - 1) + relu or ["relu"])
    raise ValueError(f"No computation stands for a kernel of the kind {shape.kind}.")


def kind_of(key: str) -> str:
    """The kind of task that a computation stands for. As in `canonical`, a 1x1 convolution is a product."""
    builder, _, *arguments = json.loads(key)
    if builder == "conv":
        _, _, kernel, _, _, _, groups, _ = arguments
        return "grouped-conv" if groups > 1 else "conv" if prod(kernel) > 1 else "matmul"
    return "depthwise-conv" if builder.startswith("depthwise") else "rows" if builder == "reduce" else str(builder)


def _image(shape: Window, dilation: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The input, and pads that give the window's output. Where several do, models mostly have the even ones."""
    image, pads = [shape.batch, shape.channels], []
    for size, out, kernel, stride, gap in zip(shape.size, shape.out, shape.kernel, shape.stride, dilation, strict=True):
        reach = (out - 1) * stride + (kernel - 1) * gap + 1
        missing = max(0, reach - size)
        image.append(min(size, reach + stride - 1))
        pads.append((ceil_div(missing, 2) if stride > 1 else missing // 2, ceil_div(missing, 2)))
    return image, pads


def candidates(key: str, count: int, seed: int = 0) -> list[str]:
    """Distinct JSON lists of steps: `count` of them, or fewer where the space is small, but never none."""
    stages = computation(key).stages
    if has_product(stages):
        return [tiled_steps(key, draw) for draw in tiled_draws(key, count, seed)]
    random = Random(f"{seed} {key}")
    return _distinct(lambda: _text(_untiled(stages, random)), count)


def has_product(stages: Sequence[Stage]) -> bool:
    return any(stage.operation == "product" for stage in stages)


def product_of(stages: Sequence[Stage]) -> int:
    return [stage.operation for stage in stages].index("product")


def tiled_draws(key: str, count: int, seed: int = 0) -> list[TiledDraw]:
    """The candidates of a computation with a product, before they are written as steps."""
    dtype, stages = computation(key)
    sampler, random = TileSampler(stages[product_of(stages)], dtype), Random(f"{seed} {key}")

    def draw() -> TiledDraw | None:
        tiles = sampler.draw(random)
        return None if tiles is None else TiledDraw(tiles, _unroll(random))

    first = _distinct(draw, 1) or [TiledDraw(sampler.smallest(), _unroll(random))]
    return _distinct(draw, count, first)


def tiled_steps(key: str, draw: TiledDraw) -> str:
    stages = computation(key).stages
    return _text(_tiled(stages, product_of(stages), *draw))


def _distinct(draw: Callable[[], _Draw | None], count: int, known: Sequence[_Draw] = ()) -> list[_Draw]:
    seen, misses = dict.fromkeys(known), 0
    while misses < _PATIENCE and len(seen) < count:
        misses += 1
        if (drawn := draw()) is not None and drawn not in seen:
            seen[drawn] = None
            misses = 0
    return list(seen)[:count]


def _text(steps: list[AnsorStep]) -> str:
    return json.dumps(steps, separators=(",", ":"), check_circular=False)


def _tiled(stages: Sequence[Stage], product: int, tiles: Tiles, unroll: int) -> list[AnsorStep]:
    """Five levels for each output axis and three for each reduction, nested as SSSRRSRS.

    The product accumulates in registers inside its consumer, which is the epilogue or else a copy. Both operands go
    through shared memory.
    """
    stage, out = stages[product], len(stages) - 1
    rank, depth = len(stage.shape), len(stage.reduction)
    steps: list[AnsorStep] = [["CI", i] for i in range(out - 1, product, -1) if stages[i].reads]
    if out == product:
        steps.append(["CHW", product, "local"])
        out += 1
    splits = range(len(steps), len(steps) + rank)
    steps += [["SP", product, 5 * i, stage.shape[i], tiles.spatial[i], 1] for i in range(rank)]
    steps += [["SP", product, 5 * rank + 3 * i, stage.reduction[i], tiles.reduction[i], 1] for i in range(depth)]
    s = [range(level, 5 * rank, 5) for level in range(5)]
    r = [range(5 * rank + level, 5 * rank + 3 * depth, 3) for level in range(3)]
    steps.append(["RE", product, [*s[0], *s[1], *s[2], *r[0], *r[1], *s[3], *r[2], *s[4]]])
    steps += [["FSP", out, 4 * i, split, 3] for i, split in enumerate(splits)]
    steps.append(["RE", out, [4 * i + level for level in range(4) for i in range(rank)]])
    steps.append(["CA", product, out, 3 * rank - 1])

    # The operands are the two stages before the product. Each cache moves the later stages up by one.
    left, right, outer_reduction = product - 2, product - 1, 3 * rank + depth - 1
    steps += [["CHR", right, "shared", [product]], ["CA", right + 1, product + 1, outer_reduction]]
    steps += [["CHR", left, "shared", [product + 1]], ["CA", left + 1, product + 2, outer_reduction]]
    if stages[left].operation == "pad":
        steps.append(["CI", left])
    for level, kind in enumerate((_BLOCK, _VTHREAD, _THREAD)):
        steps += [["FU", out + 2, list(range(level, level + rank))], ["AN", out + 2, level, kind]]
    for source, cache, (elements, vector) in ((right, right + 2, tiles.fetches[1]), (left, left + 1, tiles.fetches[0])):
        steps += [
            ["FU", cache, list(range(len(stages[source].shape)))],
            ["SP", cache, 0, elements, [vector], 1],
            ["AN", cache, 1, _VECTORIZE],
            ["FFSP", cache, 0, list(reversed(splits)), 1, 1],
            ["AN", cache, 1, _THREAD],
        ]
    return [*steps, _unrolling(product + 2, unroll)]


def _untiled(stages: Sequence[Stage], random: Random) -> list[AnsorStep]:
    """Each reduction and the output are a kernel of their own, and the other stages are inlined."""
    computed = [i for i in reversed(range(len(stages))) if stages[i].reads]
    kernels = [i for i in computed if stages[i].reduction or i == computed[0]]
    steps: list[AnsorStep] = [["CI", i] for i in computed if i not in kernels]
    for i in kernels:
        points, length = prod(stages[i].shape), prod(stages[i].reduction)
        fuse = _fused(i, 0, len(stages[i].shape))
        if not stages[i].shape or (length > _WARP and points <= MAX_BLOCKS and random.random() < _CROSS_THREAD_CHANCE):
            steps += _across_threads(i, stages[i], _thread_count(length, random))
            steps += [*fuse, ["AN", i, 0, _BLOCK]] if stages[i].shape else []
        else:
            threads = _thread_count(points, random, least=ceil_div(points, MAX_BLOCKS))
            steps += [*fuse, ["SP", i, 0, points, [threads], 1], ["AN", i, 0, _BLOCK], ["AN", i, 1, _THREAD]]
    return steps + [_unrolling(i, _unroll(random)) for i in kernels if stages[i].reduction]


def _across_threads(index: int, stage: Stage, threads: int) -> list[AnsorStep]:
    """A block for each output, whose threads share the reduction."""
    rank = len(stage.shape)
    split = ["SP", index, rank, prod(stage.reduction), [threads], 1]
    return [*_fused(index, rank, len(stage.reduction)), split, ["AN", index, rank + 1, _THREAD]]


def _fused(stage: int, first: int, count: int) -> list[AnsorStep]:
    return [["FU", stage, list(range(first, first + count))]] if count > 1 else []


def _thread_count(extent: int, random: Random, least: int = 1) -> int:
    """Whole warps, as in Ansor, even where they do not divide the extent: the last block then has idle threads."""
    counts = [count for count in _THREAD_COUNTS if least <= count <= extent]
    return random.choice(counts) if counts else min(extent, _THREAD_COUNTS[-1])


def _unroll(random: Random) -> int:
    return _UNROLL_STEPS[int(random.random() * len(_UNROLL_STEPS))]


def _unrolling(stage: int, steps: int) -> AnsorStep:
    return ["PR", stage, 0, f"auto_unroll_max_step${steps}"]
