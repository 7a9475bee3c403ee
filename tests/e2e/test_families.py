"""Recurrent layers, attention, Einsum and deformable convolutions: their values, their work and their kernels."""

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.kernels import describe
from helpers import assert_tasks_match_onnxruntime, graph_of, kernels_of, model

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(cell, attributes="", directions=1, more="", steps=3, batch=2):
    width = GATES[cell] * 4
    direction = ', direction = "bidirectional"' * (directions == 2)
    outputs = "y, h, c" if cell == "LSTM" else "y, h"
    declared = ", ".join(f"float[] {name}" for name in outputs.split(", "))
    text = f"g (float[{steps},{batch},5] x) => ({declared}) {{ {outputs} = {cell}<hidden_size = 4{direction}{attributes}>(x, w, r{more}) }}"
    shapes = {"w": (width, 5), "r": (width, 4), "b": (2 * width,), "s": (2, 4), "p": (12,)}
    return model(text, **{name: (directions, *shape) for name, shape in shapes.items()})


@pytest.mark.parametrize(
    "arguments",
    [
        ("RNN", ', activations = ["Relu"], direction = "reverse"'),
        ("GRU", "", 2, ", b, , s"),
        ("GRU", ", linear_before_reset = 1, clip = 0.5", 1, ", b"),
        ("LSTM", "", 2, ", b, , s, s, p"),
        ("LSTM", ", input_forget = 1"),
    ],
)
def test_recurrent_layer(arguments):
    proto = layer(*arguments)
    directions = proto.graph.initializer[0].dims[0]
    assert cdmpp.estimate(proto, "t4", strict=True).macs == 3 * 2 * directions * GATES[arguments[0]] * 4 * (5 + 4)
    assert_tasks_match_onnxruntime(proto)


def test_steps_run_one_after_another_however_many_there_are():
    short, long = (cdmpp.estimate(layer("LSTM", steps=n), "t4") for n in (1000, 1_000_000))
    assert len(short.kernels) == len(long.kernels)
    steps = [next(k.latency_us for k in result.kernels if k.kind == "routine") for result in (short, long)]
    assert steps[0] > 1000 * 2 * 1.5 and steps[1] / steps[0] == pytest.approx(1000, rel=0.01)


def test_a_static_recurrent_export_is_re_batched():
    text = """g (float[1,6,5] x) => (float[] y) { t = Transpose<perm = [1, 0, 2]>(x)
        a, h = LSTM<hidden_size = 4>(t, w, r, , , s, s)  y = MatMul(h, head) }"""
    proto = model(text, w=(1, 16, 5), r=(1, 16, 4), s=(1, 1, 4), head=(4, 2))
    assert cdmpp.estimate(proto, "t4", batch=8).macs == 8 * cdmpp.estimate(proto, "t4").macs == 8 * (6 * 16 * 9 + 8)


def attention(attributes="", more="", past=5, new=3):
    inputs = f"float[2,{new},32] q, float[2,{new},16] k, float[2,{new},16] v, bool[{new},{new + past}] mask"
    inputs += f", float[2,2,{past},8] pk, float[2,2,{past},8] pv"
    node = f"y, ck, cv = Attention<q_num_heads = 4, kv_num_heads = 2{attributes}>(q, k, v, {more}, pk, pv)"
    return model(f"g ({inputs}) => (float[] y, float[] ck, float[] cv) {{ {node} }}", opset=25)


@pytest.mark.parametrize(
    ("attributes", "mask"), [("", "mask"), (", is_causal = 1", ""), (", softcap = 2.0, scale = 0.1", "")]
)
def test_attention_is_one_kernel_with_shared_heads(attributes, mask):
    proto = attention(attributes, mask)
    (task,) = (task for task in kernels_of(proto) if task.kind != "pointwise")
    shape = describe.shape_of(task)
    assert (shape.heads // shape.kv_heads, shape.kv_len, shape.causal) == (2, 8, "causal" in attributes)
    assert describe.macs(task) == 2 * 4 * 3 * 8 * 16
    proto.opset_import[0].version = 23
    assert_tasks_match_onnxruntime(proto)


def test_a_causal_mask_and_a_window_save_time_but_not_macs():
    dense, causal, window = (
        cdmpp.estimate(attention(attributes, past=0, new=16384), "a100", dtype="fp16")
        for attributes in ("", ", is_causal = 1", ", is_causal = 1, left_window_size = 255")
    )
    assert dense.macs == causal.macs == window.macs
    assert dense.latency_ms > 1.3 * causal.latency_ms > 4 * window.latency_ms


@pytest.mark.parametrize("attributes", ["", "<interleaved = 1, rotary_embedding_dim = 4>"])
def test_rotary_embedding_is_one_kernel(attributes):
    text = f"g (float[2,3,5,8] x, int64[2,5] at) => (float[] y) {{ y = RotaryEmbedding{attributes}(x, c, s, at) }}"
    proto = model(text, opset=23, c=(9, 2 if attributes else 4), s=(9, 2 if attributes else 4))
    assert len(kernels_of(proto)) == 1
    assert_tasks_match_onnxruntime(proto)


@pytest.mark.parametrize(
    ("equation", "shapes", "macs"),
    [
        ("ij,jk", ["3,4", "4,5"], 60),
        ("bqhd,bkhd->bhqk", ["2,3,4,5", "2,6,4,5"], 720),
        ("...ij, ...jk -> ...ki", ["2,1,3,4", "1,6,4,5"], 720),
        ("bnd,de,ef->bnf", ["2,3,4", "4,5", "5,6"], 300),
        ("abc,cd->d", ["2,3,4", "4,5"], 20),
        ("bi,bj->bij", ["2,3", "2,4"], 0),
        ("bii->bi", ["2,3,3"], 0),
        ("i,i->", ["7", "7"], 7),
    ],
)
def test_einsum(equation, shapes, macs):
    inputs, names = (
        ", ".join(form.format(shape, i) for i, shape in enumerate(shapes)) for form in ("float[{}] x{}", "x{1}")
    )
    proto = model(f'g ({inputs}) => (float[] y) {{ y = Einsum<equation = "{equation}">({names}) }}')
    assert cdmpp.estimate(proto, "t4", strict=True).macs == macs
    assert_tasks_match_onnxruntime(proto)


def test_attention_spelt_with_einsum_is_one_kernel():
    proto = model("""g (float[2,6,4,8] q, float[2,7,4,8] k, float[2,7,4,8] v) => (float[] y) {
        s = Einsum<equation = "bqhd,bkhd->bhqk">(q, k)  p = Softmax(s)  y = Einsum<equation = "bhqk,bkhd->bqhd">(p, v) }""")
    assert [task.kind for task in kernels_of(proto)] == ["attention"]


def test_deformable_convolution():
    text = """g (float[2,4,6,7] x, float[2,24,3,5] offsets, float[2,12,3,5] weights) => (float[] y) {
        y = DeformConv<strides = [2, 1], pads = [1, 0, 0, 0], offset_group = 2, group = 2>(x, w, offsets, b, weights) }"""
    proto = model(text, opset=22, w=(6, 2, 2, 3), b=(6,))
    assert cdmpp.estimate(proto, "t4", strict=True).macs == 2 * 3 * 5 * 6 * 2 * 6
    assert_tasks_match_onnxruntime(proto)


def test_a_cache_that_is_updated_in_place_costs_only_the_update():
    def run(length):
        text = f"g (float[1,8,{length},64] cache, float[1,8,1,64] new, int64[1] at) => (float[] y) {{ y = TensorScatter(cache, new, at) }}"
        return cdmpp.estimate(model(text, opset=24), "t4", strict=True)

    assert run(64).latency_ms == run(65536).latency_ms
    assert run(65536).peak_memory_bytes == pytest.approx(8 * 65536 * 64 * 4, rel=0.01)


def test_transposes_that_undo_each_other_cost_nothing():
    proto = model("""g (float[1,3,8,8] x) => (float[] y) {
        a = Transpose<perm = [0, 2, 3, 1]>(x)  b = Transpose<perm = [0, 3, 1, 2]>(a)  y = Softmax(b) }""")
    assert [node.op for node in graph_of(proto).nodes] == ["Reshape", "Softmax"]


def test_channels_last_costs_what_channels_first_does():
    """As tf2onnx writes it: a transpose on each side of every convolution and pool."""

    def network(shape, into, back):
        def wrapped(name, op, x, weight=""):
            return f"{name}0 = {into}({x}) {name}1 = {op}({name}0{weight}) {name}2 = {back}({name}1) {name} = Relu({name}2)"

        body = (
            wrapped("a", "Conv", "x", ", w"),
            wrapped("b", "MaxPool<kernel_shape = [2, 2]>", "a"),
            wrapped("y", "Conv", "b", ", w"),
        )
        return cdmpp.estimate(
            model(f"g (float[{shape}] x) => (float[] y) {{ {' '.join(body)} }}", w=(16, 16, 3, 3)), "t4"
        )

    last = network("1,32,32,16", "Transpose<perm = [0, 3, 1, 2]>", "Transpose<perm = [0, 2, 3, 1]>")
    assert (
        np.isclose(last.latency_ms, network("1,16,32,32", "Identity", "Identity").latency_ms) and len(last.kernels) == 3
    )
