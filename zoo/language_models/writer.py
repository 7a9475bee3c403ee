"""What all blocks of a decoder are written with: projections that a checkpoint may quantise, norms and caches."""

from collections import Counter

from onnx import TensorProto

from cdmpp.zoo.language_models.config import DecoderShape
from cdmpp.zoo.language_models.module_names import module_at
from cdmpp.zoo.language_models.quantisation import Quantisation, Scheme
from cdmpp.zoo.networks.builder import Builder
from cdmpp.zoo.networks.network import Packed

_OPSET = 25
NARROW_CACHE = TensorProto.UINT8  # for fp8 too: engines hold it as bytes, and ONNX cannot slice it


class Writer:
    """Writes the graph in floats, and notes which of its weights the checkpoint holds packed."""

    def __init__(self, shape: DecoderShape, elem_type: int, quantisation: Quantisation, *, nested: bool) -> None:
        self.builder, self.elem_type = Builder(elem_type, _OPSET), elem_type
        self.shape, self.quantisation, self._nested = shape, quantisation, nested
        self.packed: dict[str, Packed] = {}
        self.elements = Counter[str]()  # of each packed weight
        self.spared: list[str] = []  # the weights that no quantiser packs
        self.modules: list[str] = []  # whose quantisation shaped the graph
        self.cache_outputs: list[str] = []

    def scheme(self, path: str) -> Scheme | None:
        """How the checkpoint stores a module, which it may know by Llama's words or by its family's."""
        family = self.shape.family
        module = module_at(path, nested=self._nested, merged=family.merged)
        if family.modules:
            renamed = ([family.modules.get(part, part) for part in name.split(".")] for name in module.names)
            module = module._replace(names=(*module.names, *(".".join(filter(None, parts)) for parts in renamed)))
        return self.quantisation.scheme_of(module)

    def stored_alike(self, first: str, second: str) -> bool:
        self.modules += [first, second]
        return self.scheme(first) == self.scheme(second)

    def note_packing(self, weight: str, module: str, inputs: int, outputs: int, matrices: int = 1) -> None:
        self.modules.append(module)
        if scheme := self.scheme(module):
            self.packed[weight] = scheme.packed(inputs, outputs)
            self.elements[weight] = matrices * inputs * outputs

    def linear(self, name: str, x: str, inputs: int, outputs: int, *, bias: bool = False, module: str = "") -> str:
        """`module` is the one whose quantisation it has, if that is not `name`."""
        self.note_packing(f"{name}.weight", module or name, inputs, outputs)
        return self.builder.linear(name, x, inputs, outputs, bias=bias)

    def spared_linear(self, name: str, x: str, inputs: int, outputs: int, *, bias: bool = False) -> str:
        self.spared.append(f"{name}.weight")
        return self.builder.linear(name, x, inputs, outputs, bias=bias)

    def norm(self, name: str, x: str, *sizes: int, bias: bool = True) -> str:
        b, kind, sizes = self.builder, self.shape.family.norm, sizes or (self.shape.width,)
        weights = [b.weight(f"{name}.{'ones' if kind == 'layer without weights' else 'weight'}", *sizes)]
        if kind == "layer with bias" and bias:
            weights.append(b.weight(f"{name}.bias", *sizes))
        return b.op(name, "RMSNormalization" if kind == "rms" else "LayerNormalization", x, *weights)

    def silu(self, name: str, x: str) -> str:
        return self.builder.op(f"{name}.act", "Mul", x, self.builder.op(f"{name}.sigmoid", "Sigmoid", x))

    def cached(self, index: int, part: str, new: str, size: int, window: int | None) -> tuple[str, str, str]:
        """The new keys or values and the earlier ones, as attention reads them, and its name for both together.

        Of a cache that is quantised, latent or has a window, the model's output is the entries that an engine adds.
        """
        b, name, present = self.builder, f"layers.{index}.cache.{part}", f"present.{index}.{part}"
        length = f"min(past, {window})" if window else "past"
        narrow = NARROW_CACHE if self.quantisation.cache_dtype else None
        past = b.input(f"past_key_values.{index}.{part}", ["batch", self.shape.kv_heads, length, size], narrow)
        entries = new
        if narrow:
            scale = b.weight(f"{name}.scale")
            entries = b.op(name, "QuantizeLinear", new, scale, output_dtype=narrow)
            new = b.op(f"{name}.read", "DequantizeLinear", entries, scale)
            past = b.op(f"{name}.past.read", "DequantizeLinear", past, scale)
        if window:
            entries = b.last(f"{name}.window", entries, window, axis=1)
        self.cache_outputs.append(entries if narrow or window or self.shape.latent else present)
        return new, past, present
