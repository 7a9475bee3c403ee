"""Follow a product's scores to the product that uses them, and tell whether the two are attention.

Exporters order, split and merge the scores' axes in every way. So each axis is tracked by what it counts: keys,
queries, or separate problems such as heads. It is attention if the softmax and the second product both sum over keys.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, groupby
from math import prod
from typing import Literal, NamedTuple

from cdmpp.e2e.ir import ops
from cdmpp.e2e.ir.graph import Node, Tensor


class _Factor(NamedTuple):
    """An axis, or a part of one that a reshape has merged with others."""

    counts: Literal["problems", "queries", "keys"]
    size: int


_Axes = list[list[_Factor]]


class Operands(NamedTuple):
    query: str
    key: str
    value: str
    head_dim: int
    value_dim: int
    problems: int
    groups: int  # of queries in one problem: an Einsum puts all the heads that share keys in one product
    q_len: int
    kv_len: int


def attention_operands(tensors: Mapping[str, Tensor], nodes: Sequence[Node]) -> Operands | None:
    """`nodes` are the first product, all that reads its scores in turn, and the second product."""
    first, *middle, second = nodes
    used = {node.op for node in middle}
    normalises = "Softmax" in used or ("Exp" in used and not used.isdisjoint(("ReduceSum", "LogSoftmax")))
    matrices = all(len(tensors[name].shape) > 1 for name in (*first.inputs[:2], *second.inputs[:2]))
    if not (normalises and matrices and tensors[first.output].size) or second.inputs[:2].count(middle[-1].output) != 1:
        return None
    return _with_keys_on(1, tensors, nodes) or _with_keys_on(0, tensors, nodes)


def _with_keys_on(side: int, tensors: Mapping[str, Tensor], nodes: Sequence[Node]) -> Operands | None:
    """`side` is the keys' place among the first product's operands."""
    first, *middle, second = nodes
    scores = tensors[first.output]
    problems, matrix = prod(scores.shape[:-2]), scores.shape[-2:]
    queries, keys = _Factor("queries", matrix[1 - side]), _Factor("keys", matrix[side])
    factors = [_Factor("problems", problems), *((queries, keys) if side else (keys, queries))]
    axes_of = {first.output: _split(factors, scores.shape)}

    def sums_over_keys(name: str, axes: Iterable[int]) -> bool:
        return _merged(axes_of[name][axis] for axis in axes) == _merged([[keys]])

    q_len = queries.size
    for node in middle:
        source, *others = [name for name in node.inputs if name in axes_of] or [""]
        if any(_merged(axes_of[name]) != _merged(axes_of[source]) for name in others):
            return None
        if node.op in ops.ROWWISE:
            if not source or not sums_over_keys(source, node.attrs["axes"]):
                return None
            q_len = _queries_of_a_head(axes_of[source], node.attrs["axes"]) or queries.size
        if source and tensors[node.output].size == scores.size:
            order = node.attrs["perm"] if node.op == "Transpose" else range(len(axes_of[source]))
            axes_of[node.output] = _split(_merged(axes_of[source][axis] for axis in order), tensors[node.output].shape)
            if not axes_of[node.output]:
                return None
    weights = second.inputs.index(middle[-1].output)
    if middle[-1].output not in axes_of or not sums_over_keys(middle[-1].output, [_inner_axis(second, weights)]):
        return None
    query, key, value = first.inputs[1 - side], first.inputs[side], second.inputs[1 - weights]
    dims = tensors[key].shape[_inner_axis(first, side)], tensors[second.output].size // (problems * queries.size)
    return Operands(query, key, value, *dims, problems, queries.size // q_len, q_len, keys.size)


def _inner_axis(product: Node, side: int) -> int:
    """The axis of this operand that the product sums over."""
    transposed = bool(product.attrs.get("transB" if side else "transA"))
    return -1 if transposed == bool(side) else -2


def _queries_of_a_head(axes: _Axes, key_axes: Sequence[int]) -> int | None:
    """If the softmax has the queries on several axes, the tokens are the one just ahead of the keys, or the longest."""
    if len(key_axes) > 1:  # an image's rows and columns
        return None
    if key_axes[0] == len(axes) - 1 > 0 and all(factor.counts == "queries" for factor in axes[-2]):
        return prod(factor.size for factor in axes[-2])
    return max((factor.size for factor in chain(*axes) if factor.counts == "queries"), default=1)


def _merged(axes: Iterable[list[_Factor]]) -> list[_Factor]:
    runs = groupby((factor for factor in chain(*axes) if factor.size > 1), key=lambda factor: factor.counts)
    return [_Factor(counts, prod(factor.size for factor in run)) for counts, run in runs]


def _split(factors: list[_Factor], shape: Sequence[int]) -> _Axes:
    """The factors of each axis of this shape. Empty if its axes cut across them."""
    waiting = _merged([factors])[::-1]
    axes: _Axes = []
    for size in shape:
        axes.append([])
        left = size
        while left > 1:
            counts, whole = waiting.pop()
            part = min(whole, left)
            if whole % part or left % part:
                return []
            axes[-1].append(_Factor(counts, part))
            left //= part
            if whole > part:
                waiting.append(_Factor(counts, whole // part))
    return axes
