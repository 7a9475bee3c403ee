"""The custom operators of TensorRT, MMDeploy, MMCV and torchvision.

TensorRT looks a plugin up by its name alone, so exporters put the same one in many domains, the standard's too.
"""

import functools
from math import prod

from cdmpp.e2e.operators.plugins import layers, quantised, sampling, suppression, transformer
from cdmpp.e2e.operators.site import MISREADINGS, MismatchError, Rule, Site, UnsupportedError

RULES: dict[str, Rule] = layers.RULES | quantised.RULES | sampling.RULES | suppression.RULES | transformer.RULES
# Anyone might give an operator one of these names, so they count only in the domains that are known to have them.
DOMAINS = ("", "mmcv", "mmdeploy", "torchvision", "trt", "trt.plugins")
PLAIN_NAMES = frozenset({
    "DequantizeLinear", "Gelu", "GroupNorm", "LayerNorm", "Mark", "NonMaxSuppression", "QuantizeLinear",
    "ScatterElements", "ScatterND", "deform_conv2d", "nms", "roi_align",
})  # fmt: skip


def rule(domain: str, op_type: str) -> Rule | None:
    if op_type not in RULES or (op_type in PLAIN_NAMES and domain.lower() not in DOMAINS):
        return None
    return functools.partial(_apply, RULES[op_type])


def _apply(rule: Rule, s: Site) -> list[str]:
    """Plugins have versions and forks. One that the rule cannot read falls back, if the file states its shapes."""
    stated = [found.static for found in s.types]
    try:
        results = rule(s)
        results = [results] if isinstance(results, str) else list(results)
        if any(map(s.wants, range(len(results), len(s.outputs)))):
            raise s.mismatch(f"it has only {len(results)} outputs")
    except (MismatchError, *MISREADINGS):
        if all(shape is not None for i, shape in enumerate(stated) if s.wants(i)):
            raise UnsupportedError from None
        raise
    # They also differ in whether they merge or keep some axes.
    return [
        s.reshape(x, *shape) if x and shape is not None and prod(shape) == s.size(x) else x
        for x, shape in zip(results, stated, strict=False)
    ]
