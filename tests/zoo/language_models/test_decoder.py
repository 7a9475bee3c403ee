"""The graphs of decoders that are no Llama, and the layers that a graph writes once."""

import json

import pytest

import cdmpp
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.decoder import from_config
from helpers import SHARED, needs_shared

SMALL = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4, "vocab_size": 100}
CHATGLM = {"model_type": "chatglm", "num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "kv_channels": 16}
CHATGLM |= {"ffn_hidden_size": 96, "padded_vocab_size": 100, "multi_query_group_num": 2}


@pytest.fixture
def estimate(tmp_path):
    def run(config, **flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return cdmpp.estimate(tmp_path / "config.json", "h100", strict=True, **flags)

    return run


def prefixes(*indices):
    return tuple(f"layers.{i}." for i in indices)


@needs_shared
def test_the_published_configs_build_with_at_most_two_distinct_layers():
    for path in (SHARED / "data/llms/configs").glob("*.json"):
        nodes = from_config(json.loads(path.read_text()), path.name).model.graph.node
        assert len({node.name.split(".")[1] for node in nodes if node.name.startswith("layers.")}) <= 2


@pytest.mark.parametrize(
    ("config", "repeats"),
    [
        ({"model_type": "llama"}, [prefixes(0, 1, 2, 3)]),
        ({"model_type": "gpt_oss", "num_key_value_heads": 2}, [prefixes(0, 2), prefixes(1, 3)]),
        ({"model_type": "kimi_k2", "first_k_dense_replace": 1}, [prefixes(1, 2, 3)]),
        ({"model_type": "qwen3_next"}, [prefixes(0, 1, 2)]),
        ({"model_type": "llama", "quantization_config": {"quant_method": "fp8", "ignore": ["layers.1.mlp"]}}, [prefixes(0, 2, 3)]),
    ],
)  # fmt: skip
def test_layers_that_are_alike_are_written_once(config, repeats):
    assert from_config(SMALL | config, "config").repeats == {layers[0]: layers for layers in repeats}


@pytest.mark.parametrize(
    ("family", "ignored"),
    [
        ("kimi_k2", ["re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"]),
        ("gpt_oss", ["model.layers.*.self_attn", "model.layers.*.mlp.router"]),
        ("llama4_text", ["self_attn", "feed_forward.shared_expert"]),
    ],
)
def test_a_checkpoint_may_quantise_only_its_routed_experts(family, ignored):
    quantisation = {"quant_method": "fp8", "modules_to_not_convert": ignored}
    config = SMALL | {"model_type": family, "num_key_value_heads": 2, "quantization_config": quantisation}
    network = from_config(config, "config")
    parts = {name.split(".", 2)[2] for name in network.packed}
    assert parts == {"mlp.experts.gate_up_proj.weight", "mlp.experts.down_proj.weight"}
    assert any(name.endswith("mlp.router.weight") for name in network.spared)


def test_latent_attention_expands_a_prompt_and_decodes_on_the_latent(estimate):
    result = estimate(SMALL | {"model_type": "deepseek_v3", "num_hidden_layers": 1}, prompt_tokens=30, output_tokens=2)
    shapes = {kernel.phase: kernel.shape for kernel in result.kernels if kernel.kind == "attention"}
    assert "heads of 192" in shapes["prefill"] and "heads of 576" in shapes["decode"]
    assert result.kv_cache_bytes == 32 * 576 * 2


def test_decoding_does_not_copy_the_latent_cache(estimate):
    config = SMALL | {"model_type": "deepseek_v3", "num_hidden_layers": 1}
    short, long = (estimate(config, batch=64, dims={"seq": 1, "past": past}) for past in (1000, 11000))
    assert long.peak_memory_bytes - short.peak_memory_bytes == pytest.approx(64 * 10000 * 576 * 2, rel=0.01)


def test_a_recurrent_state_is_cache_that_does_not_grow(estimate):
    config = SMALL | {"model_type": "qwen3_next", "num_hidden_layers": 2, "full_attention_interval": 2}
    state = 32 * 128 * 128 + 4 * (2 * 16 + 32) * 128
    for prompt in (1, 100):
        result = estimate(config, prompt_tokens=prompt, output_tokens=2)
        assert result.kv_cache_bytes == 2 * (state + (prompt + 2) * 2 * 2 * 256)


@pytest.mark.parametrize("family", sorted(families.FAMILIES.keys() - families.LLAMA_LIKE.keys()))
def test_every_family_is_priced_without_a_fallback(family, estimate):
    config = {"model_type": family, "dtype": "bfloat16"}
    if family in ("bamba", "granitemoehybrid"):
        config |= {"num_hidden_layers": 2, "layer_types": ["mamba", "attention"]}
    assert estimate(config, prompt_tokens=70, output_tokens=2).tpot_ms > 0


@pytest.mark.parametrize(("grouped", "heads"), [(True, 2), (False, 4)])
def test_chatglm_groups_its_heads_only_if_it_says_so(grouped, heads):
    cache = from_config(CHATGLM | {"multi_query_attention": grouped}, "config").model.graph.input[2]
    assert cache.type.tensor_type.shape.dim[1].dim_value == heads


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "mixtral", "num_experts_per_tok": 9}, "num_experts_per_tok must be a whole number from 1 to 8"),
        ({"model_type": "qwen3_moe", "mlp_only_layers": 3}, "mlp_only_layers must be a list"),
        ({"model_type": "bamba"}, "without attention layers"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*X"}, "layers of the type X"),
        ({"model_type": "qwen3_next", "linear_num_key_heads": 5}, "cannot share 5 key heads"),
        ({"model_type": "llama", "num_local_experts": 8}, "a mixture of experts"),
    ],
)
def test_a_bad_config_is_refused(config, message):
    with pytest.raises(cdmpp.Error, match=message):
        from_config(config, "config")
