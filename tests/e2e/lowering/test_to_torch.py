"""The translation to PyTorch gives ONNX Runtime's outputs, with one call for each operator."""

import re
from collections import Counter

import numpy as np
import pytest
from onnx import numpy_helper

from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.lowering.to_onnx import UnwritableError
from cdmpp.e2e.lowering.to_torch import from_numpy, to_torch
from cdmpp.e2e.passes.pytorch.calls import VIEW, calls_of
from cdmpp.e2e.passes.pytorch.operators import FindOperators
from cdmpp.profiler.measuring.models import model_of
from cdmpp.profiler.measuring.weights import constants_of, read_stored
from cdmpp.zoo.networks import cnns
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.random_cnns import random_cnn
from cdmpp.zoo.networks.random_transformers import random_transformer
from helpers import model, run_onnxruntime, with_random_weights

VIEWS = {"reshape", "permute", "transpose", "getitem", "expand"}
QKV = "float[2,3,5,8] q, float[2,3,8,5] k, float[2,3,5,8] v"
ATTEND = "p = Softmax(m) y = MatMul(p, v)"
IMAGE = "float[2,4,7,7] x"
CONSTANTS = {"one": 1.0, "half": 0.5, "two": 2.0, "root": 2**0.5, "tiny": 1e-5, "low": -1e9}
CONSTANTS |= {"ones": [1.0, 1.0], "zeros": [0.0, 0.0]}


def built(inputs, body, opset=20, **weights):
    proto = model(f"g ({inputs}) => (float[] y) {{ {body} }}", opset, **weights)
    used = (name for name in CONSTANTS if re.search(rf"\b{name}\b", body))
    proto.graph.initializer.extend(numpy_helper.from_array(np.array(CONSTANTS[x], np.float32), x) for x in used)
    return proto


def checked_calls(proto, *, fused=True):
    """The names of the calls that are no views, and the graph."""
    read = model_of("model", Network(proto), load(proto, Sizes()), None)
    graph, (constants, _) = FindOperators(fused)(read.graph), constants_of(read, read_stored(read))
    module, feeds = to_torch(graph, constants), read.random_inputs()
    outputs = module(*(from_numpy(feeds[name]) for name in graph.leaves if name in feeds))
    expected = run_onnxruntime(proto, feeds, [info.name for info in proto.graph.output])
    for output, wanted in zip(outputs, expected.values(), strict=True):
        np.testing.assert_allclose(output.numpy(), wanted, atol=2e-3 * np.abs(wanted).max(), strict=True)
    names = (getattr(x.target, "__name__", x.target) for x in module.graph.nodes if x.op.startswith("call"))
    return [name for name in names if name not in VIEWS], graph


@pytest.mark.parametrize(
    ("call", "inputs", "body", "weights"),
    [
        ("linear", "float[2,5,8] x", "m = MatMul(x, w) y = Add(b, m)", {"w": (8, 3), "b": (3,)}),
        ("linear", "float[2,8] x", "y = Gemm<transB=1>(x, w, b)", {"w": (3, 8), "b": (3,)}),
        ("silu", IMAGE, "s = Sigmoid(x) y = Mul(x, s)", {}),
        ("gelu", IMAGE, "d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", {}),
        ("mish", IMAGE, "s = Softplus(x) t = Tanh(s) y = Mul(x, t)", {}),
        ("conv2d", IMAGE, "y = Conv<pads=[1,1,1,1], group=2>(x, w, b)", {"w": (6, 2, 3, 3), "b": (6,)}),
        ("conv_transpose2d", IMAGE, "y = ConvTranspose<strides=[2,2], pads=[1,1,0,0]>(x, w)", {"w": (4, 2, 3, 3)}),
        (
            "layer_norm",
            "float[2,5,8] x",
            "a = Constant<value_ints=[-1]>() m = ReduceMean(x, a) c = Sub(x, m) p = Pow(c, two) v = ReduceMean(p, a)"
            " e = Add(v, tiny) s = Sqrt(e) n = Div(c, s) t = Mul(n, w) y = Add(t, b)",
            {"w": (8,), "b": (8,)},
        ),
        (
            "group_norm",
            IMAGE,
            "g = Constant<value_ints=[0,2,-1]>() r = Reshape(x, g) n = InstanceNormalization(r, ones, zeros)"
            " s = Shape(x) u = Reshape(n, s) t = Mul(u, w) y = Add(t, b)",
            {"w": (4, 1, 1), "b": (4, 1, 1)},
        ),
        ("scaled_dot_product_attention", QKV, f"s = MatMul(q, k) m = Div(s, root) {ATTEND}", {}),
        ("scaled_dot_product_attention", QKV, f"a = Mul(q, half) b = Mul(k, half) m = MatMul(a, b) {ATTEND}", {}),
        ("scaled_dot_product_attention", QKV, f"s = MatMul(q, k) m = Add(s, w) {ATTEND}", {"w": (3, 5, 5)}),
        (
            "scaled_dot_product_attention",
            QKV,
            "a = Constant<value_ints=[1,2,3,5,5]>() h = Mul(q, half) r = Transpose<perm=[0,1,2,3]>(h) s = MatMul(r, k)"
            f" z = Shape(s) t = Reshape(s, a) u = Add(t, w) m = Reshape(u, z) {ATTEND}",
            {"w": (1, 2, 1, 5, 5)},
        ),
        (
            "scaled_dot_product_attention",
            "float[3,5,8] q, float[3,8,5] k, float[3,5,8] v",
            f"c = Constant<value=bool[5] {{0,1,0,0,1}}>() s = MatMul(q, k) m = Where(c, low, s) {ATTEND}",
            {},
        ),
    ],
)
def test_an_operator_is_one_call_however_it_is_spelt(call, inputs, body, weights):
    calls, _ = checked_calls(built(inputs, body, **weights))
    assert [name for name in calls if name != "invert"] == [call]


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<pads=[0,0,1,2], strides=[2,2]>(x, w)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[0,0,1,1]>(x)",
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
        "y = HardSigmoid(x)",
        "y = Clip(x, tiny, half)",
        "y = Sub(one, x)",
        "y = PRelu(x, s)",
        "y = Trilu(x)",
        "y = DepthToSpace<blocksize=2>(x)",
        'y = DepthToSpace<blocksize=2, mode="CRD">(x)',
        "d = DepthToSpace<blocksize=2>(x) y = SpaceToDepth<blocksize=2>(d)",
        'p = Constant<value_ints=[0,0,1,2,0,0,2,1]>() y = Pad<mode="reflect">(x, p)',
        "p = Constant<value_ints=[0,1,0,0,0,0,2,1]>() y = Pad(x, p, half)",
        'f = Constant<value_floats=[1.0,1.0,2.0,2.0]>() y = Resize<mode="linear">(x, , f)',
        "a = Constant<value_ints=[5]>() b = Constant<value_ints=[0]>() c = Constant<value_ints=[2]>()"
        " d = Constant<value_ints=[-2]>() y = Slice(x, a, b, c, d)",
        "i = Constant<value_int=-1>() y = Gather<axis=2>(x, i)",
        "i = Constant<value_ints=[3,0]>() y = Gather<axis=1>(x, i)",
        "i = Constant<value_ints=[3]>() y, places = TopK(x, i)",
        "a = Constant<value_ints=[1,3]>() y = ReduceL2<keepdims=0>(x, a)",
        "a = Constant<value_int=2>() y = CumSum<exclusive=1>(x, a)",
        "i = ArgMax<axis=1>(x) y = Cast<to=1>(i)",
    ],
)
def test_single_nodes(body):
    checked_calls(built(IMAGE, body, w=(3, 4, 3, 3), s=(4, 1, 1)))


def test_causal_attention_of_onnx():
    inputs = "float[2,4,5,8] q, float[2,2,5,8] k, float[2,2,5,8] v"
    assert checked_calls(built(inputs, "y = Attention<is_causal=1>(q, k, v)", 23))[0] == [
        "scaled_dot_product_attention"
    ]


def test_plain_attention_is_its_kernels():
    calls, _ = checked_calls(built(QKV, f"s = MatMul(q, k) m = Mul(s, half) {ATTEND}"), fused=False)
    assert calls == ["matmul", "mul", "softmax", "matmul"]


def test_a_network_has_a_call_for_each_operator():
    calls, graph = checked_calls(with_random_weights(cnns.resnet((1, 1), False, width=8, size=32)))
    assert len(calls) == sum(call.operator.name != VIEW for call in calls_of(graph))
    assert Counter(calls)["batch_norm"] == Counter(calls)["conv2d"] > 0


@pytest.mark.parametrize("build", [random_cnn, random_transformer])
@pytest.mark.parametrize("seed", range(3))
def test_random_networks(build, seed):
    checked_calls(with_random_weights(build(seed, 1)))


def test_an_operator_without_a_call_is_named():
    with pytest.raises(UnwritableError, match="no PyTorch call for Det"):
        checked_calls(built(IMAGE, "y = Det(x)"))
