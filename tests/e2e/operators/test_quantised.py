"""Quantised models run as an engine would run them."""

import numpy as np
import pytest
from onnx import numpy_helper

import cdmpp
from helpers import assert_tasks_match_onnxruntime, model

CONSTANTS = "<float s = {0.05}, int8 z = {0}, uint8 u = {128}, float[4] each = {0.01, 0.02, 0.03, 0.04}>"


def qdq(x):
    return f"{x}q = QuantizeLinear({x}, s, z) {x}d = DequantizeLinear({x}q, s, z)"


def quantised(inputs, body, **weights):
    proto = model(f"g ({inputs}) => (float[] y) {CONSTANTS} {{ {body} }}", opset=21)
    for name, shape in weights.items():
        values = np.random.default_rng(0).integers(-20, 20, shape).astype(np.int8)
        proto.graph.initializer.append(numpy_helper.from_array(values, name))
    return proto


def block(size=8, channels=4, scale="each"):
    body = f"""{qdq("x")} wd = DequantizeLinear<axis = 0>(w, {scale}) a = Conv<pads = [1, 1, 1, 1]>(xd, wd) r = Relu(a) {qdq("r")}
        b = Conv<pads = [1, 1, 1, 1]>(rd, wd) {qdq("b")} c = Add(bd, xd) {qdq("c")} p = MaxPool<kernel_shape = [2, 2]>(cd)
        y = Conv(p, wd)"""
    return quantised(f"float[1,{channels},{size},{size}] x", body, w=(channels, channels, 3, 3))


def kernels(proto, device="a100", **options):
    return [(kernel.kind, kernel.dtype) for kernel in cdmpp.estimate(proto, device, strict=True, **options).kernels]


def test_pairs_fold_into_int8_kernels():
    conv = "conv", "int8"
    assert kernels(block()) == [("pointwise", "fp32"), conv, conv, ("pool", "fp32"), conv]
    assert_tasks_match_onnxruntime(block(), tolerance=0.06)  # a sum may round to the next step


def test_a_quantised_model_is_faster_and_smaller_than_its_float_twin():
    narrow = cdmpp.estimate(block(128, 256, "s"), "t4")
    twin = """g (float[1,256,128,128] x) => (float[] y) { a = Conv<pads = [1, 1, 1, 1]>(x, w) r = Relu(a)
        b = Conv<pads = [1, 1, 1, 1]>(r, w) c = Add(b, x) p = MaxPool<kernel_shape = [2, 2]>(c) y = Conv(p, w) }"""
    wide = cdmpp.estimate(model(twin, w=(256, 256, 3, 3)), "t4")
    assert (narrow.dtype, narrow.macs) == ("int8", wide.macs)
    assert narrow.latency_ms < wide.latency_ms / 3 and narrow.peak_memory_bytes < wide.peak_memory_bytes


def test_a_device_without_fast_int8_runs_wider_and_says_so():
    result = cdmpp.estimate(block(), "v100")
    assert result.dtype == "fp16" and any("int8 kernels run in a wider type" in line for line in result.assumptions)


def test_converting_the_floats_leaves_the_int8_kernels():
    assert set(kernels(block(), dtype="fp16")) == {("pointwise", "fp16"), ("conv", "int8"), ("pool", "fp16")}


def test_fp8_pairs_fold_where_the_device_has_fp8():
    pair = "{0}q = QuantizeLinear<output_dtype = 17>({0}, s) {0}d = DequantizeLinear({0}q, s)".format
    proto = quantised("float[64,64] x, float[64,64] w", f"{pair('x')} {pair('w')} y = MatMul(xd, wd)")
    assert (kernels(proto, "h100")[-1], kernels(proto, "a100")[-1]) == (("matmul", "fp8"), ("matmul", "fp16"))


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s, u) c = QLinearConv(q, s, u, w, each, zeros, s, u) y = DequantizeLinear(c, s, u)",
        "q = QuantizeLinear(x, s, u) c = QLinearMatMul(q, s, u, m, s, z, s, u) y = DequantizeLinear(c, s, u)",
        "q, k, o = DynamicQuantizeLinear(x) c = MatMulInteger(q, m, o, z) f = Cast<to = 1>(c) t = Mul(k, s) y = Mul(f, t)",
        "q, k, o = DynamicQuantizeLinear(x) c = ConvInteger(q, w, o, z) f = Cast<to = 1>(c) t = Mul(k, s) y = Mul(f, t)",
    ],
)
def test_operator_forms(body):
    zeros = "zeros = Constant<value = int8[4] {0, 0, 0, 0}>()"
    proto = quantised("float[1,4,8,8] x", f"{zeros} {body}", w=(4, 4, 3, 3), m=(8, 5))
    found = kernels(proto)
    assert [kind for kind, _ in found[:-1]] == ["rows"] * ("Dynamic" in body) + ["pointwise"] and found[-1][1] == "int8"
    assert_tasks_match_onnxruntime(proto, tolerance=0.06)


def test_blocks_that_do_not_divide_the_axis():
    proto = model(
        """g (float[3,5] x) => (float[] y) <float[3,2] s = {0.1, 0.2, 0.3, 0.4, 0.5, 0.6}> {
        q = QuantizeLinear<block_size = 3>(x, s)  y = DequantizeLinear<block_size = 3>(q, s) }""",
        opset=21,
    )
    assert_tasks_match_onnxruntime(proto)


def test_quantised_weights_alone_are_read_packed_by_a_float_kernel():
    def run(weight, body="y = MatMul(x, w)", **options):
        proto = model(f"g (float16[1,8192] x, {weight}) => (float16[] y) {{ {body} }}", opset=21)
        return cdmpp.estimate(proto, "a100", strict=True, **options)

    blocked = "d = DequantizeLinear<axis = 0, block_size = 128>(w, s) y = MatMul(x, d)"
    stored = run("int4[8192,8192] w, float16[64,8192] s", blocked)
    plain, eight, four = (run("float16[8192,8192] w", weight_dtype=dtype) for dtype in (None, "int8", "int4"))
    assert (stored.latency_ms, stored.peak_memory_bytes, stored.dtype) == (
        four.latency_ms,
        four.peak_memory_bytes,
        "fp16",
    )
    assert plain.latency_ms / 4 < four.latency_ms < eight.latency_ms < plain.latency_ms / 1.5
    assert four.peak_memory_bytes == pytest.approx(8192**2 * 4.125 / 8, rel=0.01)
    assert [[w.code for w in result.warnings] for result in (plain, stored)] == [[], ["not-validated"]]


def test_a_weight_on_the_left_is_packed_too():
    left, right = (
        cdmpp.estimate(
            model(f"g (float[{shape}] x) => (float[] y) {{ y = MatMul({order}) }}", w=(512, 512)),
            "t4",
            weight_dtype="int4",
        )
        for shape, order in [("512,3", "w, x"), ("3,512", "x, w")]
    )
    assert (left.latency_ms, left.peak_memory_bytes) == (right.latency_ms, right.peak_memory_bytes)


def test_pairs_on_the_arithmetic_of_a_shape_are_worked_out():
    body = f"n = Shape(x) f = Cast<to = 1>(n) {qdq('f')} r = Round(fd) i = Cast<to = 7>(r) t = Transpose(x) y = Reshape(t, i)"
    proto = quantised("float[2,3] x", body)
    proto.opset_import[0].version = 13
    result = cdmpp.estimate(proto, "t4")
    assert (len(result.kernels), result.warnings) == (1, ())


def test_weight_dtype_needs_a_weight():
    with pytest.raises(cdmpp.Error, match="--weight-dtype cannot apply"):
        cdmpp.estimate(model("g (float[8] x) => (float[] y) { y = Relu(x) }"), "t4", weight_dtype="int4")
