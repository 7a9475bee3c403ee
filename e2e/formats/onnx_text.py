"""Read ONNX's text syntax."""

import re
from itertools import accumulate

import onnx

from cdmpp.e2e.ir import limits
from cdmpp.errors import ModelError

_STRINGS_AND_COMMENTS = re.compile(r'"(?:[^"\\]|\\.)*+"|#.*')


def looks_like_onnx_text(text: str) -> bool:
    return bool(re.match(r"(?:\s|#.*)*+<(?:\s|#.*)*+\w+\s*:", text))


def read_onnx_text(text: str, label: str) -> onnx.ModelProto:
    # The parser recurses, and deep nesting would overflow its stack.
    brackets = re.findall(r"[(){}]", _STRINGS_AND_COMMENTS.sub("", text))
    limits.check_nesting(max(accumulate(1 if mark in "({" else -1 for mark in brackets), default=0) - 2)
    try:
        return onnx.parser.parse_model(text)
    except (onnx.parser.ParseError, IndexError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        detail = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        place = f" on line {match[1]}" if (match := re.search(r"line: (\d+)", detail)) else ""
        reason = detail.strip().split("\n")[-1].rstrip(".")
        raise ModelError(f"{label} has an error in ONNX's text syntax{place}: {reason}.") from None
