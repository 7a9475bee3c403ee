"""The image and audio encoders of a multimodal config take memory and no time."""

import json

import pytest

import cdmpp
from cdmpp.zoo.language_models.decoder import from_config

TEXT = {"hidden_size": 1536, "intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 160_000}
TEXT |= {"num_attention_heads": 12, "num_key_value_heads": 4}
SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 3, "num_attention_heads": 16}
SIGLIP |= {"image_size": 896, "patch_size": 14}
QWEN = {"depth": 3, "out_hidden_size": 1536}
GEMMA = {"model_type": "gemma3", "text_config": TEXT, "vision_config": SIGLIP | {"vision_use_head": False}}
LAYER = 4 * 1152**2 + 2 * 1152 * 4304
PROJECTOR = 1152 * 1536


@pytest.mark.parametrize(
    ("model_type", "key", "encoder"),
    [
        *(
            (name, "vision_config", {"num_hidden_layers": 3})
            for name in [
                "gemma3",
                "paligemma",
                "llava",
                "llava_next",
                "mistral3",
                "internvl",
                "idefics3",
                "smolvlm",
                "cohere2_vision",
            ]
        ),
        *((name, "vision_config", SIGLIP) for name in ("gemma3", "llava_onevision", "aya_vision", "idefics2")),
        ("gemma3", "vision_config", GEMMA["vision_config"]),
        ("llava", "vision_config", {"model_type": "pixtral"}),
        ("qwen2_vl", "vision_config", {"depth": 3, "hidden_size": 1536}),
        ("qwen2_5_vl", "vision_config", QWEN | {"hidden_size": 1280}),
        ("qwen3_vl", "vision_config", QWEN | {"deepstack_visual_indexes": [0, 1]}),
        ("glm4v", "vision_config", QWEN),
        ("qwen2_audio", "audio_config", {"encoder_layers": 3}),
        ("voxtral", "audio_config", {"num_hidden_layers": 3}),
    ],
)
def test_the_count_is_that_of_transformers(model_type, key, encoder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    text = TEXT | {"model_type": "llama"} if model_type == "voxtral" else TEXT
    document = {"model_type": model_type, "text_config": text, key: encoder}
    if model_type == "aya_vision":
        document["alignment_intermediate_size"] = 4096
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(document)))
    with torch.device("meta"):
        model = getattr(transformers, type(config).__name__.replace("Config", "ForConditionalGeneration"))(config)
    decoder = ("language_model", "text_model", "lm_head")
    theirs = sum(x.numel() for name, x in model.named_parameters() if not any(part in name for part in decoder))
    assert sum(from_config(document, "config").idle.values()) == pytest.approx(theirs, rel=0.02)


@pytest.fixture
def estimate(tmp_path):
    def run(document, **options):
        (tmp_path / "config.json").write_text(json.dumps(document))
        return cdmpp.estimate(tmp_path / "config.json", "a100", **options)

    return run


@pytest.mark.parametrize(
    ("options", "width"),
    [({}, 2), ({"weight_dtype": "int4", "batch": 4}, 2), ({"dtype": "fp32", "dims": {"seq": 8, "past": 8}}, 4)],
)
def test_an_encoder_takes_memory_and_no_time(estimate, options, width):
    both, text = estimate(GEMMA, **options), estimate(GEMMA | {"vision_config": None}, **options)
    stem = (3 * 14**2 + 64**2) * 1152
    assert both.peak_memory_bytes - text.peak_memory_bytes == width * (3 * LAYER + PROJECTOR + stem)
    assert both.latency_ms == text.latency_ms
    assert "on text alone" in " ".join(both.assumptions) and "missing" not in " ".join(both.assumptions)


def test_a_packed_encoder_takes_less_memory(estimate):
    def saved(**options):
        spared, covered = ({"load_in_8bit": True, "llm_int8_skip_modules": names} for names in (["vision_tower"], []))
        sizes = [estimate(GEMMA | {"quantization_config": x}, **options).peak_memory_bytes for x in (spared, covered)]
        return sizes[0] - sizes[1]

    assert saved() == pytest.approx(3 * LAYER, rel=0.01)
    assert saved(weight_dtype="int4") == pytest.approx(3 * LAYER * (16 - 4.125) / 8)


def compressed(*ignore):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 8}}}, "ignore": list(ignore)}


@pytest.mark.parametrize(
    ("quantisation", "elements"),
    [
        ({"quant_method": "awq"}, 0),
        ({"quant_method": "gptq", "bits": 4}, 0),
        ({"load_in_4bit": True}, 3 * LAYER + PROJECTOR),
        ({"load_in_4bit": True, "llm_int8_skip_modules": ["multi_modal_projector"]}, 3 * LAYER),
        ({"quant_method": "fp8", "modules_to_not_convert": ["model.vision_tower"]}, PROJECTOR),
        (compressed("re:vision_tower.*", "re:multi_modal_projector.*"), 0),
        (
            compressed(*(f"vision_tower.vision_model.encoder.layers.{i}.mlp.fc{j}" for i in range(3) for j in (1, 2))),
            3 * 4 * 1152**2 + PROJECTOR,
        ),
    ],
)
def test_a_quantisation_covers_the_modules_that_it_does_not_list(quantisation, elements):
    idle = from_config(GEMMA | {"quantization_config": quantisation}, "config").idle
    assert sum(count for form, count in idle.items() if form) == elements
    inner = from_config(GEMMA | {"text_config": TEXT | {"quantization_config": quantisation}}, "config")
    assert inner.packed and list(inner.idle) == [None]


@pytest.mark.parametrize(
    "keys",
    [
        {"mm_vision_tower": "clip-large"},
        {"vision_config": {"model_type": "new", "model_name": "large"}},
        {"audio_config": {"d_model": "wide", "encoder_layers": 2}},
    ],
)
def test_an_encoder_of_unknown_size_is_named(keys):
    network = from_config(TEXT | {"model_type": "llama"} | keys, "config")
    assert not network.idle and f"does not tell the size of {next(iter(keys))}" in " ".join(network.assumptions)
