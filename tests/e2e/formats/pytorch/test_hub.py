import json

import pytest
from huggingface_hub import constants

import cdmpp
from cdmpp.e2e.formats import sources

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 64, "vocab_size": 99}
LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], **SMALL}


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a config in an offline cache, and returns the model's name."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def add(config, **side_files):
        folder, commit = tmp_path / "models--org--name", "0" * 40
        files = {
            f"snapshots/{commit}/{name}.json": json.dumps(x) for name, x in {"config": config, **side_files}.items()
        }
        for name, text in {"refs/main": commit, **files}.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        return "hf:org/name"

    return add


def test_a_known_decoder_is_built_for_serving_without_torch(cached, monkeypatch):
    monkeypatch.setattr(sources, "require", lambda *_: pytest.fail("torch was asked for"))
    name = cached(LLAMA, quantize_config={"quant_method": "gptq", "bits": 4})
    result = cdmpp.estimate(name, "t4", prompt_tokens=8, output_tokens=2)
    assert (result.kv_cache_bytes, result.weight_dtype) == (10 * 2 * 32 * 2, "int4")
    assert cdmpp.estimate(name, "t4", dims={"seq": 16}).inputs["input_ids"] == (1, 16)


def test_a_decoder_with_another_head_is_traced(cached):
    result = cdmpp.estimate(cached(LLAMA | {"architectures": ["LlamaModel"]}), "t4")
    assert "It is one forward pass of LlamaModel, without a KV cache." in result.assumptions


def test_under_pytorch_a_language_model_has_its_head_and_no_cache(cached):
    result = cdmpp.estimate(cached(LLAMA), "t4", runtime="torch-eager", batch=2, dims={"seq": 16}, strict=True)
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
    assert cdmpp.estimate(cached(config), "a100", runtime="torch-eager", strict=True).inputs == inputs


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
        cdmpp.estimate(cached(config), "t4", runtime="torch-eager")


@pytest.mark.parametrize(("name", "message"), [("hf:org/other", "not cached.*offline"), ("hf:a/b/c", "hf:ORG/NAME")])
def test_bad_names(cached, name, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(name, "t4")
