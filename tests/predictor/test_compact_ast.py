import math

import pytest
import torch
from tvm import s_tir, te

from cdmpp.predictor.extract import compact_ast
from cdmpp.predictor.network import positional_encoding


def two_stores_in_one_loop():
    x = te.placeholder((8,), "float32", "x")
    first = te.compute((8,), lambda i: x[i] + 1.0, "first")
    second = te.compute((8,), lambda i: te.exp(first[i]), "second")
    schedule = s_tir.Schedule(te.create_prim_func([x, second]))
    schedule.compute_at(schedule.get_sblock("first"), schedule.get_loops(schedule.get_sblock("second"))[0])
    return schedule


def test_leaves_have_their_pre_order_positions():
    # The listing is 0 1 2 -1 3 -1 -1 -1.
    ast = compact_ast(two_stores_in_one_loop())
    assert ast.positions == (2, 4)
    assert ast.leaves.shape == (2, 164)
    eight = pytest.approx(math.log2(9))
    assert (ast.leaves[0, 1], ast.leaves[0, 5], ast.leaves[1, 1], ast.leaves[1, 5]) == (eight, 0, 0, eight)
    assert not ast.leaves[:, 157:161].any()


def test_positional_encoding_is_the_textbook_one():
    code = positional_encoding(torch.tensor([[2.0, 4.0]]))
    assert code.shape == (1, 2, 164)
    slow = 4 / 10000 ** (10 / 164)
    expected = [math.sin(4), math.cos(4), math.sin(slow), math.cos(slow)]
    assert code[0, 1, [0, 1, 10, 11]].tolist() == pytest.approx(expected, abs=1e-5)
