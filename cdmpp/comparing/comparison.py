"""Compare two estimates fairly: at the same sizes, and with the doubts that keep a pass or a gain from being shown."""

import contextlib
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from cdmpp.comparing.basis import BATCH, Basis, basis_of
from cdmpp.comparing.changes import ROUNDING
from cdmpp.e2e.case import Case
from cdmpp.e2e.ir.graph import format_shape
from cdmpp.errors import ModelError, some_of
from cdmpp.estimating.model import OpenModel, Study, Target
from cdmpp.output.quantities import format_change
from cdmpp.result import Notice

_NAMES_SHOWN = 3


class Side:
    """One model of a comparison, estimated at a case."""

    def __init__(self, opened: OpenModel, target: Target, case: Case, *, strict: bool) -> None:
        self._opened, self._target, self._strict = opened, target, strict
        self._run = opened.run_among_others(target, case, strict=strict)
        self.case, self.basis = self._run.case, basis_of(self._run)  # The case stays the one that was asked for.
        self.from_config = opened.network.decodes
        self._resized: list[Notice] = []

    def fill_open_sizes(self, other: Basis) -> None:
        """A size that this side leaves open is the other's."""
        own, names = self.basis, _counterparts(self.basis, other)
        dims = {
            dim: other.inputs[names[name]][axis]
            for (name, axis), dim in own.open_axes.items()
            if name in names and dim in own.defaulted and dim != BATCH and dim not in other.defaulted
        }
        takes_batch = BATCH in own.defaulted and other.batch != own.batch
        if dims or takes_batch:
            self._resize(other.batch if takes_batch else self.case.batch, dims)
        if BATCH not in other.defaulted and other.batch == self.basis.batch:  # The other side states it.
            rest = {name: size for name, size in self.basis.defaulted.items() if name != BATCH}
            self.basis = replace(self.basis, defaulted=rest)

    def take_sizes(self, old: Basis) -> None:
        """As the new side, it takes the old one's batch even where its file states a smaller one."""
        self.fill_open_sizes(old)
        pinned = BATCH in old.defaulted and self.basis.batch != old.batch
        if self.case.batch is None and (pinned or _has_smaller_batch(self.basis, old)):
            self._resize(old.batch, {})

    def study(self) -> Study:
        study = self._run.study()
        warnings = (*study.estimate.warnings, *self._resized, *self.basis.warnings())
        return replace(study, estimate=replace(study.estimate, warnings=warnings))

    def _resize(self, batch: int | None, dims: Mapping[str, int]) -> None:
        """A model that cannot run at these sizes stays as it is, and `doubts` then names the difference."""
        before = self._run.case
        with contextlib.suppress(ModelError):
            case = replace(before, batch=batch, dims={**before.dims, **dims})
            self._run = self._opened.run(self._target, case, strict=self._strict)
            self.basis = basis_of(self._run)
            sizes = " and ".join(word for word in case.words() if word not in self.case.words())
            self._resized = [Notice("same-sizes", f"It is estimated at {sizes}, as the model it is compared with.")]


def at_same_sizes(old: Side, new: Side) -> None:
    old.fill_open_sizes(new.basis)
    new.take_sizes(old.basis)


class Latency(NamedTuple):
    basis: Basis
    latency_ms: float


def doubts(old: Latency, new: Latency, tolerance: float) -> list[str]:
    """Why the two times cannot show that the new model is within the tolerance of the old one."""
    before, after = old.basis, new.basis
    found = list(_other_sizes(before, after))
    if before.structure == after.structure:
        return found
    found += guesswork(after, before)
    if before.guessed and not after.guessed:
        found.append(f"The old model's time rests on a guess: {_guess_advice(before)}")
    gone = {name: us - after.fallbacks.get(name, 0) for name, us in before.fallbacks.items()}
    gone = {name: us for name, us in gone.items() if us > 0}
    if gone and new.latency_ms > (old.latency_ms - sum(gone.values()) / 1e3) * (1 + tolerance + ROUNDING):
        found.append(f"The old model's time rests on the fallback price of {_operators(gone)}.")
    if after.branches and list(before.branches) != list(after.branches) and new.latency_ms < old.latency_ms:
        found.append("The data picks a branch, and the one that is priced is not the old model's.")
    if after.defaulted and before.macs and (growth := after.macs / before.macs - 1) > tolerance:
        found.append(
            f"It has {format_change(growth)[1:]} more multiply-accumulates, which the size that cdmpp chose for"
            f" {' and '.join(after.defaulted)} may hide. {after.advice}"
        )
    return list(dict.fromkeys(found))


def guesswork(new: Basis, old: Basis | None) -> Iterator[str]:
    """Why a time may be far too low. What the old model had too counts as accepted."""
    if old and old.structure == new.structure:
        return
    known = old.fallbacks if old else {}
    if added := {name: us for name, us in new.fallbacks.items() if us > known.get(name, 0) * (1 + ROUNDING)}:
        yield f"Its work in {_operators(added)} has only a fallback price, which may be far too low."
    if new.guessed:
        yield f"Its time rests on a guess: {_guess_advice(new)}"


def _operators(fallbacks: Mapping[str, float]) -> str:
    return some_of(list(dict.fromkeys(name.rpartition(" ")[0] for name in fallbacks)), _NAMES_SHOWN)


def _guess_advice(basis: Basis) -> str:
    name, size = next(iter(basis.guessed.items()))
    return f"'{name}' depends on the data, and is taken to be {size:,}. Give --dim {shlex.quote(f'{name}=N')}."


def _other_sizes(old: Basis, new: Basis) -> Iterator[str]:
    """Sizes that both files state may differ, as that is a change of the model. A batch may not shrink."""
    if old.decodes != new.decodes:
        yield "One model is timed token by token, and the other for a single pass."
    elif _has_smaller_batch(new, old):
        yield f"Its batch is {new.batch:,}, and it cannot be estimated at the old model's {old.batch:,}."
    else:
        for name, former in _counterparts(new, old).items():
            now, was = new.inputs[name], old.inputs[former]
            differing = (axis for axis, size in enumerate(now) if size != was[axis])
            fewer_rows = prod(now) < prod(was) and now[0] < was[0]  # The batch need not be in the first input.
            if fewer_rows or any(
                (name, axis) in new.open_axes or (former, axis) in old.open_axes for axis in differing
            ):
                yield f"Its input '{name}' is {_shape(now)} and was {_shape(was)}. Give both models the same sizes."
                return


def _has_smaller_batch(new: Basis, old: Basis) -> bool:
    """The same data in another layout is no smaller batch."""
    now, was = (prod(next(iter(side.inputs.values()), ())) for side in (new, old))
    return new.batch < old.batch and now != was


def _counterparts(own: Basis, other: Basis) -> dict[str, str]:
    """Each input's counterpart of the same rank: by name, and else by order."""
    pairs = {name: name for name in own.inputs if name in other.inputs}
    rest = ([name for name in side.inputs if name not in pairs] for side in (own, other))
    pairs |= dict(zip(*rest, strict=False))
    return {name: match for name, match in pairs.items() if len(own.inputs[name]) == len(other.inputs[match])}


def _shape(sizes: Sequence[int]) -> str:
    return format_shape(tuple(sizes))
