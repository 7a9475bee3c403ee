"""The sizes of the blocks that a Llama lacks: experts, latent attention and recurrences."""

from math import ceil
from typing import NamedTuple

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models.families import RecurrentKind
from cdmpp.zoo.language_models.section import ConfigSection

_WIDTH_PER_STEP_RANK = 16  # Mamba's rule for a mamba_dt_rank of "auto"


class Experts(NamedTuple):
    routed: int
    chosen: int  # for each token
    width: int  # of their input and output
    hidden: int
    shared_hidden: int  # of the shared experts together, or 0


class Latent(NamedTuple):
    rank: int  # of the compressed keys and values
    query_rank: int | None
    plain_dim: int  # the part of a query or key head that has no rotary embedding
    rotary_dim: int
    value_dim: int


class Recurrence(NamedTuple):
    """Mamba's B and C are keys and queries, its groups are key heads, and its state size is a key's."""

    kind: RecurrentKind
    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    taps: int  # of the convolution before it
    conv_bias: bool
    step_rank: int = 0  # of the first Mamba's projection for its step sizes


def read_experts(config: ConfigSection, width: int, dense_hidden: int) -> Experts:
    count, hidden = config.number("num_experts"), config.number("moe_intermediate_size", dense_hidden)
    shared = config.number("n_shared_experts", 0, least=0) * hidden
    return Experts(
        routed=count,
        chosen=config.number("num_experts_per_tok", most=count),
        width=config.number("moe_latent_size", width),
        hidden=hidden,
        shared_hidden=config.number("shared_expert_intermediate_size", shared, least=0),
    )


def read_latent(config: ConfigSection) -> Latent:
    dims = map(config.number, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
    return Latent(config.number("kv_lora_rank"), config.limit("q_lora_rank"), *dims)


def read_recurrence(config: ConfigSection, kind: RecurrentKind, width: int) -> Recurrence:
    def number_or_auto(key: str, auto: int) -> int:
        return auto if config.word(key) == "auto" else config.number(key, auto)

    if kind == "gated delta":
        keys = config.number("linear_num_key_heads"), config.number("linear_key_head_dim")
        values = config.number("linear_num_value_heads"), config.number("linear_value_head_dim")
        sizes = Recurrence(kind, *keys, *values, config.number("linear_conv_kernel_dim"), conv_bias=False)
    else:
        inner, state = config.number("mamba_expand") * width, config.number("mamba_d_state")
        conv = config.number("mamba_d_conv"), bool(config.get("mamba_conv_bias"))
        if kind == "mamba":  # Each channel decays at its own rate, so it is a head.
            rank = number_or_auto("mamba_dt_rank", ceil(width / _WIDTH_PER_STEP_RANK))
            return Recurrence(kind, 1, state, inner, 1, *conv, rank)
        heads = config.number("mamba_n_heads")
        head_dim = number_or_auto("mamba_d_head", max(inner // heads, 1))
        sizes = Recurrence(kind, config.number("mamba_n_groups"), state, heads, head_dim, *conv)
    if sizes.value_heads % sizes.key_heads:
        raise ModelError(
            f"In {config.label}, the {sizes.value_heads} heads of a recurrent layer cannot share"
            f" {sizes.key_heads} key heads or groups."
        )
    return sizes
