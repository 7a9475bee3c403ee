"""One object of a model's JSON config, whose values are checked as they are read."""

import re
from collections.abc import Mapping
from typing import Any

from cdmpp.errors import ModelError

_WORDS = {"true": True, "false": False, "null": None}


class ConfigSection(dict[str, Any]):
    """`label` names the file in errors. Numbers and booleans may be in quotes, as in a config that was typed."""

    def __init__(self, values: Mapping[str, Any], label: str) -> None:
        super().__init__({key: _unquoted(value) for key, value in values.items()})
        self.label = label

    def invalid(self, key: str, expected: str) -> ModelError:
        return ModelError(f"In {self.label}, {key} must be {expected}, not {self.get(key)!r:.80}.")

    def not_built(self, kind: str) -> ModelError:
        what = f"{self['model_type']}, {kind}" if self.get("model_type") else kind
        return ModelError(f"{self.label} describes {what}, which cdmpp does not build. Export the model to ONNX.")

    def number(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31) -> int:
        value = default if self.get(key) is None else self[key]
        if value is None:
            raise ModelError(f"{self.label} is not the config.json of a language model: it has no {key}.")
        if isinstance(value, bool) or not isinstance(value, int | float) or value % 1 or not least <= value <= most:
            raise self.invalid(key, f"a whole number from {least} to {most:,}")
        return int(value)

    def limit(self, key: str, default: int | None = None) -> int | None:
        """A size that null, false, 0 or -1 turns off."""
        return None if self.get(key, default) in (None, 0, -1) else self.number(key, default)

    def word(self, key: str) -> str:
        return str(self.get(key) or "").strip().lower()

    def names(self, key: str) -> list[str]:
        """One name, a list of them, or a list of such lists."""
        value = self.get(key) or []
        items = value if isinstance(value, list) else [value]
        names = [name for item in items for name in (item if isinstance(item, list) else [item])]
        if not all(isinstance(name, str) for name in names):
            raise self.invalid(key, "a list of names")
        return names

    def indices(self, key: str) -> list[int]:
        value = self.get(key) or []
        if not isinstance(value, list) or not all(isinstance(item, int) for item in value):
            raise self.invalid(key, "a list of layers' numbers")
        return value

    def per_layer(self, key: str, depth: int) -> list[str]:
        """A word for each layer, or none if the key is absent or null."""
        if (value := self.get(key)) is None:
            return []
        if not isinstance(value, list) or len(value) != depth:
            raise self.invalid(key, f"a list with an entry for each of the {depth} layers")
        return [str(item) for item in value]

    def section(self, key: str) -> "ConfigSection":
        """An empty one, if the key is absent or null."""
        if not isinstance(value := self.get(key) or {}, dict):
            raise self.invalid(key, "an object")
        return ConfigSection(value, self.label)

    def over(self, defaults: Mapping[str, Any]) -> "ConfigSection":
        return ConfigSection({**defaults, **self}, self.label)


def _unquoted(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    return int(text) if re.fullmatch("-?[0-9]{1,18}", text) else _WORDS.get(text, value)
