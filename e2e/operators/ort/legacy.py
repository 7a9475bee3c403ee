"""Operators that ONNX Runtime runs in the standard domain, though the standard has dropped or never had them.

Some came into the standard later, and are here for the opsets before that.
"""

from collections.abc import Sequence

from cdmpp.e2e.operators import basic
from cdmpp.e2e.operators.site import Rule, Site, UnsupportedError


def _normalise(s: Site, op_type: str) -> str:
    if s.wants(1) or s.wants(2):
        raise UnsupportedError
    return s.forward(op_type, *s.inputs)


def _mean_variance_norm(s: Site) -> str:
    axes = [axis for axis in range(s.rank()) if axis != 1 or s.attr("across_channels")]
    centred = s.op("Sub", s.inputs[0], s.op("ReduceMean", s.inputs[0], axes))
    if not s.attr("normalize_variance", 1):
        return centred
    return s.op("Div", centred, s.op("Sqrt", s.op("ReduceMean", s.op("Mul", centred, centred), axes)))


def _until_standard(op_type: str, early: Rule) -> Rule:
    def rule(s: Site) -> str | Sequence[str]:
        if s.signature.schema is None:
            return early(s)
        if op_type not in basic.RULES:  # The standard's definition serves.
            raise UnsupportedError
        return basic.RULES[op_type](s)

    return rule


def _between_scales(op_type: str) -> Rule:
    return lambda s: s.op("Mul", s.op(op_type, s.op("Mul", s.inputs[0], s.attr("beta", 1.0))), s.attr("alpha", 1.0))


def _crop(s: Site) -> str:
    (_, _, height, width), (left, top, right, bottom) = s.shape(), s.attr("border")
    rows, cols = s.attr("scale") or (height - top - bottom, width - left - right)
    if min(left, top, rows, cols) < 0 or top + rows > height or left + cols > width:
        raise s.mismatch("the crop does not fit in the image")
    return s.op("Slice", s.inputs[0], [top, left], [top + rows, left + cols], [2, 3])


def _image_scaler(s: Site) -> str:
    bias = s.along(s.const(s.attr("bias", [0]), s.dtype()), 1, s.rank())
    return s.op("Add", s.op("Mul", s.inputs[0], s.attr("scale", 1.0)), bias)


_EARLY: dict[str, Rule] = {
    "LayerNormalization": lambda s: _normalise(s, "LayerNormalization"),
    "MeanVarianceNormalization": _mean_variance_norm,
    "ThresholdedRelu": lambda s: s.forward("ThresholdedRelu", s.inputs[0]),
}
RULES: dict[str, Rule] = {
    **{op_type: _until_standard(op_type, early) for op_type, early in _EARLY.items()},
    # The whole model is taken to run on the device.
    **dict.fromkeys(["MemcpyFromHost", "MemcpyToHost"], lambda s: s.inputs[0]),
    "Affine": lambda s: s.op("Add", s.op("Mul", s.inputs[0], s.attr("alpha", 1.0)), s.attr("beta", 0.0)),
    "Crop": _crop,
    "DynamicSlice": lambda s: s.op("Slice", *s.inputs),
    "ImageScaler": _image_scaler,
    "ParametricSoftplus": _between_scales("Softplus"),
    "Scale": lambda s: s.op("Mul", s.inputs[0], s.attr("scale", 1.0)),
    "ScaledTanh": _between_scales("Tanh"),
    "SimplifiedLayerNormalization": lambda s: _normalise(s, "RMSNormalization"),
}
