"""Plugins that stand for a standard operator or two: normalisations, activations, resizing and gathering."""

from cdmpp.e2e.operators.composite import group_norm
from cdmpp.e2e.operators.plugins.attributes import pair, setting, weight
from cdmpp.e2e.operators.site import Rule, Site

_DIFFUSION_GROUPS = 32  # which the GroupNorm plugin does not state


def _epsilon(s: Site) -> float:
    return float(setting(s, "epsilon", "eps", default=1e-5))


def _instance_norm(s: Site) -> str:
    scale, shift = s.inputs[1:3] if s.input(1) else (weight(s, name, s.dtype()) for name in ("scales", "bias"))
    weights = (s.cast(x, s.dtype()) for x in (scale, shift))
    y = s.op("InstanceNormalization", s.inputs[0], *weights, epsilon=_epsilon(s))
    return s.op("LeakyRelu", y, alpha=float(setting(s, "alpha", default=0))) if setting(s, "relu", default=0) else y


def _group_norm(s: Site) -> str:
    x, scale, shift = s.inputs
    y = group_norm(s, x, scale, shift, setting(s, "num_groups", default=_DIFFUSION_GROUPS), _epsilon(s))
    return s.op("Mul", y, s.op("Sigmoid", y)) if setting(s, "bSwish", default=0) else y


def _layer_norm(s: Site) -> str:
    x, scale, shift = (s.cast(name, s.dtype()) for name in s.inputs)
    return s.op("LayerNormalization", x, scale, shift, axis=setting(s, "axis", default=-1), epsilon=_epsilon(s))


def _split_gelu(s: Site) -> str:
    values, gates = s.ops(2, "Split", s.inputs[0], axis=-1, num_outputs=2)
    return s.op("Mul", values, s.op("Gelu", gates))


def _bicubic(s: Site) -> str:
    scales = s.const([1, 1, *pair(s, "scale_factor")], "float32")
    coordinates = "align_corners" if setting(s, "align_corners", default=0) else "half_pixel"
    return s.op("Resize", s.inputs[0], "", scales, mode="cubic", coordinate_transformation_mode=coordinates)


def _nearest(s: Site) -> str:
    scales = s.const([1, 1, *pair(s, "scale")], "float32")
    return s.op("Resize", s.inputs[0], "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


def _gather_top_k(s: Site) -> str:
    """The indices have the leading axes of the data, and pick along the last of those."""
    leading, rest = s.shape(1), s.shape()[s.rank(1) :]
    spread = s.op("Expand", s.reshape(s.inputs[1], *leading, *[1] * len(rest)), [*leading, *rest])
    return s.op("GatherElements", s.inputs[0], spread, axis=len(leading) - 1)


def _grid_priors(s: Site) -> str:
    """The base anchors at each pixel. Two vectors give the height and the width by their lengths."""
    spread = s.op("Expand", s.inputs[0], [s.size(1) * s.size(2), *s.shape()])
    return s.reshape(spread, -1, s.shape()[-1])


RULES: dict[str, Rule] = {
    **dict.fromkeys(["InstanceNormalization_TRT", "TRTInstanceNormalization"], _instance_norm),
    **dict.fromkeys(["GroupNorm", "GroupNormalizationPlugin"], _group_norm),
    "Clip_TRT": lambda s: s.op("Clip", s.inputs[0], setting(s, "clipMin"), setting(s, "clipMax")),
    "GatherTopk": _gather_top_k,
    "Gelu": lambda s: s.op("Gelu", s.inputs[0]),
    "GridPriorsTRT": _grid_priors,
    "LayerNorm": _layer_norm,
    "LReLU_TRT": lambda s: s.op("LeakyRelu", s.inputs[0], alpha=float(setting(s, "negSlope"))),
    "Mark": lambda s: s.inputs[0],
    "Reorg_TRT": lambda s: s.op("SpaceToDepth", s.inputs[0], blocksize=setting(s, "stride")),
    "ResizeNearest_TRT": _nearest,
    "ScatterElements": lambda s: s.forward("ScatterElements", *s.inputs),
    "ScatterND": lambda s: s.forward("ScatterND", *s.inputs),
    "SplitGeLU": _split_gelu,
    "TRTBicubicInterpolate": _bicubic,
}
