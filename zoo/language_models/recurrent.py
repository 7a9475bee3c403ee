"""Write a state-space or linear-attention layer. The graph has the products and the traffic of one, not its values.

An engine overwrites the states where they lie, so they are inputs of the model and no outputs.
"""

from math import gcd

from cdmpp.zoo.language_models.block_sizes import Recurrence
from cdmpp.zoo.language_models.writer import Writer
from cdmpp.zoo.networks.builder import Builder

_CHUNK = 64  # the tokens of a prompt that attend to each other directly, between two updates of the state
_COPIES_OF_ONE_KEY_HEAD = 8  # Engines copy a single key head, so that the GPUs of a server can share its value heads.


def recurrent(w: Writer, index: int, x: str, sizes: Recurrence) -> str:
    b, width, name = w.builder, w.shape.width, f"layers.{index}.recurrent"
    keys, inner = sizes.key_heads * sizes.key_dim, sizes.value_heads * sizes.value_dim
    channels = inner if sizes.kind == "mamba" else 2 * keys + inner
    gate = w.linear(f"{name}.gate_proj", x, width, inner, module=f"{name}.in_proj")
    mixed = _convolution(w, index, w.linear(f"{name}.in_proj", x, width, channels), channels, sizes)
    if sizes.kind == "mamba":
        selection = w.linear(f"{name}.x_proj", mixed, inner, 2 * keys + sizes.step_rank)
        query, key, step = b.split(f"{name}.parts", selection, keys, keys, sizes.step_rank)
        value, step = mixed, w.spared_linear(f"{name}.dt_proj", step, sizes.step_rank, inner, bias=True)
    else:
        query, key, value = b.split(f"{name}.parts", mixed, keys, keys, inner)
        step = w.spared_linear(f"{name}.dt_proj", x, width, sizes.value_heads, bias=True)
    if sizes.kind == "gated delta":
        rate = b.op(f"{name}.rate", "Sigmoid", w.spared_linear(f"{name}.rate_proj", x, width, sizes.value_heads))
        step = b.op(f"{name}.step", "Mul", step, rate)
    decay = b.reshape(f"{name}.decay_heads", b.op(f"{name}.decay", "Exp", step), [0, 0, -1, 1])
    decay = b.op(f"{name}.decays", "Expand", decay, b.constant(f"{name}.decays.shape", [1, 1, 1, sizes.value_dim]))

    # The value heads that share a key head lie side by side, as one wide head.
    groups = sizes.key_heads if sizes.key_heads > 1 else gcd(sizes.value_heads, _COPIES_OF_ONE_KEY_HEAD)
    state = b.input(f"past_key_values.{index}.state", ["batch", groups, sizes.key_dim, inner // groups])

    def grouped(own: str, y: str) -> str:
        y = b.reshape(f"{own}_heads", y, [0, 0, sizes.key_heads, -1])
        return b.op(f"{own}_grouped", "Expand", y, b.constant(f"{own}_grouped.shape", [1, 1, groups, 1]))

    query, key = grouped(f"{name}.q", query), grouped(f"{name}.k", key)
    value = b.reshape(f"{name}.v_grouped", value, [0, 0, groups, -1])
    decay = b.reshape(f"{name}.decay_grouped", decay, [0, 0, groups, -1])
    tokens = b.length(f"{name}.tokens", x, 1)
    y = b.if_equal(
        name,
        tokens,
        1,
        lambda: _one_token(b, f"{name}.update", query, key, value, decay, state),
        lambda: _in_chunks(b, f"{name}.scan", query, key, value, decay, state, tokens),
    )
    y = b.op(f"{name}.gated", "Mul", b.reshape_as(f"{name}.merged", y, x, [-1]), w.silu(f"{name}.gate", gate))
    if sizes.kind != "mamba":
        size = sizes.value_dim if sizes.kind == "gated delta" else inner // sizes.key_heads
        y = w.norm(f"{name}.norm", b.reshape(f"{name}.norm_groups", y, [0, 0, -1, size]), size)
        y = b.reshape(f"{name}.norm_merged", y, [0, 0, -1])
    return w.linear(f"{name}.out_proj", y, inner, width)


def _convolution(w: Writer, index: int, x: str, channels: int, sizes: Recurrence) -> str:
    """A causal convolution of each channel along the tokens, as a sum of shifted copies."""
    b, name = w.builder, f"layers.{index}.recurrent.conv"
    earlier = b.input(f"past_key_values.{index}.conv", ["batch", sizes.taps, channels])
    x, terms = b.op(f"{name}.history", "Concat", earlier, x, axis=1), []
    for tap in range(1, sizes.taps + 1):
        shifted = b.slice(f"{name}.{tap}.shifted", x, tap, tap - sizes.taps or None, axis=1)
        terms.append(b.op(f"{name}.{tap}", "Mul", shifted, b.weight(f"{name}.{tap}.weight", channels)))
    if sizes.conv_bias:
        terms.append(b.weight(f"{name}.bias", channels))
    return w.silu(name, b.op(name, "Sum", *terms))


def _one_token(b: Builder, name: str, query: str, key: str, value: str, decay: str, state: str) -> str:
    """The state decays, takes in the key times the value, and is read by the query."""
    rows = {"q": query, "v": value, "decay": decay}
    query, value, decay = (b.transpose(f"{name}.{part}", x, 0, 2, 1, 3) for part, x in rows.items())
    new = b.op(f"{name}.new", "Mul", b.transpose(f"{name}.k", key, 0, 2, 3, 1), value)
    state = b.op(f"{name}.state", "Add", b.op(f"{name}.kept", "Mul", state, decay), new)
    return b.op(name, "MatMul", query, state)


def _in_chunks(b: Builder, name: str, query: str, key: str, value: str, decay: str, state: str, tokens: str) -> str:
    """Tokens attend within their chunk, and read the state that the chunks before it have left."""
    zero, axis, chunk = (b.constant(f"{name}.{x}", [n]) for x, n in (("zero", 0), ("axis", 1), ("chunk", _CHUNK)))
    missing = b.op(f"{name}.missing", "Mod", b.op(f"{name}.negated", "Neg", tokens), chunk)
    pads = b.op(f"{name}.pads", "Concat", zero, missing, axis=0)
    leading = b.length(f"{name}.batch", query, 0), b.constant(f"{name}.chunks", [-1, _CHUNK])

    def chunked(own: str, x: str) -> str:
        """To [batch, chunks, heads, tokens, size]."""
        shape = b.op(f"{own}.shape", "Concat", *leading, b.op(f"{own}.heads", "Shape", x, start=2), axis=0)
        x = b.op(f"{own}.chunks", "Reshape", b.op(f"{own}.padded", "Pad", x, pads, "", axis), shape)
        return b.transpose(own, x, 0, 1, 3, 2, 4)

    query, value = chunked(f"{name}.q", query), chunked(f"{name}.v", b.op(f"{name}.decayed", "Mul", value, decay))
    key = b.transpose(f"{name}.k_columns", chunked(f"{name}.k", key), 0, 1, 2, 4, 3)
    within = b.op(f"{name}.within", "MatMul", b.op(f"{name}.scores", "MatMul", query, key), value)
    initial = b.op(f"{name}.initial", "Unsqueeze", state, axis)
    states = b.op(f"{name}.states", "Add", b.op(f"{name}.new", "MatMul", key, value), initial)
    y = b.op(name, "Add", within, b.op(f"{name}.earlier", "MatMul", query, states))
    shape = b.op(
        f"{name}.shape",
        "Concat",
        leading[0],
        b.constant(f"{name}.any", [-1]),
        b.op(f"{name}.heads", "Shape", decay, start=2),
        axis=0,
    )
    y = b.op(f"{name}.joined", "Reshape", b.transpose(f"{name}.by_token", y, 0, 1, 3, 2, 4), shape)
    return b.op(f"{name}.unpadded", "Slice", y, zero, tokens, axis)
