"""The families of Llama-style models: what their layers have, and what a config means by leaving a key out.

The facts are those of Transformers' classes, and tests/zoo/test_families_match_transformers.py holds them to those.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

Switch = bool | str  # fixed for the family, or the key of the config that decides
Norm = Literal["rms", "layer", "layer with bias", "layer without weights"]
# One weight for all heads, one for each head, or a norm across the heads.
HeadNorm = Literal["shared", "each", "across"]
# Which layers slide where layer_types does not say.
Sliding = Literal["all", "full ends a period", "full starts a period", "from max_window_layers", "without rotary"]
Rotary = Literal["all", "by no_rope_layers", "sliding"]

SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)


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
    gelu: bool = False  # in place of SiLU
    sliding: Sliding = "all"
    rotary: Rotary = "all"
    merged: tuple[str, ...] = ()  # the modules of its checkpoints that hold several projections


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
_GEMMA = Family((256000, 3072, 24576, 28, 16, 16, 256), {"tie_word_embeddings": True}, gelu=True)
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

FAMILIES = {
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
OTHER_KEYS = {
    "a mixture of experts": "num_(local_)?experts|n_routed_experts|moe_.*",
    "a model with latent attention": "kv_lora_rank",
    "a model with state-space or linear-attention layers": (
        "(mamba|ssm|hybrid|linear_num)_.*|state_size|block_types|mixer_types|full_attn_idxs|mb_per_layer"
    ),
    "an encoder with a decoder": "is_encoder_decoder",
    "a model with cross-attention layers": "cross_attention_layers|cross_layer_interval",
    "a model with chunked attention": "attention_chunk_size",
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
