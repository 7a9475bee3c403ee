"""A case: the sizes and settings that a model is estimated at, whatever the device."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from cdmpp.e2e.loading.shared_flags import SizeFlags
from cdmpp.errors import Error


@dataclass(frozen=True)
class Case(SizeFlags):
    dtype: str | None = None
    weight_dtype: str | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    streams: int = 1

    def settings(self) -> dict[str, Any]:
        """Those that are set, as JSON has them."""
        shapes = {name: list(shape) for name, shape in sorted(self.shapes.items())}
        values = vars(self) | {"dims": dict(sorted(self.dims.items())), "shapes": shapes}
        return {name: value for name, value in values.items() if value and (name, value) != ("streams", 1)}

    def words(self) -> list[str]:
        """The same for people, such as "batch 8", "seq=128" and "fp16"."""
        words = [f"batch {self.batch}"] * bool(self.batch)
        words += [f"{name}={size}" for name, size in sorted(self.dims.items())]
        words += [f"{name}:{'x'.join(map(str, shape))}" for name, shape in sorted(self.shapes.items())]
        words += [f"{self.dtype}"] * bool(self.dtype) + [f"{self.weight_dtype} weights"] * bool(self.weight_dtype)
        words += [f"{self.prompt_tokens} prompt tokens"] * bool(self.prompt_tokens)
        words += [f"{self.output_tokens} output tokens"] * bool(self.output_tokens)
        return words + [f"{self.streams} streams"] * (self.streams > 1)


SETTINGS = tuple(vars(Case()))


def listed(value: Any) -> list[Any]:
    """One value or several, as a list without repeats."""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        return [value]
    values = list(value)
    return [item for i, item in enumerate(values) if item not in values[:i]]


def every_case(batch: Any = None, dims: Any = None, dtype: Any = None, **settings: Any) -> list[Case]:
    """Each combination of the values of `batch`, `dtype` and each of `dims`, which may be lists."""
    if not isinstance(dims := {} if dims is None else dims, Mapping):
        raise Error("dims must be a mapping, such as {'seq': [128, 384]}.")
    given = {name: value for name, value in settings.items() if value is not None}
    lists = {"batch": listed(batch), "dtype": listed(dtype), **{f"dim {name}": listed(dims[name]) for name in dims}}
    for name in (name for name, values in lists.items() if not values):
        raise Error(f"The list for {name} is empty.")
    return [
        Case(batch=size, dtype=kind, dims=dict(zip(dims, sizes, strict=True)), **given)
        for size, kind, *sizes in itertools.product(*lists.values())
    ]
