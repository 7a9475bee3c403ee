"""Match the modules of a decoder against the lists by which a quantised checkpoint includes or excludes them."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from typing import Literal, NamedTuple

from cdmpp.errors import ModelError

OUTPUT_LAYER, EMBEDDING = "lm_head", "embed_tokens"
Syntax = Literal["glob", "regex", "prefixed regex"]

# Where checkpoints keep the decoder's layers, and its output layer. Multimodal ones have changed this over time.
_BODIES = ("model.",)
_HEADS = ("lm_head", "output")
_NESTED_BODIES = (
    "model.language_model.",
    "language_model.model.",
    "model.text_model.",
    "llm.model.",
    "thinker.model.",
)
_NESTED_HEADS = ("language_model.lm_head", "language_model.output", "llm.lm_head", "thinker.lm_head")
_MERGED_INTO = dict.fromkeys(("q_proj", "k_proj", "v_proj"), "qkv_proj")
_MERGED_INTO |= dict.fromkeys(("gate_proj", "up_proj"), "gate_up_proj")
_ROUTED_EXPERT = re.compile(r"(.*)\.mlp\.experts\.(\d+)\.(gate_proj|up_proj|down_proj)")
_MIXTRAL_MATRICES = {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}

# The same for the layers of image and audio encoders, for their parts, and for the projector into the decoder.
_IMAGE_LAYERS = (
    "vision_tower.vision_model.encoder.layers",
    "vision_tower.encoder.layers",
    "vision_tower.encoder.layer",
    "vision_tower.transformer.layers",
    "vision_model.encoder.layers",
    "visual.blocks",
)
_AUDIO_LAYERS = ("audio_tower.layers", "encoder.layers")
_ENCODER_PARTS = {
    "attention": ("self_attn.q_proj", "attention.q_proj", "attn.qkv"),
    "mlp": ("mlp.fc1", "mlp.linear_fc1", "mlp.up_proj", "feed_forward.up_proj", "fc1"),
}
_PROJECTORS = (
    "multi_modal_projector.linear_1",
    "multi_modal_projector.linear",
    "connector.modality_projection.proj",
    "visual.merger.mlp.0",
    "visual.merger.linear_fc1",
    "mlp1.1",
)


class Module(NamedTuple):
    path: str  # within the decoder, such as layers.0.mlp.down_proj
    names: tuple[str, ...]  # that a checkpoint may know it by
    in_decoder: bool = True

    @property
    def class_name(self) -> str:
        return "Embedding" if self.path == EMBEDDING else "Linear"

    @property
    def is_routed_expert(self) -> bool:
        return "experts" in self.path.split(".")


def module_at(path: str, *, nested: bool, merged: Collection[str]) -> Module:
    """`merged` are the modules in which the family's checkpoints hold several projections."""
    if path == OUTPUT_LAYER:
        return Module(path, (*_HEADS, *_NESTED_HEADS) if nested else _HEADS)
    parent, _, leaf = path.rpartition(".")
    own = f"{parent}.{_MERGED_INTO[leaf]}" if _MERGED_INTO.get(leaf) in merged else path
    bodies = (*_BODIES, *_NESTED_BODIES) if nested else _BODIES
    return Module(path, tuple(body + name for body in bodies for name in (own, *_other_expert_names(path))))


def _other_expert_names(path: str) -> list[str]:
    """Mixtral and Llama 4 name a routed expert otherwise, and some checkpoints hold a layer's experts in one tensor."""
    if not (match := _ROUTED_EXPERT.fullmatch(path)):
        return []
    layer, index, leaf = match.groups()
    return [
        f"{layer}.block_sparse_moe.experts.{index}.{_MIXTRAL_MATRICES[leaf]}",
        f"{layer}.feed_forward.experts.{index}.{leaf}",
        *(f"{layer}.{block}.experts.{_MERGED_INTO.get(leaf, leaf)}" for block in ("mlp", "feed_forward")),
    ]


def encoder_module(index: int, part: str, *, audio: bool) -> Module:
    """The attention or the MLP of an encoder's layer. Its first matrix stands for all."""
    stacks = _AUDIO_LAYERS if audio else _IMAGE_LAYERS
    return _outside_decoder(part, [f"{stack}.{index}.{leaf}" for stack in stacks for leaf in _ENCODER_PARTS[part]])


def projector_module() -> Module:
    return _outside_decoder("projector", _PROJECTORS)


def _outside_decoder(path: str, names: Iterable[str]) -> Module:
    return Module(path, tuple(root + name for name in names for root in ("", "model.")), in_decoder=False)


class ModuleList:
    """A plain entry is any run of a name's parts: `lm_head`, `self_attn`, `model.layers.0`. Others are patterns."""

    def __init__(self, entries: Iterable[str], syntax: Syntax, label: str) -> None:
        self._plain: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if re.fullmatch(r"[\w.]*", entry):
                self._plain.add(entry.strip("."))
            elif entry.startswith("re:"):
                self._patterns.append(compiled(entry.removeprefix("re:"), label))
            elif syntax == "glob" or entry.startswith("*"):
                self._patterns.append(re.compile(fnmatch.translate(entry)))
            elif syntax == "regex":  # As in Transformers, a match has to end where a part of the name does.
                self._patterns.append(compiled(entry, label, r"(?:{})(?:(?<=\.)|(?=\.|$))"))

    def __contains__(self, module: Module) -> bool:
        return any(self._has(name) for name in module.names) or module.class_name in self._plain

    def _has(self, name: str) -> bool:
        parts = name.split(".")
        runs = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not self._plain.isdisjoint(runs) or any(pattern.match(name) for pattern in self._patterns)


def compiled(pattern: str, label: str, form: str = "{}") -> re.Pattern[str]:
    try:
        return re.compile(form.format(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ModelError(f"In {label}, the module pattern {pattern!r:.80} is no regular expression: {error}.") from None
