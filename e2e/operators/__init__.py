"""Rules that rewrite a model's operators in the graph's own, which `ir/ops.py` lists. One module for each family."""

import functools
import importlib
from collections.abc import Mapping

from cdmpp.e2e.ir import ops
from cdmpp.e2e.operators.pytorch import DOMAIN as PYTORCH
from cdmpp.e2e.operators.site import Rule, Site

RELAY, RELAX = "tvm.relay", "tvm.relax"
# Each module has a mapping RULES, and is imported when a model uses its domain.
MODULES = {
    "": (
        "basic", "composite", "resize", "selection", "signal", "einsum", "attention", "recurrent", "quantised",
        "ort.legacy",
    ),
    "com.microsoft": ("ort.floats", "ort.attention", "ort.quantised"),
    "com.microsoft.nchwc": ("ort.nchwc",),
    PYTORCH: ("pytorch",),
    RELAY: ("tvm.relay",),
    RELAX: ("tvm.relax",),
}  # fmt: skip
# Their outputs' shapes depend on values, but are never larger than their inputs allow.
SELECTIONS = frozenset({"Compress", "NonZero", "Unique"})
# ONNX Runtime takes forms of these that the standard does not.
UNCHECKED = frozenset({"STFT"})
_NOT_SIZE_ARITHMETIC = ops.CONTRACTIONS | ops.POOLS | {"Attention", "GRU", "LSTM", "NonMaxSuppression", "RNN"}


@functools.cache
def rules(domain: str) -> Mapping[str, Rule]:
    modules = [importlib.import_module(f"{__name__}.{name}") for name in MODULES.get(domain, ())]
    return {op_type: rule for module in modules for op_type, rule in module.RULES.items()}


def rule(domain: str, op_type: str) -> Rule | None:
    if op_type in rules(domain):
        return rules(domain)[op_type]
    from cdmpp.e2e.operators import plugins

    return plugins.rule(domain, op_type)


@functools.cache
def structural_rules() -> Mapping[tuple[str, str], Rule]:
    """For the operators that are resolved while loading. ONNX's inference is not asked about them."""
    from cdmpp.e2e.operators import control_flow, structure

    return {("", op): rule for op, rule in (control_flow.RULES | structure.RULES).items()} | structure.HOST_RULES


def is_random(op_type: str) -> bool:
    return op_type.startswith("Random") or op_type in ("Bernoulli", "Multinomial")


def foldable(site: Site) -> bool:
    """Whether to work out the values of a constant node. A dequantised matrix has to stay known as one."""
    if "uantize" in site.op_type:
        return site.rank() <= 1
    return not (is_random(site.op_type) or site.op_type in _NOT_SIZE_ARITHMETIC)


def by_definition(op_type: str) -> bool:
    """Whether the standard's definition of an operator is a fair account of how it runs."""
    return not is_random(op_type) and op_type != "Range"
