"""For the objects that an estimate makes by the hundred, and the answers that it keeps."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, dataclass_transform

T = TypeVar("T")
Key = TypeVar("Key")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """A data class that equals only itself. mypy holds it frozen: doing so at run time triples the cost of each."""
    return dataclass(eq=False)(cls)


class cached(Generic[T]):
    """`functools.cached_property` without the lock that it takes in Python 3.11."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self._name = function, function.__name__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value = self._function(instance)
        object.__setattr__(instance, self._name, value)
        return value


class Memo(dict[Key, T]):
    """Answers that outlast a model. When it is full it starts afresh, so any entry may be gone by the next look."""

    def __init__(self, most: int) -> None:
        self.most = most

    def keep(self, key: Key, value: T) -> T:
        if len(self) >= self.most:
            self.clear()
        self[key] = value
        return value


@functools.lru_cache(1024)
def token(*parts: Hashable) -> object:
    """Stands for the parts in a key, and is quicker to hash. Different parts never get the same one."""
    return object()
