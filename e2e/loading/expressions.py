"""Dimensions that are arithmetic on others, such as `past + seq` or `floor(height/2)`. The text is never executed."""

import ast
import functools
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

_LONGEST = 400  # characters
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    # Only small powers, so that no number grows without limit. Any other raises, and the text is then no expression.
    ast.Pow: lambda base, power: base ** [0, 1, 2, 3, 4].index(power) if base < 2**32 else None,
    ast.USub: operator.neg,
}
# In any letter case, as SymPy and torch print them.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["ceil", "ceiling", "ceiltoint"], math.ceil),
    **dict.fromkeys(["floor", "floortoint"], math.floor),
    "floordiv": operator.floordiv,
    "inttruediv": operator.truediv,
    "max": max,
    "min": min,
    "mod": operator.mod,
}


def symbols(text: str) -> list[str]:
    """The dimensions that an expression names. The list is empty if the text is no expression."""
    nodes = list(ast.walk(tree)) if (tree := _parse(text)) else []
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    return list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name) and node not in called))


def evaluate(text: str, dims: Mapping[str, int]) -> int | None:
    """None, if the text is no expression or names an unknown dimension. A fraction is rounded down."""

    def value(node: ast.AST | None) -> Fraction:
        match node:
            case ast.Constant(value=int(number)):
                return Fraction(number)
            case ast.Name(id=name):
                return Fraction(dims[name])
            case ast.UnaryOp(op=op, operand=operand):
                return Fraction(_OPERATORS[type(op)](value(operand)))
            case ast.BinOp(left=left, op=op, right=right):
                return Fraction(_OPERATORS[type(op)](value(left), value(right)))
            case ast.Call(func=ast.Name(id=name), args=arguments):
                return Fraction(_FUNCTIONS[name.lower()](*map(value, arguments)))
        raise ValueError

    try:
        return math.floor(value(_parse(text)))
    except (ArithmeticError, KeyError, TypeError, ValueError):
        return None


@functools.lru_cache(maxsize=4096)
def _parse(text: str) -> ast.expr | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body if len(text) <= _LONGEST else None
    except (SyntaxError, ValueError, MemoryError):  # the last is how the parser reports deep nesting
        return None
