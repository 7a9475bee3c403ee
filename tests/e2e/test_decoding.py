"""Language models, from a config.json or from an export with a KV cache."""

import json

import pytest

import cdmpp
from cdmpp.zoo.language_models.decoder import from_config
from helpers import assert_tasks_match_onnxruntime, model, with_random_weights

CONFIG = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 3,
    "vocab_size": 1000,
    "torch_dtype": "bfloat16",
}
LAYER = 2 * 256 * 256 + 2 * 256 * 64 + 3 * 256 * 512  # its matrices' weights
TOKEN = 3 * 2 * 64 * 2  # bytes in the cache
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32, "num_key_value_heads": None}
SEVEN_B |= {"num_hidden_layers": 32, "vocab_size": 32000}


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        return tmp_path / "config.json"

    return write


def test_the_command_gives_token_times_and_the_cache(cli, cli_json, config):
    flags = config(), "--device", "a100", "--prompt-tokens", 100, "--output-tokens", 21, "--batch", 4
    result = cli_json("estimate", *flags)
    assert result["kv_cache_bytes"] == 4 * 121 * TOKEN
    assert result["latency_ms"] == pytest.approx(result["ttft_ms"] + 20 * result["tpot_ms"], rel=1e-4)
    prefill = 3 * 100 * (LAYER + 2 * 100 * 256) + 256 * 1000
    assert result["macs"] == 4 * (prefill + 20 * (3 * (LAYER + 2 * 111 * 256) + 256 * 1000))
    assert {(k["phase"], k["runs"]) for k in result["kernels"]} == {("prefill", 1), ("decode", 20)}
    assert (result["dtype"], result["fallback_share"]) == ("bf16", 0)
    shown = cli("estimate", *flags)
    assert "First token" in shown.stdout and not shown.stderr


def test_decoding_is_bound_by_reading_the_weights(config):
    half, packed = (cdmpp.estimate(config(**SEVEN_B), "a100", weight_dtype=dtype) for dtype in (None, "int4"))
    weights = 6_738_415_616 * 2
    assert half.peak_memory_bytes == pytest.approx(weights + half.kv_cache_bytes, rel=0.01)
    assert 1 < half.tpot_ms / (weights / 2039e6) < 2
    assert half.tpot_ms / 4 < packed.tpot_ms < half.tpot_ms / 1.5
    assert packed.ttft_ms == pytest.approx(half.ttft_ms, rel=0.2) and packed.kv_cache_bytes == half.kv_cache_bytes


def test_memory_fit_is_judged_at_the_final_length(config):
    short, long = (cdmpp.estimate(config(**SEVEN_B), "l4", prompt_tokens=8, output_tokens=n) for n in (8, 30000))
    assert (short.fits, long.fits) == (True, False) and long.tpot_ms > short.tpot_ms


@pytest.mark.parametrize(
    ("changes", "tokens"),
    [
        ({"sliding_window": 16}, 3 * 16),
        ({"sliding_window": 16, "use_sliding_window": False}, 3 * 640),
        ({"sliding_window": 16, "model_type": "gemma2", "head_dim": 32}, 2 * 16 + 640),
        ({"sliding_window": -1}, 3 * 640),
        ({"sliding_window": "-1", "model_type": "mistral"}, 3 * 640),
        ({"sliding_window": [None, 16], "model_type": "mistral"}, 2 * 640 + 16),
        ({"sliding_window": 16, "model_type": "exaone4", "sliding_window_pattern": "LLG"}, 2 * 16 + 640),
        ({"sliding_window": 16, "model_type": "qwen2", "max_window_layers": 0}, 3 * 640),
        (
            {"sliding_window": 16, "model_type": "qwen2", "max_window_layers": 2, "use_sliding_window": True},
            2 * 640 + 16,
        ),
        ({"model_type": "qwen3"}, 4 * 3 * 640),
        ({"head_dim": 64, "model_type": "qwen3"}, 2 * 3 * 640),
        ({"num_key_value_heads": None}, 4 * 3 * 640),
    ],
)
def test_the_cache_follows_heads_and_windows(config, changes, tokens):
    assert cdmpp.estimate(config(**changes), "a100", strict=True).kv_cache_bytes == tokens * TOKEN // 3


def test_a_long_prompt_leaves_only_its_window_in_the_cache(config):
    def peak(layers):
        path = config(num_hidden_layers=layers, sliding_window=16)
        return cdmpp.estimate(path, "a100", prompt_tokens=8000, output_tokens=2).peak_memory_bytes

    norms = 2 * 256
    assert peak(4) - peak(3) == 2 * (LAYER + norms) + 16 * TOKEN // 3


def test_the_length_that_a_model_was_made_for_takes_no_memory(config):
    short, long = (cdmpp.estimate(config(max_position_embeddings=n), "a100") for n in (4096, 2**20))
    assert short.peak_memory_bytes == long.peak_memory_bytes


@pytest.mark.parametrize(
    "nest",
    [
        lambda inner: {"model_type": "internvl_chat", "llm_config": inner, "vision_config": {"num_hidden_layers": 24}},
        lambda inner: {"model_type": "multi_modality", "language_config": inner},
        lambda inner: {
            "model_type": "omni",
            "thinker_config": {"text_config": inner},
            "talker_config": CONFIG | SEVEN_B,
        },
        lambda inner: {"model_type": "new", "backbone": inner, "tower": {"hidden_size": 8, "num_hidden_layers": 1}},
    ],
)
def test_a_language_model_is_found_under_other_keys(config, nest):
    plain = cdmpp.estimate(config(tie_word_embeddings=True), "a100")
    config().write_text(json.dumps(nest(CONFIG) | {"tie_word_embeddings": True}))
    nested = cdmpp.estimate(plain.model, "a100")
    assert (nested.kernels, nested.peak_memory_bytes) == (plain.kernels, plain.peak_memory_bytes)
    assert any("Only the language model" in note for note in nested.assumptions)


def test_a_config_can_be_a_folder_nested_quantised_or_one_pass(config):
    plain = cdmpp.estimate(config(), "t4")
    assert plain.dtype == "fp16" and cdmpp.estimate(config().parent, "t4").kernels == plain.kernels
    config().write_text(json.dumps({"text_config": CONFIG}))
    assert cdmpp.estimate(config().parent, "t4").kernels == plain.kernels
    assert cdmpp.estimate(config(quantization_config={"bits": 4}), "t4").weight_dtype == "int4"
    assert cdmpp.estimate(config(), "t4", dims={"seq": 1, "past": 512 + 63}).latency_ms == plain.tpot_ms


def test_a_config_as_people_type_it(config):
    clean = cdmpp.estimate(config(), "a100")
    quoted = json.dumps({key: str(value) for key, value in CONFIG.items()} | {"tie_word_embeddings": "false"}, indent=1)
    config().write_text(quoted, "utf-8-sig", newline="\r\n")
    assert cdmpp.estimate(clean.model, "a100") == clean


def test_an_unknown_family_that_looks_like_llama_gets_a_warning(config):
    assert cdmpp.estimate(config(model_type="new", hidden_act="silu"), "t4").warnings[0].code == "unknown-architecture"


def test_a_text_config_has_its_familys_defaults(config):
    result = cdmpp.estimate(config(text_config={"model_type": "gemma", "num_hidden_layers": 2}), "a100")
    assert result.kv_cache_bytes == 640 * 2 * 2 * 16 * 256 * 2
    assert any("defaults of gemma: vocab_size 256000, hidden_size 3072" in note for note in result.assumptions)


def test_a_cache_may_merge_the_batch_with_the_heads():
    proto = model("""g (float[batch,seq,8] x, float["batch x heads",4,past] past_key) => (float[] y) <int64[3] heads = {2, 4, -1}> {
        k = Reshape(x, heads)  y = Concat<axis = 2>(past_key, k) }""")
    result = cdmpp.estimate(proto, "t4", prompt_tokens=3, output_tokens=2, dims={"batch x heads": 2})
    assert result.kv_cache_bytes == 2 * 4 * 5 * 4


def test_tied_embeddings_count_once(config):
    tied, apart = (cdmpp.estimate(config(tie_word_embeddings=tie), "a100").peak_memory_bytes for tie in (True, False))
    assert apart - tied == 1000 * 256 * 2


def test_a_table_that_is_read_in_two_forms_counts_once(config):
    proto = model("""g (int64[1] ids) => (float[] y) <int64[2] size = {4000, 256}, float s = {0.5}> {
        table = ConstantOfShape<value = int8[1] {1}>(size)  rows = Gather(table, ids)  x = DequantizeLinear(rows, s)
        w = DequantizeLinear(table, s)  y = Gemm<transB = 1>(x, w) }""")
    assert cdmpp.estimate(proto, "a100").peak_memory_bytes == pytest.approx(4000 * 256, rel=0.02)
    tied = config(tie_word_embeddings=True, vocab_size=100_000)
    assert cdmpp.estimate(tied, "a100", dtype="int8").peak_memory_bytes < cdmpp.estimate(tied, "a100").peak_memory_bytes


@pytest.mark.parametrize("family", ["qwen3", "cohere"])
def test_the_built_graph_runs_in_onnxruntime(family):
    small = CONFIG | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "torch_dtype": "float32"}
    proto = with_random_weights(from_config(small | {"model_type": family, "head_dim": 4}, "small").model)
    assert_tasks_match_onnxruntime(proto, dims={"seq": 3, "past": 2})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": None}, "it has no hidden_size"),
        ({"hidden_size": "big"}, "hidden_size must be a whole number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers must be a whole number from 1 to 1,000"),
        ({"num_key_value_heads": 3}, "no multiple of num_key_value_heads"),
        ({"num_local_experts": 8}, "a mixture of experts"),
        ({"model_type": "bert", "hidden_act": "gelu"}, "describes bert"),
        ({"model_type": "qwen"}, "describes qwen, which is not known"),
        ({"model_type": "new", "hidden_act": "silu", "hybrid_override_pattern": "M-M*"}, "state-space"),
        ({"model_type": "mllama_text_model", "hidden_act": "silu"}, "mllama_text_model, a model with cross-attention"),
        ({"model_type": "eurobert", "hidden_act": "silu"}, "eurobert, an encoder"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "an encoder"),
        ({"model_type": "nemotron-nas", "hidden_act": "silu", "block_configs": [{}]}, "layers differ in size"),
        ({"layer_types": ["full_attention", "conv", "conv"]}, "layers of the type conv"),
        ({"layer_types": ["full_attention"]}, "an entry for each of the 3 layers"),
        ({"sliding_window": -2}, "sliding_window must be a whole number"),
        ({"torch_dtype": "int3"}, "has the dtype int3"),
    ],
)
def test_other_configs_are_refused(refusal, config, changes, message):
    assert message in refusal("estimate", config(**changes), "--device", "a100")


def export(seq="seq", past="past", total='"past + seq"'):
    """A decoder as exporters write it: the cache grows by a concatenation."""
    cached = f"float[batch,1,{past},16]"
    return model(
        f"""g (int64[batch,{seq}] input_ids, int64[batch,{total}] attention_mask, {cached} past_key, {cached} past_value)
        => (float[] logits, float[] k, float[] v) <int64[1] one = {{1}}, int64[2] heads = {{1, 2}}> {{
        e = Gather(table, input_ids)  x = Unsqueeze(e, one)  q = MatMul(x, w)
        k = Concat<axis = 2>(past_key, q)  v = Concat<axis = 2>(past_value, x)  t = Transpose<perm = [0, 1, 3, 2]>(k)
        f = Cast<to = 1>(attention_mask)  m = Unsqueeze(f, heads)  s = MatMul(q, t)  a = Add(s, m)  p = Softmax(a)
        o = MatMul(p, v)  logits = MatMul(o, w) }}""",
        table=(100, 16),
        w=(16, 16),
    )


def step_macs(past, new):
    return new * (2 * 256 + 2 * 16 * (past + new))


@pytest.mark.parametrize(
    "names",
    [
        {},
        {"total": '"past + 1"'},
        {"total": "total_sequence_length"},
        {"total": "seq"},
        {"seq": "?", "past": "?", "total": "?"},
    ],
)
def test_an_export_decodes_whatever_its_dimensions_are_called(names):
    result = cdmpp.estimate(export(**names), "a100", prompt_tokens=10, output_tokens=5, batch=2, dtype="fp16")
    assert (result.macs, result.kv_cache_bytes) == (2 * (step_macs(0, 10) + 4 * step_macs(12, 1)), 2 * 15 * 2 * 16 * 2)


def test_an_export_for_one_token_reads_its_prompt_token_by_token():
    result = cdmpp.estimate(export(seq="1", total='"past + 1"'), "a100", prompt_tokens=10, output_tokens=1)
    assert result.macs == 10 * step_macs(5, 1) and result.latency_ms == result.ttft_ms


@pytest.mark.parametrize("past", [0, 7])
def test_dimensions_may_be_zero_or_expressions(cli_json, tmp_path, past):
    assert cdmpp.estimate(export(), "t4", dims={"seq": 3, "past": past}).macs == step_macs(past, 3)
    (tmp_path / "m.onnx").write_bytes(export(total="total").SerializeToString())
    flags = "--dim", "total=past + seq", "--dim", "seq=3", "--dim", f"past={past}"
    assert cli_json("estimate", tmp_path / "m.onnx", "--device", "t4", *flags)["macs"] == step_macs(past, 3)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (export, {}, "Add --dim seq=N --dim past=N. Or time its decoding"),
        (export, {"dims": {"seq": 0, "past": 0}}, "launches no kernel"),
        (export, {"prompt_tokens": 0}, "--prompt-tokens must be a whole number from 1"),
        (export, {"prompt_tokens": 4, "dims": {"seq": 2}}, "--dim seq cannot apply"),
        (lambda: export(seq="4"), {"prompt_tokens": 4}, "takes exactly 4 tokens"),
        (lambda: export("1", "63", "64"), {"prompt_tokens": 4}, "cache holds at most 63 tokens"),
        (lambda: "zoo:gpt2", {"output_tokens": 4}, "no input for a KV cache"),
    ],
)
def test_token_flags_that_cannot_apply(build, options, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(build(), "t4", **options)
