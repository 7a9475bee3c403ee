"""Parse Relay's text format, as TVM 0.6 to 0.19 printed it."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import lark
from lark import Token

from cdmpp.e2e.formats.tvm import syntax as syntax
from cdmpp.e2e.formats.tvm.syntax import Expr
from cdmpp.errors import ModelError

# A name runs up to the colon that begins its type, so that `%x:0` and `%onnx::Conv_1` are names.
VARIABLE = r"%(?:[^\s,(){}\[\];=:\/]|\/(?![*\/])|:(?![\s(]|Tensor\[|u?int\d|b?float\d|bool\b))+"
_NOTES = r"(?:\s*\/\*[\s\S]*?\*\/)*"
_PARENTHESES = functools.reduce(lambda inner, _: rf"\((?:[^()]|{inner})*\)", range(6), r"\(\)")

# Comments may stand anywhere, so they are ignored. Those that give a type are part of the token before them.
_GRAMMAR = rf"""
definition: "def" GLOBAL _signature -> function
body: _statement* expr
_statement: binding | let | free
binding: VAR "=" expr ";"
let: "let" param "=" expr ";"
free: "free_var" param ";"?
param: VAR [map] [":" type]

_signature: _generics? "(" params CLOSE ("->" type)? "{{" body "}}"
_generics: "[" _list{{NAME}} "]" | "<" _list{{NAME}} ">"
params: _list{{_param}}
_param: param | attribute
attribute: NAME "=" value

?expr: operand
    | "fn" _signature -> function
    | IF "(" expr CLOSE "{{" body "}}" "else" "{{" body "}}" -> branch
?operand: VAR -> variable
    | GLOBAL -> reference
    | META -> reference
    | NUMBER -> number
    | BOOLEAN -> boolean
    | NAME "(" arguments CLOSE -> call
    | operand "(" arguments CLOSE -> call
    | operand FIELD -> item
    | "(" body CLOSE -> group
    | "(" CLOSE -> fields
    | "(" expr "," _list{{expr}} CLOSE -> fields
arguments: _list{{_argument}}
_argument: expr | attribute

?value: NUMBER -> number
    | BOOLEAN -> boolean
    | META -> reference
    | STRING -> string
    | NAME -> word
    | (DEVICE | GLOBAL | "?") -> nothing
    | "[" _list{{value}} "]" -> values
    | "(" _list{{value}} CLOSE -> values
    | map
map: "{{" _list{{_entry}} "}}" -> nothing
_entry: value ("=" | ":") value

?type: NAME | NUMBER | META | UNKNOWN
    | NAME "[" _list{{type}} "]" -> applied
    | "(" _list{{type}} CLOSE -> values
    | "fn" _generics? "(" _list{{type}} CLOSE "->" type -> nothing
note: type

_list{{x}}: (x ("," x)* ","?)?

IF: "if"
UNKNOWN: "?"
VAR: /{VARIABLE}/
GLOBAL: /@[\w.\/-]+/
NAME: /[A-Za-z_][\w.]*/
FIELD: /\.[0-9]{{1,6}}/
STRING: /"[^"\n]*"|'[^'\n]*'/
CLOSE: /\){_NOTES}/
BOOLEAN.2: /(?:True|False)\b/
META.2: /meta\[[\w.]+\]\[[0-9]{{1,9}}\]{_NOTES}/
NUMBER.2: /-?(?:[0-9]+(?:\.[0-9]*)?(?:e[-+]?[0-9]+)?|inf|nan)(?:[fiu](?:8|16|32|64)?|h)?\b{_NOTES}/
DEVICE.2: /(?:VirtualDevice|SEScope|Target){_PARENTHESES}/
%ignore /\s+|\/\/[^\n]*|\/\*[\s\S]*?\*\/|#\[[^\]\n]*\]|v0\.0\.[0-9]+/
"""
_NUMBER = re.compile(r"(-?(?:inf|nan|[\d.e+-]+))([fiuh]?)(\d*)")
_TYPE_NOTE = re.compile(r"/\* *ty=([^*]*?)(?: span=|\*/)")
_SPAN_NOTE = re.compile(r"[ *]span=([^*\n]*?)(?::\d+:\d+)? ?\*/")
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_LARGEST = 2**63 - 1


class _Applied(NamedTuple):
    name: str
    args: Sequence[Any]


def parse(text: str, start: int, stop: int, rule: str, label: str) -> Expr:
    """A part of the text that is a "definition" or a "body"."""
    try:
        expr: Any = _parser().parse(lark.TextSlice(text, start, stop), rule)
    except lark.UnexpectedInput as error:
        raise ModelError(_explain(error, text, label)) from None
    except RecursionError:
        raise ModelError(f"{label} nests a type too deeply.") from None
    assert isinstance(expr, Expr)
    return expr


def _explain(error: lark.UnexpectedInput, text: str, label: str) -> str:
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        return f"{label}, line {error.line}: the Relay text stops in the middle of a function. Is it cut short?"
    at = error.pos_in_stream or 0
    if re.search(r"\b(match\??|Nil|Cons|ref)\b", text[text.rfind("\n", 0, at) + 1 : at]):
        return f"{label}, line {error.line}: the model uses Relay's lists or references, which have no static shapes."
    found = text[at : at + 24].split("\n")[0]
    return f"{label}, line {error.line}: Relay text cannot have {found!r} at column {error.column}."


@functools.cache
def _parser() -> lark.Lark:
    """It builds each expression as it is parsed, so no depth of nesting can overflow the stack."""
    return lark.Lark(_GRAMMAR, parser="lalr", start=["definition", "body", "note"], transformer=_Builder())


@functools.lru_cache(maxsize=4096)
def _noted_type(text: str) -> syntax.Type:
    try:
        return _type(_parser().parse(text, "note"))
    except lark.UnexpectedInput:
        return None


def _noted(token: Token) -> syntax.Type:
    return _noted_type(found[1]) if (found := _TYPE_NOTE.search(token)) else None


def _type(tree: Any) -> syntax.Type:
    match tree:
        case _Applied("Tensor", [list(dims), Token() as dtype]):
            return syntax.tensor_type(str(dtype), [_dimension(dim) for dim in dims])
        case list():
            return [_type(part) for part in tree]
    return syntax.tensor_type(str(tree), ()) if isinstance(tree, Token) else None


def _dimension(tree: Any) -> int | str:
    kind = tree.type if isinstance(tree, Token) else ""
    if kind == "NUMBER" and isinstance(size := _literal(tree).value, int):
        return size
    if kind == "META":
        return "_".join(re.findall(r"\w+", tree.split("/")[0])[-2:])
    return str(tree) if kind == "NAME" and tree != "Any" else ""


def _literal(token: Token) -> syntax.Literal:
    digits, kind, bits = next(_NUMBER.finditer(token)).groups()
    whole = kind not in ("f", "h") and digits.lstrip("-").isdigit()
    value = max(-_LARGEST, min(int(digits[:24]), _LARGEST)) if whole else float(digits)
    dtype = "float16" if kind == "h" else _KINDS[kind or ("i" if whole else "f")] + (bits or "32")
    # Before TVM 0.9 an int64 had no suffix.
    typed = _noted(token) or syntax.tensor_type(dtype, ())
    return syntax.Literal(value, typed.dtype if isinstance(typed, syntax.TensorType) else "float32")


@lark.v_args(inline=True)
class _Builder(lark.Transformer[Token, Any]):
    def function(self, *parts: Any) -> Expr:
        params = next(part for part in parts if isinstance(part, list))
        return syntax.Function([param for param in params if isinstance(param, syntax.Input)], parts[-1])

    def body(self, *parts: Any) -> Expr:
        return syntax.Block(parts[:-1], parts[-1])

    def binding(self, name: Token, expr: Expr) -> tuple[str, Expr]:
        return str(name), expr

    def let(self, param: syntax.Input, expr: Expr) -> tuple[str, Expr]:
        if isinstance(expr, syntax.Call | syntax.Reference) and expr.type is None:
            expr.type = param.type
        return param.name, expr

    def free(self, param: syntax.Input) -> tuple[str, Expr]:
        return param.name, param

    def param(self, name: Token, _device: None, typed: Any) -> Expr:
        return syntax.Input(str(name), _type(typed), name.line or 0)

    def attribute(self, name: Token, value: Any) -> tuple[str, Any]:
        return str(name), value

    def branch(self, keyword: Token, condition: Expr, _: Token, then: syntax.Block, otherwise: syntax.Block) -> Expr:
        return syntax.If(condition, then, otherwise, keyword.line or 0)

    def variable(self, name: Token) -> Expr:
        return syntax.Var(str(name), name.line or 0)

    def reference(self, token: Token) -> Expr:
        name = token.split("/*")[0].strip()
        return syntax.Reference(name, _noted(token), token.line or 0)

    def number(self, token: Token) -> Expr:
        return _literal(token)

    def boolean(self, token: Token) -> Expr:
        return syntax.Literal(token == "True", "bool")

    def call(self, callee: Token | Expr, arguments: list[Any], close: Token) -> Expr:
        args = [x for x in arguments if isinstance(x, Expr)]
        attrs: dict[str, Any] = dict(x for x in arguments if isinstance(x, tuple))
        span = found[1].strip() if (found := _SPAN_NOTE.search(close)) else ""
        function = callee if isinstance(callee, Expr) else str(callee)
        return syntax.Call(function, args, attrs, _noted(close), span, close.line or 0)

    def item(self, source: Expr, index: Token) -> Expr:
        return syntax.Item(source, int(index[1:]), index.line or 0)

    def group(self, body: syntax.Block, _: Token) -> Expr:
        return body if body.bindings else body.result

    def fields(self, *parts: Any) -> Expr:
        return syntax.Tuple(parts[:-1])

    def values(self, *parts: Any) -> list[Any]:
        return [part for part in parts if not (isinstance(part, Token) and part.type == "CLOSE")]

    params = arguments = values

    def string(self, token: Token) -> str:
        return token[1:-1]

    def word(self, token: Token) -> str | None:
        return None if token in ("None", "nullptr") else str(token)

    def applied(self, name: Token, *args: Any) -> _Applied:
        return _Applied(str(name), args)

    def note(self, typed: Any) -> Any:
        return typed

    def nothing(self, *_: Any) -> None:
        return None
