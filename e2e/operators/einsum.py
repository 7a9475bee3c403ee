"""Einsum, as the sums, transposes and matrix products that it stands for, from left to right."""

from collections import Counter
from collections.abc import Collection, Sequence
from math import prod
from typing import NamedTuple

from cdmpp.e2e.operators.site import Rule, Site


class _Term(NamedTuple):
    name: str
    labels: list[str]


def _einsum(s: Site) -> str:
    left, arrow, right = "".join(s.attr("equation").split()).partition("->")
    terms = [_Term(name, _labels(text, s.rank(name))) for name, text in zip(s.inputs, left.split(","), strict=True)]
    sizes: dict[str, int] = {}
    for term in terms:
        for label, size in zip(term.labels, s.shape(term.name), strict=True):
            if size != 1 and sizes.get(label, 1) not in (1, size):
                raise s.mismatch(f"they disagree on the size of '{label}'")
            sizes[label] = sizes.get(label, 1) if size == 1 else size
    if not arrow:
        right = "..." + "".join(sorted(label for label, n in Counter(left).items() if n == 1 and label.isalpha()))
    wanted = _labels(right, len(right.replace("...", "")) + sum(label[0] == "." for label in sizes))

    result, *rest = (_simplified(s, term, sizes) for term in terms)
    for i, term in enumerate(rest):
        later = [*wanted, *(label for other in rest[i + 1 :] for label in other.labels)]
        pair = _summed(s, result, [*later, *term.labels]), _summed(s, term, [*later, *result.labels])
        # A weight goes on the right, and otherwise the order is the one that needs no transpose afterwards.
        first, second = sorted(pair, key=lambda t: (s.draft.tensors[t.name].constant, _is_last(t, pair, wanted)))
        result = _product(s, first, second, list(dict.fromkeys(later)), sizes)
    return _arranged(s, _summed(s, result, wanted), [[label] for label in wanted], sizes)


def _labels(text: str, rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, as they broadcast."""
    head, dots, tail = text.partition("...")
    return [*head, *(f".{i}" for i in reversed(range(rank - len(head + tail) if dots else 0))), *tail]


def _is_last(term: _Term, pair: Sequence[_Term], wanted: Sequence[str]) -> bool:
    return bool(wanted) and wanted[-1] in term.labels and sum(wanted[-1] in t.labels for t in pair) == 1


def _simplified(s: Site, term: _Term, sizes: dict[str, int]) -> _Term:
    """Without the axes that only broadcast, and with the diagonal of each repeated label."""
    labels = [label for label, size in zip(term.labels, s.shape(term.name), strict=True) if size == sizes[label]]
    name = s.reshape(term.name, *(sizes[label] for label in labels))
    while label := next((label for label in labels if labels.count(label) > 1), ""):
        first = labels.index(label)
        second, size = labels.index(label, first + 1), sizes[label]
        others = [i for i in range(len(labels)) if i not in (first, second)]
        square = s.reshape(s.transpose(name, *others, first, second), *(sizes[labels[i]] for i in others), size**2)
        name, labels = s.op("Slice", square, [0], [size**2], [-1], [size + 1]), [*(labels[i] for i in others), label]
    return _Term(name, labels)


def _summed(s: Site, term: _Term, kept: Collection[str]) -> _Term:
    axes = [i for i, label in enumerate(term.labels) if label not in kept]
    name = s.op("ReduceSum", term.name, axes, keepdims=0) if axes else term.name
    return _Term(name, [label for label in term.labels if label in kept])


def _arranged(s: Site, term: _Term, groups: Sequence[Sequence[str]], sizes: dict[str, int]) -> str:
    """With one axis for each group of labels. Those that the term lacks have a size of 1."""
    held = [[label for label in group if label in term.labels] for group in groups]
    moved = s.transpose(term.name, *(term.labels.index(label) for group in held for label in group))
    return s.reshape(moved, *(prod(sizes[label] for label in group) for group in held))


def _product(s: Site, a: _Term, b: _Term, kept: Sequence[str], sizes: dict[str, int]) -> _Term:
    inner = [label for label in a.labels if label not in kept]
    if not inner:
        labels = [label for label in kept if label in a.labels or label in b.labels]
        return _Term(s.op("Mul", *(_arranged(s, term, [[x] for x in labels], sizes) for term in (a, b))), labels)
    stack = [label for label in kept if label in a.labels and label in b.labels]
    rows, cols = ([label for label in term.labels if label in kept and label not in stack] for term in (a, b))
    lead = [[label] for label in stack]
    # Against a single matrix the rows keep their axes, so that projections of one tensor are seen to share it.
    left = [*lead, rows] if stack or not rows else [[label] for label in rows]
    y = s.op("MatMul", _arranged(s, a, [*left, inner], sizes), _arranged(s, b, [*lead, inner, cols], sizes))
    labels = [*stack, *rows, *cols]
    return _Term(s.reshape(y, *(sizes[label] for label in labels)), labels)


RULES: dict[str, Rule] = {"Einsum": _einsum}
