"""Read the sizes and the layers of a Llama-style decoder from a Hugging Face config.json."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.families import Family, Switch
from cdmpp.zoo.language_models.section import ConfigSection

_MOST_LAYERS = 1_000  # Llama 3.1 405B has 126.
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
_TIED = "tie_word_embeddings"
_NO_ROPE_INTERVAL = 4


class Layer(NamedTuple):
    window: int | None
    rotary: bool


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
    layers: tuple[Layer, ...]
    tied: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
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


def _refuse_other_kinds(config: ConfigSection, kinds: dict[str, str]) -> None:
    for kind, keys in kinds.items():
        if any(value and re.fullmatch(keys, key) for key, value in config.items()):
            raise _not_built(config, kind)


def _not_built(config: ConfigSection, kind: str) -> ModelError:
    what = f"{config['model_type']}, {kind}" if config.get("model_type") else kind
    return ModelError(f"{config.label} describes {what}, which cdmpp does not build. Export the model to ONNX.")


def family_of(config: ConfigSection) -> Family:
    """Another architecture is refused. One that is not known, but looks like Llama's, is `families.UNKNOWN`."""
    name = _type_of(config)
    _refuse_other_kinds(config, families.OTHER_KEYS)
    if name == "gemma3" and config.get("use_bidirectional_attention"):
        raise _not_built(config, "an encoder")
    if name in families.FAMILIES:
        return families.FAMILIES[name]
    for kind, types in families.OTHER_TYPES.items():
        if re.fullmatch(types, name):
            raise _not_built(config, kind)
    if config.get("hidden_act") not in ("silu", "swish", "swiglu"):
        raise ModelError(
            f"{config.label} describes {name}, which is not known to be like Llama. Export the model to ONNX."
        )
    return families.UNKNOWN


def default_sizes(config: ConfigSection, family: Family) -> dict[str, int]:
    """Those that the config leaves to its family. A file that names no family may be no config, and gets none."""
    sizes = zip(families.SIZE_KEYS, family.sizes, strict=False)
    return {key: size for key, size in sizes if size and key not in config and config.get("model_type")}


def read_shape(stated: ConfigSection, family: Family) -> DecoderShape:
    config = stated.over({**family.defaults, **default_sizes(stated, family)})

    def is_on(switch: Switch) -> bool:
        return bool(config.get(switch)) if isinstance(switch, str) else switch

    width, heads = config.number("hidden_size"), config.number("num_attention_heads")
    depth = config.number("num_hidden_layers", most=_MOST_LAYERS)
    kv_heads = config.number("num_key_value_heads", heads)
    if heads % kv_heads:
        origin = "" if "num_key_value_heads" in stated else f", the default of {_type_of(config)}"
        raise ModelError(
            f"In {config.label}, num_attention_heads ({heads}) is no multiple of"
            f" num_key_value_heads ({kv_heads}{origin})."
        )
    if width % heads and not config.get("head_dim"):
        raise ModelError(f"In {config.label}, hidden_size ({width}) is no multiple of num_attention_heads ({heads}).")
    windows = _windows(config, family, depth)
    return DecoderShape(
        name=_type_of(config),
        family=family,
        width=width,
        hidden=config.number("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=config.number("head_dim", width // heads),
        vocabulary=config.number("vocab_size"),
        layers=tuple(map(Layer, windows, _rotary(config, family, windows))),
        tied=is_on(_TIED),
        qkv_bias=is_on(family.qkv_bias),
        output_bias=is_on(family.output_bias),
        mlp_bias=is_on(family.mlp_bias),
        norms_outputs=is_on(family.norms_outputs),
        norms_qk=is_on(family.norms_qk),
        parallel=is_on(family.parallel),
    )


def _windows(config: ConfigSection, family: Family, depth: int) -> list[int | None]:
    """Of each layer's attention."""
    kinds = config.get("layer_types")
    if kinds is not None:
        if not isinstance(kinds, list) or len(kinds) != depth:
            raise config.invalid("layer_types", f"a list with an entry for each of the {depth} layers")
        if others := [kind for kind in kinds if kind not in ("sliding_attention", "full_attention")]:
            raise _not_built(config, f"a model with layers of the type {others[0]!s:.40}")
    if not config.get("use_sliding_window", True):
        return [None] * depth
    if isinstance(period := config.get("sliding_window"), list) and period:  # as Mistral writes alternating layers
        windows = [ConfigSection({"sliding_window": size}, config.label).limit("sliding_window") for size in period]
        return [windows[i % len(windows)] for i in range(depth)]
    if not (window := config.limit("sliding_window")):
        return [None] * depth
    slides = [kind == "sliding_attention" for kind in kinds] if kinds else _sliding(config, family, depth)
    return [window if sliding else None for sliding in slides]


def _sliding(config: ConfigSection, family: Family, depth: int) -> list[bool]:
    pattern = config.get("sliding_window_pattern")
    if family.sliding == "without rotary":
        return [not rotary for rotary in _listed_rotary(config, depth)]
    if family.sliding == "from max_window_layers" or (family is families.UNKNOWN and "max_window_layers" in config):
        first = config.number("max_window_layers", 0, least=0)
        return [i >= first for i in range(depth)]
    if pattern is None:
        return [True] * depth
    if isinstance(pattern, str) and re.fullmatch("[LG]+", pattern):  # local and global layers
        return [pattern[i % len(pattern)] == "L" for i in range(depth)]
    period = config.number("sliding_window_pattern")
    full = 0 if family.sliding == "full starts a period" else period - 1
    return [i % period != full for i in range(depth)]


def _rotary(config: ConfigSection, family: Family, windows: list[int | None]) -> list[bool]:
    if family.rotary == "by no_rope_layers":
        return _listed_rotary(config, len(windows))
    if family.rotary == "sliding" and any(windows):
        return [window is not None for window in windows]
    return [True] * len(windows)


def _listed_rotary(config: ConfigSection, depth: int) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer that has a rotary embedding."""
    if (listed := config.get("no_rope_layers")) is None:
        interval = config.number("no_rope_layer_interval", _NO_ROPE_INTERVAL)
        return [(i + 1) % interval != 0 for i in range(depth)]
    if not isinstance(listed, list) or len(listed) < depth:
        raise config.invalid("no_rope_layers", f"a list with an entry for each of the {depth} layers")
    return [bool(entry) for entry in listed[:depth]]
