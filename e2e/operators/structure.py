"""Constants, shapes, sequences and optional values. They are resolved while loading, and launch no kernel."""

from collections.abc import Sequence

import numpy as np

from cdmpp.e2e.operators.draft import Items
from cdmpp.e2e.operators.site import Rule, Site

_CONSTANT_DTYPES = {"value_int": "int64", "value_float": "float32", "value_string": "object"}


def sequence(s: Site, names: Sequence[str]) -> str:
    return s.draft.add_sequence(s.outputs[0], Items(list(names), len(names)))


def stack(s: Site, parts: Sequence[str], axis: int) -> str:
    return s.op("Concat", *(s.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def take(s: Site, x: str, axis: int, index: int) -> str:
    return s.op("Squeeze", s.slice(x, axis, index, index + 1), [axis])


def _constant(s: Site) -> str:
    (kind,) = s.attributes
    if kind in ("value", "sparse_value"):
        return s.draft.add_stored(s.outputs[0], s.attr(kind))
    return s.draft.add_value(s.outputs[0], np.array(s.attr(kind), _CONSTANT_DTYPES[kind.removesuffix("s")]))


def _shape(s: Site) -> str:
    return s.draft.add_value(s.outputs[0], np.array(s.shape()[s.attr("start") : s.attr("end")], np.int64))


def _identity(s: Site) -> str:
    if s.inputs[0] in s.draft.sequences or s.value(0) is not None:
        return s.inputs[0]
    result = s.view()
    s.tracer.guesses.remember(s, result)
    return result


def _items(s: Site) -> Items:
    return s.draft.sequences[s.inputs[0]]


def _position(s: Site, index: int, default: int) -> int:
    position = int(s.tracer.guesses.value(s, s.inputs[index], 0).item()) if s.input(index) else default
    return position + _items(s).length if position < 0 else position


def _at(s: Site) -> str:
    items = _items(s)
    return items.shared[range(items.length)[_position(s, 1, 0)]]


def _insert(s: Site) -> str:
    items = _items(s)
    position = _position(s, 2, items.length)
    shared = items.shared if position == items.length == len(items.shared) else items.names
    shared.insert(position, s.inputs[1])
    return s.draft.add_sequence(s.outputs[0], Items(shared, items.length + 1))


def _erase(s: Site) -> str:
    names = _items(s).names
    del names[_position(s, 1, -1)]
    return sequence(s, names)


def _split(s: Site) -> str:
    axis = s.axis(0)
    length, sizes = s.shape()[axis], s.tracer.guesses.value(s, s.inputs[1], 1) if s.input(1) else np.array(1)
    if not sizes.ndim:
        s.tracer.visits.add(length // int(sizes))
        sizes = np.diff([*range(0, length, int(sizes)), length])
    parts = s.ops(len(sizes), "Split", s.inputs[0], sizes.tolist(), axis=axis) if len(sizes) else []
    squeezed = not s.input(1) and not s.attr("keepdims", 1)
    return sequence(s, [s.op("Squeeze", part, [axis]) for part in parts] if squeezed else parts)


def _concat(s: Site) -> str:
    parts, axis = _items(s).names, s.attr("axis")
    return stack(s, parts, axis) if s.attr("new_axis") else s.op("Concat", *parts, axis=axis)


def _has_element(s: Site) -> str:
    items = s.draft.sequences.get(s.input(0))
    return s.const(bool(s.input(0)) and (items is None or items.length >= 0), "bool")


RULES: dict[str, Rule] = {
    "Constant": _constant,
    "Identity": _identity,
    "Shape": _shape,
    "Size": lambda s: s.const(s.size()),
    "ConcatFromSequence": _concat,
    "SequenceAt": _at,
    "SequenceConstruct": lambda s: sequence(s, s.inputs),
    "SequenceEmpty": lambda s: sequence(s, []),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": lambda s: s.const(_items(s).length),
    "SplitToSequence": _split,
    # An optional value is its element, or else a sequence of length -1.
    "Optional": lambda s: s.input(0) or s.draft.add_sequence(s.outputs[0], Items([], -1)),
    "OptionalGetElement": lambda s: s.inputs[0],
    "OptionalHasElement": _has_element,
}
# The host labels a classifier's scores.
HOST_RULES: dict[tuple[str, str], Rule] = {("ai.onnx.ml", "ZipMap"): lambda s: s.inputs[0]}
