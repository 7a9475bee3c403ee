"""How a quantised checkpoint stores each weight and its KV cache, from what the quantiser wrote beside them.

The formats are as Transformers, vLLM, compressed-tensors and NVIDIA's Model Optimizer read and write them.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, NamedTuple

from cdmpp.errors import ModelError
from cdmpp.zoo.dtypes import BLOCK_SCALE_BITS, SCALED_BLOCKS, computed_as
from cdmpp.zoo.language_models.module_names import EMBEDDING, OUTPUT_LAYER, Module, ModuleList, Syntax, compiled
from cdmpp.zoo.language_models.section import ConfigSection
from cdmpp.zoo.networks.network import Packed

# Files beside a config.json in which some quantisers describe the checkpoint. They are Model Optimizer's,
# AutoGPTQ's and AutoAWQ's.
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")

_BITS = {"int4": 4, "int8": 8, "fp8": 8, "nvfp4": 4, "mxfp4": 4}
_GROUP = 128  # the weights that share a scale, unless the config says otherwise
_BNB_BLOCK = 64
_MLX_GROUP = 64
_BNB_NESTED_SCALE_BITS = 8 + 32 / 256  # double quantisation: 8-bit scales, with an fp32 scale for each 256 of them
_SKIP_KEYS = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules")
_CACHE_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo", "kv_cache_dtype", "kv_cache_quant_method")


@dataclass(frozen=True)
class Scheme:
    dtype: str
    group: int | None = None  # the inputs that share a scale; None is all of them
    rows: int | None = 1  # and the outputs that do
    scale_bits: float = 16
    zero_points: bool = False  # each as wide as a weight
    activations: str | None = None  # the type that the layer's input is quantised to

    def packed(self, inputs: int, outputs: int) -> Packed:
        bits = _BITS[self.dtype]
        scales = ceil(inputs / (self.group or inputs)) * ceil(outputs / (self.rows or outputs))
        overhead = self.scale_bits + (bits if self.zero_points else 0)
        return Packed(self.dtype, bits + overhead * scales / (inputs * outputs), self.activations)


_NVFP4, _MXFP4 = (Scheme(kind, SCALED_BLOCKS[kind], scale_bits=BLOCK_SCALE_BITS) for kind in ("nvfp4", "mxfp4"))

Schemes = Callable[[Module], Scheme | None]


class Quantisation(NamedTuple):
    scheme_of: Schemes = lambda module: None
    cache_dtype: str | None = None


def read_quantisation(config: ConfigSection, side_files: Mapping[str, Mapping[str, Any]]) -> Quantisation:
    """`side_files` has the content of those of SIDE_FILES that exist."""
    stated = _stated(config, side_files)
    if not stated:
        return Quantisation()
    method = _method(stated)
    if method not in _READERS:
        raise _unpriced(stated, f"the method {method:.40}" if method else "a method that it does not name")
    schemes = _READERS[method](stated)
    syntax: Syntax = _SYNTAX.get(method, "regex")
    skipped = ModuleList((name for key in _SKIP_KEYS for name in stated.names(key)), syntax, stated.label)
    # Transformers and vLLM keep only the routed experts of such a model in MXFP4, whatever else the config lists.
    only_experts = method == "mxfp4" and any(key.endswith("experts") for key in config)

    @functools.cache
    def scheme_of(module: Module) -> Scheme | None:
        spared = (method in _DECODER_ONLY and not module.in_decoder) or module in skipped
        return None if spared or (only_experts and not module.is_routed_expert) else schemes(module)

    return Quantisation(scheme_of, _cache_dtype(stated))


def _stated(config: ConfigSection, side_files: Mapping[str, Mapping[str, Any]]) -> ConfigSection:
    """The config's own word comes first. A side file adds to it only if both are of one method."""
    if "bits" in config.section("quantization"):
        return config.section("quantization").over({"quant_method": "mlx"})
    keys = ("quantization_config", "compression_config", "quantization")
    stated = _flat(next(filter(None, map(config.section, keys)), config.section(keys[0])))
    for name, content in side_files.items():
        beside = _flat(ConfigSection(content, f"the {name} beside {config.label}"))
        if not stated:
            stated = beside
        elif _method(stated) == _method(beside):
            stated = stated.over(beside)
    return stated


def _flat(stated: ConfigSection) -> ConfigSection:
    """Model Optimizer's own form has its settings one level down, and so has early compressed-tensors'."""
    return stated.section("quantization").over(stated.section("quantization_config")).over(stated)


def _method(stated: ConfigSection) -> str:
    if method := stated.word("quant_method"):
        return _ALIASES.get(method, method)
    return next((method for key, method in _METHOD_BY_KEY.items() if key in stated), "")


def _unpriced(stated: ConfigSection, what: str) -> ModelError:
    return ModelError(
        f"{stated.label} describes a checkpoint that is quantised with {what}, which cdmpp cannot price."
        " It prices weights in int4, int8, fp4 and fp8. For those, give the unquantised config with --weight-dtype."
    )


def _in_layers(scheme: Scheme | None) -> Schemes:
    """Quantisers leave the embedding table and the output layer alone, whether or not they list them."""
    return lambda module: None if module.path in (EMBEDDING, OUTPUT_LAYER) else scheme


def _integers(stated: ConfigSection, key: str, default: int | None = None) -> str:
    if (bits := stated.get(key, default)) not in (4, 8):
        raise _unpriced(stated, f"{_method(stated) or 'weights'} at {bits!s:.20} bits")
    return f"int{int(bits)}"


def _awq(stated: ConfigSection) -> Schemes:
    stated = stated.over({"bits": stated.get("w_bit", 4), "group_size": stated.get("q_group_size", _GROUP)})
    zero_points = bool(stated.get("zero_point", True))
    return _in_layers(Scheme(_integers(stated, "bits"), stated.limit("group_size"), zero_points=zero_points))


def _gptq_scheme(stated: ConfigSection) -> Scheme | None:
    """The checkpoint holds zero points even if they are all the same. AutoRound writes 16 bits for a layer it skips."""
    if stated.get("bits") in (16, 32):
        return None
    if not (data_type := stated.word("data_type") or "int").startswith("int"):
        raise _unpriced(stated, f"weights in {data_type:.40}")
    return Scheme(_integers(stated, "bits"), stated.limit("group_size", _GROUP), zero_points=True)


def _gptq(stated: ConfigSection) -> Schemes:
    usual = _gptq_scheme(stated)
    listed = stated.names("modules_in_block_to_quantize")
    included = ModuleList(listed, "regex", stated.label)
    # GPTQModel's patterns exclude a module with -: and change its settings with +:. AutoRound names modules.
    dynamic, extra = stated.section("dynamic"), stated.section("extra_config")
    patterns = [
        (
            compiled(key.removeprefix("-:").removeprefix("+:"), stated.label),
            None if key.startswith("-:") else _gptq_scheme(dynamic.section(key).over(stated)),
        )
        for key in dynamic
    ]
    named = _by_scheme({key: _gptq_scheme(extra.section(key).over(stated)) for key in extra}, stated.label)

    def scheme_of(module: Module) -> Scheme | None:
        for modules, scheme in named:
            if module in modules:
                return scheme
        if module.path == EMBEDDING or (module.path == OUTPUT_LAYER and not stated.get("lm_head")):
            return None
        if listed and module.path != OUTPUT_LAYER and module not in included:
            return None
        return next((scheme for pattern, scheme in patterns if any(map(pattern.match, module.names))), usual)

    return scheme_of


Rules = list[tuple[ModuleList, Scheme | None]]


def _by_scheme(schemes: Mapping[str, Scheme | None], label: str) -> Rules:
    return [
        (ModuleList((name for name, own in schemes.items() if own == scheme), "regex", label), scheme)
        for scheme in dict.fromkeys(schemes.values())
    ]


def _first_match(rules: Rules) -> Schemes:
    return lambda module: next((scheme for modules, scheme in rules if module in modules), None)


def _bitsandbytes(stated: ConfigSection) -> Schemes:
    """Its two 4-bit types, nf4 and fp4, are both indices into a table, and so cost what int4 does."""
    if stated.get("load_in_4bit") or stated.get("_load_in_4bit"):
        scale_bits = _BNB_NESTED_SCALE_BITS if stated.get("bnb_4bit_use_double_quant") else 32
        return _in_layers(Scheme("int4", _BNB_BLOCK, scale_bits=scale_bits))
    eight_bits = stated.get("load_in_8bit") or stated.get("_load_in_8bit")
    return _in_layers(Scheme("int8", scale_bits=32) if eight_bits else None)


def _mlx_scheme(stated: ConfigSection) -> Scheme:
    """Each group has a 16-bit scale and a 16-bit offset."""
    if (mode := stated.word("mode")) not in ("", "affine"):
        raise _unpriced(stated, f"MLX's {mode:.40}")
    return Scheme(_integers(stated, "bits"), stated.number("group_size", _MLX_GROUP), scale_bits=32)


def _mlx(stated: ConfigSection) -> Schemes:
    """It quantises the embedding table and the output layer too. A module may have its own settings, or false."""
    own = {key: _mlx_scheme(stated.section(key).over(stated)) for key in stated if isinstance(stated[key], dict)}
    rules = _by_scheme({key: None for key in stated if stated[key] is False} | own, stated.label)
    usual = _mlx_scheme(stated)
    return lambda module: next((scheme for modules, scheme in rules if module in modules), usual)


def _exllama(stated: ConfigSection) -> Schemes:
    """Its widths are averages that include the scales. An output layer of any width is priced as 8 bits."""
    layers = _in_layers(Scheme(_integers(stated, "bits"), scale_bits=0))
    return lambda module: Scheme("int8", scale_bits=0) if module.path == OUTPUT_LAYER else layers(module)


def _block(stated: ConfigSection, key: str) -> tuple[int, int]:
    """The outputs and the inputs that share a scale."""
    block = stated.get(key)
    sizes = block.split("x") if isinstance(block, str) else block
    if not isinstance(sizes, list) or len(sizes) != 2:
        raise stated.invalid(key, "two sizes")
    rows, group = (ConfigSection({key: size}, stated.label).number(key, 0) for size in sizes)
    return rows, group


def _fp8(stated: ConfigSection) -> Schemes:
    if "fp4" in (stored := stated.word("store_dtype") or stated.word("fmt")):
        raise _unpriced(stated, f"weights in {stored:.40}")
    rows, group = _block(stated, "weight_block_size") if stated.get("weight_block_size") else (None, None)
    activations = None if stated.word("activation_scheme") == "none" else "fp8"
    return _in_layers(Scheme("fp8", group, rows, scale_bits=32, activations=activations))


def _narrow_type(arguments: ConfigSection, what: str) -> str:
    """Of compressed-tensors' description of weights, of activations or of a cache."""
    bits, kind = arguments.get("num_bits", 8), arguments.word("type") or "int"
    dtype = f"{'fp' if kind == 'float' else kind}{bits}"
    if dtype == "fp4":
        return "mxfp4" if arguments.limit("group_size") == _MXFP4.group else "nvfp4"
    if dtype not in _BITS or (_BITS[dtype] < 8 and what != "weights"):
        raise _unpriced(arguments, f"{what} in {dtype:.40}")
    return dtype


def _group_scheme(group: ConfigSection) -> Scheme | None:
    if not (weights := group.section("weights")):
        return None
    dtype, inputs = _narrow_type(weights, "weights"), group.section("input_activations")
    activations = computed_as(_narrow_type(inputs, "activations")) if inputs and inputs.get("num_bits") != 16 else None
    if dtype in SCALED_BLOCKS:
        return Scheme(
            dtype,
            weights.limit("group_size", SCALED_BLOCKS[dtype]),
            scale_bits=BLOCK_SCALE_BITS,
            activations=activations,
        )
    scheme = Scheme(dtype, weights.limit("group_size"), activations=activations)
    if weights.word("strategy") == "block":
        rows, size = _block(weights, "block_structure")
        scheme = replace(scheme, group=size, rows=rows)
    elif weights.word("strategy") == "tensor":
        scheme = replace(scheme, group=None, rows=None)
    scale_bits = 8 if weights.word("scale_dtype").endswith("int8") else 16  # a bare exponent, as in MXFP8
    return replace(scheme, scale_bits=scale_bits, zero_points=not weights.get("symmetric", True))


def _compressed_tensors(stated: ConfigSection) -> Schemes:
    """A module's own name goes before a pattern, and that before its class."""
    if (sparsity := stated.section("sparsity_config").word("format")) not in ("", "dense"):
        raise _unpriced(stated, f"the sparse format {sparsity:.40}")
    groups = stated.section("config_groups")
    ranked: tuple[Rules, Rules, Rules] = [], [], []
    for key in groups:
        if isinstance(groups[key], list):
            raise _unpriced(stated, f"the preset {key:.40}")
        group = groups.section(key)
        scheme, targets = _group_scheme(group), group.names("targets") or ["Linear"]
        for rank, rules in enumerate(ranked):
            own = [target for target in targets if _generality(target) == rank]
            rules.append((ModuleList(own, "prefixed regex", stated.label), scheme))
    return _first_match([rule for rules in ranked for rule in rules])


def _generality(target: str) -> int:
    return 2 if target in ("Linear", "Embedding") else 1 if target.startswith("re:") else 0


_PER_TENSOR_FP8 = Scheme("fp8", rows=None, scale_bits=32)
_ALGORITHMS = {
    "FP8": replace(_PER_TENSOR_FP8, activations="fp8"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", scale_bits=32, activations="fp8"),
    "FP8_BLOCK_SCALES": Scheme("fp8", _GROUP, _GROUP, scale_bits=32, activations="fp8"),
    "FP8_PB_WO": Scheme("fp8", _GROUP, _GROUP, scale_bits=32),
    "W8A16_FP8": _PER_TENSOR_FP8,
    "MXFP8": Scheme("fp8", 32, scale_bits=8, activations="fp8"),
    "W8A16": Scheme("int8"),
    "W8A8_SQ_PER_CHANNEL": Scheme("int8", scale_bits=32, activations="int8"),
    "W4A16": Scheme("int4"),
    "W4A16_AWQ": Scheme("int4", _GROUP),
    "W4A16_GPTQ": Scheme("int4", _GROUP),
    "W4A8_AWQ": Scheme("int4", _GROUP, activations="fp8"),
    "NVFP4": replace(_NVFP4, activations="fp4"),
    "NVFP4_AWQ": replace(_NVFP4, activations="fp4"),
    "W4A8_NVFP4_FP8": replace(_NVFP4, activations="fp8"),
    "W4A16_NVFP4": _NVFP4,
    "MXFP4": replace(_MXFP4, activations="fp4"),
    "W4A8_MXFP4_FP8": replace(_MXFP4, activations="fp8"),
    "W4A8_MXFP4_MXFP8": replace(_MXFP4, activations="fp8"),
    "W4A16_MXFP4": _MXFP4,
}


def _algorithm(stated: ConfigSection) -> Scheme | None:
    if (name := stated.word("quant_algo").upper()) in ("", "NONE", "NO_QUANT"):
        return None
    scheme = _ALGORITHMS.get("W8A8_SQ_PER_CHANNEL" if name.startswith("W8A8_SQ") else name)
    if scheme is None:
        raise _unpriced(stated, f"Model Optimizer's {name:.40}")
    if scheme.dtype == "int4" and scheme.group:
        return replace(scheme, group=stated.limit("group_size", _GROUP), zero_points=bool(stated.get("has_zero_point")))
    if scheme.dtype in SCALED_BLOCKS:
        return replace(scheme, group=stated.limit("group_size", SCALED_BLOCKS[scheme.dtype]))
    return scheme


def _model_optimizer(stated: ConfigSection) -> Schemes:
    if stated.word("quant_algo") == "mixed_precision":
        if not (layers := stated.section("quantized_layers")):
            raise stated.invalid("quantized_layers", "the algorithm of each layer, as quant_algo is MIXED_PRECISION")
        return _first_match(_by_scheme({name: _algorithm(layers.section(name)) for name in layers}, stated.label))
    if "quant_algo" not in stated and stated.get("config_groups"):
        return _compressed_tensors(stated)
    if stated.keys().isdisjoint(("quant_algo", *_CACHE_KEYS)):
        raise _unpriced(stated, "an algorithm of Model Optimizer that it does not name")
    return _in_layers(_algorithm(stated))


def _cache_dtype(stated: ConfigSection) -> str | None:
    if not (key := next((key for key in _CACHE_KEYS if stated.get(key)), None)):
        return None
    if isinstance(stated[key], dict):
        return _narrow_type(stated.section(key), "a KV cache")
    name = stated.word(key)
    if name in ("auto", "none", "float16", "bfloat16", "fp16", "bf16"):
        return None
    # The fp8 method says only how it finds the cache's scales.
    if name.startswith(("fp8", "float8")) or name in ("static", "dynamic"):
        return "fp8"
    if name not in ("int8", *SCALED_BLOCKS):
        raise _unpriced(stated, f"a KV cache in {name:.40}")
    return name


_READERS: dict[str, Callable[[ConfigSection], Schemes]] = {
    "awq": _awq,
    "bitsandbytes": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "exl2": _exllama,
    "exl3": _exllama,
    "fbgemm_fp8": lambda stated: _in_layers(_ALGORITHMS["FP8_PER_CHANNEL_PER_TOKEN"]),
    "fp8": _fp8,
    "gptq": _gptq,
    "mlx": _mlx,
    "modelopt": _model_optimizer,
    "mxfp4": lambda stated: _in_layers(_MXFP4),
}
# These leave image and audio encoders alone, whether or not they list them.
_DECODER_ONLY = ("awq", "exl2", "exl3", "gptq", "mlx", "modelopt", "mxfp4")
_SYNTAX: dict[str, Syntax] = {"compressed-tensors": "prefixed regex", "modelopt": "glob"}
_ALIASES = dict.fromkeys(("gptq_marlin", "marlin", "auto-round", "auto_round", "intel/auto-round"), "gptq")
_ALIASES |= dict.fromkeys(("compressed_tensors", "sparseml"), "compressed-tensors")
_ALIASES |= dict.fromkeys(("modelopt_fp8", "modelopt_fp4", "modelopt_mixed"), "modelopt")
_ALIASES |= {"awq_marlin": "awq"}
# Older configs have no quant_method.
_METHOD_BY_KEY = {
    "quant_algo": "modelopt",
    "kv_cache_quant_algo": "modelopt",
    "config_groups": "compressed-tensors",
    "kv_cache_scheme": "compressed-tensors",
    "load_in_4bit": "bitsandbytes",
    "load_in_8bit": "bitsandbytes",
    "w_bit": "awq",
    "bits": "gptq",
}
