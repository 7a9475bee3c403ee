import json

import pytest
from huggingface_hub import constants

import cdmpp

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64, "vocab_size": 99}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SMALL}


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a config in an offline cache, and returns the model's name."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(config):
        folder, commit = tmp_path / "models--org--name", "0" * 40
        for name, text in (("refs/main", commit), (f"snapshots/{commit}/config.json", json.dumps(config))):
            (folder / name).parent.mkdir(parents=True)
            (folder / name).write_text(text)
        return "hf:org/name"

    return add


def test_a_language_model_has_its_head_and_no_cache(cached):
    result = cdmpp.estimate(cached(LLAMA), "t4", batch=2, dims={"seq": 16}, strict=True)
    assert result.inputs == {"input_ids": (2, 16)} and result.kernels[-1].nodes[0] == "lm_head"
    assert "It is one forward pass of LlamaForCausalLM, without a KV cache." in result.assumptions


@pytest.mark.parametrize(
    ("config", "inputs"),
    [
        ({"model_type": "vit", "image_size": 32, **SMALL}, {"pixel_values": (1, 3, 32, 32)}),
        ({"model_type": "t5", "num_layers": 1}, {"input_ids": (1, 128), "decoder_input_ids": (1, 128)}),
        ({"model_type": "whisper", "encoder_layers": 1}, {"input_features": (1, 80, 3000), "decoder_input_ids": (1, 128)}),
        ({"model_type": "clip", "text_config": SMALL, "vision_config": SMALL}, {"input_ids": (1, 77), "pixel_values": (1, 3, 224, 224)}),
        ({"model_type": "mixtral", "dtype": "bfloat16", "num_key_value_heads": 4, **SMALL}, {"input_ids": (1, 128)}),
        (LLAMA | {"attn_implementation": "org/kernel", "auto_map": {"AutoModel": "code.Model"}}, {"input_ids": (1, 128)}),
    ],
)  # fmt: skip
def test_example_inputs(cached, config, inputs):
    assert cdmpp.estimate(cached(config), "a100", strict=True).inputs == inputs


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "own", "auto_map": {"AutoModel": "code.Model"}}, "needs code from the Hub"),
        ({"model_type": "own"}, "does not know the model type 'own'"),
        ({}, "names no model_type"),
        ([], "holds no JSON object"),
        (LLAMA | {"hidden_size": "wide"}, "cannot build"),
    ],
)
def test_bad_configs(cached, config, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(cached(config), "t4")


@pytest.mark.parametrize(("name", "message"), [("hf:org/other", "not cached.*offline"), ("hf:a/b/c", "hf:ORG/NAME")])
def test_bad_names(cached, name, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(name, "t4")
