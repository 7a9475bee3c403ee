"""Read the sizes and the layers of a decoder from a Hugging Face config.json."""

import re
from dataclasses import dataclass, replace

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.block_sizes import (
    Experts,
    Latent,
    Recurrence,
    read_experts,
    read_latent,
    read_recurrence,
)
from cdmpp.zoo.language_models.families import Family, Switch
from cdmpp.zoo.language_models.layer_kinds import Layer, read_layers
from cdmpp.zoo.language_models.section import ConfigSection

_MLP_RATIO = 4  # of the MLP's width to the model's, in families that need not state it
_MOST_NESTING = 3
_NESTED_KEYS = (
    "text_config",
    "llm_config",
    "language_config",
    "lang_config",
    "language_model_config",
    "llm_cfg",
    "thinker_config",
)
_OUTER_KEYS = ("dtype", "torch_dtype", "quantization_config", "compression_config", "quantization")
_GENERATING_CLASSES = ".*(ForCausalLM|LMHeadModel|ForConditionalGeneration)|ChatGLMModel"
_TIED = "tie_word_embeddings"


@dataclass(frozen=True)
class DecoderShape:
    name: str
    family: Family
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    embedding_width: int  # where it is not `width`, projections lie between the two
    positions: int | None  # the rows of a learned position embedding
    layers: tuple[Layer, ...]
    experts: Experts | None
    latent: Latent | None
    recurrence: Recurrence | None
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    logits_bias: bool
    norms_outputs: bool
    norms_qk: bool
    parallel: bool


def language_model(config: ConfigSection) -> tuple[ConfigSection, list[str]]:
    """The config of the language model, with what holds for it of the outer ones, and the keys that lead to it."""
    path: list[str] = []
    while len(path) < _MOST_NESTING and (key := _nested_key(config)):
        _refuse_other_kinds(config, {"an encoder with a decoder": "is_encoder_decoder"})
        outer_type, inner = _type_of(config), config.section(key)
        if not inner.get("model_type") and config.get("model_type"):
            inner["model_type"] = families.TEXT_FAMILIES.get(outer_type, outer_type)
        inner |= {name: config[name] for name in _OUTER_KEYS if config.get(name)}
        if config.get(_TIED) is not None and (config[_TIED] or outer_type not in families.TIED_BY_EITHER):
            inner[_TIED] = config[_TIED]
        config = inner
        path.append(key)
    return config, path


def _nested_key(config: ConfigSection) -> str | None:
    """A config that has layers of its own is the language model, but some repeat there what text_config says."""
    nested = {key: value for key, value in config.items() if isinstance(value, dict)}
    if "text_config" not in nested and "num_hidden_layers" in config:
        return None
    decoders = [key for key, value in nested.items() if {"vocab_size", "num_hidden_layers"} <= value.keys()]
    return next((key for key in _NESTED_KEYS if key in nested), decoders[0] if len(decoders) == 1 else None)


def _type_of(config: ConfigSection) -> str:
    return (config.word("model_type") or "llama").removesuffix("_text")


def is_known_decoder(config: ConfigSection) -> bool:
    """Whether it names a family that is built here, and no head but one that makes tokens."""
    inner, _ = language_model(config)
    generates = all(re.fullmatch(_GENERATING_CLASSES, name) for name in config.names("architectures"))
    return generates and bool(inner.get("model_type")) and _type_of(inner) in families.FAMILIES


def _refuse_other_kinds(config: ConfigSection, kinds: dict[str, str]) -> None:
    for kind, keys in kinds.items():
        if any(value and re.fullmatch(keys, key) for key, value in config.items()):
            raise config.not_built(kind)


def family_of(config: ConfigSection) -> Family:
    """Another architecture is refused. One that is not known, but looks like Llama's, is `families.UNKNOWN`."""
    name = _type_of(config)
    family = families.FAMILIES.get(name, families.UNKNOWN)
    has = {
        families.EXPERTS: family.experts,
        families.LATENT: family.latent,
        families.RECURRENT: family.recurrent,
        families.CHUNKED: family.sliding == "chunked with rotary",
    }
    _refuse_other_kinds(config, {kind: keys for kind, keys in families.OTHER_KEYS.items() if not has.get(kind)})
    if name == "gemma3" and config.get("use_bidirectional_attention"):
        raise config.not_built("an encoder")
    if family is not families.UNKNOWN:
        return family
    for kind, types in families.OTHER_TYPES.items():
        if re.fullmatch(types, name):
            raise config.not_built(kind)
    if config.get("hidden_act") not in ("silu", "swish", "swiglu"):
        raise ModelError(
            f"{config.label} describes {name}, which is not known to be like Llama. Export the model to ONNX."
        )
    return families.UNKNOWN


def default_sizes(config: ConfigSection, family: Family) -> dict[str, int]:
    """Those that the config leaves to its family. A file that names no family may be no config, and gets none."""
    sizes, config = zip(families.SIZE_KEYS, family.sizes, strict=False), with_usual_keys(config)
    return {key: size for key, size in sizes if size and key not in config and config.get("model_type")}


def with_usual_keys(config: ConfigSection) -> ConfigSection:
    """Also under the names that the reader knows, if the config has its family's own."""
    usual = {
        key: config[name]
        for key, names in families.SYNONYMS.items()
        for name in names
        if config.get(key) is None and config.get(name) is not None
    }
    return ConfigSection({**config, **usual}, config.label)


def read_shape(stated: ConfigSection, family: Family) -> DecoderShape:
    stated = with_usual_keys(stated)
    config = stated.over({**family.defaults, **default_sizes(stated, family)})
    if config.get("new_decoder_architecture"):  # Falcon's larger models, where it overrides these keys
        config |= {"multi_query": False, "parallel_attn": True}
        family = replace(family, parallel_norms=config.get("num_ln_in_parallel_attn") != 1)

    def is_on(switch: Switch) -> bool:
        return bool(config.get(switch)) if isinstance(switch, str) else switch

    width, heads = config.number("hidden_size"), config.number("num_attention_heads")
    kv_heads = config.number("num_key_value_heads", heads) if is_on(family.grouped_query) else heads
    if is_on(family.multi_query) or family.latent:
        kv_heads = 1
    if heads % kv_heads:
        origin = "" if "num_key_value_heads" in stated else f", the default of {_type_of(config)}"
        raise ModelError(
            f"In {config.label}, num_attention_heads ({heads}) is no multiple of"
            f" num_key_value_heads ({kv_heads}{origin})."
        )
    if width % heads and not (config.get("head_dim") or family.latent or family.experts):
        raise ModelError(f"In {config.label}, hidden_size ({width}) is no multiple of num_attention_heads ({heads}).")
    layers = read_layers(config, family)
    hidden = config.number("intermediate_size", _MLP_RATIO * width if family.sizes and not family.sizes[2] else None)
    experts = read_experts(config, width, hidden) if any(layer.mlp == "experts" for layer in layers) else None
    if family.experts and not config.get("num_experts"):  # Granite's dense models keep only the shared expert.
        hidden = config.limit("shared_expert_intermediate_size") or hidden
    return DecoderShape(
        name=_type_of(config),
        family=family,
        width=width,
        hidden=config.number("intermediate_size_mlp", hidden),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.number("head_dim", width // heads),
        vocabulary=config.number("vocab_size"),
        embedding_width=config.number("word_embed_proj_dim", width),
        positions=config.number("max_position_embeddings") if family.learned_positions else None,
        layers=layers,
        experts=experts,
        latent=read_latent(config) if family.latent else None,
        recurrence=read_recurrence(config, family.recurrent, width) if family.recurrent else None,
        tied=is_on(_TIED),
        qkv_bias=is_on(family.qkv_bias),
        output_bias=is_on(family.output_bias),
        mlp_bias=is_on(family.mlp_bias),
        logits_bias=is_on(family.logits_bias),
        norms_outputs=is_on(family.norms_outputs),
        norms_qk=is_on(family.norms_qk),
        parallel=is_on(family.parallel),
    )
