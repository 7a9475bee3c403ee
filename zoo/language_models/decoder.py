"""A Llama-style decoder with a KV cache, from a Hugging Face config.json, as a serving engine runs it."""

from collections import Counter
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import onnx
from onnx import TensorProto

from cdmpp.errors import ModelError
from cdmpp.zoo.language_models import families
from cdmpp.zoo.language_models.config import DecoderShape, Layer, default_sizes, family_of, language_model, read_shape
from cdmpp.zoo.language_models.encoders import Encoders, read_encoders
from cdmpp.zoo.language_models.module_names import EMBEDDING, OUTPUT_LAYER, module_at
from cdmpp.zoo.language_models.quantisation import Quantisation, Scheme, read_quantisation
from cdmpp.zoo.language_models.section import ConfigSection
from cdmpp.zoo.networks.builder import Builder
from cdmpp.zoo.networks.network import Network, Packed

_OPSET = 25
_DTYPES = {
    "float16": ("fp16", TensorProto.FLOAT16),
    "bfloat16": ("bf16", TensorProto.BFLOAT16),
    "float32": ("fp32", TensorProto.FLOAT),
}
_NARROW_CACHE = TensorProto.UINT8  # for fp8 too: engines hold it as bytes, and ONNX cannot slice it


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
    writer = _Writer(shape, elem_type, quantisation, nested=bool(path) or "vision_config" in config)
    model = writer.model()

    notes = ["The graph is built from the config as an engine would run it, with logits for the last token only."]
    # A quantisation that only the language model's config states does not reach the encoders.
    configs = list(accumulate(path, ConfigSection.section, initial=whole))
    encoders = read_encoders(configs, shape.width, read_quantisation(whole, side_files or {}))
    notes += _encoder_notes(encoders, path)
    if defaults := default_sizes(config, family):
        listed = ", ".join(f"{key} {size}" for key, size in defaults.items())
        notes.append(f"Sizes that the config leaves out are the defaults of {shape.name}: {listed}.")
    doubt = (
        f"cdmpp does not know the model_type {shape.name}, and builds it as a Llama. If its layers differ, export it."
    )
    return Network(
        model,
        decodes=True,
        most_tokens=config.limit("max_position_embeddings"),
        dtype=dtype,
        weight_dtype=max(writer.elements, key=writer.elements.__getitem__, default=None),
        assumptions=tuple(notes),
        warnings=(("unknown-architecture", doubt),) if family is families.UNKNOWN else (),
        packed=writer.packed,
        spared=(f"{OUTPUT_LAYER}.weight",),
        idle=encoders.weights,
        kv_dtype=quantisation.cache_dtype,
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


class _Writer:
    """Writes the graph in floats, and notes which of its weights the checkpoint holds packed."""

    def __init__(self, shape: DecoderShape, elem_type: int, quantisation: Quantisation, *, nested: bool) -> None:
        self.packed: dict[str, Packed] = {}
        self.elements = Counter[str]()  # of the packed weights, in each type
        self._b, self._elem_type = Builder(elem_type, _OPSET), elem_type
        self._shape, self._quantisation, self._nested = shape, quantisation, nested
        self._caches: list[str] = []

    def model(self) -> onnx.ModelProto:
        b, shape = self._b, self._shape
        ids, positions = (b.input(name, ["batch", "seq"], TensorProto.INT64) for name in ("input_ids", "position_ids"))
        table = b.weight(f"{EMBEDDING}.weight", shape.vocabulary, shape.width)
        self._note_packing(table, self._scheme(EMBEDDING), shape.width, shape.vocabulary)
        x, angles = b.op(EMBEDDING, "Gather", table, ids), self._angles(positions)
        for index, layer in enumerate(shape.layers):
            x = self._layer(index, layer, x, angles)
        x = self._norm("norm", b.op("last", "Gather", x, b.constant("last.index", [-1]), axis=1))
        if shape.tied:
            logits = b.op(OUTPUT_LAYER, "MatMul", x, b.op(f"{OUTPUT_LAYER}.tied", "Transpose", table))
        else:
            logits = self._linear(OUTPUT_LAYER, x, shape.width, shape.vocabulary, bias=False)
        model = b.model(shape.name, logits, *self._caches)
        if self._quantisation.cache_dtype:
            for output in model.graph.output[1:]:
                output.type.tensor_type.elem_type = _NARROW_CACHE
        return model

    def _scheme(self, path: str) -> Scheme | None:
        return self._quantisation.scheme_of(module_at(path, nested=self._nested, merged=self._shape.family.merged))

    def _note_packing(self, weight: str, scheme: Scheme | None, inputs: int, outputs: int) -> None:
        if scheme:
            self.packed[weight] = scheme.packed(inputs, outputs)
            self.elements[scheme.dtype] += inputs * outputs

    def _linear(self, name: str, x: str, inputs: int, outputs: int, *, bias: bool, module: str = "") -> str:
        """`module` is the one whose quantisation it has, if that is not `name`."""
        self._note_packing(f"{name}.weight", self._scheme(module or name), inputs, outputs)
        return self._b.linear(name, x, inputs, outputs, bias=bias)

    def _angles(self, positions: str) -> list[str]:
        """They are computed, as a table for all positions of a long context would take memory that no run needs."""
        b = self._b
        steps = b.op("rotary.steps", "Cast", b.reshape("rotary.positions", positions, [0, 0, 1]), to=self._elem_type)
        angles = b.op("rotary.angles", "Mul", steps, b.weight("rotary.frequencies", self._shape.head_dim // 2))
        return [b.op("rotary.cos", "Cos", angles), b.op("rotary.sin", "Sin", angles)]

    def _norm(self, name: str, x: str, *sizes: int, bias: bool = True) -> str:
        b, kind, sizes = self._b, self._shape.family.norm, sizes or (self._shape.width,)
        weights = [b.weight(f"{name}.{'ones' if kind == 'layer without weights' else 'weight'}", *sizes)]
        if kind == "layer with bias" and bias:
            weights.append(b.weight(f"{name}.bias", *sizes))
        return b.op(name, "RMSNormalization" if kind == "rms" else "LayerNormalization", x, *weights)

    def _layer(self, index: int, layer: Layer, x: str, angles: list[str]) -> str:
        shape, name = self._shape, f"layers.{index}"
        normed = self._norm(f"{name}.input_norm", x) if shape.family.norms_inputs else x
        x = self._residual(f"{name}.self_attn", x, self._attention(index, layer, normed, angles))
        if not shape.parallel:
            normed = self._norm(f"{name}.post_attention_norm", x) if shape.family.norms_inputs else x
        return self._residual(f"{name}.mlp", x, self._mlp(f"{name}.mlp", normed))

    def _residual(self, name: str, x: str, y: str) -> str:
        y = self._norm(f"{name}.output_norm", y) if self._shape.norms_outputs else y
        return self._b.op(f"{name}.residual", "Add", x, y)

    def _attention(self, index: int, layer: Layer, x: str, angles: list[str]) -> str:
        b, shape, name = self._b, self._shape, f"layers.{index}.self_attn"

        def projected(part: str, heads: int) -> str:
            y = self._linear(f"{name}.{part}_proj", x, shape.width, heads * shape.head_dim, bias=shape.qkv_bias)
            if part != "v" and shape.norms_qk:
                y = self._head_norm(f"{name}.{part}", y, heads)
            if part != "v" and layer.rotary:
                y = b.op(f"{name}.{part}_rotary", "RotaryEmbedding", y, *angles, num_heads=heads)
            return y

        query = projected("q", shape.heads)
        key, past_key, present_key = self._cached(f"{index}.key", projected("k", shape.kv_heads), layer)
        value, past_value, present_value = self._cached(f"{index}.value", projected("v", shape.kv_heads), layer)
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
        return self._linear(f"{name}.o_proj", y, shape.heads * shape.head_dim, shape.width, bias=shape.output_bias)

    def _head_norm(self, name: str, x: str, heads: int) -> str:
        b, size, kind = self._b, self._shape.head_dim, self._shape.family.head_norm
        if kind == "across":
            return self._norm(f"{name}_norm", x, heads * size)
        x = b.reshape(f"{name}_heads", x, [0, 0, heads, size])
        x = self._norm(f"{name}_norm", x, *((heads, size) if kind == "each" else (size,)), bias=False)
        return b.reshape(f"{name}_merged", x, [0, 0, -1])

    def _cached(self, name: str, new: str, layer: Layer) -> tuple[str, str, str]:
        """The new keys or values and the earlier ones, as attention reads them, and its name for both together.

        Of a cache that is quantised or has a window, the model's output is the entries that an engine adds to it.
        """
        b, shape, present = self._b, self._shape, f"present.{name}"
        length = f"min(past, {layer.window})" if layer.window else "past"
        narrow = _NARROW_CACHE if self._quantisation.cache_dtype else None
        past = b.input(f"past_key_values.{name}", ["batch", shape.kv_heads, length, shape.head_dim], narrow)
        entries = new
        if narrow:
            scale = b.weight(f"cache.{name}.scale")
            entries = b.op(f"cache.{name}", "QuantizeLinear", new, scale, output_dtype=narrow)
            new, past = (b.op(f"{x}.read", "DequantizeLinear", x, scale) for x in (entries, past))
        if layer.window:
            entries = b.last(f"cache.{name}.window", entries, layer.window, axis=1)
        self._caches.append(entries if narrow or layer.window else present)
        return new, past, present

    def _mlp(self, name: str, x: str) -> str:
        """Engines run the gate's product and the other as one, if both are quantised alike."""
        b, shape = self._b, self._shape
        gate, up = f"{name}.gate_proj", f"{name}.up_proj"
        if self._scheme(gate) == self._scheme(up):
            both = self._linear(
                f"{name}.gate_up_proj", x, shape.width, 2 * shape.hidden, bias=shape.mlp_bias, module=up
            )
            up = f"{name}.up"
            gate = b.op(f"{name}.gate", "Split", both, more=[up], axis=-1, num_outputs=2)
        else:
            gate, up = (self._linear(part, x, shape.width, shape.hidden, bias=shape.mlp_bias) for part in (gate, up))
        if shape.family.gelu:
            y = b.op(f"{name}.act", "Gelu", gate, approximate="tanh")
        else:
            y = b.op(f"{name}.act", "Mul", gate, b.op(f"{name}.sigmoid", "Sigmoid", gate))
        y = b.op(f"{name}.gated", "Mul", y, up)
        return self._linear(f"{name}.down_proj", y, shape.hidden, shape.width, bias=shape.mlp_bias)
