"""What each layer of a decoder has: attention or a recurrence, a window, a rotary embedding, an MLP or experts."""

import re
from typing import Literal, NamedTuple

from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.families import Family
from cdmpp.zoo.language_models.section import ConfigSection

Mixer = Literal["attention", "recurrent"] | None
Mlp = Literal["dense", "experts"] | None

_MOST_LAYERS = 1_000  # Llama 3.1 405B has 126.
_NO_ROPE_INTERVAL = 4
_LOCAL_TYPES = ("sliding_attention", "chunked_attention")
_ATTENTION_TYPES = ("full_attention", "attention", *_LOCAL_TYPES)
_RECURRENT_TYPES = ("linear_attention", "mamba")
_MLP_TYPES: dict[str, Mlp] = {"mlp": "dense", "moe": "experts"}  # of layers that have nothing else
_PATTERN_LETTERS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}


class Layer(NamedTuple):
    window: int | None  # or the size of a chunk, which bounds the cache alike
    rotary: bool
    mixer: Mixer  # what mixes the tokens
    mlp: Mlp


def read_layers(config: ConfigSection, family: Family) -> tuple[Layer, ...]:
    types = _layer_types(config, family)
    known = list(_ATTENTION_TYPES)
    if family.recurrent:
        known += _RECURRENT_TYPES
    if family.single_blocks:
        known += _MLP_TYPES
    if others := [kind for kind in types if kind not in known]:
        raise config.not_built(f"a model with layers of the type {others[0]:.40}")
    if set(types).isdisjoint(_ATTENTION_TYPES):
        raise config.not_built("a model without attention layers")
    windows = _windows(config, family, len(types))
    mlps = [_MLP_TYPES.get(kind) for kind in types] if family.single_blocks else _mlps(config, family, len(types))
    return tuple(
        Layer(window, rotary, "attention", mlp)
        if kind in _ATTENTION_TYPES
        else Layer(None, False, "recurrent" if kind in _RECURRENT_TYPES else None, mlp)
        for kind, window, rotary, mlp in zip(types, windows, _rotary(config, family, windows), mlps, strict=True)
    )


def _layer_types(config: ConfigSection, family: Family) -> list[str]:
    if family.single_blocks:  # The list or the pattern also gives the depth.
        pattern = str(config.get("hybrid_override_pattern"))
        return config.names("layer_types") or [_PATTERN_LETTERS.get(letter, letter) for letter in pattern]
    depth = config.number("num_hidden_layers", most=_MOST_LAYERS)
    if listed := config.per_layer("layer_types", depth):
        return listed
    if not family.recurrent:
        return ["attention"] * depth
    attending = config.indices("attn_layer_indices")
    if period := config.limit("full_attention_interval") or config.limit("attn_layer_period"):
        attending = list(range(config.number("attn_layer_offset", period - 1, least=0), depth, period))
    return ["attention" if i in attending else "linear_attention" for i in range(depth)]


def _mlps(config: ConfigSection, family: Family, depth: int) -> list[Mlp]:
    sparse = _with_experts(config, depth) if family.experts and config.get("num_experts") else set()
    return ["experts" if i in sparse else "dense" for i in range(depth)]


def _with_experts(config: ConfigSection, depth: int) -> set[int]:
    if listed := config.per_layer("mlp_layer_types", depth):
        return {i for i, kind in enumerate(listed) if kind == "sparse"}
    if config.get("moe_layers") is not None:
        return set(config.indices("moe_layers"))
    step = config.number("decoder_sparse_step", 1)
    offset = config.number("expert_layer_offset", step - 1, least=0)
    period = config.limit("expert_layer_period") or max(step, config.number("moe_layer_freq", 1))
    first, last = config.number("first_k_dense_replace", 0, least=0), config.limit("moe_layer_end_index") or depth
    return {i for i in range(offset, depth, period) if first <= i <= last} - set(config.indices("mlp_only_layers"))


def _windows(config: ConfigSection, family: Family, depth: int) -> list[int | None]:
    """Of each layer's attention."""
    kinds = config.per_layer("layer_types", depth)
    if not config.get("use_sliding_window", True):
        return [None] * depth
    if isinstance(period := config.get("sliding_window"), list) and period:  # as Mistral writes alternating layers
        windows = [ConfigSection({"sliding_window": size}, config.label).limit("sliding_window") for size in period]
        return [windows[i % len(windows)] for i in range(depth)]
    if not (window := config.limit("attention_chunk_size") or config.limit("sliding_window")):
        return [None] * depth
    slides = [kind in _LOCAL_TYPES for kind in kinds] if kinds else _sliding(config, family, depth)
    return [window if sliding else None for sliding in slides]


def _sliding(config: ConfigSection, family: Family, depth: int) -> list[bool]:
    pattern = config.get("sliding_window_pattern")
    if family.sliding == "without rotary":
        return [not rotary for rotary in _listed_rotary(config, depth)]
    if family.sliding == "chunked with rotary":
        return _listed_rotary(config, depth)
    if family.sliding == "even before max_window_layers":
        return [i % 2 == 0 and i < config.number("max_window_layers", least=0) for i in range(depth)]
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
    if family.rotary == "by position_embedding_type":
        return [config.word("position_embedding_type") == "rope"] * len(windows)
    if family.rotary == "unless alibi":
        return [not config.get("alibi")] * len(windows)
    return [family.rotary != "none"] * len(windows)


def _listed_rotary(config: ConfigSection, depth: int) -> list[bool]:
    """Despite its name, no_rope_layers has a 1 for each layer that has a rotary embedding."""
    if (listed := config.get("no_rope_layers")) in (None, []):
        interval = config.number("no_rope_layer_interval", _NO_ROPE_INTERVAL)
        return [(i + 1) % interval != 0 for i in range(depth)]
    if not isinstance(listed, list) or len(listed) < depth:
        raise config.invalid("no_rope_layers", f"a list with an entry for each of the {depth} layers")
    return [bool(entry) for entry in listed[:depth]]
