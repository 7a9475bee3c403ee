"""hf:ORG/NAME: what transformers builds from a Hub model's config. No weights are fetched, and no code."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from cdmpp.e2e.formats.hub_files import fetch_config
from cdmpp.e2e.formats.pytorch.module import Shapes, module_network, reason_of
from cdmpp.errors import ModelError
from cdmpp.zoo.networks.network import Network

_TOKENS = 128
_IMAGE_SIDE = 224  # where the config states none
_AUDIO_SAMPLES = 160_000  # ten seconds at 16 kHz
_WHISPER_STRIDE = 2  # frames for each position of the encoder


def hub_network(name: str) -> Network:
    label, stated = f"hf:{name}", fetch_config(name)
    with _quiet():
        try:
            module, notes = _built(stated, label)
        except ModelError:
            raise
        except Exception as error:  # A config may hold anything.
            raise ModelError(f"transformers cannot build {label} from its config: {reason_of(error)}.") from error
        inputs = _example_inputs(module, label)
        network = module_network(module, inputs, may_export=False)
    listed = ", ".join(f"{key} {'x'.join(map(str, x.shape[1:]))}" for key, x in inputs.items())
    notes.insert(0, f"It is one forward pass of {type(module).__name__}, without a KV cache.")
    if any(x.is_floating_point() for x in inputs.values()):
        notes.append(f"Unless --shape or --dim says otherwise, each item is: {listed}.")
    return network._replace(assumptions=(*notes, *network.assumptions))


def random_module(name: str, shapes: Shapes) -> tuple[torch.nn.Module, dict[str, torch.Tensor]]:
    """The module of `hub_network` with random weights, and random inputs of these shapes."""
    module, _ = _built(fetch_config(name), label := f"hf:{name}", device="cpu")
    inputs = {}
    for key, example in _example_inputs(module, label).items():
        if example.is_floating_point():
            inputs[key] = torch.randn(shapes[key], dtype=example.dtype)
        else:
            inputs[key] = torch.randint(module.config.get_text_config().vocab_size, shapes[key])
    return module, inputs


def _without_kernels(stated: dict[str, Any]) -> dict[str, Any]:
    """A config can name kernels on the Hub for its attention or its experts, which transformers would fetch and run."""
    kept = {key: value for key, value in stated.items() if "_implementation" not in key}
    return {key: _without_kernels(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _built(stated: dict[str, Any], label: str, device: str = "meta") -> tuple[Any, list[str]]:
    """Only classes of the installed transformers are looked up, so `auto_map` is never followed."""
    kind, notes = stated.get("model_type"), []
    if not isinstance(kind, str):
        raise ModelError(f"The config of {label} names no model_type, so it is not for transformers.")
    if kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in stated:
            raise ModelError(f"{label} needs code from the Hub, which cdmpp never runs. Build it in a FILE.py:NAME.")
        raise ModelError(f"transformers {transformers.__version__} does not know the model type {kind!r} of {label}.")
    stated = _without_kernels(stated)
    if stated.pop("quantization_config", None):
        notes.append("The checkpoint is quantised, and is priced in floats. Give --weight-dtype, or its config.json.")
    config = transformers.CONFIG_MAPPING[kind].from_dict(stated)
    for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
        if part is not None:
            part.use_cache = False
    wanted = next(iter(config.architectures or ()), "")
    head = getattr(transformers, wanted, None)
    with torch.device(device):
        if isinstance(head, type) and issubclass(head, transformers.PreTrainedModel):
            return head._from_config(config), notes
        if wanted:
            notes.append(f"transformers has no {wanted}, so the model is priced without a head.")
        return transformers.AutoModel.from_config(config, trust_remote_code=False), notes


def _example_inputs(module: Any, label: str) -> dict[str, torch.Tensor]:
    config, takes, main = module.config, inspect.signature(module.forward).parameters, module.main_input_name
    text, vision = (
        config.get_text_config(),
        getattr(config, "vision_config", None) or getattr(config, "encoder", config),
    )
    most_tokens = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    tokens = min(_TOKENS, most_tokens) if most_tokens and most_tokens > 0 else _TOKENS
    shapes: dict[str, tuple[int, ...]] = {}
    matches_texts_and_images = hasattr(module, "logit_scale") and hasattr(config, "vision_config")  # as CLIP does
    if main == "pixel_values" or matches_texts_and_images:
        side = getattr(vision, "image_size", None) or _IMAGE_SIDE
        shape = getattr(vision, "num_channels", 3), *((side, side) if isinstance(side, int) else side)
        shapes["pixel_values"] = (config.num_frames, *shape) if hasattr(config, "num_frames") else shape
    if main == "input_ids":
        shapes = {main: (tokens,), **shapes}
    elif main == "input_features" and hasattr(config, "num_mel_bins"):
        shapes[main] = config.num_mel_bins, config.max_source_positions * _WHISPER_STRIDE
    elif main == "input_values":
        shapes[main] = (
            (config.max_length, config.num_mel_bins) if hasattr(config, "num_mel_bins") else (_AUDIO_SAMPLES,)
        )
    elif main != "pixel_values":
        raise ModelError(f"cdmpp has no example of the input '{main}' of {label}. Build it in a FILE.py:NAME.")
    if "decoder_input_ids" in takes:
        shapes["decoder_input_ids"] = (tokens,)
    return {
        name: torch.empty(1, *shape, dtype=torch.int64 if name.endswith("_ids") else module.dtype, device="meta")
        for name, shape in shapes.items()
    }


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        transformers.logging.set_verbosity(level)
