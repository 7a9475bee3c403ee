"""Work out the values of a traced tensor, where the module's code reads them. Only what they depend on is run."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from cdmpp.errors import ModelError

MOST_BYTES = 1 << 30  # of one tensor that is really made


def tensors_in(value: object) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, list | tuple) else []


def check_bytes(tensor: torch.Tensor) -> None:
    if tensor.nbytes > MOST_BYTES:
        raise ModelError(f"it needs the values of a tensor of over {MOST_BYTES >> 30} GiB, the limit")


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


class _Recorded(NamedTuple):
    operator: Any
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    results: list[torch.Tensor]


class Tape:
    """The operators that ran on the meta device, in order."""

    def __init__(self) -> None:
        self._recorded: list[_Recorded] = []
        self._leaves: dict[int, Callable[[], torch.Tensor]] = {}
        self._written: set[int] = set()  # the storages that were changed in place
        self._real: dict[int, torch.Tensor] = {}
        self._done: set[int] = set()
        self._last_write = -1  # among the operators that are done

    def add_leaf(self, tensor: torch.Tensor, values: Callable[[], torch.Tensor]) -> None:
        self._leaves[id(tensor)] = values

    def add(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any], results: list[torch.Tensor]) -> None:
        self._recorded.append(_Recorded(operator, args, kwargs, results))
        if operator._schema.is_mutable:
            if not self._written.issuperset(map(_storage, results)):
                self._forget()  # A leaf is copied only once it is known to be written.
            self._written.update(map(_storage, results))

    def run(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Really run an operator on the values of traced tensors. The user's random numbers are left as they were."""
        needed, sources = set(map(_storage, tensors_in((args, kwargs)))), []
        for index, recorded in reversed(list(enumerate(self._recorded))):
            if not needed.isdisjoint(map(_storage, recorded.results)):
                sources.append(index)
                needed.update(map(_storage, tensors_in((recorded.args, recorded.kwargs))))
        if any(index < self._last_write and index not in self._done for index in sources):
            self._forget()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            for index in reversed(sources):
                if index not in self._done:
                    self._replay(index)
            return self._on_values(operator, args, kwargs)

    def _forget(self) -> None:
        self._real, self._done, self._last_write = {}, set(), -1

    def _replay(self, index: int) -> None:
        operator, args, kwargs, results = self._recorded[index]
        if not operator.is_view:
            for result in results:
                check_bytes(result)
        if operator.overloadpacket is torch.ops.aten.rand:  # The median keeps the layers that are dropped by chance.
            values = [torch.full(results[0].shape, 0.5, dtype=results[0].dtype)]
        else:
            values = tensors_in(self._on_values(operator, args, kwargs))
        self._real.update(zip(map(id, results), values, strict=False))
        self._done.add(index)
        if operator._schema.is_mutable:
            self._last_write = index

    def _on_values(self, operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._value, (list(args), dict(kwargs)))
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
        if operator in (torch.ops.aten.batch_norm.default, torch.ops.aten.instance_norm.default):
            # They update their running statistics, though their schemas do not say so.
            args = [args[0], *tree_map_only(torch.Tensor, torch.clone, args[1:])]
        return operator(*args, **kwargs)

    def _value(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        if id(tensor) not in self._real:
            value = self._leaves[id(tensor)]().detach().cpu()
            self._real[id(tensor)] = value.clone() if _storage(tensor) in self._written else value
        return self._real[id(tensor)]
