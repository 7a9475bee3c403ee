"""The reader of configs, held to Transformers' own config classes and to the models that it builds from them."""

import json
from math import prod

import pytest

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.config import family_of, language_model, read_shape
from cdmpp.zoo.language_models.decoder import from_config
from cdmpp.zoo.language_models.section import ConfigSection

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

CLASSES = transformers.CONFIG_MAPPING
# No size follows from another by accident.
SMALL = {
    "vocab_size": 200_100,
    "hidden_size": 96,
    "intermediate_size": 80,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SWITCHES = "attention_bias mlp_bias use_bias use_qkv_bias attention_out_bias use_qk_norm qk_layernorm"
SWITCHES += " use_parallel_residual use_post_norm tie_word_embeddings"
# Transformers builds no working model of these, unless head_dim is the width over the heads.
NEEDS_HEAD_DIM = ("ministral", "hunyuan_v1_dense", "hunyuan_vl", "helium")
every_family = pytest.mark.parametrize("family", families.FAMILIES)


def text_type(family):
    return f"{family}_text" if f"{family}_text" in CLASSES else family


def their_config(document):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(document)))


def our_shape(document):
    config, _ = language_model(ConfigSection(document, "config"))
    return read_shape(config, family_of(config))


def our_parameters(document):
    weights = from_config(document, "config").model.graph.initializer
    return sum(prod(tensor.dims) for tensor in weights if tensor.name.endswith((".weight", ".bias")))


def their_parameters(config):
    """Text models of multimodal families have no output layer of their own, so that is counted from the config."""
    own_classes = {"paddleocr_vl_text": "PaddleOCRTextModel", "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel"}
    with torch.device("meta"):
        if config.model_type in own_classes:
            model = getattr(transformers, own_classes[config.model_type])(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            model = transformers.AutoModel.from_config(config)
    # Left out are the image and audio encoders of Phi-4, and attention sinks, which are one number for each head.
    count = sum(x.numel() for name, x in model.named_parameters() if "_extend." not in name and "sinks" not in name)
    if hasattr(model, "lm_head") or getattr(config, "tie_word_embeddings", False):
        return count
    return count + config.vocab_size * config.hidden_size


def their_windows(config):
    return [getattr(layer, "sliding_window", None) for layer in transformers.DynamicCache(config=config).layers]


@every_family
def test_absent_keys_have_the_familys_defaults(family):
    document = {"model_type": text_type(family)}
    ours, theirs = our_shape(document), their_config(document)
    assert [layer.window for layer in ours.layers] == their_windows(theirs)
    assert ours.heads == theirs.num_attention_heads
    document["num_hidden_layers"] = 1
    if family in NEEDS_HEAD_DIM:
        document["head_dim"] = theirs.hidden_size // theirs.num_attention_heads
    if family == "qwen2_5_omni":  # The outer config decides, and by default does not tie them.
        document["tie_word_embeddings"] = False
    assert our_parameters(document) == their_parameters(their_config(document))


@every_family
@pytest.mark.parametrize("switched", [False, True])
def test_the_layers_have_the_same_parameters(family, switched):
    document = SMALL | {"model_type": text_type(family), "num_hidden_layers": 2}
    document |= dict.fromkeys(SWITCHES.split(), switched)
    if family in NEEDS_HEAD_DIM:
        document["head_dim"] = 24
    assert our_parameters(document) == their_parameters(their_config(document))


@every_family
@pytest.mark.parametrize(
    "keys",
    [
        {"sliding_window": 16},
        {"sliding_window": 16, "use_sliding_window": True},
        {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 3},
        {
            "sliding_window": 16,
            "use_sliding_window": True,
            "layer_types": ["full_attention"] * 6 + ["sliding_attention"],
        },
    ],
    ids=["window", "switched on", "from a layer on", "listed"],
)
def test_the_same_layers_slide(family, keys):
    document = SMALL | {"model_type": text_type(family)} | keys
    if family == "iquestcoder":  # which refuses the key
        document.pop("use_sliding_window", None)
    assert [layer.window for layer in our_shape(document).layers] == their_windows(their_config(document))


@pytest.mark.parametrize("family", ["gemma3", "cohere2", "exaone4"])
def test_a_stated_pattern_of_windows(family):
    document = SMALL | {"model_type": text_type(family), "sliding_window_pattern": 3}
    assert [layer.window for layer in our_shape(document).layers] == their_windows(their_config(document))


@pytest.mark.parametrize("outer", ["gemma3", "llava", "mistral3", "qwen2_5_vl", "qwen3_vl", "idefics3"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_outer_config_ties_the_embeddings(outer, tied):
    document = {"model_type": outer, "tie_word_embeddings": tied, "text_config": {"tie_word_embeddings": not tied}}
    assert our_shape(document).tied == their_config(document).tie_word_embeddings


@pytest.mark.parametrize("outer", families.TIED_BY_EITHER)
def test_some_outer_configs_cannot_untie_them(outer):
    document = {"model_type": outer, "tie_word_embeddings": False, "text_config": {"tie_word_embeddings": True}}
    assert their_config(document).tie_word_embeddings


@pytest.mark.parametrize("outer", [*families.TEXT_FAMILIES, "gemma3", "qwen2_vl"])
def test_a_nested_config_without_a_type_has_the_outer_ones_family(outer):
    document = {"model_type": outer, "text_config": SMALL}
    assert text_type(our_shape(document).name) == their_config(document).text_config.model_type


def test_every_other_class_is_refused_or_has_llamas_products():
    warned = set()
    for name in CLASSES:
        try:
            document = json.loads(CLASSES[name]().to_json_string(use_diff=False))
        except Exception:  # It has no defaults, or needs another package.
            continue
        try:
            shape = our_shape(document)
        except ModelError:
            continue
        if shape.family is families.UNKNOWN:
            warned.add(shape.name)
    assert warned == {"chameleon", "emu3_text_model", "molmo2", "molmo3"}
