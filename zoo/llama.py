"""A Llama-style decoder with a KV cache, from a Hugging Face config.json, as a serving engine runs it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto

from cdmpp.errors import ModelError
from cdmpp.zoo import families
from cdmpp.zoo.builder import Builder
from cdmpp.zoo.networks import Network

_OPSET = 25
_MOST_LAYERS = 10_000
_DTYPES = {
    "float16": ("fp16", TensorProto.FLOAT16),
    "bfloat16": ("bf16", TensorProto.BFLOAT16),
    "float32": ("fp32", TensorProto.FLOAT),
}
_WORDS = {"true": True, "false": False, "null": None}


@dataclass(frozen=True)
class _Shape:
    family: str
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    positions: int
    windows: tuple[int | None, ...]  # of each layer's attention
    tied: bool
    attention_bias: bool
    mlp_bias: bool


def from_config(config: Mapping[str, Any], label: str) -> Network:
    notes = ["The graph is built from the config as an engine would run it, with logits for the last token only."]
    if isinstance(config.get("text_config"), dict):
        config = families.text_model(config)
        notes.append("Only the language model of text_config is priced, without any image or audio encoder.")
    config = {key: _unquoted(value) for key, value in config.items()}
    warnings = families.check(config, label)
    shape = _read(config, label)
    stated = str(config.get("dtype") or config.get("torch_dtype") or "float16").removeprefix("torch.")
    if stated not in _DTYPES:
        raise ModelError(f"{label} has the dtype {stated}. cdmpp builds decoders in {', '.join(_DTYPES)}.")
    dtype, elem_type = _DTYPES[stated]
    weight_dtype = _weight_dtype(config.get("quantization_config"))
    if config.get("quantization_config") and not weight_dtype:
        notes.append(
            "Its quantization_config is not one of 4 or 8 bits that cdmpp knows. Use --weight-dtype or --dtype."
        )
    limit = shape.positions if "max_position_embeddings" in config else None
    return Network(_build(shape, elem_type), {}, True, limit, dtype, weight_dtype, tuple(notes), warnings)


def _unquoted(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else _WORDS.get(text, value)


def _weight_dtype(quantisation: object) -> str | None:
    stated = quantisation if isinstance(quantisation, dict) else {}
    bits = [
        n for n in (4, 8) if n in (_unquoted(stated.get("bits")), stated.get("w_bit")) or stated.get(f"load_in_{n}bit")
    ]
    return f"int{bits[0]}" if bits else None


def _read(config: Mapping[str, Any], label: str) -> _Shape:
    def number(key: str, default: int | None = None, most: int = 2**31) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None:
            raise ModelError(f"{label} is not the config.json of a Llama-style model: it has no {key}.")
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not 1 <= value <= most:
            raise ModelError(f"In {label}, {key} must be a whole number from 1 to {most:,}, not {value!r}.")
        return int(value)

    family = families.family_of(config)
    width, heads = number("hidden_size"), number("num_attention_heads")
    layers, kv_heads = number("num_hidden_layers", most=_MOST_LAYERS), number("num_key_value_heads", heads)
    hidden, vocabulary = number("intermediate_size"), number("vocab_size")
    if heads % kv_heads:
        raise ModelError(f"In {label}, num_attention_heads ({heads}) is no multiple of num_key_value_heads.")
    if width % heads and not config.get("head_dim"):
        raise ModelError(f"In {label}, hidden_size ({width}) is no multiple of num_attention_heads ({heads}).")

    slides = config.get("sliding_window") and config.get("use_sliding_window", True)
    window = number("sliding_window") if slides else None
    kinds = config.get("layer_types")
    if not isinstance(kinds, list):
        every = number("sliding_window_pattern", families.FULL_ATTENTION_EVERY.get(family, layers + 1))
        kinds = ["sliding_attention" if (i + 1) % every else "full_attention" for i in range(layers)]
    if len(kinds) != layers or any(kind not in ("sliding_attention", "full_attention") for kind in kinds):
        raise ModelError(f"In {label}, layer_types must give full_attention or sliding_attention for each layer.")
    return _Shape(
        family=family,
        width=width,
        hidden=hidden,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=number("head_dim", width // heads),
        vocabulary=vocabulary,
        positions=number("max_position_embeddings", 4096),
        windows=tuple(window if kind == "sliding_attention" else None for kind in kinds),
        tied=bool(config.get("tie_word_embeddings", family in families.TIED)),
        attention_bias=bool(config.get("attention_bias")),
        mlp_bias=bool(config.get("mlp_bias")),
    )


def _build(shape: _Shape, elem_type: int) -> onnx.ModelProto:
    b, width = Builder(elem_type, _OPSET), shape.width
    ids, positions = (b.input(name, ["batch", "seq"], TensorProto.INT64) for name in ("input_ids", "position_ids"))
    table = b.weight("embed_tokens.weight", shape.vocabulary, width)
    x = b.op("embed_tokens", "Gather", table, ids)
    angles = [
        b.op(
            f"rotary.{part}",
            "Gather",
            b.weight(f"rotary.{part}.table", shape.positions, shape.head_dim // 2),
            positions,
        )
        for part in ("cos", "sin")
    ]
    caches = []
    for layer, window in enumerate(shape.windows):
        name = f"layers.{layer}"
        y, *present = _attention(b, layer, _norm(b, f"{name}.input_norm", x, width), shape, angles, window)
        x = _residual(b, f"{name}.self_attn", x, y, shape)
        y = _mlp(b, f"{name}.mlp", _norm(b, f"{name}.post_attention_norm", x, width), shape)
        x = _residual(b, f"{name}.mlp", x, y, shape)
        caches += present
    x = _norm(b, "norm", b.op("last", "Gather", x, b.constant("last.index", [-1]), axis=1), width)
    head = (
        b.op("lm_head.tied", "Transpose", table) if shape.tied else b.weight("lm_head.weight", width, shape.vocabulary)
    )
    return b.model(shape.family, b.op("lm_head", "MatMul", x, head), *caches)


def _norm(b: Builder, name: str, x: str, width: int) -> str:
    return b.op(name, "RMSNormalization", x, b.weight(f"{name}.weight", width))


def _residual(b: Builder, name: str, x: str, y: str, shape: _Shape) -> str:
    y = _norm(b, f"{name}.output_norm", y, shape.width) if shape.family in families.NORMED_OUTPUTS else y
    return b.op(f"{name}.residual", "Add", x, y)


def _attention(b: Builder, layer: int, x: str, shape: _Shape, angles: list[str], window: int | None) -> list[str]:
    name, size = f"layers.{layer}.self_attn", shape.head_dim
    biased = shape.attention_bias or shape.family in families.BIASED_QKV

    def projected(part: str, heads: int) -> str:
        y = b.linear(f"{name}.{part}_proj", x, shape.width, heads * size, bias=biased)
        if part == "v":
            return y
        if shape.family in families.NORMED_QK:
            y = _norm(b, f"{name}.{part}_norm", b.reshape(f"{name}.{part}_heads", y, [0, 0, heads, size]), size)
            y = b.reshape(f"{name}.{part}_merged", y, [0, 0, -1])
        return b.op(f"{name}.{part}_rotary", "RotaryEmbedding", y, *angles, num_heads=heads)

    operands = projected("q", shape.heads), projected("k", shape.kv_heads), projected("v", shape.kv_heads)
    cached: list[int | str] = ["batch", shape.kv_heads, f"min(past, {window})" if window else "past", size]
    past = [b.input(f"past_key_values.{layer}.{part}", cached) for part in ("key", "value")]
    heads = {"q_num_heads": shape.heads, "kv_num_heads": shape.kv_heads}
    present = [f"present.{layer}.{part}" for part in ("key", "value")]
    left = window - 1 if window else -1
    y = b.op(name, "Attention", *operands, "", *past, more=present, is_causal=1, left_window_size=left, **heads)
    return [b.linear(f"{name}.o_proj", y, shape.heads * size, shape.width, bias=shape.attention_bias), *present]


def _mlp(b: Builder, name: str, x: str, shape: _Shape) -> str:
    """Engines run the gate's product and the other as one."""
    both = b.linear(f"{name}.gate_up_proj", x, shape.width, 2 * shape.hidden, bias=shape.mlp_bias)
    gate = b.op(f"{name}.gate", "Split", both, more=[f"{name}.up"], axis=-1, num_outputs=2)
    if shape.family.startswith("gemma"):
        y = b.op(f"{name}.act", "Gelu", gate, approximate="tanh")
    else:
        y = b.op(f"{name}.act", "Mul", gate, b.op(f"{name}.sigmoid", "Sigmoid", gate))
    y = b.op(f"{name}.gated", "Mul", y, f"{name}.up")
    return b.linear(f"{name}.down_proj", y, shape.hidden, shape.width, bias=shape.mlp_bias)
