"""Flags and helpers that several commands share."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import click

from cdmpp.render import FORMATS, plain

T = TypeVar("T")

format_option = click.option(
    "--format", "format_name", type=click.Choice(FORMATS, case_sensitive=False), default="table", help="Output format."
)
predictor_option = click.option(
    "--predictor", metavar="DIR", help="A folder from `cdmpp train`.  [default: the shipped one]"
)
store_option = click.option(
    "--store", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The measurement store (SQLite)."
)


def parse_dims(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, int | str]:
    def size(text: str) -> int | str:
        return int(text) if re.fullmatch("[0-9]{1,18}", text) else text

    return _parse(values, r"(.+)=\s*(\S.*?)\s*", size, "NAME=N, such as seq=128")


def parse_shapes(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int]]:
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
    """A bar on stderr for each stage. A log or a pipe gets a line for each tenth."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console = Console(stderr=True)
    bars: dict[str, TaskID] = {}
    tenths: dict[str, int] = {}
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not console.is_terminal) as progress:

        def update(stage: str, done: int, total: int) -> None:
            if stage not in bars:
                bars[stage] = progress.add_task(stage, total=total, completed=done)
            progress.update(bars[stage], completed=done, total=total)
            if not console.is_terminal and tenths.get(stage) != (tenth := 10 * done // max(total, 1)):
                tenths[stage] = tenth
                click.echo(f"{stage}: {done}/{total}", err=True)

        yield update
