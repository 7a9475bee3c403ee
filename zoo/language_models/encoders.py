"""The weights of a multimodal model's image and audio encoders, which an engine loads even if it is given only text.

Only matrices count, since biases and norms are about a thousandth of them. The facts are those of Transformers'
classes, and tests/zoo/test_encoders.py holds them to those.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models.module_names import Module, encoder_module, projector_module
from cdmpp.zoo.language_models.quantisation import Quantisation
from cdmpp.zoo.language_models.section import ConfigSection
from cdmpp.zoo.networks.network import Packed

Matrix = tuple[int, int]  # its inputs and outputs

_MOST_LAYERS = 1000
_MLP_RATIO = 4
_CONFIG_KEYS = "(vision|visual|vit|audio|speech|sound|whisper|encoder)(_encoder|_tower)?(_config|_cfg)?"
# Keys of other parts that a checkpoint has, or that only name an encoder.
_OTHER_PARTS = "mm_(vision|audio)_tower|img_processor|audio_processor|audio_model_id|talker_config|token2wav_config"
_WIDTH_KEYS = ("embed_dim", "d_model", "hidden_size", "hidden_dim", "width", "vt_hidden_size")
_HIDDEN_KEYS = ("intermediate_size", "encoder_ffn_dim", "ffn_dim", "vt_intermediate_size")
_DEPTH_KEYS = (
    "depth",
    "encoder_layers",
    "num_hidden_layers",
    "num_layers",
    "num_blocks",
    "layers",
    "vt_num_hidden_layers",
)


@dataclass(frozen=True)
class _Kind:
    """What an encoder's layers have, and the sizes that its config may leave out."""

    width: int | None = None
    hidden: int | None = None  # None follows from mlp_ratio
    depth: int | None = None
    patch: int = 14
    image: int | None = None  # if its table of positions has a row for each patch
    positions: int = 0  # the rows of that table otherwise
    gated: bool = False
    pools: bool = False  # with one more layer, unless vision_use_head is off
    conformer: bool = False  # each layer has two MLPs and a convolution block


_VIT_BASE = _Kind(768, 3072, 12, 32, 224)
_WHISPER = _Kind(1280, 5120, 32)
_QWEN2_5 = _Kind(3584, 3420, 32, gated=True)
_KINDS = {
    "clip": _VIT_BASE,
    "glm4v": _Kind(1536, 4096, 24, image=336, gated=True),
    "granite_speech": _Kind(1024, None, 10, conformer=True),
    "idefics2": _VIT_BASE,
    "idefics3": replace(_VIT_BASE, width=1152),
    "internvl": _Kind(1024, 4096, 24, image=448),
    "phi4_multimodal": _Kind(1152, 4304, 27, image=448, pools=True),
    "phi4_multimodal_audio": _Kind(1024, 1536, 24, gated=True, conformer=True),
    "pixtral": _Kind(1024, 4096, 24, 16, gated=True),
    "qwen2_5_omni": _QWEN2_5,
    "qwen2_5_omni_audio": _WHISPER,
    "qwen2_5_vl": _QWEN2_5,
    "qwen2_audio": _WHISPER,
    "qwen2_vl": _Kind(1280, None, 32),
    "qwen3_5": _Kind(1152, 4304, 27, 16, positions=2304),
    "qwen3_vl": _Kind(1152, 4304, 27, 16, positions=2304),
    "siglip": replace(_VIT_BASE, patch=16, pools=True),
    "smolvlm": replace(_VIT_BASE, width=1152),
    "voxtral": _WHISPER,
}
# The kind of an encoder that names none, where that is not the whole model's type.
_USUAL_KINDS = dict.fromkeys(("aya_vision", "cohere2_vision", "gemma3", "llava_onevision", "paligemma"), "siglip")
_USUAL_KINDS |= dict.fromkeys(("llava", "llava_next", "llava_next_video"), "clip") | {"mistral3": "pixtral"}
_SAME_ENCODER = {"qwen3_vl_moe": "qwen3_vl", "qwen3_5_moe": "qwen3_5", "glm4v_moe": "glm4v"}
# These bring their projector into any model that uses them.
_QWEN_KINDS = ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "qwen3_vl", "qwen3_5")
_OWN_PROJECTOR = (*_QWEN_KINDS, "glm4v")


class Encoders(NamedTuple):
    weights: Counter[Packed | None]  # the elements in each form; None is floats
    unsized: list[str]  # the keys of the parts whose size the config does not tell


def read_encoders(configs: Sequence[ConfigSection], text_width: int, quantisation: Quantisation) -> Encoders:
    """`configs` are the whole model's and those within it, down to the language model's."""
    found = Encoders(Counter(), [])
    for outer in configs:
        for key in filter(outer.get, outer):
            if re.fullmatch(_CONFIG_KEYS, key) and isinstance(outer[key], dict):
                try:
                    matrices = list(_matrices(outer, key, text_width))
                except ModelError:  # The language model's time does not depend on it.
                    found.unsized.append(key)
                    continue
                for module, (inputs, outputs) in matrices:
                    scheme = quantisation.scheme_of(module) if module else None
                    found.weights[scheme.packed(inputs, outputs) if scheme else None] += inputs * outputs
            elif re.fullmatch(_OTHER_PARTS, key):
                found.unsized.append(key)
    return found


def _size(config: ConfigSection, keys: Sequence[str], default: int | None, most: int = 2**20) -> int:
    return config.number(next((key for key in keys if config.get(key)), keys[0]), default, most=most)


def _side(config: ConfigSection, key: str, default: int) -> int:
    """Of a square, which may be given as its height and width."""
    value = config.get(key)
    return _size(
        ConfigSection({key: value[0] if isinstance(value, list) and value else value}, config.label), [key], default
    )


def _ratio(config: ConfigSection, key: str, default: float) -> float:
    value = config.get(key) or default
    if not isinstance(value, int | float) or not 0.01 <= value <= 100:
        raise config.invalid(key, "a ratio")
    return value


def _matrices(outer: ConfigSection, key: str, text_width: int) -> Iterator[tuple[Module | None, Matrix]]:
    """Each with its module, unless it is a convolution or a table, which quantisers leave alone."""
    config, model = outer.section(key), outer.word("model_type").removesuffix("_thinker")
    audio = bool(re.match("audio|speech|sound|whisper|encoder", key))
    name = re.sub("_(vision|encoder).*", "", config.word("model_type")) or _USUAL_KINDS.get(model, model)
    name, model = (_SAME_ENCODER.get(x, x) for x in (name, model))
    unknown = _Kind(gated=config.word("hidden_act") in ("silu", "swiglu"))
    kind = (_KINDS.get(f"{name}_audio") if audio else None) or _KINDS.get(name, unknown)
    # Qwen2-VL's hidden_size is that of its output, and GLM-4V's intermediate_size is its projector's.
    width = _size(config, ["embed_dim"] if name == "qwen2_vl" else _WIDTH_KEYS, kind.width)
    usual_hidden = kind.hidden or round(width * _ratio(config, "mlp_ratio", _MLP_RATIO))
    hidden = _size(config, ["out_hidden_size"] if name == "glm4v" else _HIDDEN_KEYS, usual_hidden)
    attention, mlp = [(width, width)] * 4, [(width, hidden)] * (2 if kind.gated else 1) + [(hidden, width)]
    if kind.conformer:
        mlp = mlp * 2 + [(width, width)] * (4 if kind.gated else 6)  # its pointwise convolutions
    for index in range(_size(config, _DEPTH_KEYS, kind.depth, _MOST_LAYERS)):
        for part, matrices in ("attention", attention), ("mlp", mlp):
            module = encoder_module(index, part, audio=audio)
            yield from ((module, matrix) for matrix in matrices)
    if kind.pools and config.get("vision_use_head", True):
        yield from ((None, matrix) for matrix in attention + mlp)
    if audio:  # Two convolutions over three frames each, and the positions.
        inputs = 3 * (config.number("num_mel_bins", 128) + width) + config.number("max_source_positions", 1500)
    else:
        patch = _side(config, "patch_size", kind.patch)
        inputs = 3 * config.number("temporal_patch_size", 1) * patch**2
        inputs += (_side(config, "image_size", kind.image) // patch) ** 2 if kind.image else kind.positions
    yield None, (inputs, width)
    if audio:
        projector = _audio_projector(model, width, hidden, text_width)
    else:
        projector = _image_projector(name if name in _OWN_PROJECTOR else model, outer, config, width, text_width)
    yield from ((projector_module(), matrix) for matrix in projector)


def _audio_projector(model: str, width: int, hidden: int, text: int) -> list[Matrix]:
    if model in ("qwen2_audio", "qwen2_5_omni"):
        return [(width, text)]
    return [(hidden, text), (text, text)]


def _image_projector(model: str, outer: ConfigSection, config: ConfigSection, width: int, text: int) -> list[Matrix]:
    """Most join a square of neighbouring patches into one token. Any that is not listed is taken to be LLaVA's MLP."""
    if model in ("gemma3", "paligemma"):
        return [(width, text)]
    if model in ("idefics3", "smolvlm"):
        return [(width * outer.number("scale_factor", 2) ** 2, text)]
    if model in _QWEN_KINDS:
        joined = width * config.number("spatial_merge_size", 2) ** 2
        taps = config.get("deepstack_visual_indexes", [8, 16, 24] if model == "qwen3_vl" else [])
        return [(joined, joined), (joined, text)] * (1 + len(taps) if isinstance(taps, list) else 1)
    if model == "mistral3":
        return [(width * outer.number("spatial_merge_size", 2) ** 2, width), (width, text), (text, text)]
    if model == "glm4v":
        joined = width * config.number("spatial_merge_size", 2) ** 2
        return [(joined, text), (text, text), *[(text, config.number("intermediate_size", 13696))] * 3]
    if model in ("aya_vision", "cohere2_vision"):
        hidden = outer.number("alignment_intermediate_size", 36864 if model == "cohere2_vision" else text)
        return [(width * outer.number("downsample_factor", 2) ** 2, hidden), (hidden, (text + 1) // 2)]
    if model == "idefics2":
        return _perceiver(outer, width, text)
    side = round(1 / _ratio(outer, "downsample_ratio", 0.5)) if model.startswith("internvl") else 1
    return [(width * max(side, 1) ** 2, text), (text, text)]


def _perceiver(outer: ConfigSection, width: int, text: int) -> list[Matrix]:
    """Idefics2's projector: a gated MLP, and then layers that attend to its output."""
    config, hidden = outer.section("perceiver_config"), outer.section("text_config").number("intermediate_size", 14336)
    heads = config.number("resampler_n_heads", 16) + config.number("num_key_value_heads", 4)
    layer = [(text, 2 * heads * config.number("resampler_head_dim", 96)), *[(text, _MLP_RATIO * text)] * 3]
    return [(width, 2 * hidden), (hidden, text), *layer * config.number("resampler_depth", 3, most=_MOST_LAYERS)]
