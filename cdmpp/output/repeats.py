"""Gather the kernels of a repeated layer, so that people see each once, with its count."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

from cdmpp.result import Kernel

T = TypeVar("T")

_NUMBER = re.compile("([0-9]+)")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items with equal keys, in the order of each key's first."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def without_numbers(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(_NUMBER.sub("0", name) for name in names)


def repeated_kernels(kernels: Iterable[Kernel]) -> list[list[Kernel]]:
    """Kernels that do the same work, in nodes whose names differ only in numbers."""
    return grouped(kernels, lambda x: (x.phase, x.kind, x.ops, x.shape, x.dtype, x.source, without_numbers(x.nodes)))


def total_us(kernels: Iterable[Kernel]) -> float:
    return sum(kernel.total_us for kernel in kernels)


def wildcard(names: Sequence[str]) -> str:
    """One name for several that differ only in numbers, such as layers.*.fc1."""
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*map(_NUMBER.split, names), strict=False))


def with_count(name: str, count: int) -> str:
    return f"{name} ({count:,} times)" if count > 1 else name
