"""Attention is one kernel however it is spelt, and does no work on the keys that a window hides."""

from dataclasses import replace

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.kernels import describe
from cdmpp.predictor.workload import Attention, MatMul
from helpers import SHARED, assert_tasks_match_onnxruntime, kernels_of, model, needs_shared

# Batch, heads, key heads, groups, queries, keys, and the widths of a key and of a value.
SIZES = {"b": 2, "h": 6, "n": 2, "g": 3, "q": 5, "k": 7, "d": 8, "e": 4}
PLAIN, GROUPED = Attention(12, 1, 1, 5, 7, 8, 4), Attention(4, 3, 1, 5, 7, 8, 4)
SWAP = "Transpose<perm = [0, 1, 3, 2]>"
CONSTANTS = """<float c = {0.1}, int64[1] two = {2}, int64[3] flat = {12, 5, 7}, int64[4] scores = {2, 6, 5, 7},
    int64[5] thrice = {1, 1, 3, 1, 1}, int64[4] heads = {2, 6, 7, -1}, int64[6] owners = {0, 0, 0, 1, 1, 1}>"""


def graph(layouts, body, **sizes):
    """`layouts` gives the axes of the queries, the keys and the values."""
    shapes = ([(SIZES | sizes)[label] for label in layout] for layout in layouts.split())
    inputs = ", ".join(f"float{shape} {name}" for name, shape in zip("qkv", shapes, strict=True))
    return model(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {body} }}")


def einsums(first, axis, second):
    return f's = Einsum<equation = "{first}">(q, k)  p = Softmax<axis = {axis}>(s)  y = Einsum<equation = "{second}">(p, v)'


def repeated(how):
    copies = "  ".join(how.replace("@", name) for name in "kv")
    return "bhqd bnkd bnke", f"{copies}  t = {SWAP}(kk)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, vv)", GROUPED


def rounded(name):
    return f"{name}8 = QuantizeLinear({name}, c)  {name}f = DequantizeLinear({name}8, c)"


SPELLINGS = {
    "values first": ("bhdq bhdk bhek", f"t = {SWAP}(q)  s = MatMul(t, k)  p = Softmax(s)  w = {SWAP}(p)  y = MatMul(v, w)", PLAIN),
    "keys first": ("bhdq bhkd bhek", "s = MatMul(k, q)  p = Softmax<axis = 2>(s)  y = MatMul(v, p)", PLAIN),
    "keys first, turned": ("bhdq bhkd bhke", f"s = MatMul(k, q)  t = {SWAP}(s)  p = Softmax(t)  y = MatMul(p, v)", PLAIN),
    "keys first, softmax spelt out": (
        "bhdq bhkd bhek",
        "s = MatMul(k, q)  m = ReduceMax(s, two)  z = Sub(s, m)  x = Exp(z)  n = ReduceSum(x, two)  p = Div(x, n)  y = MatMul(v, p)",
        PLAIN,
    ),
    "heads in the batch": (
        "bhqd bhdk bhke", "s = MatMul(q, k)  f = Reshape(s, flat)  p = Softmax(f)  w = Reshape(p, scores)  y = MatMul(w, v)", PLAIN
    ),
    "capped, in another type": (
        "bhdq bhkd bhek",
        "s = MatMul(k, q)  t = Tanh(s)  m = Mul(t, c)  w = Cast<to = 11>(m)  p = Softmax<axis = 2>(w)  n = Cast<to = 1>(p)  y = MatMul(v, n)",
        PLAIN,
    ),
    "quantised": (
        "bhqd bhkd bhke",
        f"t = {SWAP}(k)  {rounded('q')} {rounded('t')} {rounded('v')}  s = MatMul(qf, tf)  p = Softmax(s)  {rounded('p')}  y = MatMul(pf, vf)",
        PLAIN,
    ),
    "einsum": ("bhqd bhkd bhke", einsums("bhqd,bhkd->bhqk", 3, "bhqk,bhke->bhqe"), PLAIN),
    "einsum, tokens first": ("bqhd bkhd bkhe", einsums("...qhd,...khd->...hqk", 3, "...hqk,...khe->...qhe"), PLAIN),
    "einsum, heads last": ("bqhd bkhd bkhe", einsums("bqhd,bkhd->bqkh", 2, "bqkh,bkhe->bqhe"), PLAIN),
    "einsum, channels first": ("bhdq bhdk bhek", einsums("bhdq,bhdk->bhkq", 2, "bhkq,bhek->bheq"), PLAIN),
    "einsum, grouped": ("bqngd bknd bkne", einsums("bqngd,bknd->bngqk", 4, "bngqk,bkne->bqnge"), GROUPED),
    "einsum, one key head": ("bhqd bkd bke", einsums("bhqd,bkd->bhqk", 3, "bhqk,bke->bhqe"), replace(PLAIN, batch=2, heads=6)),
    "tiled keys": repeated("@1 = Unsqueeze(@, two)  @3 = Tile(@1, thrice)  @@ = Reshape(@3, heads)"),
    "joined keys": repeated("@1 = Unsqueeze(@, two)  @3 = Concat<axis = 2>(@1, @1, @1)  @@ = Reshape(@3, heads)"),
    "gathered keys": repeated("@@ = Gather<axis = 1>(@, owners)"),
}  # fmt: skip


@pytest.mark.parametrize(("layouts", "body", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_every_spelling_is_the_same_kernel(layouts, body, expected):
    (task,) = kernels_of(proto := graph(layouts, body))
    work = describe.workload(task, "fp32")
    assert work.shape == expected
    assert 0 <= work.extra_traffic <= 12  # a scale, or the heads' numbers
    assert_tasks_match_onnxruntime(proto)


@pytest.mark.parametrize("sizes", [{"q": 7}, {"q": 1}, {"k": 1}, {"q": 1, "k": 1}], ids=str)
@pytest.mark.parametrize("spelling", ["values first", "keys first", "einsum, heads last", "einsum, grouped"])
def test_lengths_that_are_equal_or_one(spelling, sizes):
    layouts, body, shape = SPELLINGS[spelling]
    (task,) = kernels_of(graph(layouts, body, **sizes))
    assert describe.shape_of(task) == replace(shape, q_len=sizes.get("q", 5), kv_len=sizes.get("k", 7))


@pytest.mark.parametrize(
    "body",
    [
        "p = Softmax(s)  y = MatMul(v, p)",
        f"p = Softmax(s)  t = {SWAP}(p)  y = MatMul(t, v)",
        "p = Softmax<axis = 1>(s)  y = MatMul(p, v)",
        "t = Transpose<perm = [0, 3, 2, 1]>(s)  p = Softmax(t)  y = MatMul(p, v)",
        f"t = {SWAP}(s)  a = Add(s, t)  p = Softmax(a)  y = MatMul(p, v)",
        "p = Exp(s)  y = MatMul(p, v)",
        "p = Softmax(s)  y = MatMul(p, p)",
    ],
    ids=["sum over queries", "the same, turned", "over heads", "heads moved last", "symmetrised", "no sum", "squared"],
)
def test_what_only_looks_like_attention_is_not_fused(body):
    proto = graph("bkkk bkkk bkkk", f"s = MatMul(q, k)  {body}")
    assert "attention" not in [task.kind for task in kernels_of(proto)]


def test_keras_multi_head_attention_is_three_kernels():
    projections = "  ".join(f'{x}x = Identity(x)  {x} = Einsum<equation = "abc,cde->abde">({x}x, w{x})' for x in "qkv")
    proto = model(
        f"""g (float[2,5,12] x) => (float[] y) <float c = {{0.5}}> {{ {projections}  scaled = Mul(q, c)
        s = Einsum<equation = "aecd,abcd->acbe">(k, scaled)  p = Softmax(s)
        o = Einsum<equation = "acbe,aecd->abcd">(p, v)  y = Einsum<equation = "abcd,cde->abe">(o, wo) }}""",
        wo=(3, 4, 12),
        **dict.fromkeys(["wq", "wk", "wv"], (12, 3, 4)),
    )
    shapes = [describe.shape_of(task) for task in kernels_of(proto)]
    assert shapes == [MatMul(1, 10, 36, 12), Attention(6, 1, 1, 5, 5, 4, 4), MatMul(1, 10, 12, 12)]
    assert_tasks_match_onnxruntime(proto)


def standard(queries, past, attributes, mask=False):
    new, cache = f"float[2,2,{queries},16]", f"float[2,2,{past},16]"
    inputs = f"float[2,4,{queries},16] q, {new} k, {new} v, {cache} pk, {cache} pv, float[{queries},{past + queries}] m"
    body = f"""y, ok, ov = Attention<{attributes}>(q, k, v, {"m" if mask else '""'}, pk, pv)"""
    return model(f"g ({inputs}) => (float[] y, float[] ok, float[] ov) {{ {body} }}", 25)


def grouped(queries, past, window, dtype="float"):
    new, cache = f"float[2,{queries},32]", f"{dtype}[2,2,{past},16]"
    inputs = f"float[2,{queries},64] q, {new} k, {new} v, {cache} pk, {cache} pv, int32[2] n, int32 total"
    scales = "" if dtype == "float" else ', "", "", "", "", "", c, c'
    return model(f"""g ({inputs}) => (float[] y, {dtype}[] ok, {dtype}[] ov) <float[1] c = {{0.1}}> {{ y, ok, ov =
        com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, local_window_size = {window}>
        (q, k, v, pk, pv, n, total{scales}) }}""")


def work_of(proto):
    (task,) = (task for task in kernels_of(proto) if task.kind == "attention")
    return describe.workload(task, "fp32")


@pytest.mark.parametrize("queries", [1, 8])
@pytest.mark.parametrize(
    "build",
    [
        lambda queries, past: grouped(queries, past, 64),
        lambda queries, past: grouped(queries, past, 64, "int8"),
        lambda queries, past: standard(queries, past, "is_causal = 1, left_window_size = 63"),
        lambda queries, past: standard(queries, past, "left_window_size = 63"),
        lambda queries, past: standard(queries, past, "is_causal = 1, left_window_size = 63", mask=True),
    ],
    ids=["grouped", "quantised cache", "standard", "not causal", "masked"],
)
def test_a_cache_beyond_the_window_costs_nothing(build, queries):
    long, short = (work_of(build(queries, past)) for past in (4000, 63))
    assert (long.shape.flops, long.bytes) == (short.shape.flops, short.bytes)


def test_a_narrow_cache_is_read_as_it_is_stored():
    wide, narrow = (work_of(grouped(1, 4000, 1024, dtype)) for dtype in ("float", "int8"))
    assert narrow.bytes == pytest.approx(wide.bytes / 4, rel=0.02)


@pytest.mark.parametrize(
    ("queries", "past", "left", "right"),
    [(256, 0, 127, 0), (256, 0, 15, 0), (256, 0, 999, 0), (256, 50, 127, 0), (256, 900, 127, 0), (256, 0, 64, 64)],
)
def test_a_prompt_is_charged_for_the_scores_and_keys_in_its_window(queries, past, left, right):
    work = work_of(standard(queries, past, f"left_window_size = {left}, right_window_size = {right}"))
    distance = np.arange(past + queries) - np.arange(past, past + queries)[:, None]
    seen = (-left <= distance) & (distance <= right)
    assert 0 <= work.shape.scores - 8 * seen.sum() < 8 * queries  # rounded up to whole keys
    assert work.bytes == pytest.approx(4 * 32 * (8 * queries + 4 * seen.any(0).sum()), abs=4)


@needs_shared
@pytest.mark.parametrize(
    "twins", [("attention_values_first", "attention_weights_first"), ("windowed_decode", "short_decode")]
)
def test_reported_models_take_as_long_as_their_twins(twins):
    one, other = (cdmpp.estimate(SHARED / f"models/reported/{name}.onnxtxt", "a100") for name in twins)
    assert one.latency_ms == pytest.approx(other.latency_ms, rel=0.01)
