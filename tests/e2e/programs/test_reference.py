import gc
import hashlib
import random
import weakref

import numpy as np
import pytest
import tvm
from reference_tir import reference_tir
from tvm.s_tir.analysis import estimate_tir_flops

from cdmpp.e2e.kernels import describe
from cdmpp.e2e.lowering.tir import lower
from cdmpp.e2e.programs.explain import leaf_figures
from cdmpp.e2e.programs.program import Reference
from cdmpp.predictor.ast.compact import PROGRAM_VERSION
from cdmpp.predictor.ast.from_tir import loop_tree
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.predictor.workload import KINDS, Attention, Conv, MatMul, Pointwise, Pool, Rows, reference_tiling
from helpers import kernels_of, model

SHAPES = [
    MatMul(2, 200, 96, 64),
    Conv(4, 32, (14, 14), (7, 7), (3, 3), (2, 2), 64, 4),
    Pool(1, 64, (112, 112), (56, 56), (3, 3), (2, 2)),
    Attention(2, 8, 2, 50, 70, 64, 64),
    Rows(100, 768, 2),
    Pointwise(5000, 10000),
]
PROGRAMS = [Reference(shape, reference_tiling(shape)) for shape in SHAPES]


def figures(shape):
    return leaf_figures(compact_ast(Reference(shape, reference_tiling(shape)).tree()))


@pytest.mark.parametrize(
    ("inputs", "body", "padding"),
    [
        ("float[256,64] x, float[64,384] w", "y = MatMul(x, w)", 1),
        ("float[3,200,64] x, float[3,64,96] w", "y = MatMul(x, w)", 256 / 200),
        ("float[2,32,18,18] x, float[128,32,3,3] w", "y = Conv(x, w)", 1),
        ("float[1,16,56,56] x, float[64,4,1,1] w", "y = Conv<group = 4>(x, w)", 64 / 56),
        ("float[1,64,33,33] x, float[64,1,3,3] w", "y = Conv<group = 64, strides = [2, 2]>(x, w)", 1),
        (
            "float[4,128,64] q, float[4,64,96] k, float[4,96,64] v",
            "s = MatMul(q, k) p = Softmax(s) y = MatMul(p, v)",
            1,
        ),
    ],
)
def test_flops_equal_the_runnable_task_up_to_tile_padding(inputs, body, padding):
    (task,) = kernels_of(model(f"g ({inputs}) => (float[] y) {{ {body} }}"))
    shape = describe.shape_of(task)
    runnable = estimate_tir_flops(tvm.IRModule({"main": lower(task)}))
    assert estimate_tir_flops(reference_tir(Reference(shape, reference_tiling(shape))).mod) == pytest.approx(
        runnable * padding, rel=0.01
    )
    assert shape.flops == pytest.approx(runnable, rel=0.02)


def random_shape(kind, rng):
    def size(most):
        """Ones, powers of two and odd sizes, which tiles and TVM's simplifier each treat in their own way."""
        power = rng.uniform(0, np.log2(most))
        return rng.choice([1, *[2 ** round(power), round(2**power)] * 3])

    def pair(most):
        return size(most), size(most)

    out, kernel, stride = pair(300), pair(7), pair(4)
    window = tuple(o * s for o, s in zip(out, stride, strict=True)), out, kernel, stride
    groups, heads, elements = 1 + size(64), size(16), size(2**34)
    return {
        "conv": Conv(size(256), size(2048), *window, size(2048), 1, pair(4)),
        "grouped-conv": Conv(size(256), groups * (1 + size(64)), *window, groups * size(200), groups, pair(4)),
        "depthwise-conv": Conv(size(256), 8 * groups, *window, 8 * groups * size(4), 8 * groups, pair(4)),
        "matmul": MatMul(size(512), size(2**17), size(2**17), size(2**15)),
        "attention": Attention(size(64), heads * size(8), heads, size(8192), size(8192), size(256), size(256)),
        "rows": Rows(size(2**20), size(2**18), size(3), size(4), rng.random() < 0.5),
        "pool": Pool(size(256), size(2048), *window),
        "pointwise": Pointwise(elements, round(elements * rng.uniform(0, 6))),
    }[kind]


@pytest.mark.parametrize("kind", KINDS)
def test_the_direct_tree_gives_the_ast_of_the_tir(kind):
    rng = random.Random(kind)
    for _ in range(100):
        shape = random_shape(kind, rng)
        program = Reference(shape, reference_tiling(shape))
        assert shape.kind == kind
        assert compact_ast(program.tree()).to_bytes() == compact_ast(loop_tree(reference_tir(program))).to_bytes(), (
            shape
        )


def test_a_convolution_touches_all_of_its_image_and_weights():
    product = figures(Conv(8, 64, (16, 16), (16, 16), (3, 3), (1, 1), 128))[0]
    assert [product["read1.unique"], product["read2.unique"]] == pytest.approx(
        [8 * 18 * 18 * 64, 128 * 64 * 9], rel=1e-4
    )


def test_leaves_and_thread_bindings():
    leaves = [figures(shape) for shape in SHAPES]
    assert list(map(len, leaves)) == [2, 2, 2, 6, 3, 1]
    assert (leaves[0][0]["blocks"], leaves[0][0]["threads"]) == (4, 256)


def test_tensors_past_32_bit_sizes_have_features():
    assert figures(Pointwise(2**33, 2**33))[0]["write.unique"] == pytest.approx(2**33, rel=1e-4)


def test_a_change_to_the_programs_raises_their_version():
    asts = (compact_ast(program.tree()) for program in PROGRAMS)
    text = "".join(f"{ast.positions}{np.round(ast.leaves.sum(axis=1)).tolist()}" for ast in asts)
    assert (PROGRAM_VERSION, hashlib.sha256(text.encode()).hexdigest()[:12]) == (4, "7ab182ef7d5c")


def test_a_task_is_described_once_and_not_kept_alive_for_that():
    (task,) = kernels_of(model("g (float[8,64] x, float[64,32] w) => (float[] y) { y = MatMul(x, w) }"))
    half = describe.workload(task, "fp16")
    assert describe.workload(task, "fp16") is half and describe.workload(task, "fp32").dtype == "fp32"
    task = weakref.ref(task)
    gc.collect()
    assert task() is None
