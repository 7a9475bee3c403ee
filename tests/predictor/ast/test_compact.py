import math

import pytest
import torch
from tvm import s_tir, te

from cdmpp.e2e.programs.explain import leaf_figures
from cdmpp.predictor.ast.compact import ACCESS_COLUMNS, COLUMNS, STORE_COLUMNS
from cdmpp.predictor.ast.from_tir import loop_tree
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.predictor.learning.network import positional_encoding
from helpers import ROOT


def two_stores_in_one_loop():
    x = te.placeholder((8,), "float32", "x")
    first = te.compute((8,), lambda i: x[i] + 1.0, "first")
    second = te.compute((8,), lambda i: te.exp(first[i]), "second")
    schedule = s_tir.Schedule(te.create_prim_func([x, second]))
    schedule.compute_at(schedule.get_sblock("first"), schedule.get_loops(schedule.get_sblock("second"))[0])
    return schedule


def test_leaves_have_their_pre_order_positions():
    # The listing is 0 1 2 -1 3 -1 -1 -1.
    ast = compact_ast(loop_tree(two_stores_in_one_loop()))
    assert (ast.positions, ast.leaves.shape) == ((2, 4), (2, COLUMNS))
    assert [(leaf["trips"], leaf["operations"]) for leaf in leaf_figures(ast)] == [(8, 1), (8, 4)]


def copy_on_a_gpu(transposed):
    x = te.placeholder((64, 64), "float32", "x")
    y = te.compute((64, 64), lambda i, j: x[j, i] if transposed else x[i, j], "y")
    schedule = s_tir.Schedule(te.create_prim_func([x, y]))
    blocks, threads = schedule.split(schedule.fuse(*schedule.get_loops(schedule.get_sblock("y"))), [None, 128])
    schedule.bind(blocks, "blockIdx.x")
    schedule.bind(threads, "threadIdx.x")
    return leaf_figures(compact_ast(loop_tree(schedule)))[0]


@pytest.mark.parametrize(("transposed", "sectors"), [(False, 4), (True, 32)])
def test_footprints_and_coalescing_stay_right_under_a_fused_loop(transposed, sectors):
    leaf = copy_on_a_gpu(transposed)
    assert (leaf["blocks"], leaf["threads"], leaf["read1.unique"], leaf["read1.block_unique"]) == (32, 128, 4096, 128)
    assert (leaf["write.warp_cost"], leaf["read1.warp_cost"]) == (4, sectors)


def test_the_docs_explain_every_column():
    page = (ROOT / "docs/training.md").read_text()
    assert [name for name in (*STORE_COLUMNS, *ACCESS_COLUMNS) if f"`{name}`" not in page] == []


def test_positional_encoding_is_the_textbook_one():
    code = positional_encoding(torch.tensor([[2.0, 4.0]]), 48)
    assert code.shape == (1, 2, 48)
    slow = 4 / 10000 ** (10 / 48)
    expected = [math.sin(4), math.cos(4), math.sin(slow), math.cos(slow)]
    assert code[0, 1, [0, 1, 10, 11]].tolist() == pytest.approx(expected, abs=1e-5)
