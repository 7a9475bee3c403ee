"""Read Relay text. Only the functions that the model calls are parsed, so the prelude costs nothing."""

import functools
import re
from typing import Any

import onnx

from cdmpp.e2e.formats.tvm import syntax as syntax
from cdmpp.e2e.formats.tvm.relay_metadata import Metadata
from cdmpp.e2e.formats.tvm.writer import write_model
from cdmpp.e2e.operators import RELAY
from cdmpp.errors import ModelError

_SIGNS = re.compile(
    r'^[ \t]*(#\[version *= *"|v0\.0\.\d|def +@|free_var +%|fn *\(%|type \w+(\[\w+\])? \{)', re.MULTILINE
)
_SNIFFED = 1 << 16
# Comments are matched so that nothing inside one is.
_LANDMARKS = re.compile(
    r"/\*[\s\S]*?(?:\*/|\Z)|//.*|(?P<metadata>#\[metadata\]|^[ \t]*METADATA:)"
    r"|(?<![^\s}\]])def\s+(?P<function>@[\w./-]+)|(?P<type>^[ \t]*(?:extern +)?type +\w)",
    re.MULTILINE,
)
# The operands' shapes settle what these leave open.
_DISPENSABLE = re.compile(r".*\.(BatchMatmul|Dense|Dropout)Attrs\].*")


def looks_like_relay(text: str) -> bool:
    return bool(_SIGNS.search(text, 0, _SNIFFED))


def read_relay(text: str, label: str) -> onnx.ModelProto:
    module = _Module(text, label)
    return write_model(module.entry(), module.resolve, RELAY, label)


class _Module:
    def __init__(self, text: str, label: str) -> None:
        self._text, self._label = text, label
        self._resolved: dict[str, Any] = {}
        self._end, self._metadata_start = len(text), 0
        marks = []
        for mark in _LANDMARKS.finditer(text):
            if mark["metadata"]:
                self._end, self._metadata_start = mark.start(), mark.end()
                break
            if mark.lastgroup:
                marks.append(mark)
        stops = [*(mark.start() for mark in marks[1:]), self._end]
        parts = zip(marks, stops, strict=False)
        self._functions = {mark["function"]: (mark.start(), stop) for mark, stop in parts if mark["function"]}
        self._has_definitions = bool(marks)

    def entry(self) -> syntax.Expr:
        if not self._has_definitions:
            return self._parse(0, self._end, "body")
        if "@main" in self._functions or len(self._functions) == 1:
            return syntax.Reference("@main" if "@main" in self._functions else next(iter(self._functions)))
        raise ModelError(f"{self._label} defines no function @main. Is it cut short?")

    def resolve(self, reference: syntax.Reference) -> Any:
        name = reference.name
        if name not in self._resolved:
            self._resolved[name] = self._function(reference) if name.startswith("@") else self._meta(reference)
        return self._resolved[name]

    def _parse(self, start: int, stop: int, rule: str) -> syntax.Expr:
        from cdmpp.e2e.formats.tvm.relay_grammar import parse

        return parse(self._text, start, stop, rule, self._label)

    def _function(self, reference: syntax.Reference) -> syntax.Expr:
        if reference.name not in self._functions:
            raise ModelError(f"{self._label}, line {reference.line}: the function {reference.name} is not defined.")
        return self._parse(*self._functions[reference.name], "definition")

    @functools.cached_property
    def _metadata(self) -> Metadata:
        return Metadata(self._text, self._metadata_start)

    def _meta(self, reference: syntax.Reference) -> Any:
        name, typed, where = reference.name, reference.type, f"{self._label}, line {reference.line}"
        try:
            found = self._metadata.entry(name) if self._metadata_start else None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise ModelError(f"{where}: {name} cannot be read, as the metadata is damaged or cut short.") from None
        if found is not None:
            return found
        if not name.startswith("meta[relay.Constant]"):
            return {} if _DISPENSABLE.fullmatch(name) else None
        if isinstance(typed, syntax.TensorType) and typed.static:
            return syntax.Constant(name, typed)
        raise ModelError(
            f"{where}: the shape of {name} is unknown, as it has no type comment and is in no metadata section."
            " Print the model after relay.transform.InferType(), or with astext(show_meta_data=True)."
        )
