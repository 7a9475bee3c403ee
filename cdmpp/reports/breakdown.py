"""Where an estimate's time goes: by operator, and by module."""

import re
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from cdmpp.errors import some_of
from cdmpp.output.repeats import grouped, total_us, wildcard, without_numbers
from cdmpp.result import Kernel

_MAIN_OPERATOR = re.compile("conv|matmul|gemm|dense|einsum|pool|mm$", re.IGNORECASE)
_VIEWS = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity")
_MOST_PARTS = 30
_DEEPEST = 8
_FEWEST_REPEATS = 3  # of a module, that are shown as one

Placed = tuple[list[str], Kernel]  # with the rest of its path


class Share(NamedTuple):
    name: str
    us: float
    kernels: int
    kind: str  # of its costliest kernel
    parts: Sequence["Share"] = ()


def by_operator(kernels: Sequence[Kernel]) -> list[Share]:
    """A fused kernel counts whole for the operator that does its main work."""
    shares = [_share(_operator(group[0]), group) for group in grouped(kernels, _operator)]
    return gathered(shares, _MOST_PARTS)


def by_module(kernels: Sequence[Kernel]) -> list[Share]:
    """The tree that the nodes' names spell out, as in /encoder/layer.0/query or layers.0.mlp."""
    return _tree([(_path(kernel), kernel) for kernel in kernels], _DEEPEST)


def gathered(parts: Sequence[Share], most: int) -> list[Share]:
    """The largest first, and any beyond so many as one."""
    parts = sorted(parts, key=lambda part: -part.us)
    if len(rest := parts[most:]) <= 1:
        return parts
    others = Share(f"{len(rest)} others", sum(x.us for x in rest), sum(x.kernels for x in rest), rest[0].kind)
    return [*parts[:most], others]


def _operator(kernel: Kernel) -> str:
    ops = list(dict.fromkeys(kernel.ops))
    main = [op for op in ops if _MAIN_OPERATOR.search(op)][:1] or [op for op in ops if op not in _VIEWS] or ops
    return "Attention" if kernel.kind == "attention" else some_of(main, 3)


def _path(kernel: Kernel) -> list[str]:
    """Of the node that does its main work. Several nodes can have one name, and the first then stands for all."""
    pairs = zip(kernel.nodes, kernel.ops, strict=True) if len(kernel.nodes) == len(kernel.ops) else ()
    name = next((name for name, op in pairs if _MAIN_OPERATOR.search(op)), kernel.nodes[0])
    return re.findall("/*[^/]+/*" if "/" in name else r"\.*[^.]+\.*", name) or [name]


def _tree(placed: Sequence[Placed], depth: int) -> list[Share]:
    modules = grouped(placed, lambda x: x[0][0].rstrip("./") if depth else "".join(x[0]))
    shares = []
    for repeats in grouped(modules, _repeat_key):
        if len(repeats) >= _FEWEST_REPEATS:
            name = _span([module[0][0][0] for module in repeats])
            repeats = [[([name, *path[1:]], kernel) for module in repeats for path, kernel in module]]
        shares += [_module(members, depth) for members in repeats]
    return gathered(shares, _MOST_PARTS)


def _span(names: Sequence[str]) -> str:
    """One name for them all, such as layer.0-11 if no number between is missing."""
    pattern = wildcard(names)
    if pattern.count("*") == 1 and "*" not in names[0]:
        before, after = pattern.split("*")
        numbers = sorted(int(name.removeprefix(before).removesuffix(after)) for name in names)
        if numbers[-1] - numbers[0] + 1 == len(numbers):
            return f"{before}{numbers[0]}-{numbers[-1]}{after}"
    return pattern


def _repeat_key(members: Sequence[Placed]) -> object:
    """Equal for modules whose names differ only in numbers, and whose kernels do the same work."""
    return without_numbers(members[0][0][:1]), tuple(sorted(kernel.shape for _, kernel in members))


def _module(members: Sequence[Placed], depth: int) -> Share:
    """Its name runs on for as long as all its kernels' paths agree."""
    columns = zip(*(path for path, _ in members), strict=False)
    shared = max(1, len(list(takewhile(lambda column: len(set(column)) == 1, columns))))
    name, below = "".join(members[0][0][:shared]), [(path[shared:], x) for path, x in members if path[shared:]]
    parts = _tree(below, depth - 1) if depth and below else []
    if len(parts) == 1 and len(below) == len(members):
        return parts[0]._replace(name=name + parts[0].name)
    if parts and (own := [kernel for path, kernel in members if not path[shared:]]):
        parts = gathered([*parts, _share("its own work", own)], len(parts) + 1)
    return _share(name, [kernel for _, kernel in members])._replace(parts=parts)


def _share(name: str, kernels: Sequence[Kernel]) -> Share:
    return Share(name, total_us(kernels), len(kernels), max(kernels, key=lambda x: x.total_us).kind)
