"""ONNX Runtime's attention operators and position embeddings.

A length that is data is taken at its bound: sequences have no padding, and a cache of fixed size is full after the
step. Attention sinks and the reordering of beams cost next to nothing, and are left out.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import log

import numpy as np

from cdmpp.e2e.operators.attention import append, attend, merge_heads, rotate, split_heads
from cdmpp.e2e.operators.composite import positions
from cdmpp.e2e.operators.quantised import dequantise, quantise
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError
from cdmpp.e2e.operators.structure import take

_ROTARY_BASE = 10_000


def _known(s: Site, length: str) -> int | None:
    value = s.value(length)
    return None if value is None else int(value.item())


def _split(s: Site, x: str, widths: Sequence[int]) -> list[str]:
    if sum(widths) != s.shape(x)[-1]:
        raise s.mismatch(f"a width of {s.shape(x)[-1]} does not divide into queries, keys and values")
    return [s.slice(x, -1, start, stop) for start, stop in pairwise(accumulate(widths, initial=0))]


def _stack(s: Site, x: str, y: str) -> str:
    parts = [s.op("Unsqueeze", part, [0]) for part in (x, y)]
    return s.primitive("Concat", parts, (2, *s.shape(x)), s.dtype(x), axis=0, in_place=True)


def _unstack(s: Site, x: str, axis: int) -> list[str]:
    return [take(s, x, axis, i) for i in range(s.shape(x)[axis])]


def _capacity(s: Site, past: str) -> int:
    return s.shape(past)[2] if past else 0


def _cached(s: Site, past: str, new: str, used: int) -> tuple[str, str]:
    """The first `used` tokens of a cache and the new ones; then the whole cache, which may have room left."""
    if not 0 <= used <= (capacity := _capacity(s, past)):
        raise s.mismatch(f"its lengths call for {used} earlier tokens, and its cache holds {capacity}")
    seen = append(s, past and s.slice(past, 2, 0, used), new)
    total = s.shape(seen)[2]
    return seen, append(s, seen, s.slice(past, 2, total, capacity)) if total < capacity else seen


def _used(s: Site, past: str, new: str, length: str) -> int:
    """How many tokens the cache holds already. An input with that number means that the cache has a fixed size."""
    if not past or not length:
        return _capacity(s, past)
    used = _known(s, length)
    return _capacity(s, past) - s.shape(new)[2] if used is None else used


def _padding_mask(s: Site, mask: str, query: str, keys: int) -> str:
    batch, _, queries, _ = s.shape(query)
    if s.rank(mask) == 1:
        return _length_mask(s, mask, batch, keys)
    if s.rank(mask) == 4:  # for the longest sequence
        mask = s.slice(mask, 2, keys - queries, keys)
    if s.shape(mask)[-1] > keys:
        mask = s.slice(mask, -1, 0, keys)
    return s.cast(s.reshape(mask, s.shape(mask)[0], 1, -1, s.shape(mask)[-1]), "bool")


def _length_mask(s: Site, mask: str, batch: int, keys: int) -> str:
    """A boolean mask, from each sequence's end and perhaps its start. All layers share it."""
    if s.size(mask) not in (batch, 2 * batch, 3 * batch + 2):
        raise s.mismatch("the mask does not suit the batch")
    key = "mask", mask, str(keys)
    if key not in s.draft.conversions:
        place = s.cast(positions(s, keys, 3, 4), s.dtype(mask))
        seen = s.op("Less", place, s.along(s.slice(mask, 0, 0, batch), 0, 4))
        if s.size(mask) == 2 * batch:
            seen = s.op("And", seen, s.op("GreaterOrEqual", place, s.along(s.slice(mask, 0, batch, 2 * batch), 0, 4)))
        s.draft.conversions[key] = seen
    return s.draft.conversions[key]


def _multi_head(s: Site, qkv: Sequence[str], past: Sequence[str], used: int, mask: str, bias: str) -> list[str]:
    """The output, the two caches and the scores."""
    query = qkv[0]
    (key, keys), (value, values) = (_cached(s, old, new, used) for old, new in zip(past, qkv[1:], strict=True))
    masks = [bias, mask and _padding_mask(s, mask, query, s.shape(key)[2])]
    high = used if s.attr("unidirectional") else None
    output, scores = attend(s, query, key, value, scale=s.attr("scale"), masks=masks, high=high)
    return [merge_heads(s, output), keys, values, scores[2]]


def _self_attention(s: Site, projected: str, mask: str, past: str, bias: str = "", length: str = "") -> list[str]:
    widths = s.attr("qkv_hidden_sizes") or [s.shape(projected)[-1] // 3] * 3
    qkv = [split_heads(s, x, s.attr("num_heads")) for x in _split(s, projected, widths)]
    caches = _unstack(s, past, 0) if past else ["", ""]
    used = _used(s, caches[0], qkv[1], length)
    if s.attr("do_rotary"):
        _, _, tokens, width = s.shape(qkv[0])
        width = s.attr("rotary_embedding_dim") or width
        rates = s.const(_ROTARY_BASE ** (-np.arange(0, width, 2) / width), "float32")
        angles = s.op("Mul", s.op("Add", s.cast(positions(s, tokens, 0, 2), "float32"), used), rates)
        qkv[:2] = (rotate(s, x, s.op("Cos", angles), s.op("Sin", angles), interleaved=False) for x in qkv[:2])
    output, keys, values, _ = _multi_head(s, qkv, caches, used, mask, bias)
    return [output, _stack(s, keys, values) if s.wants(1) else ""]


def _attention(s: Site) -> list[str]:
    projected = s.add(s.op("MatMul", *s.inputs[:2]), s.input(2))
    return _self_attention(s, projected, *map(s.input, range(3, 7)))


def _quantised_attention(s: Site) -> list[str]:
    x, weight = (dequantise(s, s.inputs[i], s.inputs[i + 3], s.input(i + 6), axis=-1) for i in (0, 1))
    return _self_attention(s, s.add(s.op("MatMul", x, weight), s.inputs[2]), s.input(5), s.input(8))


def _heads(s: Site, bias: str) -> list[str]:
    """Queries, keys and values from the first three inputs, however they are packed."""
    heads, given = s.attr("num_heads"), [x for x in s.inputs[:3] if x]
    if len(given) == 1 and s.rank() == 3:
        given = _split(s, s.add(given[0], bias), [s.shape()[-1] // 3] * 3)
        bias = ""
    elif s.rank(given[-1]) == 5:
        given[-1:] = (s.reshape(x, *s.shape(x)[:2], -1) for x in _unstack(s, given[-1], 3))
    query, key, value = given
    widths = [s.shape(x)[-1] * (heads if s.rank(x) == 4 else 1) for x in (query, key, value)]
    biases = _split(s, bias, widths) if bias else [""] * 3
    # Keys and values that come as heads were projected in an earlier step, bias and all.
    return [x if s.rank(x) == 4 else split_heads(s, s.add(x, b), heads) for x, b in zip(given, biases, strict=True)]


def _separate_heads(s: Site, bias: int, mask: int) -> list[str]:
    """`bias` and `mask` are indices of inputs. From the mask on, both operators have the same inputs."""
    qkv, (padding, added, *past, length) = _heads(s, s.input(bias)), map(s.input, range(mask, mask + 5))
    return _multi_head(s, qkv, past, _used(s, past[0], qkv[1], length), padding, added)


def _rotary_tables(s: Site, tables: Sequence[str], ids: str, tokens: int, start: int = 0) -> list[str]:
    """The cosines and sines, as [batch or 1, tokens, angles]. A single id is the first token's position."""
    if ids and s.size(ids) >= tokens:
        return [s.op("Gather", table, s.reshape(ids, -1, tokens)) for table in tables]
    if ids:
        return _rotary_tables(s, tables, s.op("Add", s.reshape(ids, -1, 1), positions(s, tokens, 1, 2)), tokens)
    if start + tokens > s.shape(tables[0])[0]:
        raise s.mismatch(f"it has rotary embeddings for {s.shape(tables[0])[0]} positions")
    return [s.op("Unsqueeze", s.slice(table, 0, start, start + tokens), [0]) for table in tables]


def _rotary_embedding(s: Site) -> str:
    x, half = s.inputs[0], s.attr("rotary_embedding_dim", 0) // 2 or s.shape(2)[1]
    if s.rank() == 3:
        x = s.reshape(x, *s.shape()[:2], s.attr("num_heads") or s.shape()[2] // (2 * half), -1)
    heads_axis, tokens_axis = (2, 1) if s.rank() == 3 else (1, 2)
    tables = [s.slice(table, 1, 0, half) for table in s.inputs[2:4]]
    tables = _rotary_tables(s, tables, s.inputs[1], s.shape()[tokens_axis])
    cos, sin = (s.op("Unsqueeze", table, [heads_axis]) for table in tables)
    return s.reshape(rotate(s, x, cos, sin, interleaved=bool(s.attr("interleaved"))), *s.shape())


def _total_length(s: Site, new: int) -> int:
    """The tokens after this step. Where that is data, only the stated shapes tell a fixed cache from a growing one."""
    if (total := _known(s, s.input(6))) is not None:
        return total
    capacity = _capacity(s, s.input(3))
    fixed = capacity >= new and s.wants(1) and s.types[1].static == s.shape(3)
    return capacity if fixed else capacity + new


def _grouped_heads(s: Site) -> list[str]:
    counts, qkv = [s.attr("num_heads"), s.attr("kv_num_heads"), s.attr("kv_num_heads")], s.inputs[:3]
    if not s.input(1):
        qkv = _split(s, qkv[0], [s.shape()[-1] // sum(counts) * count for count in counts])
    qkv = [split_heads(s, x, count) for x, count in zip(qkv, counts, strict=True)]
    for i, part in enumerate("qk"):
        if weight := s.input(14 + i):
            epsilon = s.attr(f"{part}_norm_epsilon", s.attr("qk_norm_epsilon", 1e-6))
            qkv[i] = s.op("RMSNormalization", qkv[i], weight, epsilon=epsilon)
    return qkv


def _grouped_cache(s: Site, past: str, new: str, scale: str, used: int) -> tuple[str, str]:
    if not (past and scale):
        return _cached(s, past, new, used)
    if s.attr("kv_cache_bit_width") == 4:
        raise UnsupportedError
    scale = scale if s.size(scale) == 1 else s.reshape(scale, 1, s.shape(new)[1], 1, -1)
    seen, whole = _cached(s, past, quantise(s, new, scale, dtype=s.dtype(past)), used)
    return dequantise(s, seen, scale, dtype=s.dtype(new)), whole


def _group_query_attention(s: Site) -> list[str]:
    query, key, value = _grouped_heads(s)
    queries, new = s.shape(query)[2], s.shape(key)[2]
    total = _total_length(s, new)
    if s.attr("do_rotary"):
        tables = _rotary_tables(s, s.inputs[7:9], s.input(9), queries, total - queries)
        cos, sin = (s.op("Unsqueeze", table, [1]) for table in tables)
        interleaved = bool(s.attr("rotary_interleaved"))
        query, key = (rotate(s, x, cos, sin, interleaved=interleaved) if s.size(x) else x for x in (query, key))
    kept = min(total, max(new, _capacity(s, s.input(3)))) if s.attr("sliding_window_cache") else total
    (key, keys), (value, values) = (
        _grouped_cache(s, s.input(3 + i), x, s.input(12 + i), kept - new) for i, x in enumerate((key, value))
    )
    window, last = s.attr("local_window_size", -1), kept - queries
    output, scores = attend(
        s,
        query,
        key,
        value,
        scale=s.attr("scale"),
        softcap=s.attr("softcap", 0.0),
        masks=[s.input(10) and s.slice(s.inputs[10], -1, total - kept, total)],
        low=last - window + 1 if 0 < window < kept else None,
        high=last if s.attr("causal", 1) else None,
    )
    return [merge_heads(s, output), keys, values, scores[3 if s.attr("qk_output") == 2 else 0]]


def _relative_position_bias(s: Site) -> str:
    """T5's buckets: one for each short distance, and then ever wider ones."""
    (buckets, heads), (queries,), (keys,) = s.shape(), s.operand(1), s.operand(2)
    table = s.reshape(s.inputs[0], 1, heads, buckets)  # It is stored by columns.
    behind = s.cast(s.op("Sub", positions(s, queries, 0, 2), positions(s, keys, 1, 2)), "float32")
    both_ways = s.attr("is_bidirectional")
    buckets //= 2 if both_ways else 1
    distance, exact = s.op("Abs" if both_ways else "Relu", behind), buckets // 2
    rate = (buckets - exact) / log(s.attr("max_distance") / exact)
    far = s.op("Add", s.op("Mul", s.op("Log", s.op("Div", s.op("Max", distance, exact), exact)), rate), exact)
    bucket = s.op("Where", s.op("Less", distance, exact), distance, s.op("Min", far, buckets - 1))
    if both_ways:
        bucket = s.op("Where", s.op("Less", behind, 0), s.op("Add", bucket, buckets), bucket)
    return s.op("Gather", table, s.cast(bucket, "int64"), axis=2)


RULES: dict[str, Rule] = {
    **dict.fromkeys(["Attention", "DecoderMaskedSelfAttention"], _attention),
    "DecoderMaskedMultiHeadAttention": lambda s: _separate_heads(s, bias=10, mask=3),
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": lambda s: _separate_heads(s, bias=3, mask=4),
    "QAttention": _quantised_attention,
    "RelativePositionBias": _relative_position_bias,
    "RotaryEmbedding": _rotary_embedding,
}
