"""A plugin's attributes, which have several spellings and can hold its weights."""

from typing import Any

import onnx

from cdmpp.e2e.operators.site import Site


def setting(s: Site, *names: str, default: Any = None) -> Any:
    """The first of these that the node has. A plugin's fields are arrays, so a number may come as a list of one."""
    for name in names:
        if (value := s.attr(name)) is not None:
            return value[0] if isinstance(value, list) and len(value) == 1 else value
    if default is None:
        raise s.mismatch(f"it lacks the attribute {names[0]}")
    return default


def pair(s: Site, *names: str, default: float | None = None) -> list[Any]:
    """For the height and the width. MMDeploy writes each padding twice in a row."""
    value = setting(s, *names, default=default)
    return value[:: len(value) // 2] if isinstance(value, list) else [value, value]


def weight(s: Site, name: str, dtype: str) -> str:
    """A tensor or a list of floats, as a vector. It is "" if the node has no such attribute."""
    if name not in s.attributes:
        return ""
    attribute, label = s.attributes[name], f"{s.origin.name} ({name})"
    if attribute.type == onnx.AttributeProto.TENSOR:
        return s.cast(s.reshape(s.draft.add_stored(label, attribute.t), -1), dtype)
    if not attribute.floats:
        raise s.mismatch(f"its attribute {name} holds no weights")
    return s.draft.add(label, [len(attribute.floats)], dtype, constant=True)
