"""How much a model may ask of the loader. docs/estimating.md states these."""

import contextlib
from collections.abc import Iterator

from cdmpp.errors import ModelError

MAX_NODES = 500_000  # once loops are unrolled, functions inlined and operators rewritten
MAX_NESTING = 32  # of branches, loops and functions
MAX_TRIPS = 100_000  # of one loop
MAX_RANK = 32
MAX_ELEMENTS = 1 << 50  # of one tensor
# Only constants this small have values. Shapes are computed from integers, and from a few floats such as scales.
MAX_INTEGERS = 1 << 16
MAX_OTHER_VALUES = 1 << 10
MAX_FOLDED_BYTES = 128 << 20  # of all constants that are worked out


class LimitError(ModelError):
    """The model is past a limit, so no other branch or size is worth trying."""


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise LimitError(f"The model has over {MAX_NODES:,} nodes, loops and functions included, which is the limit.")


class NodeCount:
    """The nodes that a walk has visited. It refuses a model as soon as the repeats ahead would pass the limit."""

    def __init__(self) -> None:
        self._visited = 0
        self._open: list[tuple[int, int]] = []  # outermost first: the count at each run's start, and its `runs`

    def add(self, nodes: int) -> None:
        self._visited += nodes
        check_nodes(self._visited)

    @contextlib.contextmanager
    def first_of(self, runs: int) -> Iterator[None]:
        """Wrap one of `runs` equal loop trips or function calls, and check the nodes that all of them would take."""
        self._open.append((self._visited, runs))
        try:
            yield
            total = self._visited
            for start, times in reversed(self._open):
                total = start + (total - start) * times
            check_nodes(total)
        finally:
            self._open.pop()


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"The model nests over {MAX_NESTING} levels deep, which is the limit, or it calls itself.")


def most_values(dtype: str) -> int:
    return MAX_INTEGERS if dtype in ("int64", "int32", "bool") else MAX_OTHER_VALUES
