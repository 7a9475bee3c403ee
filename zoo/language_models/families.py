"""The families of language models: what their layers have, and what a config means by leaving a key out.

The facts are those of Transformers' classes, and the tests hold them to those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Switch = bool | str  # fixed for the family, or the key of the config that decides
Norm = Literal["rms", "layer", "layer with bias", "layer without weights"]
# One weight for all heads, one for each head, or a norm across the heads.
HeadNorm = Literal["shared", "each", "across"]
# Which layers slide where layer_types does not say.
Sliding = Literal[
    "all",
    "full ends a period",
    "full starts a period",
    "from max_window_layers",
    "even before max_window_layers",
    "without rotary",
    "chunked with rotary",
]
Rotary = Literal["all", "none", "by no_rope_layers", "sliding", "unless alibi", "by position_embedding_type"]
Activation = Literal["silu", "gelu", "relu", "relu2"]
RecurrentKind = Literal["gated delta", "mamba", "mamba2"]

SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
# Other names that families give to a key. The reader knows each by the first.
SYNONYMS = {
    "vocab_size": ("padded_vocab_size",),
    "hidden_size": ("n_embd", "n_embed"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head",),
    "num_key_value_heads": ("num_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels", "attention_head_dim"),
    "max_position_embeddings": ("n_positions", "seq_length"),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("experts_per_token", "moe_k"),
    "n_shared_experts": ("moe_num_shared_experts",),
    "shared_expert_intermediate_size": ("shared_intermediate_size", "moe_shared_expert_intermediate_size"),
    "first_k_dense_replace": ("moe_layer_start_index",),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "layer_types": ("layers_block_type",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_d_state": ("ssm_state_size",),
    "mamba_n_groups": ("n_groups",),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_conv_bias": ("use_conv_bias",),
}


@dataclass(frozen=True)
class Family:
    sizes: tuple[int | None, ...] = ()  # the defaults of SIZE_KEYS; None follows from the others
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of other keys
    qkv_bias: Switch = "attention_bias"
    output_bias: Switch = "attention_bias"
    mlp_bias: Switch = False
    norm: Norm = "rms"
    norms_inputs: bool = True  # of attention and of the MLP
    norms_outputs: Switch = False
    norms_qk: Switch = False
    head_norm: HeadNorm = "shared"
    parallel: Switch = False  # attention and the MLP read the same normalised input
    parallel_norms: bool = False  # if they are parallel, each still has a norm of its own
    activation: Activation = "silu"
    gated: bool = True  # the MLP multiplies its activation by a second projection
    logits_bias: Switch = False
    learned_positions: bool = False
    multi_query: Switch = False  # all heads share one key head
    grouped_query: Switch = True  # the stated number of key heads holds
    gated_attention: bool = False  # the queries' projection also makes a gate for attention's output
    latent: bool = False  # attention caches one compressed vector for each token
    experts: bool = False
    expert_bias: bool = False  # of the routed experts and their router
    gated_shared_expert: bool = False  # a sigmoid weighs the shared expert's output
    recurrent: RecurrentKind | None = None  # what the layers without attention have
    single_blocks: bool = False  # a layer is attention, a recurrence or an MLP, and not a pair
    sliding: Sliding = "all"
    rotary: Rotary = "all"
    merged: tuple[str, ...] = ()  # the modules of its checkpoints that hold several projections
    modules: Mapping[str, str] = field(default_factory=dict)  # its checkpoints' words for the parts of a module's path


def _like(family: Family, sizes: tuple[int | None, ...], **defaults: Any) -> Family:
    """The same layers, with other defaults."""
    return replace(family, sizes=sizes, defaults={**family.defaults, **defaults})


UNKNOWN = Family(mlp_bias="mlp_bias")
_SEVEN_B = (32000, 4096, 11008, 32, 32, None, None)
_LLAMA = _like(UNKNOWN, _SEVEN_B)
_UNBIASED = Family(qkv_bias=False, output_bias=False)
_MISTRAL = _like(_UNBIASED, (32000, 4096, 14336, 32, 32, 8, None), sliding_window=4096)
_QWEN_WINDOW = {"use_sliding_window": False, "sliding_window": 4096, "max_window_layers": 28}
_QWEN2 = Family(defaults=_QWEN_WINDOW, qkv_bias=True, output_bias=False, sliding="from max_window_layers")
_QWEN2_VL = _like(_QWEN2, (152064, 8192, 29568, 80, 64, 8, None), max_window_layers=80)
_QWEN3 = Family((151936, 4096, 22016, 32, 32, 32, 128), _QWEN_WINDOW, norms_qk=True, sliding="from max_window_layers")
_GEMMA = Family((256000, 3072, 24576, 28, 16, 16, 256), {"tie_word_embeddings": True}, activation="gelu")
_VAULT_GEMMA = replace(
    _like(_GEMMA, (256000, 2304, 9216, 26, 8, 4, 256), sliding_window=4096, sliding_window_pattern=2),
    sliding="full ends a period",
)
_GEMMA2 = replace(_VAULT_GEMMA, norms_outputs=True)
_GEMMA3 = replace(_like(_GEMMA2, (262208, 2304, 9216, 26, 8, 4, 256), sliding_window_pattern=6), norms_qk=True)
_PHI3 = replace(_UNBIASED, merged=("qkv_proj", "gate_up_proj"))
_ONE_IN_FOUR = {"sliding_window": 4096, "sliding_window_pattern": 4}
_OLMO_SIZES = (50304, 4096, 11008, 32, 32, None, None)
_OLMO2 = Family(_OLMO_SIZES, norms_inputs=False, norms_outputs=True, norms_qk=True, head_norm="across")
_COHERE = Family((256000, 8192, 22528, 40, 64, None, None), {"tie_word_embeddings": True}, norm="layer", parallel=True)
_ERNIE = Family(
    (103424, 1024, 3072, 18, 16, 2, 128),
    {"tie_word_embeddings": True},
    qkv_bias="use_bias",
    output_bias="use_bias",
    mlp_bias="use_bias",
)
_GLM = Family(
    (151552, 4096, 13696, 40, 32, 2, 128), {"attention_bias": True}, output_bias=False, merged=("gate_up_proj",)
)
_GLM4 = replace(_GLM, norms_outputs=True)
_HUNYUAN = Family((290943, 4096, 11008, 32, 32, None, None), norms_qk=True)
_FULL_FIRST = replace(_LLAMA, defaults=_ONE_IN_FOUR, sliding="full starts a period")

LLAMA_LIKE = {
    "cohere": replace(_COHERE, norms_qk="use_qk_norm", head_norm="each"),
    "cohere2": replace(_like(_COHERE, _COHERE.sizes, **_ONE_IN_FOUR), sliding="full ends a period", rotary="sliding"),
    "cwm": replace(
        _like(_FULL_FIRST, (128256, 6144, 21504, 64, 48, 8, 128), sliding_window=8192),
        qkv_bias=False,
        output_bias=False,
    ),
    "ernie4_5": _ERNIE,
    "exaone": _like(_LLAMA, (102400, 4096, 14336, 32, 32, 8, None)),
    "exaone4": replace(
        _like(_UNBIASED, (102400, 4096, 16384, 32, 32, 32, None), **_ONE_IN_FOUR),
        norms_inputs=False,
        norms_outputs=True,
        norms_qk=True,
        sliding="full ends a period",
        rotary="sliding",
    ),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "glm": _GLM,
    "glm4": _GLM4,
    "glm4v": replace(_GLM4, sizes=(151552, 4096, 13696, 40, 32, 2, None), qkv_bias=True),
    "glm_ocr": replace(_GLM4, sizes=(59392, 1024, 4096, 16, 16, 8, None), qkv_bias=False),
    "granite": _LLAMA,
    "granite_docling": _like(_LLAMA, (133800, 1024, 2048, 28, 16, 4, None), tie_word_embeddings=True),
    "granite_swa": _like(
        _FULL_FIRST, (100352, 2560, 8192, 24, 20, 4, None), sliding_window=128, tie_word_embeddings=True
    ),
    "helium": replace(_LLAMA, sizes=(48000, 2560, 7040, 24, 20, 20, 128), output_bias=False),
    "hunyuan_v1_dense": _HUNYUAN,
    "hunyuan_vl": _like(_HUNYUAN, _HUNYUAN.sizes, tie_word_embeddings=True),
    "hyperclovax": replace(_like(_LLAMA, _SEVEN_B, use_post_norm=True), norms_outputs="use_post_norm"),
    "internlm3": _like(_LLAMA, (128512, 4096, 10240, 48, 32, 2, 128)),
    "iquestcoder": _like(_LLAMA, (76800, 5120, 27648, 80, 40, 8, 128)),
    "llama": _LLAMA,
    "ministral": _MISTRAL,
    "ministral3": _like(_UNBIASED, (131072, 4096, 14336, 34, 32, 8, 128)),
    "mistral": _MISTRAL,
    "olmo": Family(_OLMO_SIZES, norm="layer without weights"),
    "olmo2": _OLMO2,
    "olmo3": replace(_OLMO2, defaults=_ONE_IN_FOUR, sliding="full ends a period"),
    "paddleocr_vl": _ERNIE,
    "phi3": _like(_PHI3, (32064, 3072, 8192, 32, 32, None, None)),
    "phi4_multimodal": _like(_PHI3, (200064, 3072, 8192, 32, 32, 8, None)),
    "qwen2": _like(_QWEN2, (151936, 4096, 22016, 32, 32, 32, None)),
    "qwen2_5_omni": _like(_QWEN2, (152064, 3584, 18944, 28, 28, 4, None), sliding_window=32768),
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_vl": _QWEN2_VL,
    "qwen3": _QWEN3,
    "qwen3_vl": Family(_QWEN3.sizes, norms_qk=True),
    "seed_oss": replace(
        _like(_LLAMA, (155136, 4096, 27648, 64, 80, 8, 128), attention_bias=True), output_bias="attention_out_bias"
    ),
    "smollm3": replace(
        _like(_LLAMA, (128256, 2048, 11008, 36, 16, 4, None), tie_word_embeddings=True, use_sliding_window=False),
        sliding="without rotary",
        rotary="by no_rope_layers",
    ),
    "stablelm": Family(
        (50304, 2560, 6912, 32, 32, 32, None),
        qkv_bias="use_qkv_bias",
        output_bias=False,
        norm="layer with bias",
        norms_qk="qk_layernorm",
        head_norm="each",
        parallel="use_parallel_residual",
    ),
    "vaultgemma": _VAULT_GEMMA,
}

_TIED = {"tie_word_embeddings": True}
_UNGATED = Family(
    qkv_bias=True, output_bias=True, mlp_bias=True, norm="layer with bias", activation="gelu", gated=False
)
_GPT2_MODULES = {"model": "transformer", "layers": "h", "self_attn": "attn", "o_proj": "c_proj", "down_proj": "c_proj"}
_GPT2 = replace(
    _like(_UNGATED, (50257, 768, None, 12, 12, None, None), **_TIED, max_position_embeddings=1024),
    rotary="none",
    learned_positions=True,
    merged=("qkv_proj",),
    modules=_GPT2_MODULES | {"qkv_proj": "c_attn", "up_proj": "c_fc"},
)
_MEGATRON_MODULES = {
    "self_attn": "self_attention",
    "qkv_proj": "query_key_value",
    "o_proj": "dense",
    "up_proj": "dense_h_to_4h",
    "gate_up_proj": "dense_h_to_4h",
    "down_proj": "dense_4h_to_h",
}
_MEGATRON = replace(_UNGATED, merged=("qkv_proj",), modules=_MEGATRON_MODULES | {"model": "transformer", "layers": "h"})


def _biased_by(key: str, family: Family) -> Family:
    return replace(family, qkv_bias=key, output_bias=key, mlp_bias=key)


# Most have an MLP without a gate, and many hold Q, K and V in one matrix.
GPT_LIKE = {
    "bloom": replace(_like(_MEGATRON, (250880, 64, None, 2, 8, None, None), **_TIED), rotary="none"),
    "chatglm": Family(
        (65024, 4096, 13696, 28, 32, None, 128),
        qkv_bias="add_qkv_bias",
        output_bias="add_bias_linear",
        mlp_bias="add_bias_linear",
        grouped_query="multi_query_attention",
        merged=("qkv_proj", "gate_up_proj"),
        modules=_MEGATRON_MODULES | {"model": "transformer.encoder"},
    ),
    "falcon": replace(
        _like(
            _biased_by("bias", _MEGATRON),
            (65024, 4544, None, 32, 71, None, None),
            **_TIED,
            multi_query=True,
            parallel_attn=True,
        ),
        multi_query="multi_query",
        parallel="parallel_attn",
        rotary="unless alibi",
    ),
    "gpt2": _GPT2,
    "gpt_bigcode": replace(_like(_GPT2, _GPT2.sizes, multi_query=True), multi_query="multi_query"),
    "gpt_neox": replace(
        _like(_MEGATRON, (50432, 6144, 24576, 44, 64, None, None), use_parallel_residual=True, attention_bias=True),
        qkv_bias="attention_bias",
        output_bias="attention_bias",
        parallel="use_parallel_residual",
        parallel_norms=True,
        modules=_MEGATRON_MODULES | {"model": "gpt_neox", "self_attn": "attention", "lm_head": "embed_out"},
    ),
    "gptj": replace(
        _like(_UNGATED, (50400, 4096, None, 28, 16, None, None)),
        qkv_bias=False,
        output_bias=False,
        logits_bias=True,
        parallel=True,
        modules=_GPT2_MODULES | {"o_proj": "out_proj", "up_proj": "fc_in", "down_proj": "fc_out"},
    ),
    "nemotron": replace(
        _like(_biased_by("attention_bias", _UNGATED), (256000, 6144, 24576, 32, 48, None, None)),
        mlp_bias="mlp_bias",
        activation="relu2",
    ),
    "opt": replace(
        _like(
            _biased_by("enable_bias", _UNGATED),
            (50272, 768, 3072, 12, 12, None, None),
            **_TIED,
            enable_bias=True,
            max_position_embeddings=2048,
        ),
        activation="relu",
        rotary="none",
        learned_positions=True,
        modules={"model": "model.decoder", "o_proj": "out_proj", "mlp": "", "up_proj": "fc1", "down_proj": "fc2"},
    ),
    "phi": replace(
        _like(_UNGATED, (51200, 2048, 8192, 24, 32, None, None)),
        logits_bias=True,
        parallel=True,
        norms_qk="qk_layernorm",
        modules={"o_proj": "dense", "up_proj": "fc1", "down_proj": "fc2"},
    ),
    "starcoder2": replace(
        _like(_biased_by("use_bias", _UNGATED), (49152, 3072, 12288, 30, 24, 2, None), **_TIED, use_bias=True),
        modules={"up_proj": "c_fc", "down_proj": "c_proj"},
    ),
}


def _mixture(family: Family, sizes: tuple[int | None, ...], experts: int, chosen: int, **defaults: Any) -> Family:
    """The same attention, with `experts` routed experts of which a token has `chosen`."""
    return replace(_like(family, sizes, num_experts=experts, num_experts_per_tok=chosen, **defaults), experts=True)


_NUMBERED_EXPERTS = {"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
_MIXTRAL = replace(_UNBIASED, modules=_NUMBERED_EXPERTS)
_LATENT = Family(
    defaults={
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": 1,
    },
    latent=True,
    modules={"shared_expert": "shared_experts"},
)
_DEEPSEEK_V3 = _mixture(
    _LATENT, (129280, 7168, 18432, 61, 128, None, None), 256, 8, moe_intermediate_size=2048, first_k_dense_replace=3
)
_GLM4_MOE = _mixture(
    Family(output_bias=False, norms_qk="use_qk_norm", modules=_LATENT.modules),
    (151552, 4096, 10944, 46, 96, 8, None),
    128,
    8,
    moe_intermediate_size=1408,
    n_shared_experts=1,
    first_k_dense_replace=1,
)
_GRANITE_MOE = _mixture(
    Family(modules={"mlp": "block_sparse_moe", "shared_expert": "shared_mlp"}), _SEVEN_B, experts=8, chosen=2
)
_QWEN3_MOE = _mixture(
    replace(_QWEN3, sliding="all"), (151936, 2048, 6144, 24, 32, 4, None), 128, 8, moe_intermediate_size=768
)

MIXTURES = {
    "deepseek_v2": _mixture(
        _LATENT, (102400, 4096, 11008, 32, 32, None, None), 64, 6, moe_intermediate_size=1407, n_shared_experts=2
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "ernie4_5_moe": _mixture(
        replace(_ERNIE, modules=_LATENT.modules),
        (103424, 2560, 12288, 28, 20, 4, None),
        64,
        6,
        moe_intermediate_size=1536,
        n_shared_experts=2,
        first_k_dense_replace=1,
    ),
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": _mixture(
        _LATENT,
        (154880, 2048, 10240, 47, 20, None, None),
        64,
        4,
        moe_intermediate_size=1536,
        first_k_dense_replace=1,
        q_lora_rank=768,
        qk_nope_head_dim=192,
        v_head_dim=256,
    ),
    "glm4v_moe": _like(_GLM4_MOE, (151424, *_GLM4_MOE.sizes[1:]), attention_bias=True),
    # Its attention sinks are one more logit for each head, which costs nothing, so the graph leaves them out.
    "gpt_oss": _mixture(
        Family(expert_bias=True, sliding="full ends a period"),
        (201088, 2880, 2880, 36, 64, 8, 64),
        128,
        4,
        attention_bias=True,
        sliding_window=128,
        sliding_window_pattern=2,
    ),
    "granitemoe": _GRANITE_MOE,
    "granitemoeshared": _GRANITE_MOE,
    "kimi_k2": _DEEPSEEK_V3,
    "llama4": _mixture(
        Family(sliding="chunked with rotary", rotary="by no_rope_layers", modules={"mlp": "feed_forward"}),
        (202048, 5120, 8192, 48, 40, 8, 128),
        16,
        1,
        intermediate_size_mlp=16384,
        n_shared_experts=1,
        attention_chunk_size=8192,
    ),
    "minimax_m2": _mixture(
        replace(_MIXTRAL, norms_qk=True, head_norm="across"), (200064, 3072, 1536, 62, 48, 8, 128), 256, 8
    ),
    "mixtral": _mixture(_MIXTRAL, _MISTRAL.sizes, 8, 2),
    "olmoe": _mixture(Family(norms_qk=True, head_norm="across"), (50304, 2048, 2048, 16, 16, None, None), 64, 8),
    "phimoe": _mixture(
        Family(norm="layer with bias", logits_bias="lm_head_bias", modules=_NUMBERED_EXPERTS),
        (32064, 4096, 6400, 32, 32, 8, None),
        16,
        2,
    ),
    "qwen2_moe": _mixture(
        replace(_QWEN2, qkv_bias="qkv_bias", sliding="even before max_window_layers", gated_shared_expert=True),
        (151936, 2048, 5632, 24, 16, 16, None),
        60,
        4,
        qkv_bias=True,
        moe_intermediate_size=1408,
        shared_expert_intermediate_size=5632,
    ),
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe": _mixture(_QWEN3_MOE, (151936, 2048, 5632, 24, 16, 16, None), 60, 4, moe_intermediate_size=1408),
}

_QWEN3_5 = Family(
    (248320, 4096, 12288, 32, 16, 4, 256),
    {
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    },
    norms_qk=True,
    gated_attention=True,
    gated_shared_expert=True,
    recurrent="gated delta",
    modules={"recurrent": "linear_attn", "in_proj": "in_proj_qkv"},
)
_QWEN_EXPERTS = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}
_MAMBA = {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": True}
_MAMBA2 = Family(
    defaults=_MAMBA | {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256},
    mlp_bias="mlp_bias",
    recurrent="mamba2",
    modules={"recurrent": "mamba", "mlp": "feed_forward"},
)

# Some of their layers keep a state of a fixed size, in place of attention's cache.
HYBRIDS = {
    "bamba": _like(_MAMBA2, (128000, 4096, 14336, 32, 32, 8, None)),
    "granitemoehybrid": replace(
        _mixture(_MAMBA2, _SEVEN_B, 8, 2, shared_expert_intermediate_size=1024),
        rotary="by position_embedding_type",
        modules={"recurrent": "mamba", **_GRANITE_MOE.modules},
    ),
    "jamba": _mixture(
        replace(_UNBIASED, defaults=_MAMBA, rotary="none", recurrent="mamba", modules=_MAMBA2.modules),
        (65536, 4096, 14336, 32, 32, 8, None),
        16,
        2,
        mamba_d_state=16,
        expert_layer_period=2,
        expert_layer_offset=1,
        attn_layer_period=8,
        attn_layer_offset=4,
    ),
    "nemotron_h": replace(
        _mixture(
            _MAMBA2,
            (131072, 4096, 21504, None, 32, 8, 128),
            8,
            2,
            hybrid_override_pattern="ME*-",
            mamba_d_head=64,
            mamba_n_groups=8,
            mamba_d_state=128,
            moe_intermediate_size=7688,
            shared_expert_intermediate_size=7688,
        ),
        qkv_bias=False,
        output_bias=False,
        activation="relu2",
        gated=False,
        rotary="none",
        single_blocks=True,
        modules={"model": "backbone", **dict.fromkeys(("self_attn", "recurrent", "mlp"), "mixer"), **_LATENT.modules},
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _mixture(_QWEN3_5, (248320, 2048, None, 40, 16, 2, 256), 256, 8, **_QWEN_EXPERTS),
    "qwen3_next": replace(
        _mixture(_QWEN3_5, (151936, 2048, 5632, 48, 16, 2, 256), 512, 10, **_QWEN_EXPERTS),
        modules={"recurrent": "linear_attn", "in_proj": "in_proj_qkvz"},
    ),
}

FAMILIES = LLAMA_LIKE | GPT_LIKE | MIXTURES | HYBRIDS

# Of a multimodal model, the family that its nested config has if that names none.
TEXT_FAMILIES = {
    "aya_vision": "cohere2",
    "cohere2_vision": "cohere2",
    "idefics2": "mistral",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "llava_next": "llama",
    "llava_next_video": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "paligemma": "gemma",
    "qwen2_audio": "qwen2",
    "smolvlm": "llama",
}
# These tie their embeddings if either config says so. In other multimodal models the outer one decides.
TIED_BY_EITHER = (
    "fast_vlm",
    "glm4v",
    "glm_ocr",
    "hunyuan_vl",
    "llava",
    "llava_next_video",
    "llava_onevision",
    "paddleocr_vl",
    "qwen2_5_vl",
    "qwen2_vl",
    "shieldgemma2",
    "video_llama_3",
)

# Architectures whose cost a Llama's graph would misstate: first by the keys that mark them, then by model_type.
EXPERTS, LATENT = "a mixture of experts", "a model with latent attention"
RECURRENT, CHUNKED = "a model with state-space or linear-attention layers", "a model with chunked attention"
OTHER_KEYS = {
    EXPERTS: "num_(local_)?experts|n_routed_experts|moe_.*",
    LATENT: "kv_lora_rank",
    RECURRENT: "(mamba|ssm|hybrid|linear_num)_.*|state_size|block_types|mixer_types|full_attn_idxs|mb_per_layer",
    "an encoder with a decoder": "is_encoder_decoder",
    "a model with cross-attention layers": "add_cross_attention|cross_attention_layers|cross_layer_interval",
    CHUNKED: "attention_chunk_size",
    "a model whose layers differ in size": "block_configs|per_layer_config|num_key_value_heads_per_layer",
    "a model whose layers share their cache": "num_kv_shared_layers|kv_sharing_modes|use_cla",
    "a model that runs its layers several times": "total_ut_steps|loop_num|[HL]_cycles",
    "a model that makes several audio codes in each step": "num_codebooks|num_code_groups",
}
OTHER_TYPES = {
    "an encoder": "aimv2.*|.*bert|.*_encoder|.*_vision|.*_bidirec|esmc|(?i:evolla.*)",
    "a model with cross-attention layers": "mllama.*|idefics|blt.*",
    "a model with differential attention": "diffllama",
    "a model with gated attention": "dory|muse_glimmer",
    "a model that denoises whole sequences": "(?i:llada|dream)",
    "a model with layers that Llama lacks": "cohere_compass|glm_image|voxtral_realtime|.*_talker|phi3small",
}
