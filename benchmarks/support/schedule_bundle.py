"""The first stage of time_schedules.py: draw workloads and schedules, and generate their CUDA source. It needs TVM."""

import json
import lzma
import re
from collections.abc import Callable, Iterator
from math import prod
from pathlib import Path
from random import Random
from typing import Any

import tvm
import tvm_ffi
from tvm.tirx.build import codegen_build, split_host_device_mods

from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.e2e.schedules.ansor.tir import replay_steps
from cdmpp.e2e.schedules.computation import computation
from cdmpp.predictor.workload import Conv, MatMul, Pointwise, Pool, Rows, Shape, Workload

MOST_FLOPS, MOST_ELEMENTS = 4e10, 1.2e8
BATCHES = (1, 1, 1, 1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 64)
SIZES = (7, 7, 8, 10, 13, 14, 14, 16, 17, 19, 20, 28, 28, 32, 35, 38, 40, 56, 56, 64, 75, 80, 112, 128)
CHANNELS = (16, 24, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256, 320, 384, 480, 512, 640, 768, 960, 1024, 1280, 2048)
WIDTHS = (128, 256, 320, 384, 512, 640, 768, 1000, 1024, 1280, 1536, 2048, 2304, 3072, 4096, 5120, 8192)
TOKENS = (1, 1, 1, 2, 4, 8, 16, 32, 49, 64, 77, 128, 196, 197, 256, 384, 512, 784, 1024, 2048, 3136, 4096)


def _channels(random: Random, size: int) -> int:
    """Networks widen as their images shrink."""
    return random.choice([count for count in CHANNELS if 900 <= count * size <= 15000])


def _conv(random: Random, kernels: tuple[int, ...], grouping: Callable[[int], int] = lambda _: 1) -> Conv:
    out, kernel, stride = random.choice(SIZES), random.choice(kernels), random.choice((1, 1, 1, 2))
    channels, filters = _channels(random, out * stride), _channels(random, out)
    if (groups := grouping(channels)) > 1:
        filters = channels
    elif kernel > 3:
        channels, filters, out, stride = 3, random.choice((32, 48, 64, 96)), random.choice((80, 112, 128, 150)), 2
    window = (out * stride,) * 2, (out, out), (kernel, kernel), (stride, stride)
    residuals = int(groups == 1 and random.random() < 0.25)
    return Conv(random.choice(BATCHES), channels, *window, filters, groups, residuals=residuals)


def _matmul(random: Random) -> MatMul:
    return MatMul(1, random.choice(TOKENS), random.choice(WIDTHS), random.choice(WIDTHS), int(random.random() < 0.25))


def _batched_matmul(random: Random) -> MatMul:
    batch = random.choice(BATCHES) * random.choice((4, 6, 8, 12, 16))
    length, width = random.choice((49, 64, 128, 197, 256, 384, 512)), random.choice((32, 64, 80, 128))
    return MatMul(batch, random.choice((length, length, length, 1)), *random.sample((length, width), 2))


def _pool(random: Random) -> Pool:
    out, (kernel, stride) = random.choice(SIZES), random.choice(((2, 2), (3, 2), (3, 1), (5, 1)))
    window = (out * stride,) * 2, (out, out), (kernel, kernel), (stride, stride)
    return Pool(random.choice(BATCHES), _channels(random, out), *window)


def _rows(random: Random) -> Rows:
    return Rows(random.choice(TOKENS) * random.choice(BATCHES), random.choice((49, 128, 197, *WIDTHS[2::2])), 1)


def _pointwise(random: Random) -> Pointwise:
    elements = random.choice(BATCHES) * random.choice(TOKENS) * random.choice(WIDTHS)
    return Pointwise(elements, elements * random.choice((1, 2, 2, 3)))


# How to draw each family, and how many of a hundred workloads it has.
FAMILIES: tuple[tuple[Callable[[Random], Shape], int], ...] = (
    (lambda random: _conv(random, (1, 1, 3, 3, 3, 3, 3, 3, 5, 7)), 28),
    (lambda random: _conv(random, (3, 3, 5, 7), lambda channels: channels), 12),
    (lambda random: _conv(random, (3,), lambda channels: random.choice((2, 4, 8, channels // 4, channels // 8))), 4),
    (_matmul, 25),
    (_batched_matmul, 8),
    (_pool, 6),
    (_rows, 8),
    (_pointwise, 9),
)


def keys(seed: int) -> Iterator[str]:
    """Distinct workloads without end. Families take turns by their shares, so any first few are a fair sample."""
    random, seen = Random(seed), set()
    drawn = [0] * len(FAMILIES)
    while True:
        family = min(range(len(FAMILIES)), key=lambda i: (drawn[i] + 0.5) / FAMILIES[i][1])
        shape = FAMILIES[family][0](random)
        key = workload_key(Workload(shape, "fp16" if random.random() < 0.25 else "fp32", int(random.random() < 0.4)))
        if shape.flops <= MOST_FLOPS and shape.traffic <= MOST_ELEMENTS and key not in seen:
            seen.add(key)
            drawn[family] += 1
            yield key


def extend(bundle: Path, done: set[str], workloads: int, schedules: int, seed: int) -> None:
    """Each workload is one line in an xz stream of its own, so the bundle is whole between any two."""
    for number, key in zip(range(1, workloads + 1), keys(seed), strict=False):
        if key in done:
            continue
        stages = computation(key).stages
        entry = {
            "key": key,
            "inputs": {stage.name: stage.shape for stage in stages if stage.operation == "input"},
            "output": stages[-1].shape,
            "terms": max(prod(stage.reduction) for stage in stages),
            "programs": [program(key, steps) for steps in candidates(key, schedules, seed)],
        }
        packed = lzma.compress(f"{json.dumps(entry)}\n".encode(), preset=2)
        with bundle.open("ab") as file:
            file.write(packed)
        print(f"{number}/{workloads} {key}", flush=True)


def program(key: str, steps: str) -> dict[str, Any]:
    """The one kernel of a schedule. TVM's own build would compile a host module too, and hide the launch's sizes."""
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"}, host="llvm")
    lower, _, finish = tvm.tirx.get_tir_pipeline("s_tir")
    # This leaves the unrolling to `#pragma unroll`. TVM takes seconds over a kernel that it unrolls itself.
    with tvm.transform.PassContext(config={"tirx.UnrollLoop": {"explicit_unroll": False}}):
        lowered = lower(tvm.tirx.transform.BindTarget(target)(replay_steps(key, steps).mod))
        ((device, module),) = split_host_device_mods(lowered)[1].items()
        (kernel,) = module.functions.values()
        source = codegen_build(finish()(module), device).inspect_source()
    marks: list[Any] = []
    tvm_ffi.structural_walk(kernel.body, (tvm.tirx.AttrStmt, marks.append))
    extents = {mark.node.thread_tag: int(mark.value) for mark in marks if mark.attr_key == "thread_extent"}
    return {
        "steps": json.loads(steps),
        "source": source,
        "arguments": [re.sub("_ptr$", "", parameter.name) for parameter in kernel.params],
        "blocks": extents.get("blockIdx.x", 1),
        "threads": extents.get("threadIdx.x", 1),
    }
