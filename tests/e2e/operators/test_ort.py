"""ONNX Runtime's own operators: their values against its CPU provider, their kernels, and what its tools write."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

import cdmpp
from cdmpp.e2e.kernels import describe
from cdmpp.zoo.networks import cnns, transformers
from helpers import (
    assert_tasks_match_onnxruntime,
    graph_of,
    kernels_of,
    model,
    run_model,
    run_onnxruntime,
    with_random_weights,
)

RANDOM = np.random.default_rng(0)
NCHWC = "com.microsoft.nchwc"


class Fed(NamedTuple):
    value: np.ndarray


class Case(NamedTuple):
    proto: onnx.ModelProto
    feeds: dict

    @property
    def op(self):
        return self.proto.graph.node[0].op_type


def w(*shape):
    return RANDOM.normal(0, 0.5, shape).astype(np.float32)


def x(*shape):
    return Fed(w(*shape))


def u8(*shape):
    return RANDOM.integers(0, 256, shape, dtype=np.uint8)


def i8(*shape):
    return RANDOM.integers(-60, 60, shape, dtype=np.int8)


def scales(*shape):
    return RANDOM.uniform(0.005, 0.02, shape).astype(np.float32)


def i32(value):
    return np.array(value, np.int32)


def q(*shape):
    """A quantised input, with its scale and zero point."""
    return Fed(u8(*shape)), scales(), np.uint8(120)


def node(op, *operands, outputs="y", domain="com.microsoft", version=21, **attrs):
    """A model of one node. An operand is a stored array, one that is fed, or None. "_" is an absent output."""
    names, results = [f"x{i}" * (v is not None) for i, v in enumerate(operands)], [y.strip("_") for y in outputs]
    given = {name: v for name, v in zip(names, operands, strict=True) if name}
    feeds = {name: v.value for name, v in given.items() if isinstance(v, Fed)}
    graph = helper.make_graph(
        [helper.make_node(op, names, results, domain=domain, **attrs)],
        op,
        [helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in feeds.items()],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in given.items() if name not in feeds],
    )
    opsets = [helper.make_opsetid(*pair) for pair in {domain: 1, "": version}.items()]
    return Case(helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds)


def cases(*rows):
    return pytest.mark.parametrize("case", rows, ids=lambda row: row.op)


def estimate(proto, **options):
    return cdmpp.estimate(proto, "a100", strict=True, **options)


def gqa(new, past, total=None, *more, packed=False, **attrs):
    """Four heads of 16 share two."""
    qkv = (x(1, new, 128), None, None) if packed else (x(1, new, 64), x(1, new, 32), x(1, new, 32))
    total, cache = total or past + new, (x(1, 2, past, 16), x(1, 2, past, 16))
    lengths = Fed(i32([total - 1])), i32(total)
    return node(
        "GroupQueryAttention", *qkv, *cache, *lengths, *more, outputs="ykv", num_heads=4, kv_num_heads=2, **attrs
    )


def alike(*shape):
    """Four experts that are the same, so that routing does not matter."""
    return np.repeat(w(1, *shape), 4, axis=0)


def n_bits(bits, k=64, zeros=None, bias=None, weight=lambda value: value):
    blocks = -(-k // 32)
    stored = weight(u8(8, blocks, 4 * bits)), weight(scales(8 * blocks))
    return node("MatMulNBits", x(1, 3, k), *stored, zeros, None, bias, K=k, N=8, bits=bits, block_size=32)


OUT = np.float32(0.02), np.uint8(128)
MASK = i32([[1, 1, 0], [1, 1, 1]])
IDS = Fed(i32([[1, 4, 2], [0, 3, 3]]))
PROJECTED = x(2, 3, 8), w(8, 24), w(24)


@cases(
    node("FusedConv", x(1, 3, 6, 6), w(4, 3, 3, 3), w(4), x(1, 4, 4, 4), activation="Clip", activation_params=[0.0, 0.6]),
    node("FusedConv", x(1, 2, 6), w(4, 1, 3), group=2, activation="HardSigmoid", activation_params=[0.3, 0.4]),
    node("FusedGemm", x(3, 5), w(4, 5), w(4), transB=1, activation="LeakyRelu", activation_alpha=0.2),
    node("FusedMatMul", x(5, 2, 3), x(4, 2, 5), transA=1, transBatchA=1, transB=1, transBatchB=1, alpha=0.5),
    node("TransposeMatMul", x(2, 5, 3), w(5, 4), transA=1),
    node("Gelu", x(2, 5)),
    node("BiasGelu", x(2, 5), w(5)),
    node("FastGelu", x(2, 5), w(5)),
    node("QuickGelu", x(2, 5)),
    node("SkipLayerNormalization", x(2, 3, 8), x(3, 8), w(8), w(8), w(8), outputs="y__s"),
    node("SkipSimplifiedLayerNormalization", x(2, 3, 8), x(2, 3, 8), w(8), w(8), outputs="y__s", epsilon=0.1),
    node("EmbedLayerNormalization", IDS, IDS, w(5, 8), w(6, 8), w(5, 8), w(8), w(8), Fed(MASK), outputs="yms"),
    node("EmbedLayerNormalization", IDS, None, w(5, 8), w(6, 8), None, w(8), w(8), Fed(MASK), IDS, outputs="ym"),
    node("GatedRMSNorm", x(2, 3, 8), w(4), x(2, 3, 8)),
    node("GatedAdd", x(2, 8), x(2, 8), x(2, 1)),
    node("NhwcMaxPool", Fed(u8(1, 6, 6, 3)), kernel_shape=[2, 2], strides=[2, 2]),
    node("MaxpoolWithMask", x(1, 2, 4, 4), np.ones((1, 2, 4, 4), np.int32), kernel_shape=[2, 2]),
    node("GridSample", x(1, 2, 4, 4), x(1, 3, 3, 2), mode="bilinear"),
    node("Trilu", x(3, 4), np.int64(1), upper=0),
    node("GatherND", x(3, 4, 2), Fed(i32([[2, 1], [0, 3]]))),
    node("Pad", x(2, 3), np.array([[0, 1, 2, 0]]), w(1)),
    node("ExpandDims", x(2, 3), i32(-1)),
    node("CDist", x(3, 4), x(5, 4), metric="euclidean"),
    node("MoE", x(1, 8), x(1, 4), alike(6, 8), alike(6), alike(8, 6), alike(8), k=2, activation_type="silu", normalize_routing_weights=1),
    node("MoE", x(1, 3, 8), x(3, 4), alike(12, 8), None, alike(8, 6), k=2, activation_type="swiglu", swiglu_fusion=1, swiglu_limit=0.5, activation_alpha=1.7, activation_beta=1.0, normalize_routing_weights=1),
)  # fmt: skip
def test_float_values(case):
    assert_tasks_match_onnxruntime(case.proto, feeds=case.feeds)


@cases(
    node("SimplifiedLayerNormalization", x(2, 3, 8), w(8), domain="", epsilon=0.1),
    node("LayerNormalization", x(2, 3, 8), w(3, 8), w(3, 8), domain="", version=12, axis=1),
    *(node(op, x(2, 5), domain="", version=9, alpha=0.5, beta=2.0) for op in ("Affine", "ParametricSoftplus", "ScaledTanh")),
    node("Scale", x(2, 5), domain="", version=9, scale=3.0),
    node("Crop", x(1, 2, 6, 7), domain="", version=9, border=[1, 2, 3, 1]),
    node("ImageScaler", x(1, 2, 3, 3), domain="", version=9, scale=2.0, bias=[1.0, -1.0]),
    node("DynamicSlice", x(4, 5), np.array([1]), np.array([-1]), np.array([1]), domain="", version=9),
    *(node("MeanVarianceNormalization", x(2, 2, 3, 3), domain="", version=opset) for opset in (8, 13)),
    *(node("ThresholdedRelu", x(2, 5), domain="", version=opset, alpha=0.2) for opset in (9, 13)),
)  # fmt: skip
def test_legacy_values(case):
    assert_tasks_match_onnxruntime(case.proto, feeds=case.feeds)


@cases(
    node("Attention", *PROJECTED, Fed(i32([3, 2, 1, 0])), num_heads=2),
    node("Attention", x(2, 3, 8), w(8, 20), w(20), Fed(MASK), None, x(1, 2, 3, 3), num_heads=2, qkv_hidden_sizes=[8, 8, 4]),
    node("Attention", *PROJECTED, None, x(2, 2, 2, 4, 4), outputs="yp", num_heads=2, unidirectional=1),
    node("MultiHeadAttention", x(2, 4, 8), x(2, 3, 8), x(2, 3, 4), w(20), Fed(i32([2, 3])), num_heads=2, scale=0.3),
    node("MultiHeadAttention", x(2, 4, 8), x(2, 2, 3, 4), x(2, 2, 3, 4), w(24), Fed(MASK), num_heads=2),
    node("MultiHeadAttention", *[x(1, 2, 8)] * 3, None, None, None, x(1, 2, 3, 4), x(1, 2, 3, 4), outputs="ykv", num_heads=2, unidirectional=1),
    node("DecoderMaskedMultiHeadAttention", x(1, 1, 8), x(1, 2, 5, 4), x(1, 2, 5, 4), num_heads=2),
    gqa(5, 0, local_window_size=2, softcap=0.5),
    gqa(1, 4, None, w(9, 8), w(9, 8), packed=True, do_rotary=1),
    node("RotaryEmbedding", x(2, 3, 16), Fed(np.array([2])), w(9, 4), w(9, 4)),
    node("RotaryEmbedding", x(2, 2, 3, 8), Fed(IDS.value.astype(np.int64)), w(9, 2), w(9, 2), interleaved=1, num_heads=2, rotary_embedding_dim=4),
)  # fmt: skip
def test_attention_values(case):
    assert_tasks_match_onnxruntime(case.proto, feeds=case.feeds)
    assert [task.kind for task in kernels_of(case.proto)].count("attention") == ("Attention" in case.op)


@cases(
    n_bits(8, k=40, zeros=u8(8, 2), bias=w(8)),
    n_bits(8),
    node("GatherBlockQuantized", u8(5, 32), IDS, scales(5, 2), bits=8, block_size=16),
    node("DynamicQuantizeMatMul", x(2, 3, 8), i8(8, 4), scales(4), None, w(4)),
    node("MatMulIntegerToFloat", Fed(u8(3, 8)), i8(8, 4), scales(1), scales(4), u8(1), None, w(4)),
    node("MatMulInteger16", Fed(i8(3, 8).astype(np.int16)), i8(8, 4).astype(np.int16)),
    node("QGemm", *q(3, 8), i8(4, 8), scales(4), np.zeros(4, np.int8), i32([900, -500, 0, 70]), transB=1, alpha=0.5),
    node("QAttention", Fed(u8(2, 3, 8)), i8(8, 24), w(24), scales(), scales(), Fed(i32([2, 3])), np.uint8(128), num_heads=2),
    node("QEmbedLayerNormalization", IDS, IDS, u8(5, 8), u8(6, 8), u8(5, 8), u8(8), u8(8), Fed(MASK), *scales(5), *u8(5), outputs="ym"),
    node("DequantizeLinear", Fed(u8(2, 3)), scales(3), u8(3), axis=1),
)  # fmt: skip
def test_values_from_quantised_operands(case):
    assert_tasks_match_onnxruntime(case.proto, feeds=case.feeds)


def test_a_cache_with_room_left():
    """What lies in the cache after the new token is unspecified."""
    case = gqa(1, 8, 5, w(9, 8), w(9, 8), do_rotary=1, rotary_interleaved=1, local_window_size=3)
    (output, keys, _), expected = run_model(*case), run_onnxruntime(*case, ["y", "k", "v"])
    np.testing.assert_allclose(output, expected["y"], atol=1e-4)
    np.testing.assert_allclose(keys[:, :, :5], expected["k"][:, :, :5], atol=1e-4)


def test_dynamically_quantised_lstm():
    """The state is not quantised here, so the values are only close."""
    zeros = np.zeros(2, np.int8)
    operands = x(3, 1, 5), i8(2, 5, 16), i8(2, 4, 16), w(2, 32), *[None] * 4, scales(2), zeros, scales(2), zeros
    case = node("DynamicQuantizeLSTM", *operands, outputs="yhc", hidden_size=4, direction="bidirectional")
    assert_tasks_match_onnxruntime(case.proto, tolerance=0.01, feeds=case.feeds)


@cases(
    node("QuantizeLinear", x(2, 5), *OUT),
    node("QLinearConv", *q(1, 5, 5, 3), i8(4, 3, 3, 3), scales(4), np.zeros(4, np.int8), *OUT, i32([9, 0, 700, 1]), channels_last=1),
    node("QGemm", *q(3, 8), i8(8, 4), scales(), np.int8(0), None, *OUT),
    node("QLinearAdd", *q(2, 5), *q(5), *OUT),
    node("QLinearMul", *q(2, 5), *q(2, 5), *OUT),
    node("QLinearAveragePool", *q(1, 4, 4, 3), *OUT, kernel_shape=[2, 2], channels_last=1),
    node("QLinearGlobalAveragePool", *q(1, 3, 4, 4), *OUT),
    node("QLinearConcat", *OUT, *q(2, 3), *q(2, 4), axis=1),
    node("QLinearLeakyRelu", *q(2, 5), *OUT, alpha=0.3),
    node("QLinearSigmoid", *q(2, 5), *OUT),
    node("QLinearSoftmax", *q(2, 3, 4), np.float32(1 / 256), np.uint8(0), axis=1, opset=11),
    node("QLinearWhere", Fed(MASK > 0), *q(2, 3), *q(2, 3), *OUT),
)  # fmt: skip
def test_quantised_values(case):
    """Rounding may differ by one step."""
    (actual,), expected = run_model(*case), run_onnxruntime(*case, ["y"])["y"]
    assert actual.dtype == expected.dtype
    np.testing.assert_allclose(actual.astype(int), expected.astype(int), atol=1, strict=True)


@cases(
    n_bits(4, k=80, zeros=u8(8, 2)),
    n_bits(4, zeros=w(8, 2)),
    n_bits(2),
    node("MatMulBnb4", x(3, 24), u8(60), scales(8), K=24, N=5, block_size=16, quant_type=1),
    node("GatherBlockQuantized", u8(5, 16), IDS, scales(5, 2), u8(5, 1), bits=4, block_size=16),
    node("GatherBlockQuantized", np.ones((5, 32), "int4"), IDS, scales(5, 2), block_size=16),
    node("QMoE", x(3, 32), x(3, 4), u8(4, 64, 16), scales(4, 64), None, u8(4, 32, 16), scales(4, 32), k=2, activation_type="swiglu", swiglu_fusion=1),
    node("Range", i32(2), i32(9)),
    gqa(1, 8, 5),
)  # fmt: skip
def test_shapes(case):
    graph, expected = graph_of(case.proto), run_onnxruntime(*case, [y.name for y in case.proto.graph.output])
    types = [(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.outputs]
    assert types == [(y.shape, y.dtype.name) for y in expected.values()]
    assert estimate(case.proto).latency_ms > 0


def ints(*values):
    return f"Constant<value_ints = {list(values)}>()"


FIRST, LAST = "Transpose<perm = [0,3,1,2]>", "Transpose<perm = [0,2,3,1]>"
CPU_LACKS = [
    (node("NhwcConv", x(1, 5, 5, 2), x(4, 3, 3, 2)), f"a = {FIRST}(x0) b = {FIRST}(x1) c = Conv(a, b) y = {LAST}(c)"),
    (node("NhwcFusedConv", x(1, 5, 5, 2), x(4, 2, 3, 3), None, x(1, 3, 3, 4), activation="Relu"), f"a = {FIRST}(x0) c = Conv(a, x1) d = {LAST}(c) e = Add(d, x3) y = Relu(e)"),
    (node("FusedMatMulActivation", x(3, 4), x(4, 5), activation="Softmax", activation_axis=0), "a = MatMul(x0, x1) y = Softmax<axis = 0>(a)"),
    (node("GemmFastGelu", x(3, 4), x(4, 5), x(5)), 'a = Gemm(x0, x1, x2) y = Gelu<approximate = "tanh">(a)'),
    (node("GemmFloat8", x(3, 4), x(5, 4), x(3, 5), transB=1, beta=0.5, activation="RELU"), "a = Gemm<transB = 1, beta = 0.5>(x0, x1, x2) y = Relu(a)"),
    (node("BiasAdd", x(2, 3, 4), x(4), x(2, 3, 4)), "y = Sum(x0, x1, x2)"),
    (node("BiasDropout", x(3, 4), x(4), x(3, 4)), "y = Sum(x0, x1, x2)"),
    (node("BiasSoftmax", x(2, 3, 4), x(2, 1, 4), axis=2, is_inner_broadcast=1), "a = Add(x0, x1) y = Softmax(a)"),
    (node("BiasSoftmax", x(2, 3, 4), x(3, 4), axis=2, is_inner_broadcast=0), "a = Add(x0, x1) y = Softmax(a)"),
    (node("BiasSplitGelu", x(2, 3, 8), x(8)), "a = Add(x0, x1) l, r = Split<axis = 2, num_outputs = 2>(a) g = Gelu(r) y = Mul(l, g)"),
    (node("SwiGLU", x(3, 8)), "l, r = Split<axis = 1, num_outputs = 2>(x0) s = Sigmoid(l) g = Mul(l, s) y = Mul(g, r)"),
    (node("TorchEmbedding", x(5, 4), Fed(np.array([4, 0]))), "y = Gather(x0, x1)"),
    (node("GroupNorm", x(2, 4, 3, 3), x(4), x(4), groups=2, activation=0, channels_last=0), "y = GroupNormalization<num_groups = 2>(x0, x1, x2)"),
    (node("SkipGroupNorm", x(1, 3, 3, 4), x(4), x(4), x(1, 4), x(4), groups=2, activation=1), f"a = Sum(x0, x3, x4) b = {FIRST}(a) c = GroupNormalization<num_groups = 2>(b, x1, x2) d = {LAST}(c) s = Sigmoid(d) y = Mul(d, s)"),
    (node("QLinearReduceMean", Fed(u8(2, 5)), Fed(scales()), Fed(u8()), Fed(scales()), axes=[1], keepdims=0), f"a = DequantizeLinear(x0, x1, x2) i = {ints(1)} m = ReduceMean<keepdims = 0>(a, i) y = QuantizeLinear(m, x3)"),
    (node("MultiHeadAttention", x(1, 3, 2, 3, 4), num_heads=2), f"t = Transpose<perm = [0,1,3,2,4]>(x0) i = {ints(1, 3, 24)} r = Reshape(t, i) q, k, v = Split<axis = 2, num_outputs = 3>(r) y = com.microsoft.MultiHeadAttention<num_heads = 2>(q, k, v)"),
    (node("MultiHeadAttention", x(1, 2, 8), x(1, 3, 2, 2, 4), num_heads=2), f"t = Transpose<perm = [0,1,3,2,4]>(x1) i = {ints(1, 3, 16)} r = Reshape(t, i) k, v = Split<axis = 2, num_outputs = 2>(r) y = com.microsoft.MultiHeadAttention<num_heads = 2>(x0, k, v)"),
]  # fmt: skip


@pytest.mark.parametrize(("case", "body"), CPU_LACKS, ids=[case.op for case, _ in CPU_LACKS])
def test_values_where_the_cpu_provider_has_no_kernel(case, body):
    reference = model(f"g () => () {{ {body} }}", opset=21)
    reference.graph.input.extend(case.proto.graph.input)
    expected = run_onnxruntime(reference, case.feeds, ["y"])["y"]
    np.testing.assert_allclose(run_model(*case)[0], expected, atol=1e-4, strict=True)


def test_relative_position_buckets():
    table = np.arange(8, dtype=np.float32).reshape(8, 1)
    case = node("RelativePositionBias", table, np.array([9]), np.array([9]), is_bidirectional=1, max_distance=12)
    (bias,) = run_model(*case)
    assert bias[0, 0, :, 0].tolist() == [0, 1, 2, 2, 2, 3, 3, 3, 3]
    assert bias[0, 0, 0].tolist() == [0, 5, 6, 6, 6, 7, 7, 7, 7]


def attention_of(proto):
    (task,) = (task for task in kernels_of(proto) if task.kind == "attention")
    return describe.shape_of(task)


@pytest.mark.parametrize(
    ("case", "queries", "keys", "causal"),
    [
        (gqa(6, 0), 6, 6, True),
        (gqa(2, 7, packed=True), 2, 9, True),
        (gqa(2, 32, 9), 2, 9, True),
        (gqa(1, 31, local_window_size=8), 1, 8, True),
        (gqa(1, 8, 40, sliding_window_cache=1, local_window_size=8), 1, 8, True),
        (gqa(6, 0, causal=0), 6, 6, False),
    ],
)
def test_grouped_queries_read_only_the_keys_that_they_see(case, queries, keys, causal):
    shape = attention_of(case.proto)
    assert (shape.q_len, shape.kv_len, shape.causal, shape.heads // shape.kv_heads) == (queries, keys, causal, 2)


@pytest.mark.parametrize(("present", "keys"), [(8, 8), (9, 9)])
def test_the_stated_cache_tells_whether_it_grows_when_the_length_is_data(present, keys):
    cache = "float[1,2,8,16] pk, float[1,2,8,16] pv, int32[1] n, int32 total"
    proto = model(f"""g (float[1,1,128] x, {cache}) => (float[1,1,64] y, float[1,2,{present},16] k, float[1,2,{present},16] v) {{
        y, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(x, "", "", pk, pv, n, total) }}""")
    assert attention_of(proto).kv_len == keys
    assert [task.kind for task in kernels_of(proto)] == ["attention"]


def test_a_quantised_cache_keeps_its_dtype():
    cache = Fed(i8(1, 2, 8, 16)), Fed(i8(1, 2, 8, 16)), Fed(i32([8])), i32(9), *[None] * 5, scales(1), scales(1)
    case = node("GroupQueryAttention", x(1, 1, 128), None, None, *cache, outputs="ykv", num_heads=4, kv_num_heads=2)
    graph = graph_of(case.proto)
    assert [graph.tensors[name].dtype for name in graph.outputs] == ["float32", "int8", "int8"]
    assert attention_of(case.proto).kv_len == 9


@pytest.mark.parametrize(
    ("case", "macs", "kernels"),
    [
        (node("Attention", *PROJECTED, Fed(MASK), num_heads=2, unidirectional=1), 6 * 8 * 24 + 2 * 6 * 3 * 8, "matmul:tf32 attention:tf32"),
        (node("Attention", *PROJECTED, Fed(np.ones((2, 1, 9, 9), np.int32)), num_heads=2), 6 * 8 * 24 + 2 * 6 * 3 * 8, "matmul:tf32 attention:tf32"),
        (node("Attention", *PROJECTED, num_heads=2, do_rotary=1), 6 * 8 * 24 + 2 * 6 * 3 * 8, "matmul:tf32 pointwise:fp32 pointwise:fp32 attention:tf32"),
        (node("DecoderMaskedMultiHeadAttention", x(1, 1, 24), *[None] * 4, x(1, 2, 9, 4), x(1, 2, 9, 4), Fed(i32([3])), outputs="ykv", num_heads=2), 2 * 9 * 8, "attention:tf32"),
        (node("FusedConv", x(1, 3, 6, 6), w(4, 3, 3, 3), w(4), x(1, 4, 4, 4), activation="Relu"), 16 * 108, "conv:tf32"),
        (node("NhwcConv", x(1, 6, 6, 3), w(4, 3, 3, 3)), 16 * 108, "conv:tf32"),
        (node("SkipLayerNormalization", x(2, 3, 8), x(2, 3, 8), w(8), w(8), w(8)), 0, "rows:fp32"),
        (node("GroupNorm", x(1, 4, 4, 8), w(8), w(8), groups=2, activation=1), 0, "rows:fp32"),
        (n_bits(4, bias=w(8)), 3 * 64 * 8, "matmul:tf32"),
        (node("QGemm", *q(3, 8), i8(8, 4), scales(), np.int8(0), i32([1, 2, 3, 4]), *OUT), 96, "matmul:int8"),
        (node("QLinearConv", *q(1, 3, 5, 5), i8(4, 3, 3, 3), scales(), np.int8(0), *OUT), 9 * 108, "conv:int8"),
        (node("DynamicQuantizeMatMul", x(3, 8), i8(8, 4), scales()), 96, "rows:fp32 pointwise:fp32 matmul:int8"),
        (node("GemmFloat8", Fed(np.ones((3, 8), "float8_e4m3fn")), np.ones((4, 8), "float8_e4m3fn"), transB=1, dtype=10), 96, "matmul:fp16"),
    ],
    ids=lambda value: value.op if isinstance(value, Case) else "",
)  # fmt: skip
def test_kernels(case, macs, kernels):
    result = estimate(case.proto)
    assert (result.macs, [f"{kernel.kind}:{kernel.dtype}" for kernel in result.kernels]) == (macs, kernels.split())


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("weight", [np.asarray, Fed])
def test_weights_stay_packed_whether_stored_or_fed(bits, weight):
    (task,) = kernels_of(n_bits(bits, weight=weight).proto)
    (tensor,) = (task.tensors[name] for name in task.inputs if task.tensors[name].constant)
    assert tensor.packed_bits == pytest.approx(bits + 32 / 32, abs=0.02)


@pytest.mark.parametrize(("tokens", "reached"), [(1, 2), (4, 5.5), (16, 7.9)])
@pytest.mark.parametrize("bits", [4, 32])
def test_only_the_experts_that_are_reached_are_read_but_all_take_memory(tokens, reached, bits):
    layer = [w(8, 256, 256), None] if bits == 32 else [u8(8, 256, 128), scales(8, 256), None]
    proto = node("MoE" if bits == 32 else "QMoE", x(tokens, 256), x(tokens, 8), *layer, *layer, k=2).proto
    result, expert = estimate(proto), 2 * 256 * 256 * bits / 8
    read = sum(describe.workload(task, "fp32").bytes for task in kernels_of(proto) if task.kind == "experts")
    assert result.macs == tokens * 2 * 2 * 256 * 256
    assert read == pytest.approx(reached * expert, rel=0.2)
    assert result.peak_memory_bytes == pytest.approx(8 * expert, rel=0.2)


@cases(
    node("MatMulNBits", x(3, 64), u8(8, 2, 16), scales(16), K=64, N=8, bits=8, block_size=32),
    node("MatMulNBits", x(3, 64), u8(8, 2, 16), scales(8), K=64, N=8, bits=4, block_size=32),
    node("Attention", x(2, 3, 8), w(8, 25), w(25), num_heads=2),
    node("Attention", *PROJECTED, Fed(i32([1, 2, 3])), num_heads=2),
    node("Attention", *PROJECTED, num_heads=3),
    gqa(1, 4, 9),
    gqa(1, 4, None, w(3, 8), w(3, 8), do_rotary=1),
    node("EmbedLayerNormalization", IDS, None, w(5, 8), w(1, 8), None, w(8), w(8)),
    node("GroupNorm", x(1, 4, 4, 8), w(4), w(4), groups=2, activation=0),
    node("MoE", x(3, 8), x(3, 4), w(4, 6, 8), None, w(4, 8, 6), k=5),
    node("Crop", x(1, 2, 6, 7), domain="", version=9, border=[1, 2, 0, 0], scale=[5, 5]),
    node("BiasGelu"),
    node("ReorderOutput", x(1, 8, 2, 2), domain=NCHWC, channels=9),
)  # fmt: skip
def test_operands_that_do_not_suit_are_refused(case):
    with pytest.raises(cdmpp.Error, match="cannot take inputs"):
        estimate(case.proto)


def test_blocked_channels():
    proto = model(f"""g (float[1,4,4,12] x) => (y) {{
        r = {NCHWC}.ReorderInput<channels_last = 1>(x)
        a = {NCHWC}.Conv<activation = "Relu">(r, dense)
        b = {NCHWC}.Conv<group = 16>(r, depthwise, "", a)
        u = {NCHWC}.Upsample<scales = [1,1,2,2]>(b)
        y = {NCHWC}.ReorderOutput<channels = 12, channels_last = 1>(u) }}""", dense=(16, 16, 1, 1), depthwise=(16, 1, 1, 1))  # fmt: skip
    graph = graph_of(proto)
    assert graph.tensors[graph.outputs[0]].shape == (1, 8, 8, 12)
    assert estimate(proto).macs == 16 * (16 * 12 + 16)


def optimise(level):
    def write(source, target, feeds):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.optimized_model_filepath, options.log_severity_level = str(target), 3
        onnxruntime.InferenceSession(source, options)

    return write


def quantise_dynamically(source, target, feeds):
    quantization.quantize_dynamic(source, target)


def quantise_statically(form):
    class Reader(quantization.CalibrationDataReader):
        def __init__(self, feeds):
            self.batches = iter([feeds])

        def get_next(self):
            return next(self.batches, None)

    options = {"quant_format": form, "activation_type": quantization.QuantType.QUInt8}
    return lambda source, target, feeds: quantization.quantize_static(source, target, Reader(feeds), **options)


def quantise_weights(source, target, feeds):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantiser = module.MatMulNBitsQuantizer(onnx.load(source), block_size=16, op_types_to_quantize=("MatMul", "Gather"))
    quantiser.process()
    onnx.save(quantiser.model.model, target)


SMALL = transformers.Size(layers=2, width=32, heads=4)
NETWORKS = {
    "resnet": (lambda: cnns.resnet((1, 1), bottleneck=True, width=16, size=32), {}),
    "bert": (lambda: transformers.bert(SMALL), {"seq": 8}),
    "gpt2": (lambda: transformers.gpt2(SMALL), {"seq": 8}),
}
EXTENDED = optimise("ORT_ENABLE_EXTENDED")
TOOLS = {
    "extended": [EXTENDED],
    "all": [optimise("ORT_ENABLE_ALL")],
    "dynamic": [quantise_dynamically, EXTENDED],
    "qdq": [quantise_statically(quantization.QuantFormat.QDQ), optimise("ORT_ENABLE_ALL")],
    "qoperator": [quantise_statically(quantization.QuantFormat.QOperator)],
    "weights": [quantise_weights, EXTENDED],
}


@pytest.mark.parametrize("tools", TOOLS)
@pytest.mark.parametrize("network", NETWORKS)
def test_onnxruntimes_tools_keep_the_macs(network, tools, tmp_path):
    build, dims = NETWORKS[network]
    proto, source = with_random_weights(build()), tmp_path / "model.onnx"
    onnx.save(proto, source)
    graph, macs = graph_of(proto, dims=dims), estimate(proto, dims=dims).macs
    feeds = {name: np.ones(graph.tensors[name].shape, graph.tensors[name].dtype) for name in graph.inputs}
    for step, tool in enumerate(TOOLS[tools]):
        tool(source, source := tmp_path / f"{step}.onnx", feeds)
        assert estimate(source, dims=dims).macs == macs
