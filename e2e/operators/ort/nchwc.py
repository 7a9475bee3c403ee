"""Operators on channels in blocks, which ONNX Runtime writes when it optimises a model for one CPU.

The layout is that CPU's own, so reordering is free here. Filters that were added to fill a block cannot be told from
the model's, and count as work.
"""

from cdmpp.e2e.operators.ort.floats import channels_first, channels_last, fused_conv
from cdmpp.e2e.operators.site import Rule, Site

_LARGEST_BLOCK = 16


def _conv(s: Site) -> str:
    """A reordered input lacks the channels that would fill its last block, but the weight has them."""
    (x, weight), groups = s.inputs[:2], s.attr("group", 1)
    lacking = s.shape(weight)[1] * groups - s.shape()[1]
    if 0 < lacking < _LARGEST_BLOCK:
        if groups == 1:
            weight = s.slice(weight, 1, 0, s.shape()[1])
        else:
            x = s.op("Pad", x, [0, lacking], "", [1])
    return fused_conv(s, x, weight, s.input(3))


def _reorder_output(s: Site) -> str:
    if not 0 < (channels := s.attr("channels")) <= s.shape()[1]:
        raise s.mismatch(f"it keeps {channels} channels")
    y = s.slice(s.inputs[0], 1, 0, channels)
    return channels_last(s, y) if s.attr("channels_last") else y


def _upsample(s: Site) -> str:
    options = {
        "mode": s.attr("mode", "nearest"),
        "coordinate_transformation_mode": s.attr("coordinate_transformation_mode", "asymmetric"),
    }
    return s.op("Resize", s.inputs[0], "", s.const(s.attr("scales"), "float32"), nearest_mode="floor", **options)


RULES: dict[str, Rule] = {
    **dict.fromkeys(
        ["AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool"], lambda s: s.forward(s.op_type, s.inputs[0])
    ),
    "Conv": _conv,
    "ReorderInput": lambda s: channels_first(s, s.inputs[0]) if s.attr("channels_last") else s.inputs[0],
    "ReorderOutput": _reorder_output,
    "Upsample": _upsample,
}
