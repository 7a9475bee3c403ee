"""How much a model may ask of the loader. docs/models.md states these."""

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


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise LimitError(f"The model nests over {MAX_NESTING} levels deep, which is the limit, or it calls itself.")


def most_values(dtype: str) -> int:
    return MAX_INTEGERS if dtype in ("int64", "int32", "bool") else MAX_OTHER_VALUES
