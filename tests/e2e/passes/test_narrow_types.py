"""fp4 and fp8 as the types of products, weights and caches."""

import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import cdmpp

CONFIG = {
    "model_type": "llama",
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 4000,
    "torch_dtype": "bfloat16",
}
MATRICES = 2 * (2 * 1024 * 1024 + 2 * 1024 * 256 + 3 * 1024 * 2048)
TABLES = 2 * 4000 * 1024
ENTRIES = 2 * 2 * 256  # in the cache, for each token
SHORT = {"prompt_tokens": 2, "output_tokens": 2}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return tmp_path / "config.json"

    return write


def graph(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 11, opset_import: ["" : 24, "com.microsoft": 1, "trt": 1]> g {text}')
    for name, (shape, dtype) in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(shape, dtype), name))
    return model


@pytest.mark.parametrize("flag", ["dtype", "weight_dtype"])
@pytest.mark.parametrize(("name", "bits"), [("fp8", 8), ("int8", 8), ("fp4", 4.5), ("nvfp4", 4.5), ("mxfp4", 4.25)])
def test_only_the_layers_weights_shrink(config, flag, name, bits):
    result = cdmpp.estimate(config(), device="b200", **SHORT, **{flag: name})
    assert result.peak_memory_bytes == pytest.approx(MATRICES * bits / 8 + TABLES * 2, rel=0.005)
    assert result.kv_cache_bytes == 4 * ENTRIES * 2


@pytest.mark.parametrize(("name", "runs_in"), [("fp8", "fp8"), ("mxfp4", "fp4")])
def test_the_output_layer_and_attention_stay_in_16_bits(config, name, runs_in):
    result = cdmpp.estimate(config(), device="b200", dtype=name, **SHORT)
    narrow = [x for x in result.kernels if x.dtype == runs_in]
    assert result.dtype == runs_in
    assert narrow == [x for x in result.kernels if x.kind == "matmul" and "lm_head" not in x.nodes]


def test_an_nvfp4_checkpoint_is_weight_only_without_fp4(config):
    path = config(quantization_config={"quant_algo": "NVFP4", "kv_cache_quant_algo": "NVFP4"})
    native, widened = (cdmpp.estimate(path, device=device, **SHORT) for device in ("b200", "h100"))
    assert (native.dtype, widened.dtype, widened.weight_dtype) == ("fp4", "bf16", "nvfp4")
    assert widened.peak_memory_bytes == pytest.approx(native.peak_memory_bytes, rel=0.005)
    assert any("only its weights" in note for note in widened.assumptions)
    assert native.kv_cache_bytes == 4 * ENTRIES * 4.5 / 8


def test_weights_cannot_be_wider_than_their_products(config):
    with pytest.raises(cdmpp.Error, match="wider weights"):
        cdmpp.estimate(config(), device="b200", dtype="fp4", weight_dtype="fp8")


def test_fp4_counts_the_weights_of_any_model():
    model = graph("(float[1,1024] x) => (float[1,1024] y) { y = MatMul(x, w) }", w=((1024, 1024), "float32"))
    result = cdmpp.estimate(model, device="b200", dtype="fp4")
    assert (result.dtype, result.peak_memory_bytes) == ("fp4", pytest.approx(2**20 * 4.5 / 8, rel=0.01))


@pytest.mark.parametrize("checkpoint", [None, {"kv_cache_quant_algo": "FP8"}])
@pytest.mark.parametrize("window", [{}, {"model_type": "mistral", "sliding_window": 2048}])
def test_the_caches_type_sets_its_size_and_attentions_time(config, checkpoint, window):
    path = config(quantization_config=checkpoint, **window)
    sizes = {"device": "l4", "batch": 16, "prompt_tokens": 8, "output_tokens": 4088}
    wide, fp8, fp4 = (cdmpp.estimate(path, kv_dtype=name, **sizes) for name in ("bf16", "fp8", "fp4"))
    entries = 16 * window.get("sliding_window", 4096) * ENTRIES
    assert [x.kv_cache_bytes for x in (wide, fp8, fp4)] == [entries * 2, entries, entries * 4.5 / 8]
    assert wide.peak_memory_bytes - fp8.peak_memory_bytes == pytest.approx(entries, rel=0.02)
    assert wide.tpot_ms > fp8.tpot_ms > fp4.tpot_ms and fp8.kv_dtype == "fp8"


def test_a_prompt_fills_the_cache_in_its_type(config):
    path = config(num_hidden_layers=12, num_key_value_heads=8)
    sizes = {"device": "l4", "prompt_tokens": 4096, "output_tokens": 1}
    wide, narrow = (cdmpp.estimate(path, kv_dtype=name, **sizes) for name in (None, "fp8"))
    assert wide.peak_memory_bytes - narrow.peak_memory_bytes == pytest.approx(narrow.kv_cache_bytes, rel=0.1)


def exported_decoder():
    text = """(float[1,seq,64] x, float[1,past,64] past_key, float[1,past,64] past_value)
        => (float[1,seq,64] logits, float[1,?,64] present_key, float[1,?,64] present_value) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        present_key = Concat<axis = 1>(past_key, k)  present_value = Concat<axis = 1>(past_value, v)
        kt = Transpose<perm = [0,2,1]>(present_key)  s = MatMul(q, kt)  p = Softmax(s)  a = MatMul(p, present_value)
        logits = MatMul(a, head) }"""
    return graph(text, **dict.fromkeys(["wq", "wk", "wv", "head"], ((64, 64), "float32")))


@pytest.mark.parametrize(("name", "width"), [("fp16", 2), ("fp8", 1)])
def test_an_exports_cache_takes_the_type_too(name, width):
    sizes = {"device": "l4", "prompt_tokens": 2, "output_tokens": 9998}
    own, asked = (cdmpp.estimate(exported_decoder(), kv_dtype=x, **sizes) for x in (None, name))
    assert asked.kv_cache_bytes == 10000 * 128 * width
    assert asked.peak_memory_bytes == pytest.approx(own.peak_memory_bytes * width / 4, rel=0.03)


def test_an_exports_output_layer_is_found():
    result = cdmpp.estimate(exported_decoder(), device="l4", dtype="fp8", **SHORT)
    assert [x.dtype for x in result.kernels if x.kind == "matmul"] == ["fp8", "fp16"] * 2


def test_a_cache_type_needs_a_cache():
    model = graph("(float[1,8] x) => (float[1,8] y) { y = Relu(x) }")
    with pytest.raises(cdmpp.Error, match="--kv-dtype cannot apply"):
        cdmpp.estimate(model, device="l4", kv_dtype="fp8")


@pytest.mark.parametrize("tokens", [1, 8])
def test_experts_are_quantised_however_many_are_reached(tokens):
    text = f"""(float16[{tokens},256] x, float16[{tokens},8] r) => (float16[{tokens},256] y) {{
        y = com.microsoft.MoE<k = 2>(x, r, up, "", down) }}"""
    model = graph(text, **dict.fromkeys(["up", "down"], ((8, 256, 256), "float16")))
    result = cdmpp.estimate(model, device="h100", weight_dtype="mxfp4")
    assert result.peak_memory_bytes == pytest.approx(2**20 * 4.25 / 8, rel=0.06)


@pytest.mark.parametrize(("kind", "scale", "block"), [("fp4", "float8_e8m0fnu", 32), ("nvfp4", "float8_e4m3fn", 16)])
def test_onnx_experts_in_fp4(kind, scale, block):
    text = f"""(float16[1,256] x, float16[1,8] r) => (float16[1,256] y) {{
        y = com.microsoft.QMoE<k = 2, quant_type = "{kind}">(x, r, up, s, "", down, s) }}"""
    weights = dict.fromkeys(["up", "down"], ((8, 256, 128), "uint8"))
    result = cdmpp.estimate(graph(text, **weights, s=((8, 256, 256 // block), scale)), device="h100")
    assert result.peak_memory_bytes == pytest.approx(2**20 * (4 + 8 / block) / 8, rel=0.02)


def test_onnx_weights_in_mxfp4():
    text = """(float16[1,1024] x) => (float16[1,1024] y) {
        w = DequantizeLinear<axis = 0, block_size = 32, output_dtype = 10>(q, s)  y = MatMul(x, w) }"""
    model = graph(text, q=((1024, 1024), "float4_e2m1fn"), s=((32, 1024), "float8_e8m0fnu"))
    result = cdmpp.estimate(model, device="h100")
    assert (result.dtype, result.peak_memory_bytes) == ("fp16", pytest.approx(2**20 * 4.25 / 8, rel=0.01))


@pytest.mark.parametrize(("device", "dtype"), [("b200", "fp4"), ("h100", "fp16")])
def test_model_optimizers_nvfp4_export(device, dtype):
    text = """(float16[1,1024] x) => (float16[1,1024] y) {
        q, s = trt.TRT_FP4DynamicQuantize<axis = -1, block_size = 16>(x, one)
        scales = DequantizeLinear(s, one)  a = DequantizeLinear<axis = -1, block_size = 16>(q, scales)
        b = trt.TRT_FP4QDQ<block_size = 16>(w)  y = Gemm<transB = 1>(a, b) }"""
    result = cdmpp.estimate(graph(text, w=((1024, 1024), "float16"), one=((), "float16")), device=device)
    assert (result.dtype, result.peak_memory_bytes) == (dtype, pytest.approx(2**20 * 4.5 / 8, rel=0.02))
