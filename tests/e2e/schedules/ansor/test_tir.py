"""Ansor's steps, replayed into TIR: the numbers on a CPU, and the threads and tiles on a GPU."""

import json
import re

import numpy as np
import pytest
import tvm
from numpy.lib.stride_tricks import sliding_window_view

from cdmpp.e2e.schedules.ansor.tir import replay_steps
from cdmpp.e2e.schedules.computation import computation, computation_key
from cdmpp.errors import DataError

ONES, SAME = [1, 1], [[1, 1], [1, 1]]


def key(builder, *arguments):
    return computation_key(builder, "float32", *arguments)


def steps(text):
    """`SP 2 0 8 [4] 1; AN 2 0 3` as JSON."""
    words = (re.sub(r"^[A-Za-z].*", r'"\g<0>"', word) for word in text.replace(";", " ; ").split())
    return ("[[" + ",".join(words).replace(",;,", "],[") + "]]").replace("[[]]", "[]")


def windows(data, kernel, stride=1, pads=SAME, gap=1, fill=0.0):
    padded = np.pad(data, [(0, 0)] * (data.ndim - len(pads)) + pads, constant_values=fill)
    view = sliding_window_view(padded, [(taps - 1) * gap + 1 for taps in kernel], tuple(range(-len(kernel), 0)))
    return view[(..., *[slice(None, None, stride)] * len(kernel), *[slice(None, None, gap)] * len(kernel))]


CONV = key("conv", [2, 4, 8, 8], 6, [3, 3], ONES, SAME, ONES, 1, [])
CONV_TILES = (
    "CHW 3 local; SP 3 0 2 [1,1,1] 1; SP 3 4 6 [1,3,2] 1; SP 3 8 8 [2,1,2] 1; SP 3 12 8 [1,1,4] 1; SP 3 16 4 [2] 1;"
    "SP 3 18 3 [3] 1; SP 3 20 3 [1] 1; RE 3 [0,4,8,12,1,5,9,13,16,18,20,2,6,10,14,17,19,21,3,7,11,15];"
    "FSP 4 0 1 2; FSP 4 3 2 2; FSP 4 6 3 2; FSP 4 9 4 2; RE 4 [0,3,6,9,1,4,7,10,2,5,8,11]; CA 3 4 7; {pad};"
    "FU 4 [0,1,2]; AN 4 0 3; PR 3 0 auto_unroll_max_step$16; AN 3 21 2; AN 4 9 2"
)
MATMUL = key("matmul", [], 8, 12, 6, [])
CPU_CASES = {
    **{
        f"conv, {pad}": (CONV, CONV_TILES.format(pad=pad), lambda x, w: np.einsum("ncyxij,fcij->nfyx", windows(x, (3, 3)), w))
        for pad in ("CI 1", "CR 1", "CA 1 4 1", "CA 1 3 8", "CA 1 3 16")
    },
    "grouped, strided, dilated, with an epilogue": (
        key("conv", [1, 4, 9, 9], 6, [3, 3], [2, 2], SAME, [2, 2], 2, ["add", "relu"]),
        "CI 5; CA 3 6 2; CI 1; FU 6 [0,1]; AN 6 0 3",
        lambda x, w, z: np.maximum(np.einsum("ngcyxij,gfcij->ngfyx", windows(x, (3, 3), 2, gap=2), w) + z, 0),
    ),
    "3-D conv": (
        key("conv", [1, 2, 3, 4, 4], 2, [2, 3, 3], [1] * 3, [[0, 1], *SAME], [1] * 3, 1, []),
        "CA 1 3 2; AN 3 1 3",
        lambda x, w: np.einsum("nczyxhij,fchij->nfzyx", windows(x, (2, 3, 3), pads=[[0, 1], *SAME]), w),
    ),
    "depthwise": (
        key("depthwise", [1, 3, 6, 6], 2, [3, 3], ONES, SAME, ONES, []),
        "SP 3 1 6 [2] 1; CA 1 3 1",
        lambda x, w: np.einsum("ncyxij,cij->ncyx", windows(x.repeat(2, 1), (3, 3)), w[:, 0]),
    ),
    "depthwise, channels last, in tiles that straddle input channels": (
        key("depthwise_channels_last", [1, 5, 5, 3], 2, [3, 3], ONES, SAME),
        "SP 3 3 6 [3] 1; CA 1 3 3",
        lambda x, w: np.einsum("ncyxij,ijc->nyxc", windows(x.transpose(0, 3, 1, 2).repeat(2, 1), (3, 3)), w),
    ),
    "matmul": (
        MATMUL,
        "SP 2 0 8 [1,2,2] 1; SP 2 4 12 [3,1,4] 1; SP 2 8 6 [3] 1; RE 2 [0,4,1,5,8,2,6,9,3,7]; FU 2 [0,1]; AN 2 0 3; AN 2 8 2",
        np.matmul,
    ),
    "batched matmul": (key("matmul", [3], 4, 5, 6, ["relu"]), "CA 2 3 1; AN 3 2 1", lambda a, b: np.maximum(a @ b, 0)),
    "mean pool": (
        key("pool", True, [1, 2, 7, 7], [3, 3], [2, 2], SAME),
        "CR 3; CA 2 3 3; CI 1; FU 3 [0,1,2]; AN 3 0 3",
        lambda x: windows(x, (3, 3), 2).mean((-2, -1)),
    ),
    "max pool": (
        key("pool", False, [1, 2, 6, 6], [2, 2], ONES, SAME),
        "CA 1 2 1",
        lambda x: windows(x, (2, 2), fill=-np.inf).max((-2, -1)),
    ),
    "sum": (key("reduce", [3, 4, 5], [0, 2], True), "FU 1 [3,4]; SP 1 3 15 [4] 1", lambda x: x.sum((0, 2), keepdims=True)),
    "pointwise": (key("pointwise", [5, 7], ["add", "relu"]), "CI 2; FU 3 [0,1]; SP 3 0 35 [4] 1; AN 3 1 2", lambda x, y: np.maximum(x + y, 0)),
}  # fmt: skip


@pytest.mark.parametrize(("key", "text", "reference"), CPU_CASES.values(), ids=CPU_CASES)
def test_cpu_schedule_gives_numpys_numbers(key, text, reference):
    stages, random = computation(key).stages, np.random.default_rng(0)
    inputs = [random.standard_normal(stage.shape, np.float32) for stage in stages if stage.operation == "input"]
    out = tvm.runtime.tensor(np.full(stages[-1].shape, np.nan, np.float32))
    tvm.tirx.build(replay_steps(key, steps(text)).mod, "llvm")(*map(tvm.runtime.tensor, inputs), out)
    np.testing.assert_allclose(out.numpy(), reference(*inputs), rtol=1e-4, atol=1e-4)


def cuda(key, text):
    module = tvm.tirx.build(replay_steps(key, steps(text)).mod, {"kind": "cuda", "arch": "sm_80"})
    return module.imports[0].inspect_source()


def threads(source):
    return [
        int(count) for count in re.findall(r"__launch_bounds__\((\d+)\)", source)[: source.count("__global__") // 2]
    ]


def arrays(source):
    return {name: int(size) for name, size in re.findall(r"float (\w+?)(?:_ptr)?\[(\d+)\];", source)}


def fetch(stage, rank, vector, splits):
    loops = json.dumps(list(range(rank)), separators=(",", ":"))
    return (
        f"FU {stage} {loops}; SP {stage} 0 1 [{vector}] 1; AN {stage} 1 2; FFSP {stage} 0 {splits} 1 1; AN {stage} 1 6"
    )


def test_shared_tiles_cover_the_whole_thread_block():
    source = cuda(
        key("matmul", [], 64, 96, 32, []),
        "CHW 2 local; SP 2 0 64 [2,4,1,2] 1; SP 2 5 96 [1,8,3,1] 1; SP 2 10 32 [2,4] 1; RE 2 [0,5,1,6,2,7,10,11,3,8,12,4,9];"
        "FSP 3 0 1 3; FSP 3 4 2 3; RE 3 [0,4,1,5,2,6,3,7]; CA 2 3 5; CHR 1 shared [2]; CA 2 3 6; CHR 0 shared [3]; CA 1 4 6;"
        "FU 5 [0,1]; AN 5 0 5; FU 5 [1,2]; AN 5 1 4; FU 5 [2,3]; AN 5 2 6;"
        f"{fetch(3, 2, 1, '[2,1]')}; {fetch(1, 2, 4, '[2,1]')}",
    )
    assert threads(source) == [4 * 8]
    assert arrays(source) == {"matmul_local": 4 * 3, "left_shared": 16 * 8, "right_shared": 8 * 24}
    assert "float4" in source and "__syncthreads" in source


def test_fused_convolution_accumulates_in_registers_and_fetches_its_halo():
    fused = key("conv", [2, 4, 16, 16], 8, [3, 3], [2, 2], SAME, ONES, 1, ["add", "relu"])
    text = (
        "CI 5; SP 3 0 2 [1,1,1,1] 1; SP 3 5 8 [1,2,2,1] 1; SP 3 10 8 [1,2,1,1] 1; SP 3 15 8 [2,4,1,1] 1; SP 3 20 4 [1,2] 1;"
        "SP 3 23 3 [3,1] 1; SP 3 26 3 [1,3] 1;"
        "RE 3 [0,5,10,15,1,6,11,16,2,7,12,17,20,23,26,21,24,27,3,8,13,18,22,25,28,4,9,14,19];"
        "FSP 6 0 1 3; FSP 6 4 2 3; FSP 6 8 3 3; FSP 6 12 4 3; RE 6 [0,4,8,12,1,5,9,13,2,6,10,14,3,7,11,15]; CA 3 6 11;"
        "CHR 2 shared [3]; CA 3 4 14; CHR 1 shared [4]; CA 2 5 14; CI 1;"
        "FU 8 [0,1,2,3]; AN 8 0 5; FU 8 [1,2,3,4]; AN 8 1 4; FU 8 [2,3,4,5]; AN 8 2 6;"
        f"{fetch(4, 4, 2, '[4,3,2,1]')}; {fetch(2, 4, 1, '[4,3,2,1]')}; PR 5 0 auto_unroll_max_step$16"
    )
    source = cuda(fused, text)
    assert threads(source) == [2 * 2 * 4]
    assert arrays(source) == {"conv_local": 2 * 2, "pad_shared": 2 * 5 * 17, "weight_shared": 4 * 2 * 9}
    assert '"pragma_auto_unroll_max_step": 16' in replay_steps(fused, steps(text)).mod.script()


def test_threads_share_a_reduction_that_they_do_not_divide():
    source = cuda(
        key("reduce", [4, 6, 7, 7], [2, 3], False), "FU 1 [2,3]; SP 1 2 49 [32] 1; AN 1 3 6; FU 1 [0,1]; AN 1 0 5"
    )
    assert threads(source) == [32] and "__shfl" in source


def test_mean_pool_is_two_kernels():
    flat = "FU {0} [0,1,2,3]; SP {0} 0 512 [{1}] 1; AN {0} 0 5; AN {0} 1 6"
    source = cuda(
        key("pool", True, [2, 4, 8, 8], [3, 3], ONES, SAME), f"CI 1; {flat.format(3, 48)}; {flat.format(2, 64)}"
    )
    assert sorted(threads(source)) == [48, 64]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("RF 2 2 0", "not supported"),
        ("AN 2 0 11", "not supported"),
        ("FU 2 [0,2]", "not supported"),
        ("SP 9 0 8 [2] 1", "no stage 9"),
        ("SP -1 0 8 [2] 1", "no stage -1"),
        ("SP 0 0 8 [2] 1", "is an input"),
        ("SP 2 3 8 [2] 1", "no loop 3"),
        ("SP 2 0 8 [0] 1", "positive whole"),
        ("FSP 2 0 0 1", "followed as a split"),
        ("RE 2 [0,0,1]", "each loop once"),
        ("AN 2 2 3", "cannot be replayed"),
        ("CI 2", "cannot be replayed"),
    ],
)
def test_bad_step_is_refused_in_one_line(text, cause):
    with pytest.raises(DataError, match=cause) as caught:
        replay_steps(MATMUL, steps(text))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("key", "text"),
    [(MATMUL, "[["), (MATMUL, "{}"), ('["fft","float32"]', "[]"), (key("pointwise", [0], ["relu"]), "[]")],
)
def test_bad_key_or_json_is_refused(key, text):
    with pytest.raises(DataError):
        replay_steps(key, text)
