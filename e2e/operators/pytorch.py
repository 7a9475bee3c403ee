"""What a model that was traced from a PyTorch module has beyond standard ONNX: its metadata, and two operators."""

from cdmpp.e2e.operators.site import Rule, Site

PRODUCER = "cdmpp"
DOMAIN = "cdmpp.pytorch"
UNTRANSLATED = "aten"  # the domain of the operators that get a fallback price
# Keys of metadata. Stores keep them.
OPERATOR = "cdmpp.operator"  # of a node: the ATen name, a space, and the number of the call
LAYER = "cdmpp.layer"  # of a node: the path of the module that made the call
TRAINED = "cdmpp.trained"  # of a weight that requires a gradient
STRUCTURE = "cdmpp.structure"  # of the model: a digest of the calls, ahead of their translation


def _random(s: Site) -> str:
    """Drawing random numbers costs about what filling the tensor does."""
    return s.primitive("Expand", s.inputs[:1], s.operand(1), s.dtype(), varies=True)


def _non_zero(s: Site) -> str:
    """Unlike ONNX's, it states how many elements the example inputs gave."""
    flat = s.inputs[0] if s.rank() else s.reshape(s.inputs[0], 1)
    return s.primitive("NonZero", [flat], (s.rank(), s.attr("count")), "int64")


RULES: dict[str, Rule] = {"NonZero": _non_zero, "Random": _random}
