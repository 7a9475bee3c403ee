"""Attention operators, spelt out so that fusion finds them as it finds any exporter's. Heads are the second axis."""

from collections.abc import Sequence
from typing import NamedTuple

from cdmpp.e2e.operators.composite import band, positions
from cdmpp.e2e.operators.site import Rule, Site

MASKED = -6e4  # fits in fp16


class Attended(NamedTuple):
    output: str
    scores: tuple[str, str, str, str]  # scaled; then capped; then masked; then after the softmax


def split_heads(s: Site, x: str, heads: int) -> str:
    """From [batch, tokens, width]."""
    batch, tokens, width = s.shape(x)
    return s.transpose(s.reshape(x, batch, tokens, heads, width // heads), 0, 2, 1, 3)


def merge_heads(s: Site, x: str) -> str:
    batch, heads, tokens, width = s.shape(x)
    return s.reshape(s.transpose(x, 0, 2, 1, 3), batch, tokens, heads * width)


def append(s: Site, past: str, new: str) -> str:
    """The cache with the new tokens. A runtime with a fused operator writes them in place, and copies nothing."""
    if not past or not s.size(past):
        return new
    batch, heads, tokens, width = s.shape(new)
    if s.shape(past)[:2] + s.shape(past)[3:] != (batch, heads, width):
        raise s.mismatch("the cache does not suit the new keys and values")
    shape = batch, heads, s.shape(past)[2] + tokens, width
    return s.primitive("Concat", [past, new], shape, s.dtype(new), axis=2, in_place=True)


def attend(
    s: Site,
    query: str,
    key: str,
    value: str,
    *,
    scale: float | None = None,
    softcap: float = 0.0,
    masks: Sequence[str] = (),
    low: int | None = None,
    high: int | None = None,
) -> Attended:
    """Query i sees key j if `low` <= j - i <= `high`. A mask is added, or if boolean is true where a key is seen."""
    heads = s.shape(query)[1]
    scores = s.op("MatMul", query, s.transpose(_shared(s, key, heads), 0, 1, 3, 2))
    scaled = s.op("Mul", scores, scale or s.shape(query)[3] ** -0.5)
    capped = masked = s.op("Mul", s.op("Tanh", s.op("Div", scaled, softcap)), softcap) if softcap else scaled
    for mask in filter(None, masks):
        boolean = s.dtype(mask) == "bool"
        masked = s.op("Where", mask, masked, MASKED) if boolean else s.add(masked, s.cast(mask, s.dtype(masked)))
    if (low, high) != (None, None):
        masked = band(s, masked, low, high, MASKED)
    weights = s.op("Softmax", masked)
    output = s.op("MatMul", s.cast(weights, s.dtype(value)), _shared(s, value, heads))
    return Attended(s.cast(output, s.dtype(query)), (scaled, capped, masked, weights))


def _shared(s: Site, x: str, heads: int) -> str:
    batch, own, *rest = s.shape(x)
    if own == heads:
        return x
    if heads % own:
        raise s.mismatch(f"{heads} query heads cannot share {own} key heads")
    repeated = s.op("Expand", s.reshape(x, batch, own, 1, *rest), [batch, own, heads // own, *rest])
    return s.reshape(repeated, batch, heads, *rest)


def rotate(s: Site, x: str, cos: str, sin: str, *, interleaved: bool) -> str:
    """The rotary embedding. `cos` and `sin` broadcast against half of the leading part of the last axis of `x`."""
    *lead, width = s.shape(x)
    half = s.shape(cos)[-1]
    part = x if width == 2 * half else s.slice(x, -1, 0, 2 * half)
    axis = -1 if interleaved else -2
    pairs = s.reshape(part, *lead, *((half, 2) if interleaved else (2, half)))
    a, b = (s.slice(pairs, axis, i, i + 1) for i in (0, 1))
    cos, sin = (s.op("Unsqueeze", s.cast(table, s.dtype(x)), [axis]) for table in (cos, sin))
    swapped = s.op("Concat", s.op("Neg", b), a, axis=axis)
    turned = s.reshape(s.op("Add", s.op("Mul", pairs, cos), s.op("Mul", swapped, sin)), *lead, 2 * half)
    return turned if width == 2 * half else s.op("Concat", turned, s.slice(x, -1, 2 * half, width), axis=-1)


def _rotary_embedding(s: Site) -> str:
    cos, sin = (s.op("Gather", table, s.inputs[3]) if s.input(3) else table for table in s.inputs[1:3])
    x = s.inputs[0] if s.rank() == 4 else s.reshape(s.inputs[0], *s.shape()[:2], s.attr("num_heads"), -1)
    cos, sin = (s.op("Unsqueeze", table, [1 if s.rank() == 4 else 2]) for table in (cos, sin))
    return s.reshape(rotate(s, x, cos, sin, interleaved=bool(s.attr("interleaved"))), *s.shape())


def _attention(s: Site) -> list[str]:
    query, key, value = s.inputs[:3]
    if s.rank() == 3:
        query = split_heads(s, query, s.attr("q_num_heads"))
        key, value = (split_heads(s, x, s.attr("kv_num_heads")) for x in (key, value))
    key, value = append(s, s.input(4), key), append(s, s.input(5), value)
    length, masks = s.shape(key)[2], [s.input(3)]
    if masks[0] and s.shape(3)[-1] not in (1, length):
        fill = s.const(0 if s.dtype(3) == "bool" else MASKED, s.dtype(3))
        masks = [s.op("Pad", masks[0], [0, length - s.shape(3)[-1]], fill, [-1])]
    offset = s.shape(4)[2] if s.input(4) else 0
    if s.input(6):  # The lengths are data, and their bound is a full cache.
        masks.append(s.op("Less", positions(s, length, 3, 4), s.along(s.inputs[6], 0, 4)))
        offset = length - s.shape(query)[2]
    left, right = s.attr("left_window_size", -1), 0 if s.attr("is_causal") else s.attr("right_window_size", -1)
    low, high = offset - left if left >= 0 else None, offset + right if right >= 0 else None
    options = {"scale": s.attr("scale"), "softcap": s.attr("softcap", 0.0)}
    output, scores = attend(s, query, key, value, masks=masks, low=low, high=high, **options)
    return [merge_heads(s, output) if s.rank() == 3 else output, key, value, scores[s.attr("qk_matmul_output_mode", 0)]]


RULES: dict[str, Rule] = {"Attention": _attention, "RotaryEmbedding": _rotary_embedding}
