"""The kernels that the `onnxruntime` rules expect, against the optimised graph that ONNX Runtime writes out here."""

import onnx
import pytest

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.backends.onnxruntime import OnnxRuntimeBackend
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models
from helpers import model
from ort_kernels import expected_kernels, written_kernels

SETUP = Setup("onnxruntime", "cpu", 1)
IMAGE, ROWS = "g (float[1,32,8,8] x) => (float[1,C,H,W] y)", "g (float[4,32] x) => (float[4,N] y)"
HALF, ONE, ROOT2 = (f"Constant<value = float {{{value}}}>()" for value in (0.5, 1.0, 1.4142135))
PATTERNS = {
    "residual": f"{IMAGE} {{ a = Conv(x, k) r = Relu(a) b = Conv(r, k) s = Add(b, r) y = Relu(s) }}",
    "silu": f"{IMAGE} {{ a = Conv(x, k) s = Sigmoid(a) m = Mul(a, s) y = Conv(m, k) }}",
    "out of blocks and back": f"{IMAGE} {{ a = Conv(x, k) s = Softmax<axis=1>(a) y = Conv(s, k) }}",
    "concat and pool": f"{IMAGE} {{ a = Conv(x, k) r = Relu(x) b = Conv(r, k) c = Concat<axis=1>(a, b) y = MaxPool<kernel_shape=[2,2]>(c) }}",
    "narrow groups": f"{IMAGE} {{ a = Conv<group=8>(x, grouped) y = Relu(a) }}",
    "gemm": f"{ROWS} {{ m = MatMul(x, w) a = Add(m, bias) y = Relu(a) }}",
    "spelt gelu": f"{ROWS} {{ h = {HALF} o = {ONE} q = {ROOT2} d = Div(x, q) e = Erf(d) a = Add(e, o) m = Mul(x, a) y = Mul(m, h) }}",
    "pointwise chain": f"{ROWS} {{ a = Exp(x) b = Neg(a) y = Add(b, x) }}",
}


def kernels(path):
    (read,) = read_models([str(path)], Sizes(), None, SETUP)
    return +expected_kernels(
        read, OnnxRuntimeBackend(SETUP, OnnxRuntimeBackend.detect_host(SETUP, 1)).channel_block
    ), written_kernels(read)


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(tmp_path, name):
    onnx.save(
        model(PATTERNS[name], k=(32, 32, 1, 1), grouped=(32, 4, 3, 3), w=(32, 16), bias=(16,)), tmp_path / "m.onnx"
    )
    ours, theirs = kernels(tmp_path / "m.onnx")
    assert ours == theirs


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2"])
def test_network(name):
    ours, theirs = kernels(f"zoo:{name}")
    assert ours == theirs
