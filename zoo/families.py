"""What the families of Llama-style models have, though their configs do not say so. The facts are Transformers'."""

import re
from collections.abc import Mapping
from typing import Any

from cdmpp.errors import ModelError

BIASED_QKV = ("qwen2", "qwen2_vl", "qwen2_5_vl")
NORMED_QK = ("qwen3", "qwen3_vl", "gemma3", "olmo2")
NORMED_OUTPUTS = ("gemma2", "gemma3")
TIED = ("cohere", "cohere2", "gemma", "gemma2", "gemma3", "smollm3")
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "cohere2": 4}
_KNOWN = {*BIASED_QKV, *NORMED_QK, *TIED, "granite", "llama", "ministral", "mistral", "olmo", "phi3"}

# Keys that mark another architecture, whose cost a Llama's graph would misstate.
_OTHER_KINDS = {
    "a mixture of experts": "num_(local_)?experts|n_routed_experts|moe_.*",
    "a model with latent attention": "kv_lora_rank",
    "a model with state-space or linear-attention layers": "(mamba|ssm|hybrid|linear_num)_.*|state_size|block_types",
    "an encoder with a decoder": "is_encoder_decoder",
}
# A text_config leaves out whatever equals its family's default.
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "sliding_window",
)
_DEFAULTS = {
    "llama": (32000, 4096, 11008, 32, 32, None, None, None),
    "mistral": (32000, 4096, 14336, 32, 32, 8, None, 4096),
    "gemma": (256000, 3072, 24576, 28, 16, 16, 256, None),
    "gemma2": (256000, 2304, 9216, 26, 8, 4, 256, 4096),
    "gemma3": (262208, 2304, 9216, 26, 8, 4, 256, 4096),
}
_SHARED_KEYS = ("dtype", "torch_dtype", "quantization_config")


def family_of(config: Mapping[str, Any]) -> str:
    return str(config.get("model_type", "llama")).removesuffix("_text")


def text_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """The language model of a multimodal config."""
    text = config["text_config"]
    defaults = dict(zip(_SIZES, _DEFAULTS.get(family_of(text), ()), strict=False)) if "model_type" in text else {}
    return {**defaults, **text, **{key: config[key] for key in _SHARED_KEYS if config.get(key)}}


def check(config: Mapping[str, Any], label: str) -> tuple[tuple[str, str], ...]:
    """Refuse another architecture, and return a warning for one that only looks like Llama's."""
    family = family_of(config)
    for kind, keys in _OTHER_KINDS.items():
        if any(value and re.fullmatch(keys, key) for key, value in config.items()):
            raise ModelError(f"{label} describes {kind}, which cdmpp does not build. Export the model to ONNX.")
    if family in _KNOWN:
        return ()
    if config.get("hidden_act") not in ("silu", "swish", "swiglu"):
        raise ModelError(f"{label} describes {family}, which is not known to be like Llama. Export the model to ONNX.")
    doubt = f"cdmpp does not know the model_type {family}, and builds it as a Llama. If its layers differ, export it."
    return (("unknown-architecture", doubt),)
