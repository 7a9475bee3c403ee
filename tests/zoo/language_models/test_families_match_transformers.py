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
every_family = pytest.mark.parametrize("family", families.LLAMA_LIKE)
# ChatGLM and Kimi come with their own code, and Kimi's is DeepSeek's.
OTHER_FAMILIES = sorted(families.FAMILIES.keys() - families.LLAMA_LIKE.keys() - {"chatglm", "kimi_k2"})
# What Transformers' defaults lack for a model that runs and has attention.
NEEDED = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "deepseek_v2": {"num_experts_per_tok": 6, "moe_intermediate_size": 1408},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"head_dim": 128},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "mamba", "attention"] * 8},
    "nemotron": {"num_key_value_heads": 8},
    "qwen3_vl_moe": {"tie_word_embeddings": False},  # as the outer config has it
}
# The ways in which published checkpoints differ from their family's defaults.
VARIANTS = [
    {"model_type": "deepseek_v2", "q_lora_rank": None, "first_k_dense_replace": 1, **NEEDED["deepseek_v2"]},
    {"model_type": "falcon", "new_decoder_architecture": True, "hidden_size": 8192, "num_attention_heads": 128, "num_kv_heads": 8},
    {"model_type": "falcon", "multi_query": False, "parallel_attn": False, "bias": True, "alibi": True, "num_kv_heads": 71},
    {"model_type": "gpt2", "n_embd": 1024, "n_head": 16, "n_layer": 3, "n_inner": 1000, "n_positions": 8192},
    {"model_type": "granitemoehybrid", "num_local_experts": 0, "num_experts_per_tok": 0, **NEEDED["granitemoehybrid"]},
    {"model_type": "granitemoeshared", "shared_intermediate_size": 8192},
    {"model_type": "llama4_text", "interleave_moe_layer_step": 2, "num_local_experts": 128, "attention_chunk_size": 8},
    {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*EME", "moe_latent_size": 1024},
    {"model_type": "opt", "hidden_size": 1024, "num_attention_heads": 16, "word_embed_proj_dim": 512},
    {"model_type": "qwen2_moe", "decoder_sparse_step": 2, "mlp_only_layers": [1], "use_sliding_window": True, "sliding_window": 8},
]  # fmt: skip
TOKENS = 12


def text_type(family):
    return f"{family}_text" if f"{family}_text" in CLASSES else family


def their_config(document):
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(document)))


def our_shape(document):
    config, _ = language_model(ConfigSection(document, "config"))
    return read_shape(config, family_of(config))


def our_parameters(document):
    network = from_config(document, "config")
    weights = [tensor for tensor in network.model.graph.initializer if tensor.name.endswith((".weight", ".bias"))]
    return sum(prod(tensor.dims) * copies(network, tensor.name) for tensor in weights)


def copies(network, name):
    return next((len(layers) for prefix, layers in network.repeats.items() if name.startswith(prefix)), 1)


def our_cache(document):
    """Its elements, for one sequence of TOKENS."""
    network, sizes = from_config(document, "config"), {"batch": 1, "past": TOKENS}
    return sum(
        copies(network, x.name.replace("past_key_values", "layers"))
        * prod(dim.dim_value or eval(dim.dim_param, dict(sizes)) for dim in x.type.tensor_type.shape.dim)
        for x in network.model.graph.input
        if x.name.startswith("past_key_values")
    )


def their_cache(config):
    """A window's cache lacks the one entry that the next token brings, and is counted with it."""
    config.use_cache = True
    with torch.device("meta"):
        model = their_model(config).to(torch.bfloat16)
        cache = model(torch.zeros(1, TOKENS, dtype=torch.long), use_cache=True).past_key_values
    count = 0
    for layer in cache.layers:
        for x in (getattr(layer, name, None) for name in ("keys", "values")):
            if x is not None and x.numel():
                count += x.numel() // x.shape[-2] * min(TOKENS, getattr(layer, "sliding_window", TOKENS))
        for states in (getattr(layer, name, {}) for name in ("conv_states", "recurrent_states")):
            count += sum(x.numel() for x in states.values() if x is not None)
    return count


def their_model(config):
    own_classes = {"paddleocr_vl_text": "PaddleOCRTextModel", "qwen2_5_omni_text": "Qwen2_5OmniThinkerTextModel"}
    with torch.device("meta"):
        if config.model_type in own_classes:
            model = getattr(transformers, own_classes[config.model_type])(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            model = transformers.AutoModel.from_config(config)
    return model


def their_parameters(config):
    """Text models of multimodal families have no output layer of their own, so that is counted from the config."""
    model = their_model(config)
    # Left out are the image and audio encoders of Phi-4, and attention sinks, which are one number for each head.
    count = sum(x.numel() for name, x in model.named_parameters() if "_extend." not in name and "sinks" not in name)
    if model.get_output_embeddings() is not None or getattr(config, "tie_word_embeddings", False):
        return count
    return count + config.vocab_size * config.hidden_size


def their_windows(config):
    return [getattr(layer, "sliding_window", None) for layer in transformers.DynamicCache(config=config).layers]


@pytest.mark.parametrize(
    "document",
    [{"model_type": text_type(family), **NEEDED.get(family, {})} for family in OTHER_FAMILIES] + VARIANTS,
    ids=lambda document: document["model_type"],
)
def test_other_families_have_the_same_parameters_and_cache(document):
    assert our_parameters(document) == pytest.approx(their_parameters(their_config(document)), rel=0.001)
    assert our_cache(document) == their_cache(their_config(document))


@pytest.mark.parametrize("outer", ["llama4", "qwen3_5", "qwen3_5_moe", "qwen3_vl_moe", "glm4v_moe", "kimi_k25"])
def test_other_multimodal_models_have_the_same_parameters(outer):
    config = CLASSES[outer]()
    document = json.loads(config.to_json_string(use_diff=False))
    with torch.device("meta"):
        theirs = transformers.AutoModelForImageTextToText.from_config(config).num_parameters()
    encoders = sum(from_config(document, "config").idle.values())
    assert our_parameters(document) + encoders == pytest.approx(theirs, rel=0.01)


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
