"""The inputs of a decoder with a KV cache, and their sizes for one step. They go by the names that exporters use."""

import re
from collections.abc import Mapping
from dataclasses import replace

from cdmpp.e2e.loading import expressions
from cdmpp.e2e.loading.sizes import Sizes, batch_axes
from cdmpp.e2e.operators.onnx_inference import Type
from cdmpp.errors import ModelError

_CACHE = re.compile("past|cache|key_values", re.IGNORECASE)
_ENCODER = re.compile("encoder|cross", re.IGNORECASE)
_LENGTH = re.compile("past|seq|len|time", re.IGNORECASE)
_NOT_TOKENS = re.compile("mask|position|encoder|cross", re.IGNORECASE)


def cache_inputs(inputs: Mapping[str, Type]) -> list[str]:
    return [
        name
        for name, typed in inputs.items()
        if len(typed.shape or ()) >= 3 and "mask" not in name.lower() and _CACHE.search(f"{name} {typed.shape}")
    ]


class Decoder:
    def __init__(self, inputs: Mapping[str, Type]) -> None:
        self._inputs = inputs
        self._shapes = {name: typed.shape for name, typed in inputs.items() if typed.shape is not None}
        self._batch = set(batch_axes(self._shapes))
        self.caches = cache_inputs(inputs)
        plain = [
            k for k, v in self._shapes.items() if len(v) > 1 and k not in self.caches and not _NOT_TOKENS.search(k)
        ]
        if not self.caches or not plain:
            raise ModelError(
                "--prompt-tokens and --output-tokens cannot apply: the model has no input for a KV cache, named as"
                " past_key_values is, or none for tokens. Export it with its cache, or give its config.json."
            )
        tokens = "input_ids" if "input_ids" in plain else plain[0]
        self._tokens = tokens, 0 if (tokens, 1) in self._batch else 1
        self._growing = {name: axis for name in self.caches if (axis := self._time_axis(name)) is not None}

    @property
    def fixed_tokens(self) -> int | None:
        """How many tokens a step takes, if the export fixed that."""
        size = self._shapes[self._tokens[0]][self._tokens[1]]
        return size if isinstance(size, int) else None

    @property
    def capacity(self) -> int | None:
        """The most that a cache which does not grow can hold, whichever axis has the tokens."""
        sizes = [size for name in self.caches if not _ENCODER.search(name) for size in self._shapes[name]]
        return None if self._growing else max((size for size in sizes if isinstance(size, int)), default=None)

    def step(self, given: Sizes, past: int, new: int) -> Sizes:
        axes = dict.fromkeys(self._growing.items(), past) | {self._tokens: new}
        values = {}
        for name, shape in self._shapes.items():
            lower, last = name.lower(), (name, len(shape) - 1)
            if self._inputs[name].dtype == "bool" and _CACHE.search(name) and shape in ((), (1,)):
                values[name] = int(past > 0)  # which branch of a merged decoder runs
            elif "len" in lower and shape in ((), (1,)) and not _ENCODER.search(name):
                values[name] = past if "past" in lower else past + new
            elif shape and name not in self.caches and last not in self._batch and not _ENCODER.search(name):
                axes |= {last: past + new} if "mask" in lower else {last: new} if "position" in lower else {}
        axes = {(name, i): size for (name, i), size in axes.items() if isinstance(self._shapes[name][i], str)}

        dims: dict[str, int] = {}
        for (name, axis), size in list(axes.items()):
            dim = str(self._shapes[name][axis])
            parts = expressions.symbols(dim)
            if name in self._growing and len(parts) == 1 and not dim.isidentifier():  # such as min(past, 4096)
                dim = parts[0]
                del axes[name, axis]
            if dim in given.dims or name in given.shapes:
                flag = f"--shape {name}" if name in given.shapes else f"--dim {dim}"
                raise ModelError(f"{flag} cannot apply: --prompt-tokens and --output-tokens set that size.")
            dims.setdefault(dim, size)
        dims.pop("", None)
        return replace(given, dims={**given.dims, **dims}, axes=axes, values=values)

    def _time_axis(self, name: str) -> int | None:
        shape = self._shapes[name]
        axes = [i for i, dim in enumerate(shape) if isinstance(dim, str) and (name, i) not in self._batch]
        named = [i for i in axes if _LENGTH.search(str(shape[i]))]
        return None if _ENCODER.search(name) else next(iter(named or axes), None)
