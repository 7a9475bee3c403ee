"""Quantised checkpoints: what their configs say of each weight and of the cache, and what that costs."""

import json

import pytest

import cdmpp
from cdmpp.zoo.language_models.decoder import from_config
from cdmpp.zoo.language_models.module_names import module_at
from cdmpp.zoo.language_models.quantisation import read_quantisation
from cdmpp.zoo.language_models.section import ConfigSection
from helpers import SHARED, needs_shared, shared_rows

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
MATRICES = 2 * (2 * 1024 * 1024 + 2 * 1024 * 256 + 3 * 1024 * 2048)  # the weights of both layers
PROJECTIONS = [f"self_attn.{part}_proj" for part in "qkvo"] + ["mlp.gate_up_proj", "mlp.down_proj"]
IN_LAYERS = {f"layers.{i}.{name}" for i in (0, 1) for name in PROJECTIONS}
FP8, INT8 = ({"num_bits": 8, "type": kind} for kind in ("float", "int"))
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def compressed(weights, inputs=None, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"]} | more


def packed(quantisation, **changes):
    network = from_config(CONFIG | changes | {"quantization_config": quantisation}, "config")
    forms = {name.removesuffix(".weight"): form for name, form in network.packed.items()}
    for first, layers in network.repeats.items():
        forms |= {name.replace(first, layer): form for name, form in forms.items() for layer in layers}
    return forms


@pytest.fixture
def checkpoint(tmp_path):
    def write(quantisation=None, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes | {"quantization_config": quantisation}))
        return tmp_path / "config.json"

    return write


@pytest.mark.parametrize(
    ("quantisation", "dtype", "bits", "activations"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "int4", 4 + 20 / 64, None),
        ({"quant_method": "awq", "zero_point": False}, "int4", 4 + 16 / 128, None),
        ({"w_bit": 4, "q_group_size": 32}, "int4", 4 + 20 / 32, None),
        ({"quant_method": "gptq", "bits": 8, "group_size": 32}, "int8", 8 + 24 / 32, None),
        ({"quant_method": "gptq", "bits": 4, "group_size": -1}, "int4", 4 + 20 / 1024, None),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "int"}, "int4", 4 + 20 / 128, None),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "int4", 4.5, None),
        ({"load_in_4bit": True, "bnb_4bit_use_double_quant": True}, "int4", 4 + 8 / 64 + 32 / 64 / 256, None),
        ({"load_in_8bit": True, "load_in_4bit": False, "bnb_4bit_quant_type": "fp4"}, "int8", 8 + 32 / 1024, None),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8", 8 + 32 / 2**20, "fp8"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8", 8 + 32 / 128**2, "fp8"),
        ({"quant_method": "mxfp4"}, "mxfp4", 4.25, None),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4", 4.5, "fp4"),
        ({"quant_algo": "W4A8_MXFP4_FP8"}, "mxfp4", 4.25, "fp8"),
        (compressed(NVFP4, NVFP4, format="nvfp4-pack-quantized"), "nvfp4", 4.5, "fp4"),
        (compressed(NVFP4 | {"group_size": 32}, format="mxfp4-pack-quantized"), "mxfp4", 4.25, None),
        ({"quant_method": "fbgemm_fp8"}, "fp8", 8 + 32 / 1024, "fp8"),
        (compressed(INT4), "int4", 4 + 16 / 64, None),
        (compressed(INT4 | {"symmetric": False}, FP8), "int4", 4 + 20 / 64, "fp8"),
        (compressed(INT8 | {"strategy": "channel"}, INT8), "int8", 8 + 16 / 1024, "int8"),
        (compressed(FP8 | {"strategy": "block", "block_structure": [64, 32]}), "fp8", 8 + 16 / 2048, None),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, "fp8", 8 + 32 / 2**20, "fp8"),
        (
            {"quant_method": "modelopt", "quantization": {"quant_algo": "W4A16_AWQ", "group_size": 64}},
            "int4",
            4.25,
            None,
        ),
        ({"quant_algo": "W8A8_SQ_PER_CHANNEL"}, "int8", 8 + 32 / 1024, "int8"),
    ],
)
def test_a_method_packs_the_layers_with_their_scales_and_spares_the_output_layer(
    quantisation, dtype, bits, activations
):
    forms = packed(quantisation)
    assert forms.keys() == IN_LAYERS
    assert forms["layers.1.self_attn.q_proj"] == (dtype, pytest.approx(bits), activations)


@pytest.mark.parametrize(
    ("quantisation", "spared"),
    [
        ({"quant_method": "awq", "modules_to_not_convert": ["self_attn", "visual"]}, "self_attn"),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1"]}, "layers.1."),
        ({"quant_method": "fp8", "modules_to_not_convert": [r"model\.layers\.\d+\.mlp"]}, "mlp"),
        ({"load_in_8bit": True, "llm_int8_skip_modules": ["down_proj"]}, "down_proj"),
        ({"quant_algo": "FP8", "exclude_modules": ["lm_head", "model.layers.0*"]}, "layers.0."),
        (compressed(INT4, ignore=["re:.*lm_head", "re:.*o_proj$", "vision.layers.0.self_attn.q_proj"]), "o_proj"),
        ({"bits": 4, "dynamic": {r"-:.*\.0\..*": {}}}, "layers.0."),
        (
            {"bits": 4, "modules_in_block_to_quantize": [["mlp.gate_proj", "mlp.up_proj"], ["mlp.down_proj"]]},
            "self_attn",
        ),
        ({"bits": 4, "extra_config": {"model.layers.0.mlp.down_proj": {"bits": 16}}}, "0.mlp.down_proj"),
    ],
)
def test_listed_modules_keep_their_floats(quantisation, spared):
    assert packed(quantisation).keys() == {name for name in IN_LAYERS if spared not in name}


def test_names_in_multimodal_checkpoints_and_of_merged_modules():
    ignore = ["language_model.lm_head", "re:model.language_model.layers.0.*", "re:vision_tower.*"]
    assert packed(compressed(INT4, ignore=ignore), text_config=CONFIG).keys() == {x for x in IN_LAYERS if ".1." in x}
    merged = packed({"quant_method": "awq", "modules_to_not_convert": ["qkv_proj", "gate_up_proj"]}, model_type="phi3")
    assert {name.rpartition(".")[2] for name in merged} == {"o_proj", "down_proj"}
    halved = packed({"quant_method": "awq", "modules_to_not_convert": ["gate_proj"]})
    assert {name for name in halved if "0.mlp" in name} == {"layers.0.mlp.up_proj", "layers.0.mlp.down_proj"}


def test_the_output_layer_is_packed_where_the_checkpoint_says_so():
    for quantisation in {"bits": 4, "lm_head": True}, compressed(INT4, ignore=[]):
        assert packed(quantisation).keys() == IN_LAYERS | {"lm_head"}
        assert packed(quantisation, tie_word_embeddings=True).keys() == IN_LAYERS


def test_layers_may_differ_in_their_scheme():
    groups = compressed(INT4)
    groups["config_groups"]["group_1"] = {"targets": ["re:.*down_proj"], "weights": INT8}
    layers = {
        "model.layers.0.mlp.down_proj": {"quant_algo": "W8A16"},
        "model.layers.0.self_attn.o_proj": {"quant_algo": "W4A16"},
    }
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    for quantisation in groups, mixed, {"bits": 4, "dynamic": {"+:.*down_proj": {"bits": 8}}}:
        forms = packed(quantisation)
        assert (forms["layers.0.mlp.down_proj"].dtype, forms["layers.0.self_attn.o_proj"].dtype) == ("int8", "int4")


def test_memory_falls_by_what_the_layers_save(checkpoint):
    def peak(quantisation, **options):
        return cdmpp.estimate(checkpoint(quantisation), "a100", prompt_tokens=8, **options).peak_memory_bytes

    plain, awq = peak(None), {"quant_method": "awq"}
    assert plain - peak(awq) == plain - peak(awq, weight_dtype="int4") == MATRICES * (16 - 4 - 20 / 128) / 8
    assert plain - peak(awq, weight_dtype="fp8") == MATRICES
    assert plain - peak(None, weight_dtype="fp8") == MATRICES


@pytest.mark.parametrize(("dtype", "weights"), [("int4", INT4 | {"group_size": 128}), ("int8", INT8), ("fp8", FP8)])
def test_weight_dtype_spares_the_output_layer_as_a_checkpoint_does(checkpoint, dtype, weights):
    asked = cdmpp.estimate(checkpoint(), "a100", weight_dtype=dtype)
    real = cdmpp.estimate(checkpoint(compressed(weights)), "a100")
    assert asked.peak_memory_bytes == pytest.approx(real.peak_memory_bytes, rel=0.002)
    assert asked.tpot_ms == pytest.approx(real.tpot_ms, rel=0.002)


def test_mlx_packs_the_table_too_and_exllama_the_output_layer():
    mlx = {"group_size": 64, "bits": 4, "model.layers.0.mlp.down_proj": {"bits": 8}, "lm_head": False}
    forms = packed(mlx, quantization=mlx)
    assert forms.keys() == IN_LAYERS | {"embed_tokens"}
    assert (forms["embed_tokens"].bits, forms["layers.0.mlp.down_proj"].bits) == (4.5, 8.5)
    forms = packed({"quant_method": "exl2", "bits": 4.0, "head_bits": 6})
    assert {name: form.bits for name, form in forms.items()} == dict.fromkeys(IN_LAYERS, 4) | {"lm_head": 8}


def test_an_early_compression_config_nests_its_quantisation():
    assert packed(None, compression_config={"quantization_config": compressed(INT4)}) == packed(compressed(INT4))


@pytest.mark.parametrize(
    ("quantisation", "device", "products"),
    [
        (compressed(FP8, FP8), "h100", "fp8"),
        (compressed(FP8, FP8), "a100", "bf16"),
        (compressed(FP8), "h100", "bf16"),
        (compressed(INT8, INT8), "a100", "int8"),
        (compressed(INT4, FP8), "h100", "fp8"),
    ],
)
def test_products_run_in_8_bits_where_the_checkpoint_and_the_device_allow(checkpoint, quantisation, device, products):
    result = cdmpp.estimate(checkpoint(quantisation), device, strict=True)
    *layers, head = (k for k in result.kernels if k.kind == "matmul" and k.phase == "decode")
    assert ({kernel.dtype for kernel in layers}, head.dtype, result.dtype) == ({products}, "bf16", products)
    bytes_each = 4.25 / 8 if result.weight_dtype == "int4" else 1
    assert sum(kernel.bytes for kernel in layers) == pytest.approx(MATRICES * bytes_each, rel=0.01)


def test_without_fp8_a_checkpoint_runs_as_its_weight_only_twin(checkpoint):
    both, weights = (cdmpp.estimate(checkpoint(compressed(FP8, inputs)), "a100") for inputs in (FP8, None))
    assert both.kernels == weights.kernels
    assert ["no faster fp8" in " ".join(result.assumptions) for result in (both, weights)] == [True, False]
    assert [row.dtype for row in cdmpp.rank(checkpoint(compressed(FP8, FP8)), ["a100", "h100"]).rows] == ["fp8", "bf16"]


@pytest.mark.parametrize(
    "quantisation",
    [
        compressed(FP8, FP8, kv_cache_scheme=FP8),
        {"quant_method": "compressed-tensors", "kv_cache_scheme": INT8},
        {"quant_method": "fp8", "kv_cache_scheme": "static"},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
)
@pytest.mark.parametrize("window", [None, 1000])
def test_an_8_bit_cache_has_half_the_size_and_traffic(checkpoint, quantisation, window):
    def run(quantisation):
        path = checkpoint(quantisation, sliding_window=window)
        result = cdmpp.estimate(path, "a100", batch=64, prompt_tokens=2, output_tokens=8000, strict=True)
        return result, sum(k.bytes for k in result.kernels if k.kind == "attention" and k.phase == "decode")

    (plain, plain_traffic), (narrow, narrow_traffic) = run(None), run(quantisation)
    assert narrow.kv_cache_bytes == plain.kv_cache_bytes / 2
    assert narrow_traffic == pytest.approx(plain_traffic / 2, rel=0.01) and narrow.tpot_ms < plain.tpot_ms
    saved = narrow.kv_cache_bytes + (MATRICES if narrow.weight_dtype else 0)
    assert plain.peak_memory_bytes - narrow.peak_memory_bytes == pytest.approx(saved, rel=0.01)


def test_files_beside_a_config_describe_its_checkpoint(checkpoint, tmp_path, cli_json, refusal):
    plain = cdmpp.estimate(checkpoint(), "h100")
    beside = tmp_path / "hf_quant_config.json"
    beside.write_text(json.dumps({"producer": {}, "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}))
    for model in checkpoint(), tmp_path:
        result = cli_json("estimate", model, "--device", "h100")
        assert (result["weight_dtype"], result["kv_cache_bytes"]) == ("fp8", plain.kv_cache_bytes / 2)
    both = cdmpp.estimate(checkpoint({"quant_method": "modelopt", "quant_algo": "W8A16"}), "h100")
    assert (both.weight_dtype, both.kv_cache_bytes) == ("int8", plain.kv_cache_bytes / 2)
    assert cdmpp.estimate(checkpoint().rename(tmp_path / "other.json"), "h100").weight_dtype is None
    beside.write_text("[]")
    assert "hf_quant_config.json should describe" in refusal("estimate", checkpoint(), "--device", "h100")
    beside.unlink()
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128}')
    assert cdmpp.estimate(checkpoint(), "h100").weight_dtype == "int4"


@pytest.mark.parametrize(
    ("quantisation", "message"),
    [
        ({"quant_method": "hqq"}, "the method hqq, which cdmpp cannot price"),
        ({"quant_method": "aqlm", "bits": 4}, "the method aqlm"),
        ({"level": 3}, "a method that it does not name"),
        ({"quant_method": "gptq", "bits": 3}, "gptq at 3 bits"),
        ({"quant_method": "auto-round", "bits": 4, "data_type": "mx_fp"}, "weights in mx_fp"),
        ({"quant_method": "modelopt", "quant_algo": "MXFP6"}, "MXFP6"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "INT4"}, "a KV cache in int4"),
        (compressed(FP8 | {"num_bits": 6}), "weights in fp6"),
        (compressed(INT4, INT4), "activations in int4"),
        (compressed(FP8, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(FP8, ignore=["re:("]), "is no regular expression"),
        (compressed(FP8, ignore=[3]), "ignore must be a list of names"),
        ({"quant_method": "awq", "group_size": "big"}, "group_size must be a whole number"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "weight_block_size must be two sizes"),
        ("fp8", "quantization_config must be an object"),
    ],
)
def test_what_cannot_be_priced_is_refused_by_name(checkpoint, refusal, quantisation, message):
    assert message in refusal("estimate", checkpoint(quantisation), "--device", "h100")


@needs_shared
@pytest.mark.parametrize(
    "name",
    [
        "fp8_checkpoint",
        "compressed_tensors_4_bit",
        "fp8_kv_cache",
        "awq_output_layer",
        "window_from_a_layer_on",
        "window_minus_one",
        "nested_llm_config",
        "tied_int8_table",
    ],
)
def test_reported_configs(cli_json, name):
    (case,) = (row for row in shared_rows("models/reported/cases.csv") if row["name"] == name)
    result = cli_json("estimate", SHARED / "models/reported" / case["file"], "--device", "a100", *case["args"].split())
    assert result[case["field"]] == pytest.approx(float(case["expected"]), rel=float(case["tolerance"]))


KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]


@pytest.mark.parametrize(
    "quantisation",
    [
        {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router"]},
        {"quant_method": "mxfp4"},
        compressed(INT4, ignore=KIMI_IGNORES),
        compressed(INT4) | {"config_groups": {"g": {"targets": [r"re:.*block_sparse_moe.*w\d"], "weights": INT4}}},
    ],
)
def test_a_checkpoint_may_quantise_only_its_routed_experts(quantisation):
    config = ConfigSection({"num_local_experts": 8, "quantization_config": quantisation}, "config")
    scheme_of = read_quantisation(config, {}).scheme_of
    routed = ["layers.1.mlp.experts.0.gate_proj", "layers.1.mlp.experts.7.down_proj"]
    others = ["layers.1.self_attn.q_proj", "layers.0.mlp.up_proj", "layers.1.mlp.shared_experts.up_proj", "lm_head"]
    assert [path for path in routed + others if scheme_of(module_at(path, nested=True, merged=()))] == routed
