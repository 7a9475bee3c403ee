"""A decoder with a KV cache, from a Hugging Face config.json, as a serving engine runs it."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import onnx
from onnx import TensorProto

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.attention import attention
from cdmpp.zoo.language_models.config import default_sizes, family_of, language_model, read_shape, with_usual_keys
from cdmpp.zoo.language_models.encoders import Encoders, read_encoders
from cdmpp.zoo.language_models.layer_kinds import Layer
from cdmpp.zoo.language_models.mlp import mixture, mlp
from cdmpp.zoo.language_models.module_names import EMBEDDING, OUTPUT_LAYER
from cdmpp.zoo.language_models.quantisation import read_quantisation
from cdmpp.zoo.language_models.recurrent import recurrent
from cdmpp.zoo.language_models.section import ConfigSection
from cdmpp.zoo.language_models.writer import NARROW_CACHE, Writer
from cdmpp.zoo.networks.network import Network

Repeats = dict[str, tuple[str, ...]]

_DTYPES = {
    "float16": ("fp16", TensorProto.FLOAT16),
    "bfloat16": ("bf16", TensorProto.BFLOAT16),
    "float32": ("fp32", TensorProto.FLOAT),
}


def from_config(
    document: Mapping[str, Any], label: str, side_files: Mapping[str, Mapping[str, Any]] | None = None
) -> Network:
    """`side_files` has the content of the files beside the config that describe its quantisation, by their names."""
    whole = ConfigSection(document, label)
    config, path = language_model(whole)
    family = family_of(config)
    shape = read_shape(config, family)
    stated = str(config.get("dtype") or config.get("torch_dtype") or "float16").removeprefix("torch.")
    if stated not in _DTYPES:
        raise ModelError(f"{label} has the dtype {stated}. cdmpp builds decoders in {', '.join(_DTYPES)}.")
    dtype, elem_type = _DTYPES[stated]
    quantisation = read_quantisation(config, side_files or {})
    writer = Writer(shape, elem_type, quantisation, nested=bool(path) or "vision_config" in config)
    model, repeats = _model(writer)

    notes = ["The graph is built from the config as an engine would run it, with logits for the last token only."]
    # A quantisation that only the language model's config states does not reach the encoders.
    configs = list(accumulate(path, ConfigSection.section, initial=whole))
    encoders = read_encoders(configs, shape.width, read_quantisation(whole, side_files or {}))
    notes += _encoder_notes(encoders, path)
    if defaults := default_sizes(config, family):
        listed = ", ".join(f"{key} {size}" for key, size in defaults.items())
        notes.append(f"Sizes that the config leaves out are the defaults of {shape.name}: {listed}.")
    if family.sliding == "chunked with rotary":
        notes.append("Chunked attention is priced as a window of one chunk, which overstates it beyond the first.")
    if shape.recurrence:
        notes.append("Recurrent layers are priced by their products and traffic. No such kernel was measured.")
    doubt = (
        f"cdmpp does not know the model_type {shape.name}, and builds it as a Llama. If its layers differ, export it."
    )
    return Network(
        model,
        decodes=True,
        most_tokens=with_usual_keys(config).limit("max_position_embeddings"),
        dtype=dtype,
        weight_dtype=_commonest_packing(writer, repeats),
        assumptions=tuple(notes),
        warnings=(("unknown-architecture", doubt),) if family is families.UNKNOWN else (),
        packed=writer.packed,
        spared=(f"{OUTPUT_LAYER}.weight", *writer.spared),
        idle=encoders.weights,
        kv_dtype=quantisation.cache_dtype,
        repeats=repeats,
    )


def _encoder_notes(encoders: Encoders, path: list[str]) -> list[str]:
    if not (path or encoders.weights or encoders.unsized):
        return []
    source = f" of {'.'.join(path)}" if path else ""
    notes = [f"Only the language model{source} is timed, on text alone."]
    if count := encoders.weights.total():
        notes.append(f"Memory includes {count / 1e6:,.0f} million weights of image or audio encoders and projectors.")
    if encoders.unsized or not count:
        parts = " or ".join(encoders.unsized) or "any image or audio encoder"
        notes.append(f"The config does not tell the size of {parts}, so those weights are missing from the memory.")
    return notes


def _commonest_packing(w: Writer, repeats: Repeats) -> str | None:
    elements = Counter[str]()
    for weight, count in w.elements.items():
        copies = next((len(layers) for prefix, layers in repeats.items() if weight.startswith(prefix)), 1)
        elements[w.packed[weight].dtype] += copies * count
    return max(elements, key=elements.__getitem__, default=None)


def _model(w: Writer) -> tuple[onnx.ModelProto, Repeats]:
    b, shape = w.builder, w.shape
    ids, positions = (b.input(name, ["batch", "seq"], TensorProto.INT64) for name in ("input_ids", "position_ids"))
    table = b.weight(f"{EMBEDDING}.weight", shape.vocabulary, shape.embedding_width)
    w.note_packing(table, EMBEDDING, shape.embedding_width, shape.vocabulary)
    x = b.op(EMBEDDING, "Gather", table, ids)
    if shape.embedding_width != shape.width:
        x = w.linear("project_in", x, shape.embedding_width, shape.width)
    if shape.positions:
        learned = b.op(
            "embed_positions", "Gather", b.weight("embed_positions.weight", shape.positions, shape.width), positions
        )
        x = b.op("embed_positions.add", "Add", x, learned)
    x, repeats = _distinct_layers(w, x, _angles(w, positions) if any(layer.rotary for layer in shape.layers) else [])
    x = w.norm("norm", b.op("last", "Gather", x, b.constant("last.index", [-1]), axis=1))
    if shape.embedding_width != shape.width:
        x = w.linear("project_out", x, shape.width, shape.embedding_width)
    if shape.tied:
        logits = b.op(OUTPUT_LAYER, "MatMul", x, b.op(f"{OUTPUT_LAYER}.tied", "Transpose", table))
    else:
        logits = w.linear(OUTPUT_LAYER, x, shape.embedding_width, shape.vocabulary, bias=shape.logits_bias)
    model = b.model(shape.name, logits, *w.cache_outputs)
    if w.quantisation.cache_dtype:
        for output in model.graph.output[1:]:
            output.type.tensor_type.elem_type = NARROW_CACHE
    return model, repeats


def _angles(w: Writer, positions: str) -> list[str]:
    """They are computed, as a table for all positions of a long context would take memory that no run needs."""
    b, size = w.builder, w.shape.latent.rotary_dim if w.shape.latent else w.shape.head_dim
    steps = b.op("rotary.steps", "Cast", b.reshape("rotary.positions", positions, [0, 0, 1]), to=w.elem_type)
    angles = b.op("rotary.angles", "Mul", steps, b.weight("rotary.frequencies", size // 2))
    return [b.op("rotary.cos", "Cos", angles), b.op("rotary.sin", "Sin", angles)]


def _distinct_layers(w: Writer, x: str, angles: list[str]) -> tuple[str, Repeats]:
    """A layer is written unless an earlier one is of its kind and is quantised as it is."""
    modules: dict[Layer, list[str]] = {}  # of each kind, within the layer
    alike: dict[object, list[str]] = {}
    for index, layer in enumerate(w.shape.layers):
        prefix, is_new = f"layers.{index}.", layer not in modules
        if is_new:
            start = len(w.modules)
            x = _layer(w, index, layer, x, angles)
            modules[layer] = list(dict.fromkeys(path.removeprefix(prefix) for path in w.modules[start:]))
        key = layer, *(w.scheme(prefix + path) for path in modules[layer])
        if not is_new and key not in alike:
            x = _layer(w, index, layer, x, angles)
        alike.setdefault(key, []).append(prefix)
    return x, {prefixes[0]: tuple(prefixes) for prefixes in alike.values() if len(prefixes) > 1}


def _layer(w: Writer, index: int, layer: Layer, x: str, angles: list[str]) -> str:
    shape, name, source = w.shape, f"layers.{index}", x
    normed = w.norm(f"{name}.input_norm", x) if shape.family.norms_inputs else x
    if layer.mixer == "attention":
        x = _residual(w, f"{name}.self_attn", x, attention(w, index, layer, normed, angles))
    elif layer.mixer and shape.recurrence:
        x = _residual(w, f"{name}.recurrent", x, recurrent(w, index, normed, shape.recurrence))
    if not layer.mlp:
        return x
    if layer.mixer and (not shape.parallel or shape.family.parallel_norms):
        source = source if shape.parallel else x
        normed = w.norm(f"{name}.post_attention_norm", source) if shape.family.norms_inputs else source
    if layer.mlp == "experts" and shape.experts:
        return _residual(w, f"{name}.mlp", x, mixture(w, f"{name}.mlp", normed, shape.experts))
    return _residual(w, f"{name}.mlp", x, mlp(w, f"{name}.mlp", normed, shape.hidden))


def _residual(w: Writer, name: str, x: str, y: str) -> str:
    y = w.norm(f"{name}.output_norm", y) if w.shape.norms_outputs else y
    return w.builder.op(f"{name}.residual", "Add", x, y)
