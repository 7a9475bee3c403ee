"""Attention plugins, and TensorRT's for BERT. The latter work on [tokens, batch, width, 1, 1].

With sequences of varying lengths they work on [all tokens, width, 1, 1], and the lengths are taken to be equal.
"""

from cdmpp.e2e.operators.attention import attend
from cdmpp.e2e.operators.composite import positions
from cdmpp.e2e.operators.plugins.attributes import setting, weight
from cdmpp.e2e.operators.site import Rule, Site
from cdmpp.e2e.operators.structure import take


def _rows(s: Site, x: str) -> str:
    """Without the two last axes of 1, which some exporters leave out."""
    shape = s.shape(x)
    return s.reshape(x, *shape[:-2]) if len(shape) > 3 and shape[-2:] == (1, 1) else x


def _like_input(s: Site, rows: str) -> str:
    return s.reshape(rows, *s.shape(rows), *[1] * (s.rank() - s.rank(rows)))


def _embedding(s: Site) -> list[str]:
    """The second output stands for the mask: how many tokens each sequence has."""
    dtype = "float16" if setting(s, "output_fp16", default=0) else "float32"
    scale, shift = (weight(s, f"bert_embeddings_layernorm_{name}", dtype) for name in ("gamma", "beta"))
    words, types, places = (
        s.reshape(weight(s, f"bert_embeddings_{name}_embeddings", dtype), -1, s.size(scale))
        for name in ("word", "token_type", "position")
    )
    place = s.op("Mod", positions(s, s.shape()[0], 0, s.rank()), s.shape(places)[0])
    total = s.add(*(s.op("Gather", *each) for each in ((words, s.inputs[0]), (types, s.inputs[1]), (places, place))))
    y = s.op("LayerNormalization", total, scale, shift)
    lengths = s.op("ReduceSum", s.inputs[2], [0], keepdims=0) if s.rank() == 2 else s.inputs[2]
    return [s.reshape(y, *s.shape(y), 1, 1), lengths]


def _packed_attention(s: Site) -> str:
    """Each head has its query, key and value side by side."""
    x, heads = _rows(s, s.inputs[0]), setting(s, "num_heads")
    padded = s.rank(x) == 3
    leading = s.shape(x)[:2] if padded else (s.size(2) - 1, s.shape(x)[0] // (s.size(2) - 1))
    parts = s.reshape(x, *leading, heads, 3, -1)
    query, key, value = (s.transpose(take(s, parts, 3, i), *((1, 2, 0) if padded else (0, 2, 1)), 3) for i in range(3))
    masks = []
    if padded and s.input(1) and setting(s, "has_mask", default=1):
        lengths = s.slice(s.reshape(s.inputs[1], leading[1], 1, 1, -1), 3, 0, 1)
        masks.append(s.op("Less", s.cast(positions(s, leading[0], 3, 4), s.dtype(1)), lengths))
    output = attend(s, query, key, value, masks=masks).output
    output = s.transpose(output, *((2, 0, 1) if padded else (0, 2, 1)), 3)
    return _like_input(s, s.reshape(output, *s.shape(x)[:-1], -1))


def _skip_layer_norm(s: Site) -> list[str]:
    scale, shift, bias = (weight(s, name, s.dtype()) for name in ("gamma", "beta", "bias"))
    total = s.add(_rows(s, s.inputs[0]), _rows(s, s.inputs[1]), bias)
    return [_like_input(s, s.op("LayerNormalization", total, scale, shift)), _like_input(s, total)]


def _gelu(s: Site) -> str:
    biased = s.add(_rows(s, s.inputs[0]), weight(s, "bias", s.dtype()))
    return _like_input(s, s.op("Gelu", biased, approximate="tanh"))


def _fully_connected(s: Site) -> str:
    matrix = s.reshape(weight(s, "W", s.dtype()), -1, setting(s, "out_dims"))
    return _like_input(s, s.op("MatMul", _rows(s, s.inputs[0]), matrix))


def _heads_last(s: Site, *operands: str) -> str:
    """Attention on [batch, tokens, heads, width]."""
    query, key, value = (s.transpose(x, 0, 2, 1, 3) for x in operands)
    return s.transpose(attend(s, query, key, value).output, 0, 2, 1, 3)


def _scaled_dot_product(s: Site) -> list[str]:
    """The heads are merged with the batch. The second output holds the weights."""
    query, key, value, *masks = (s.op("Unsqueeze", x, [-3]) for x in s.present)
    output, scores = attend(s, query, key, value, masks=masks)
    return [s.op("Squeeze", x, [1]) for x in (output, scores[-1])]


def _disentangled(s: Site) -> str:
    """DeBERTa's scores: of content with content, plus those with relative positions, from each side."""
    tokens, span = s.shape()[1], setting(s, "span")
    distance = s.op("Sub", positions(s, tokens, 1, 3), positions(s, tokens, 2, 3))
    index = s.op("Expand", s.op("Clip", s.op("Add", distance, span), 0, 2 * span - 1), s.shape())
    by_query, by_key = (s.op("GatherElements", x, index, axis=2) for x in s.inputs[1:3])
    return s.op("Mul", s.add(s.inputs[0], by_query, s.transpose(by_key, 0, 2, 1)), setting(s, "factor"))


RULES: dict[str, Rule] = {
    "CustomEmbLayerNormPluginDynamic": _embedding,
    "CustomFCPluginDynamic": _fully_connected,
    "CustomGeluPluginDynamic": _gelu,
    "CustomQKVToContextPluginDynamic": _packed_attention,
    "CustomSkipLayerNormPluginDynamic": _skip_layer_norm,
    "DisentangledAttention_TRT": _disentangled,
    "fMHA_V2": lambda s: _heads_last(s, *(take(s, s.inputs[0], 3, i) for i in range(3))),
    "fMHCA": lambda s: _heads_last(s, s.inputs[0], *(take(s, s.inputs[1], 3, i) for i in range(2))),
    "ScaledDotProductAttentionTRT": _scaled_dot_product,
}
