"""A re-batched export has the kernels of a true export at that batch."""

import pytest
import torch

import cdmpp
from cdmpp.errors import ModelError
from helpers import graph_of, model


def ints(*values):
    return f"Constant<value = int64[{len(values)}] {{{','.join(map(str, values))}}}>()"


def table(shape, values):
    return f"Constant<value = int64[{','.join(map(str, shape))}] {{{','.join(map(str, values))}}}>()"


def pairs(batch, count):
    return table((batch, count, 2), [n for item in range(batch) for i in range(count) for n in (item, i)])


def estimate(inputs, body, stated="", **options):
    weights = {"w": (8, 8), "gates": (1, 32, 8), "words": (20, 8)}
    return cdmpp.estimate(model(f"g ({inputs}) => (float[] y) {stated} {{ {body} }}", **weights), "t4", **options)


def work(result):
    return result.batch, result.inputs, result.macs, [(k.ops, k.shape) for k in result.kernels]


NMS = f"k = {ints(3)} t = Transpose<perm = [0, 2, 1]>(scores) kept = NonMaxSuppression(boxes, t, k)"
EXPORTS = {
    "GatherND by constants": lambda b: (f"float[{b},5,8] x", f"i = {pairs(b, 3)} g = GatherND(x, i) y = MatMul(g, w)"),
    "GatherND of one row each": lambda b: (
        f"float[{b},5,8] x",
        f"i = {table((b, 2), [n for item in range(b) for n in (item, 4)])} g = GatherND(x, i) y = Gemm(g, w)",
    ),
    "GatherND with batch_dims": lambda b: (
        f"float[{b},5,8] x, int64[{b},3,1] i",
        "r = Relu(x) g = GatherND<batch_dims = 1>(r, i) y = MatMul(g, w)",
    ),
    "ScatterND of a slice": lambda b: (
        f"float[{b},5,8] x, float[{b},3,8] u",
        f"i = {pairs(b, 3)} s = ScatterND(x, i, u) y = MatMul(s, w)",
    ),
    "ScatterND into zeros": lambda b: (
        f"float[{b},3,8] u",
        f"n = {ints(b, 5, 8)} z = ConstantOfShape(n) i = {pairs(b, 3)} s = ScatterND(z, i, u) y = MatMul(s, w)",
    ),
    "ScatterND of constants": lambda b: (
        f"float[{b},5,8] x",
        f"n = {ints(b, 3, 8)} z = ConstantOfShape(n) i = {pairs(b, 3)} s = ScatterND(x, i, z) y = MatMul(s, w)",
    ),
    "ScatterND with the batch moved back": lambda b: (
        f"float[{b},5,8] x",
        f"t = Transpose<perm = [1, 0, 2]>(x) r = {ints(0, 1)} u = Gather(t, r) i = {table((2, 1), [3, 4])}"
        " s = ScatterND(t, i, u) y = MatMul(s, w)",
    ),
    "NonMaxSuppression and its boxes": lambda b: (
        f"float[{b},9,4] boxes, float[{b},9,2] scores, float[{b},9,8] x",
        f"{NMS} c = {ints(0, 2)} i = Gather<axis = 1>(kept, c) r = Relu(x) g = GatherND(r, i) y = MatMul(g, w)",
    ),
    "NonZero": lambda b: (
        f"float[{b},5] keep, float[{b},5,8] x",
        "n = NonZero(keep) i = Transpose(n) r = Relu(x) g = GatherND(r, i) y = MatMul(g, w)",
    ),
    "assignment under a mask": lambda b: (
        f"float[{b},5,8] x, bool[{b},5,8] mask",
        f"n = NonZero(mask) i = Transpose(n) k = {ints(-1)} f = Reshape(mask, k) c = Cast<to = 7>(f) t = ReduceSum(c)"
        " z = ConstantOfShape(t) s = ScatterND(x, i, z) y = MatMul(s, w)",
    ),
    "RoiAlign": lambda b: (
        f"float[{b},8,6,6] x, float[{b},3,4] boxes",
        f"n = {ints(b * 3, 4)} r = Reshape(boxes, n) i = {ints(*sorted(list(range(b)) * 3))}"
        " p = RoiAlign<output_width = 8>(x, r, i) y = MatMul(p, w)",
    ),
    "noise like a tensor": lambda b: (f"float[{b},8] x", "n = RandomNormalLike(x) s = Add(x, n) y = MatMul(s, w)"),
    "noise of a stated shape": lambda b: (
        f"float[{b},8] x",
        f"n = RandomUniform<shape = [{b}, 8]>() m = MatMul(n, w) y = Add(x, m)",
    ),
    "noise on a weight": lambda b: (f"float[{b},8] x", "n = RandomNormalLike(w) y = MatMul(x, n)"),
    "an operator with no rule": lambda b: (
        f"float[{b},5] x",
        "u = custom.Mystery(x) y = MatMul(u, w)",
        f"<float[{b},3,8] u>",
    ),
    "a repeat for each head": lambda b: (f"float[{b},5,8] x", f"n = {ints(3, 1, 1)} t = Tile(x, n) y = MatMul(t, w)"),
    "a number for all items": lambda b: (f"float[{b},8] x, float[1] heat", "s = Div(x, heat) y = MatMul(s, w)"),
    "states with the batch second": lambda b: (
        f"float[{b},5,8] x, float[1,{b},8] h, float[1,{b},8] c",
        "t = Transpose<perm = [1, 0, 2]>(x) y = LSTM<hidden_size = 8>(t, gates, gates, , , h, c)",
    ),
    "time first": lambda b: (f"float[5,{b},8] x", "y = LSTM<hidden_size = 8>(x, gates, gates)"),
    "time first, tokens": lambda b: (
        f"int64[5,{b}] i",
        "x = Gather(words, i) y = LSTM<hidden_size = 8>(x, gates, gates)",
    ),
    "time first, attention": lambda b: (
        f"float[5,{b},8] x",
        "q = Transpose<perm = [1, 0, 2]>(x) k = Transpose<perm = [1, 2, 0]>(x) s = MatMul(q, k) y = MatMul(s, q)",
    ),
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
@pytest.mark.parametrize(("old", "new"), [(1, 5), (2, 6), (4, 2)])
def test_a_re_batched_export_equals_a_true_one(export, old, new):
    rebatched, true = estimate(*export(old), batch=new), estimate(*export(new))
    assert work(rebatched) == work(true)
    assert rebatched.peak_memory_bytes == pytest.approx(true.peak_memory_bytes, abs=8 * new)  # an index for each item


LSTM = "y = LSTM<hidden_size = 8>(x, gates, gates)"


@pytest.mark.parametrize(
    ("declared", "options"),
    [
        ("7,1,8", {"batch": 4}),
        ("5,1,8", {"batch": 4, "shapes": {"x": [7, 4, 8]}}),
        ("5,1,8", {"shapes": {"x": [7, 4, 8]}}),
        ("seq,1,8", {"batch": 4, "dims": {"seq": 7}}),
        ("?,?,8", {"shapes": {"x": [7, 4, 8]}}),
        ("7,?,8", {"batch": 4}),
        ("T,N,8", {"batch": 4, "dims": {"T": 7}}),
    ],
)
def test_the_steps_of_a_recurrent_layer_are_not_its_batch(declared, options):
    result = estimate(f"float[{declared}] x", LSTM, **options)
    assert (result.batch, result.inputs, result.macs) == (4, {"x": (7, 4, 8)}, 7 * 4 * 2 * 32 * 8)


def test_a_single_step_of_several_items_has_their_batch():
    assert work(estimate("float[1,2,8] x", LSTM, batch=4)) == work(estimate("float[1,4,8] x", LSTM))


@pytest.mark.parametrize("batch", [None, 4])
def test_an_open_number_of_steps_is_asked_for(batch):
    with pytest.raises(ModelError, match="Add --shape x:Nx1x8"):
        estimate("float[?,1,8] x", LSTM, batch=batch)


def test_an_open_batch_stays_the_batch_where_a_model_without_steps_mixes_it():
    assert estimate("float[?,3,8] x", "y = Softmax<axis = 0>(x)", batch=4).inputs == {"x": (4, 3, 8)}


BAKED = {
    "all sizes": lambda b: f"n = {ints(b, 3, 8)} r = Reshape(x, n) y = MatMul(r, w)",
    "all but one": lambda b: (
        f"n = {ints(b, -1, 8)} r = Reshape(x, n) t = Transpose<perm = [0, 2, 1]>(r) y = MatMul(r, t)"
    ),
    "Resize": lambda b: f"n = {ints(b, 6, 8)} r = Resize(x, , , n) y = MatMul(r, w)",
    "class token": lambda b: f"n = {ints(b, 1, 4)} c = ConstantOfShape(n) y = Concat<axis = 1>(c, x)",
}


@pytest.mark.parametrize("body", BAKED.values(), ids=BAKED)
@pytest.mark.parametrize("batch", ["batch", "?", "-1", "0"])
def test_a_batch_that_was_opened_after_the_export(body, batch):
    opened = estimate(f"float[{batch},6,4] x", body(1), batch=5)
    assert work(opened) == work(estimate("float[5,6,4] x", body(5)))


@pytest.mark.parametrize("options", [{}, {"batch": 6}, {"dims": {"batch": 6}}, {"shapes": {"x": [6, 6, 4]}}])
def test_an_opened_batch_that_was_not_one(options):
    batch, body = 6 if options else 1, BAKED["all sizes"]
    opened = estimate("float[batch,6,4] x", body(4), **options)
    assert work(opened) == work(estimate(f"float[{batch},6,4] x", body(batch)))


@pytest.mark.parametrize(("declared", "stated"), [("0", "0"), ("-1", "-1"), ("batch", "1")])
def test_the_stated_shape_of_an_unknown_operator_follows_an_open_batch(declared, stated):
    result = estimate(
        f"float[{declared},5] x", "u = custom.Mystery(x) y = MatMul(u, w)", f"<float[{stated},8] u>", batch=3
    )
    assert result.macs == 3 * 8 * 8


def test_an_empty_cache_is_not_an_open_batch():
    proto = model("g (float[1,1,8] x, float[0,1,8] past) => (float[] y) { y = Concat<axis = 0>(past, x) }")
    assert graph_of(proto).tensors["past"].shape == (0, 1, 8)


@pytest.mark.parametrize(
    ("inputs", "body", "stated"),
    [
        ("float[2,8] x", "y = custom.Mystery(x)", "<float[8] y>"),
        ("float[2,8] x", "y = Unique<axis = 0>(x)", ""),
        ("float[2,4,8] x, int64[3] i", "r = Relu(x) y = Gather(r, i)", ""),
    ],
)
def test_a_node_that_may_mix_the_items_is_refused(inputs, body, stated):
    with pytest.raises(ModelError, match="cannot be re-batched"):
        estimate(inputs, body, stated, batch=4)


class Similarity(torch.nn.Module):
    def forward(self, images, texts):
        return images.relu() @ texts.relu().T


def test_a_module_that_mixes_its_items_is_traced_again():
    examples = {"images": torch.zeros(2, 8), "texts": torch.zeros(2, 8)}
    result = cdmpp.estimate(Similarity(), "t4", example_inputs=examples, batch=5)
    assert (result.batch, result.macs) == (5, 5 * 5 * 8)
    assert not any("re-batched" in line for line in result.assumptions)
