"""Relay's operators. An attribute that the text leaves out has Relay's default."""

from cdmpp.e2e.operators.site import Rule
from cdmpp.e2e.operators.tvm import elementwise, layers, qnn, tensors

_MARKERS = [
    *(f"annotation.{name}" for name in ("cast_hint", "checkpoint", "compiler_begin", "compiler_end", "stop_fusion")),
    *("copy", "device_copy", "on_device"),
]
# Each has a form `dyn.NAME`, which takes as operands what the plain one has as attributes.
_DYNAMIC = [
    *("broadcast_to", "expand_dims", "full", "one_hot", "ones", "reshape", "squeeze", "strided_slice", "tile", "topk"),
    *("image.resize", "image.resize2d", "nn.pad", "nn.upsampling", "nn.upsampling3d", "zeros"),
]

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | qnn.RULES | tensors.RULES
RULES |= {f"dyn.{name}": RULES[name] for name in _DYNAMIC} | dict.fromkeys(_MARKERS, lambda s: s.inputs)
