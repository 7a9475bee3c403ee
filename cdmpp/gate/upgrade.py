"""Tell whether a model is still the one of its baseline, when their times are from different estimators."""

from collections import Counter
from collections.abc import Sequence

from cdmpp.errors import some_of
from cdmpp.estimating.costs import Cost
from cdmpp.gate.baseline import Entry

_LAYERS_SHOWN = 3
_HEAVY = ("matmul", "attention")
# How much longer an unchanged kernel may take under another estimator, where only its time can show a change.
_FALLBACK_DRIFT = 1.05
_DECODER_DRIFT = 1.25


def difference(old: Entry, new: Entry, *, from_config: bool) -> str | None:
    """A sentence on how the model has changed, or None if it has not."""
    if old.model.lower().startswith("zoo:"):
        return None
    if old.basis and new.basis and old.basis.structure == new.basis.structure:
        return None
    # A language model's graph is built by cdmpp, so only its products and its attention are the config's own.
    before, after = ([x for x in side.costs if x.kind in _HEAVY or not from_config] for side in (old, new))
    layers = _unmatched(after, before, from_config) or _unmatched(before, after, from_config)
    where = f", at {some_of(layers, _LAYERS_SHOWN)}" if layers else ""
    if old.basis:
        return f"The model has changed since the baseline{where}."
    if layers:
        return f"Its kernels are not those of the baseline{where}, so the model may have changed."
    # A kernel's shape shows neither how its weights are quantised nor what an unknown operator reads.
    was, now = (sum(x.total_us for x in side if from_config or x.kind == "opaque") for side in (before, after))
    if now > was * (_DECODER_DRIFT if from_config else _FALLBACK_DRIFT):
        return f"Kernels of the same shapes take {now / was:.1f} times as long, so the model may have changed."
    return None


def _unmatched(costs: Sequence[Cost], others: Sequence[Cost], from_config: bool) -> list[str]:
    """The layers of the kernels that the others lack. Whether fp32 runs as tf32 is the estimator's choice."""

    def identity(cost: Cost) -> tuple[object, ...]:
        operators = "" if from_config else sorted(cost.ops.lower().split())
        return cost.shape.lower(), cost.dtype.lower().replace("tf32", "fp32"), cost.runs, *operators

    named = Counter((identity(cost), cost.layer) for cost in costs) - Counter((identity(x), x.layer) for x in others)
    extra = Counter(map(identity, costs)) - Counter(map(identity, others))
    return list(dict.fromkeys(layer.partition(", ")[0] for kernel, layer in named if kernel in extra))
