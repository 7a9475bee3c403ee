"""A directed acyclic graph. Its items, and the neighbours of each, keep the order in which they were added."""

import heapq
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)


class Dag(Generic[T]):
    def __init__(self) -> None:
        self._sources: dict[T, dict[T, None]] = {}
        self._readers: dict[T, dict[T, None]] = {}

    def __iter__(self) -> Iterator[T]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def add(self, item: T, sources: Iterable[T] = ()) -> None:
        """Add an edge from each source to the item, and whichever of them are new."""
        if (own := self._sources.get(item)) is None:
            own = self._sources[item] = {}
            self._readers[item] = {}
        for source in sources:
            if source not in self._readers:
                self.add(source)
            own[source] = self._readers[source][item] = None

    def predecessors(self, item: T) -> Collection[T]:
        return self._sources[item]

    def successors(self, item: T) -> Collection[T]:
        return self._readers[item]

    def sorted(self, key: Callable[[T], int]) -> "Dag[T]":
        """The same graph in topological order. Of the items that are ready, the one with the least key comes first."""
        place = {item: i for i, item in enumerate(self)}
        waiting = {item: len(sources) for item, sources in self._sources.items()}
        ready = [(key(item), place[item], item) for item, count in waiting.items() if not count]
        heapq.heapify(ready)
        ordered: Dag[T] = Dag()
        while ready:
            item = heapq.heappop(ready)[2]
            ordered._sources[item], ordered._readers[item] = {}, self._readers[item].copy()
            for reader in self._readers[item]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, (key(reader), place[reader], reader))
        if len(ordered) < len(self):
            raise RuntimeError("The graph has a cycle.")
        for item, readers in self._readers.items():
            for reader in readers:
                ordered._sources[reader][item] = None
        return ordered

    def depth_first(self) -> list[T]:
        """Another topological order: one branch at a time, from the last item back, and its latest source first."""
        place = {item: i for i, item in enumerate(self)}
        order: list[T] = []
        seen: set[T] = set()
        stack = [(item, False) for item in self]
        while stack:
            item, is_ready = stack.pop()
            if is_ready:
                order.append(item)
            elif item not in seen:
                seen.add(item)
                stack.append((item, True))
                for source in sorted(self._sources[item], key=place.__getitem__):
                    stack.append((source, False))
        return order
