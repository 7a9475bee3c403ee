"""Where an estimate's time goes: by operator, and by layer."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from cdmpp.comparing.changes import repeated_costs
from cdmpp.errors import some_of
from cdmpp.estimating.costs import Cost
from cdmpp.output.repeats import wildcard
from cdmpp.reports.charts import MOST_REPEATS_DRAWN

_MAIN_OPERATOR = re.compile("conv|matmul|gemm|dense|einsum|pool", re.IGNORECASE)
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MOST_PARTS = 30
_DEEPEST = 8


class Share(NamedTuple):
    name: str
    us: float
    kernels: int
    kind: str  # of its costliest kernel
    parts: Sequence["Share"] = ()


def by_operator(costs: Sequence[Cost]) -> list[Share]:
    """A fused kernel counts whole for the operator that does its main work."""
    groups = defaultdict(list)
    for cost in costs:
        ops = list(dict.fromkeys(cost.ops.split()))
        main = [op for op in ops if _MAIN_OPERATOR.search(op)][:1] or [op for op in ops if op not in _VIEWS] or ops
        groups["Attention" if cost.kind == "attention" else some_of(main, 3)].append(cost)
    return _largest([_part(name, members) for name, members in groups.items()], groups)


def by_layer(costs: Sequence[Cost]) -> list[Share]:
    """The tree that the nodes' names spell out, as in /encoder/layer.0/query or layers.*.mlp."""
    paths = []
    for repeats in repeated_costs(costs):
        names = [
            max((x for x in cost.nodes if cost.layer.startswith(x)), key=len, default=cost.layer) for cost in repeats
        ]
        if len(repeats) > MOST_REPEATS_DRAWN:
            names = [wildcard(names)] * len(repeats)
        for name, cost in zip(names, repeats, strict=True):
            paths.append((re.findall("/*[^/]+/*" if "/" in name else r"\.*[^.]+\.*", name) or [name], cost))
    return _tree(paths, _DEEPEST)


def _tree(paths: Sequence[tuple[list[str], Cost]], depth: int) -> list[Share]:
    groups = defaultdict(list)
    for path, cost in paths:
        groups[path[0] if depth else "".join(path)].append((path, cost))
    parts, costs = [], {}
    for members in groups.values():
        columns = zip(*(path for path, _ in members), strict=False)
        shared = len(list(takewhile(lambda column: len(set(column)) == 1, columns)))
        name, below = "".join(members[0][0][:shared]), [(path[shared:], x) for path, x in members if path[shared:]]
        costs[name] = [cost for _, cost in members]
        parts.append(_part(name, costs[name])._replace(parts=_tree(below, depth - 1) if depth and below else ()))
    return _largest(parts, costs)


def _part(name: str, costs: Sequence[Cost]) -> Share:
    return Share(name, sum(cost.total_us for cost in costs), len(costs), max(costs, key=lambda x: x.total_us).kind)


def _largest(parts: list[Share], costs: dict[str, list[Cost]]) -> list[Share]:
    parts.sort(key=lambda part: -part.us)
    if len(parts) <= _MOST_PARTS + 1:
        return parts
    rest = parts[_MOST_PARTS:]
    return [*parts[:_MOST_PARTS], _part(f"{len(rest)} others", [cost for part in rest for cost in costs[part.name]])]
