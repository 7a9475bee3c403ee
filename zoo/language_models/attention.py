"""Write a layer's attention: with heads of keys and values, or with a latent that all heads share."""

from cdmpp.zoo.language_models.block_sizes import Latent
from cdmpp.zoo.language_models.layer_kinds import Layer
from cdmpp.zoo.language_models.writer import Writer


def attention(w: Writer, index: int, layer: Layer, x: str, angles: list[str]) -> str:
    b, shape, name = w.builder, w.shape, f"layers.{index}.self_attn"
    if shape.latent:
        return _latent_attention(w, index, shape.latent, x, angles)
    inner = shape.heads * shape.head_dim

    def projected(part: str, heads: int) -> str:
        y = w.linear(f"{name}.{part}_proj", x, shape.width, heads * shape.head_dim, bias=shape.qkv_bias)
        if part != "v" and shape.norms_qk:
            y = _head_norm(w, f"{name}.{part}", y, heads)
        if part != "v" and layer.rotary:
            y = b.op(f"{name}.{part}_rotary", "RotaryEmbedding", y, *angles, num_heads=heads)
        return y

    query = projected("q", shape.heads)
    key, past_key, present_key = w.cached(index, "key", projected("k", shape.kv_heads), shape.head_dim, layer.window)
    value = projected("v", shape.kv_heads)
    value, past_value, present_value = w.cached(index, "value", value, shape.head_dim, layer.window)
    y = b.op(
        name,
        "Attention",
        *(query, key, value, "", past_key, past_value),
        more=(present_key, present_value),
        is_causal=1,
        left_window_size=layer.window - 1 if layer.window else -1,
        q_num_heads=shape.heads,
        kv_num_heads=shape.kv_heads,
    )
    if shape.family.gated_attention:
        gate = w.linear(f"{name}.gate", x, shape.width, inner, bias=shape.qkv_bias, module=f"{name}.q_proj")
        y = b.op(f"{name}.gated", "Mul", y, b.op(f"{name}.sigmoid", "Sigmoid", gate))
    return w.linear(f"{name}.o_proj", y, inner, shape.width, bias=shape.output_bias)


def _head_norm(w: Writer, name: str, x: str, heads: int) -> str:
    b, size, kind = w.builder, w.shape.head_dim, w.shape.family.head_norm
    if kind == "across":
        return w.norm(f"{name}_norm", x, heads * size)
    x = b.reshape(f"{name}_heads", x, [0, 0, heads, size])
    x = w.norm(f"{name}_norm", x, *((heads, size) if kind == "each" else (size,)), bias=False)
    return b.reshape(f"{name}_merged", x, [0, 0, -1])


def _latent_attention(w: Writer, index: int, sizes: Latent, x: str, angles: list[str]) -> str:
    """A prompt expands the latent into heads. Later tokens attend to the cached latent itself, as one key head.

    For that, the projection of the keys is absorbed into the queries, and that of the values follows attention.
    """
    b, shape, name = w.builder, w.shape, f"layers.{index}.self_attn"
    heads, cached_dim = shape.heads, sizes.rank + sizes.rotary_dim
    query = _latent_query(w, name, sizes, x, angles)
    both = w.linear(f"{name}.kv_a_proj_with_mqa", x, shape.width, cached_dim, bias=shape.qkv_bias)
    latent, rotary_key = b.split(f"{name}.kv_a", both, sizes.rank, sizes.rotary_dim)
    latent = w.norm(f"{name}.kv_a_norm", latent, sizes.rank)
    rotary_key = b.op(f"{name}.k_rotary", "RotaryEmbedding", rotary_key, *angles, num_heads=1)
    entry = b.op(f"{name}.entry", "Concat", latent, rotary_key, axis=-1)
    entry, past, present = w.cached(index, "latent", entry, cached_dim, None)

    def up_projection(part: str, size: int) -> str:
        w.note_packing(f"{name}.{part}_b_proj.weight", f"{name}.kv_b_proj", sizes.rank, heads * size)
        return b.weight(f"{name}.{part}_b_proj.weight", sizes.rank, heads * size)

    to_keys, to_values = up_projection("k", sizes.plain_dim), up_projection("v", sizes.value_dim)

    def expanded() -> str:
        key = b.reshape(f"{name}.k_heads", b.op(f"{name}.k_b_proj", "MatMul", latent, to_keys), [0, 0, heads, -1])
        shared = b.reshape(f"{name}.k_shared", rotary_key, [0, 0, 1, -1])
        shared = b.op(f"{name}.k_copies", "Expand", shared, b.constant(f"{name}.k_copies.shape", [1, 1, heads, 1]))
        key = b.reshape(f"{name}.k_merged", b.op(f"{name}.k", "Concat", shared, key, axis=-1), [0, 0, -1])
        value = b.op(f"{name}.v_b_proj", "MatMul", latent, to_values)
        return b.op(
            f"{name}.expanded", "Attention", query, key, value, is_causal=1, q_num_heads=heads, kv_num_heads=heads
        )

    def per_head(own: str, y: str, weight: str, *order: int) -> str:
        """[tokens, heads, inputs] by a matrix for each head. `order` makes those of [rank, heads, size]."""
        matrices = b.transpose(f"{own}.matrices", b.reshape(f"{own}.heads", weight, [sizes.rank, heads, -1]), *order)
        y = b.op(own, "MatMul", b.transpose(f"{own}.by_head", y, 1, 0, 2), matrices)
        return b.transpose(f"{own}.by_token", y, 1, 0, 2)

    def absorbed() -> str:
        q = b.reshape(f"{name}.q_heads", query, [-1, heads, sizes.rotary_dim + sizes.plain_dim])
        rotary, plain = b.split(f"{name}.q_parts", q, sizes.rotary_dim, sizes.plain_dim)
        q = b.op(f"{name}.q", "Concat", per_head(f"{name}.k_absorbed", plain, to_keys, 1, 2, 0), rotary, axis=-1)
        value = b.slice(f"{name}.v", entry, 0, sizes.rank, axis=-1)
        past_value = b.slice(f"{name}.past_v", past, 0, sizes.rank, axis=-1)
        y = b.op(
            f"{name}.absorbed",
            "Attention",
            *(b.reshape_as(f"{name}.q_merged", q, x, [-1]), entry, value, "", past, past_value),
            more=(present, f"{present}.value"),
            is_causal=1,
            q_num_heads=heads,
            kv_num_heads=1,
        )
        y = b.reshape(f"{name}.v_heads", y, [-1, heads, sizes.rank])
        return b.reshape_as(f"{name}.v_merged", per_head(f"{name}.v_absorbed", y, to_values, 1, 0, 2), x, [-1])

    y = b.if_equal(name, b.length(f"{name}.cached_tokens", past, 2), 0, expanded, absorbed)
    return w.linear(f"{name}.o_proj", y, heads * sizes.value_dim, shape.width, bias=shape.output_bias)


def _latent_query(w: Writer, name: str, sizes: Latent, x: str, angles: list[str]) -> str:
    shape, outputs = w.shape, w.shape.heads * (sizes.rotary_dim + sizes.plain_dim)
    if rank := sizes.query_rank:
        x = w.norm(f"{name}.q_a_norm", w.linear(f"{name}.q_a_proj", x, shape.width, rank, bias=shape.qkv_bias), rank)
        query = w.linear(f"{name}.q_b_proj", x, rank, outputs)
    else:
        query = w.linear(f"{name}.q_proj", x, shape.width, outputs)
    return w.builder.op(
        f"{name}.q_rotary",
        "RotaryEmbedding",
        query,
        *angles,
        num_heads=shape.heads,
        rotary_embedding_dim=sizes.rotary_dim,
    )
