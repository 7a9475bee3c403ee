"""Flags and helpers that several commands share."""

import contextlib
import functools
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from cdmpp.render import FORMATS
from cdmpp.units import format_duration
from cdmpp.zoo.text import plain

T = TypeVar("T")
Command = Callable[..., Any]

format_option = click.option(
    "--format", "format_name", type=click.Choice(FORMATS, case_sensitive=False), default="table", help="Output format."
)
predictor_option = click.option(
    "--predictor", metavar="DIR", help="A folder from `cdmpp train`.  [default: the shipped one]"
)
store_option = click.option(
    "--store", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The measurement store (SQLite)."
)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


def _parse_dims(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, int | str]:
    def size(text: str) -> int | str:
        return int(text) if re.fullmatch("[0-9]{1,18}", text) else text

    return _parse(values, r"(.+)=\s*(\S.*?)\s*", size, "NAME=N, such as seq=128")


def _parse_shapes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
    def sizes(text: str) -> list[int]:
        return [int(size) for size in re.findall("[0-9]+", text)]

    pattern = r"(.+):\s*([0-9]{1,18}(?:\s*[xX,\u00d7]\s*[0-9]{1,18})*)\s*"
    return _parse(values, pattern, sizes, "INPUT:SIZES, such as image:1x3x224x224")


def _parse(values: tuple[str, ...], pattern: str, convert: Callable[[str], T], form: str) -> dict[str, T]:
    parsed: dict[str, T] = {}
    for text in values:
        if not (match := re.fullmatch(pattern, text)):
            raise click.BadParameter(f"'{text}' is not of the form {form}.")
        name, value = match[1].strip(), convert(match[2])
        if parsed.setdefault(name, value) != value:
            raise click.BadParameter(f"'{name}' is given twice, with different sizes.")
    return parsed


size_options = together(
    click.option("--batch", type=int, metavar="N", help="The batch size.  [default: the model's, or 1]"),
    click.option("--dim", "dims", multiple=True, callback=_parse_dims, metavar="NAME=N", help="Fix an open dimension."),
    click.option(
        "--shape", "shapes", multiple=True, callback=_parse_shapes, metavar="INPUT:1x3x224x224", help="Fix an input."
    ),
)


def warn(message: str) -> None:
    click.echo(f"Warning: {plain(message)}", err=True)


@contextlib.contextmanager
def without_torch() -> Iterator[None]:
    """TVM imports torch wherever it is installed, which takes seconds and serves no estimate."""
    if "torch" in sys.modules:
        yield
        return
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["torch"]


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on stderr for each stage. A log or a pipe gets a line for each tenth. Both tell the time left."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console = Console(stderr=True)
    bars: dict[str, TaskID] = {}
    tenths: dict[str, int] = {}
    starts: dict[str, tuple[float, int]] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Drawing takes a core from whatever is being timed, so it is rare.
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=2) as progress:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                bars[stage] = progress.add_task(stage, total=total, completed=done)
                starts[stage] = time.monotonic(), done
            progress.update(bars[stage], completed=done, total=total)
            if not console.is_terminal and tenths.get(stage) != (tenth := 10 * done // max(total, 1)):
                tenths[stage] = tenth
                since, first = starts[stage]
                left = (time.monotonic() - since) * (total - done) / (done - first) if done > first else 0
                click.echo(f"{stage}: {done}/{total}" + f", about {format_duration(left)} left" * (left >= 1), err=True)

        yield update
