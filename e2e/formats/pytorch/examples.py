"""A module's example inputs: their names, and copies of them at other sizes."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from cdmpp.e2e.formats.pytorch.values import check_bytes
from cdmpp.errors import ModelError


class _Replacing(TorchFunctionMode):
    """Under this, a deep copy replaces the tensors in any kind of object."""

    def __init__(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        return self._replace(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _replaced(value: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return replace(value)
    with _Replacing(replace):
        return copy.deepcopy(value)


def tensors_inside(value: object) -> list[torch.Tensor]:
    found: dict[int, torch.Tensor] = {}
    _replaced(value, lambda tensor: found.setdefault(id(tensor), tensor))
    return list(found.values())


class Examples:
    """`given` is one argument of `forward`, a tuple or list of them, or a mapping of keyword arguments."""

    def __init__(self, module: torch.nn.Module, given: object) -> None:
        if given is None:
            raise ModelError("A torch.nn.Module needs example_inputs, such as (torch.zeros(1, 3, 224, 224),).")
        self._keywords = dict(given) if isinstance(given, Mapping) else {}
        self._args = () if isinstance(given, Mapping) else tuple(given) if isinstance(given, list | tuple) else (given,)
        self.tensors: dict[str, torch.Tensor] = {}  # A tensor that is given twice is one input.
        positional = zip(_parameter_names(module, len(self._args)), self._args, strict=True)
        for name, value in (*positional, *self._keywords.items()):
            for i, tensor in enumerate(tensors_inside(value)):
                if not any(tensor is known for known in self.tensors.values()):
                    self.tensors[name if tensor is value else f"{name}_{i}"] = tensor

    def arguments(self, tensors: Mapping[str, torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Copies of the arguments, with these tensors in place of the examples."""
        new = {id(self.tensors[name]): tensor for name, tensor in tensors.items()}

        def copied(value: object) -> Any:
            return _replaced(value, lambda tensor: new.get(id(tensor), tensor))

        return tuple(map(copied, self._args)), {name: copied(value) for name, value in self._keywords.items()}

    def on_meta(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """It keeps the example's order of axes in memory, such as channels last."""
        example = self.tensors[name]
        if example.is_contiguous():
            return torch.empty(shape, dtype=example.dtype, device="meta")
        return torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype, device="meta")

    def repeated(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """`resized`, within the limit on what an estimate may allocate."""
        if not self.tensors[name].is_meta and self.tensors[name].shape != tuple(shape):
            check_bytes(self.on_meta(name, shape))
        return self.resized(name, shape)

    def resized(self, name: str, shape: Sequence[int]) -> torch.Tensor:
        """The example's values, cut or repeated to fill this shape."""
        values = self.tensors[name].detach()
        for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
            if old != new:
                values = values.index_select(axis, torch.arange(new, device=values.device) % old)
        return values


def _parameter_names(module: torch.nn.Module, count: int) -> list[str]:
    names: list[str] = []
    if schema := getattr(module.forward, "schema", None):  # of a scripted module
        names = [argument.name for argument in schema.arguments[1:]]
    else:
        with contextlib.suppress(TypeError, ValueError):
            for name, parameter in inspect.signature(module.forward).parameters.items():
                if parameter.kind == parameter.VAR_POSITIONAL:
                    names += [f"{name}_{i}" for i in range(count)]
                elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                    names.append(name)
    return [*names, *(f"input_{i}" for i in range(len(names), count))][:count]
