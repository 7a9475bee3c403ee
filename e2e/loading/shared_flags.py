"""Models that share one command's `--dim` and `--shape`. Each takes the names that it has, and the rest are strays."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from cdmpp.errors import ModelError

Flag = tuple[str, str]  # "dims" or "shapes", and a name


class StrayFlagError(ModelError):
    """A size is given for a name that this model lacks, though another of the same command may have it."""

    def __init__(self, message: str, flag: Flag = ("", "")) -> None:
        super().__init__(message)
        self.flag = flag


@dataclass(frozen=True)
class SizeFlags:
    batch: int | None = None
    dims: Mapping[str, int | str] = field(default_factory=dict, hash=False)  # numbers, or expressions in other dims
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict, hash=False)

    @property
    def flags(self) -> list[Flag]:
        return [*(("dims", name) for name in self.dims), *(("shapes", name) for name in self.shapes)]

    def without(self, flags: Collection[Flag]) -> Self:
        dims = {name: size for name, size in self.dims.items() if ("dims", name) not in flags}
        shapes = {name: shape for name, shape in self.shapes.items() if ("shapes", name) not in flags}
        return replace(self, dims=dims, shapes=shapes)


Given = TypeVar("Given", bound=SizeFlags)
Result = TypeVar("Result")


def skipping_strays(attempt: Callable[[Given], Result], given: Given, strays: dict[Flag, str]) -> Result:
    """Try again without each flag that names nothing in the model. `strays` gathers those, each with its message."""
    while True:
        own = given.without(strays) if strays else given
        try:
            return attempt(own)
        except StrayFlagError as error:
            if error.flag not in own.flags:
                raise
            strays[error.flag] = str(error)


def refuse_strays(strays: Iterable[Mapping[Flag, str]]) -> None:
    """Each mapping is one model's. A flag that matches none of the models is an error."""
    if models := list(strays):
        for flag, message in models[0].items():
            if all(flag in model for model in models):
                raise ModelError(f"{message} No other model has it either." if len(models) > 1 else message)
