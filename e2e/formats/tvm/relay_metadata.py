"""The JSON at the end of Relay text, which holds the constants and the attributes that have no text form."""

import json
import re
from typing import Any

from cdmpp.e2e.formats.tvm import syntax as syntax
from cdmpp.e2e.ir import limits

_ARRAYS = re.compile(r'"b64ndarrays"\s*:\s*\[')
_NEXT_ARRAY = re.compile(r'[\s,]*"')
# Every field is written as a string, so only its name tells a number from the index of another node.
_NODE_FIELDS = re.compile(
    r"axes|begin|channels|dilation|end|indices_or_sections|newshape|pad_width|reps|shape|strides|units"
    r"|.*(layout|method|mode|padding)|(kernel_|output_|pool_)?size"
)
_PLAIN_FIELDS = ("ceil_mode",)
_NODE_AXIS = re.compile(r".*(Reduce|Scanop|Squeeze|Take|Variance|Repeat|Gather|Stack)Attrs")


class Metadata:
    """Damage shows as ValueError, LookupError, TypeError or AttributeError."""

    def __init__(self, text: str, start: int) -> None:
        self._text, self._arrays = text, []
        cut = resume = len(text)
        if found := _ARRAYS.search(text, start):  # They are nearly all of a file, so they are not copied.
            cut = resume = found.end()
            while opening := _NEXT_ARRAY.match(text, resume):
                resume = text.index('"', opening.end()) + 1
                self._arrays.append((opening.end(), resume - 1))
        document = json.JSONDecoder(strict=False).raw_decode((text[start:cut] + text[resume:]).lstrip())[0]
        self._nodes = document["nodes"]
        root = self._nodes[document["root"]]
        self._tables = dict(zip(root.get("keys", ()), root.get("data", ()), strict=True))

    def entry(self, name: str) -> Any:
        """What `meta[TYPE][INDEX]` stands for: a constant, attributes by name, a plain value, or None."""
        kind, index = re.findall(r"\[(.*?)\]", name)
        if kind not in self._tables:
            return None
        node = self._nodes[self._nodes[self._tables[kind]]["data"][int(index)]]
        if kind == "relay.Constant":
            return syntax.read_array(name, self._text, *self._arrays[int(node["attrs"]["data"])])
        if kind.endswith("Attrs"):
            return {key: self._field(kind, key, text) for key, text in node.get("attrs", {}).items()}
        return self._plain(node, 0)

    def _field(self, kind: str, key: str, text: str) -> Any:
        linked = _NODE_AXIS.fullmatch(kind) if key == "axis" else _NODE_FIELDS.fullmatch(key)
        if linked and key not in _PLAIN_FIELDS and text.isdigit():
            return self._plain(self._nodes[int(text)], 0)
        return _scalar(text)

    def _plain(self, node: dict[str, Any], depth: int) -> Any:
        if node["type_key"] != "Array":
            return _scalar(node.get("repr_str") or node.get("attrs", {}).get("value", ""))
        if depth > 1 or len(node.get("data", ())) > limits.MAX_OTHER_VALUES:
            raise ValueError
        return [self._plain(self._nodes[index], depth + 1) for index in node.get("data", ())]


def _scalar(text: str) -> float | str:
    if re.fullmatch(r"-?[0-9]+", text) and abs(int(text)) < 2**63:
        return int(text)
    try:
        return float(text)
    except ValueError:
        return text.encode(errors="replace").decode()
