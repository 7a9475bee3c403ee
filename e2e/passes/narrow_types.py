"""The types that a request keeps a model's weights, its products' inputs and its cache in."""

from dataclasses import dataclass, replace

from cdmpp.e2e.case import Case
from cdmpp.e2e.ir.graph import bits_of
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.loading.decoder import cache_inputs
from cdmpp.e2e.loading.load import Loaded, model_inputs
from cdmpp.e2e.passes.cache_dtype import with_cache_dtype
from cdmpp.e2e.passes.quantise_weights import pack, pack_all_weights, quantise_layers, weight_only_notes
from cdmpp.errors import ModelError
from cdmpp.zoo.dtypes import is_quantised, weight_dtypes, width_of
from cdmpp.zoo.networks.network import Network


@dataclass(frozen=True)
class NarrowTypes:
    """Two requests with the same of these share their graphs."""

    weight_dtype: str | None = None
    native: tuple[str, ...] = ()  # those of the types of a checkpoint's products that the device has
    kv_dtype: str | None = None
    layers: str | None = None  # the --dtype of a language model, if that is quantised
    all_weights: str | None = None  # the --dtype of another model, if that takes less than a byte
    file_bits: float | None = None  # of each weight, where a runtime's own format packs the output layer too

    def apply(self, loaded: Loaded, network: Network) -> Loaded:
        graph = pack(
            loaded.graph, network._replace(spared=()) if self.file_bits else network, self.weight_dtype, self.native
        )
        if self.file_bits:
            packed = {
                name: replace(x, packed_bits=self.file_bits) for name, x in graph.tensors.items() if x.packed == "int4"
            }
            graph = replace(graph, tensors={**graph.tensors, **packed})
        if self.layers:
            graph = quantise_layers(graph, self.layers, network.spared)
        if self.all_weights:
            graph = pack_all_weights(graph, self.all_weights)
        if self.kv_dtype:
            graph = with_cache_dtype(graph, self.kv_dtype, cache_inputs(model_inputs(network.model)))
        notes = [] if self.layers else weight_only_notes(network, self.weight_dtype, self.native)
        if self.kv_dtype and self.kv_dtype == network.kv_dtype:
            notes.append(f"The KV cache is in {self.kv_dtype}, as the checkpoint says.")
        return replace(loaded, graph=graph, assumptions=(*loaded.assumptions, *notes))


def narrow_types(network: Network, case: Case, precision: Precision) -> NarrowTypes:
    types = NarrowTypes(case.weight_dtype or network.weight_dtype, kv_dtype=case.kv_dtype or network.kv_dtype)
    if case.dtype and precision.products and is_quantised(precision.products):
        if types.weight_dtype and _width_bits(types.weight_dtype) > _width_bits(case.dtype):
            if case.weight_dtype:
                raise ModelError(
                    f"--dtype {case.dtype} cannot multiply the wider weights of --weight-dtype {case.weight_dtype}."
                )
            types = replace(types, weight_dtype=case.dtype)
        if precision.spares_layers:
            return replace(types, layers=case.dtype)
        if width_of(precision.products) < 1:
            types = replace(types, all_weights=case.dtype)
    wanted = sorted({form.activations for form in network.packed.values() if form.activations})
    return replace(types, native=tuple(x for x in wanted if is_quantised(precision.dtype_of("matmul", x))))


def _width_bits(weight_dtype: str) -> int:
    return bits_of(weight_dtypes()[weight_dtype].storage)
