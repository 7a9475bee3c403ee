"""A compiled engine of the device's vendor, such as a current TensorRT."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

from cdmpp.e2e.case import Case
from cdmpp.e2e.fusion import rules
from cdmpp.e2e.fusion.attention import fuse_attention
from cdmpp.e2e.fusion.experts import fuse_experts
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.passes import Pass
from cdmpp.e2e.passes.convert import has_float64, without_float64
from cdmpp.e2e.pricing.engine_terms import HABITS, TERMS
from cdmpp.e2e.pricing.gpu_library import PaddingPricer
from cdmpp.e2e.pricing.in_model import Term
from cdmpp.e2e.pricing.serving_terms import terms_of
from cdmpp.e2e.runtimes.runtime import Estimated, Runtime
from cdmpp.zoo.catalogue import Device


class Vendor(Runtime):
    name = "vendor"
    title = "a compiled engine"
    rules = (
        fuse_experts,
        fuse_attention,
        rules.fuse_epilogues,
        rules.merge_parallel_products,
        rules.fuse_row_reductions,
        rules.fuse_pools,
        rules.append_to_caches,
        rules.concatenate_in_place,
        rules.fuse_pointwise,
        rules.leave_routines_alone,
    )
    gpu_pricer = PaddingPricer
    terms = TERMS
    terms_by_structure = True
    habits: ClassVar[Mapping[str, Term]] = HABITS
    unfuses_wide_attention = True

    def has_basis(self, device: Device) -> bool:
        return not device.is_cpu

    def passes(self, case: Case, training: Pass | None = None) -> tuple[Pass, ...]:
        return (without_float64,)

    def for_decoding(self) -> Runtime:
        return _SERVING

    def sums_in_fp32(self, tasks: Iterable[Task], *, has_cache: bool) -> bool:
        """Engines for language models do. Such a model has attention that is causal, or has a cache."""
        attention = [task for task in tasks if task.kind == "attention"]
        causal = any(node.op == "Band" and node.attrs["high"] is not None for x in attention for node in x.nodes)
        return causal or (has_cache and bool(attention))

    def assumptions(self, estimated: Estimated) -> Iterator[str]:
        if estimated.precision.storage is None and has_float64(estimated.graph):
            yield "An engine has no float64, so that part of the model runs in fp32."
        timeline = estimated.timeline
        if timeline.lower_fp16_peak and any(kernel.price.workload.dtype == "fp16" for kernel in timeline.kernels):
            yield "A language model's fp16 products accumulate in fp32, which this device runs at a lower peak."


class VendorServing(Vendor):
    """Its engine for language models, such as TensorRT-LLM. The other serving engines build on this."""

    terms = terms_of(Vendor.name)
    habits: ClassVar[Mapping[str, Term]] = {}
    fit_name = "vllm"
    constant_pull = 0.008  # Weaker ones fit no better, and follow the oldest engines.
    factor_pull = 0.05  # These engines grow quicker by the month, so their sources lie further apart.
    prompt_piece = 8192

    def for_decoding(self) -> Runtime:
        return self

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        return [what for what in general if what not in ("language model decoding", "weight-only quantisation")]


RUNTIME, _SERVING = Vendor(), VendorServing()
