"""Flags and helpers that several commands share."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click

from cdmpp.commands import kinds
from cdmpp.commands.completion import complete_device
from cdmpp.commands.outputs import Output
from cdmpp.e2e.case import SETTINGS, Choices, flag_of
from cdmpp.e2e.formats.torch_import import without_torch as without_torch
from cdmpp.e2e.runtimes import runtime_names
from cdmpp.errors import some_of
from cdmpp.files.text import plain
from cdmpp.output.quantities import format_duration
from cdmpp.output.render import FORMATS, console_for
from cdmpp.result import Notice, first_of_each_code
from cdmpp.zoo.dtypes import dtype_names

T = TypeVar("T")
Command = Callable[..., Any]

_MOST_WARNINGS = 10

format_option = click.option(
    "--format", "format_name", type=click.Choice(FORMATS, case_sensitive=False), default="table", help="Output format."
)
predictor_option = click.option(
    "--predictor", metavar="DIR", help="A folder from `cdmpp train`.  [default: the shipped one]"
)
store_option = click.option(
    "--store", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The measurement store (SQLite)."
)
growing_store_option = click.option(
    "--store", type=Output(kinds.STORE), required=True, help="The measurement store (SQLite), new or not."
)
report_option = click.option(
    "--report", type=Output(kinds.REPORT), metavar="FILE.html", help="Also write a page to look at."
)
device_option = click.option(
    "--device",
    required=True,
    metavar="D",
    shell_complete=complete_device,
    help="A name from `cdmpp devices`, a spec file, or a calibrated folder.",
)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


class _Choice(click.Choice[str]):
    """Its choices are looked up when they are needed, so that an entry that is added after import counts."""

    def __init__(self, names: Choices) -> None:
        self._names, self.case_sensitive = names, False

    @property
    def choices(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self._names())


class _Listing(click.Option):
    """An option whose help has {} for its choices, which are looked up as late as those of `_Choice`."""

    def __init__(self, *args: Any, names: Choices, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._names = names

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        record = super().get_help_record(ctx)
        return record and (record[0], record[1].format(", ".join(self._names())))


def _option_of(name: str) -> Callable[[Command], Command]:
    setting = SETTINGS[name]
    option = functools.partial(click.option, flag_of(name), help=setting.help)
    if setting.kind is bool:
        return option(is_flag=True)
    if setting.kind is int:
        return option(type=int, metavar="N")
    return option(type=_Choice(setting.choices) if setting.choices else str.lower)


def options_of(*settings: str) -> Callable[[Command], Command]:
    return together(*map(_option_of, settings))


def _size(text: str) -> int | str:
    return int(text) if re.fullmatch("[0-9]{1,18}", text) else text


def _parse_dims(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, int | str]:
    return _parse(values, r"(.+)=\s*(\S.*?)\s*", _size, "NAME=N, such as seq=128")


def _items(values: Iterable[str]) -> list[str]:
    """Commas part the items, but not within the brackets of an expression."""
    items = []
    for text in values:
        parts = [part.strip() for part in re.split(r"[,;](?![^(]*\))", text.strip().rstrip(","))]
        if any(re.fullmatch("0[0-9]+", part) for part in parts[1:]):
            raise click.BadParameter(f"'{text}' could be one number or a list. Leave out thousands separators.")
        items += parts
    return items


def _list_of(
    kind: "click.ParamType[Any]",
) -> Callable[[click.Context, click.Parameter, tuple[str, ...]], list[Any] | None]:
    return lambda ctx, param, values: [kind.convert(item, param, ctx) for item in _items(values)] or None


def _parse_dim_lists(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, list[int | str]]:
    lists: dict[str, list[int | str]] = {}
    for text in values:
        ((name, sizes),) = _parse_dims(ctx, param, (text,)).items()
        lists.setdefault(name, []).extend(map(_size, _items([str(sizes)])))
    return lists


def _parse_devices(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [name for text in values for name in ([text] if os.path.lexists(text) else _items([text]))]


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


_shape_option = click.option(
    "--shape", "shapes", multiple=True, callback=_parse_shapes, metavar="INPUT:1x3x224x224", help="Fix an input."
)
size_options = together(
    click.option("--batch", type=int, metavar="N", help="The batch size.  [default: the model's, or 1]"),
    click.option("--dim", "dims", multiple=True, callback=_parse_dims, metavar="NAME=N", help="Fix an open dimension."),
    _shape_option,
)
dtype_option = _option_of("dtype")
sweep_options = together(
    click.option(
        "--batch",
        multiple=True,
        callback=_list_of(click.IntRange(1)),
        metavar="N,N...",
        help="Batch sizes.  [default: the model's, or 1]",
    ),
    click.option(
        "--dim", "dims", multiple=True, callback=_parse_dim_lists, metavar="NAME=N,N...", help="An open dimension."
    ),
    _shape_option,
    click.option(
        "--dtype",
        multiple=True,
        cls=_Listing,
        names=dtype_names,
        callback=_list_of(_Choice(dtype_names)),
        shell_complete=lambda ctx, param, typed: [dtype for dtype in dtype_names() if dtype.startswith(typed)],
        metavar="T,T...",
        help="As if the model were converted: {}.",
    ),
)
_estimator_options = together(
    click.option(
        "--runtime", cls=_Listing, names=runtime_names, type=str.lower, metavar="R", help="{}.  [default: the device's]"
    ),
    click.option("--strict", is_flag=True, help="Fail if any kernel needs a fallback price."),
    predictor_option,
)


def setting_options_but(*listed: str) -> Callable[[Command], Command]:
    """The flag of each setting, but for those that the command takes as lists."""
    return together(*(_option_of(name) for name in SETTINGS if name not in listed), _estimator_options)


setting_options = setting_options_but("dtype")
gpu_counts_option = click.option(
    "--gpus",
    multiple=True,
    callback=_list_of(click.IntRange(1)),
    metavar="N,N...",
    help="Numbers of GPUs to choose from.  [default: 1,2,4,8 for a language model]",
)


def devices_option(help_text: str) -> Callable[[Command], Command]:
    return click.option(
        "--device",
        "devices",
        multiple=True,
        callback=_parse_devices,
        shell_complete=complete_device,
        metavar="D,D...",
        help=help_text,
    )


def number_option(
    flag: str, read: Callable[[str], float], metavar: str, help_text: str
) -> Callable[[Command], Command]:
    def callback(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
        try:
            return None if value is None else read(value)
        except ValueError as error:
            raise click.BadParameter(f"{error}.") from None

    return click.option(flag, callback=callback, metavar=metavar, help=help_text)


def warn(message: str) -> None:
    click.echo(f"Warning: {plain(message)}", err=True)


def warn_once(notices: Iterable[tuple[str, Notice]]) -> None:
    """Each notice comes with its model. Models with the same warning share a line."""
    models: dict[str, list[str]] = {}
    for model, message in first_of_each_code(notices):
        models.setdefault(message, []).append(model)
    for message in list(models)[:_MOST_WARNINGS]:
        warn(f"{some_of(models[message], 2)}: {message}")
    if len(models) > _MOST_WARNINGS:
        warn(f"{len(models) - _MOST_WARNINGS:,} more warnings are in --format json.")


@contextlib.contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """A bar on stderr for each stage. A log or a pipe gets a line for each tenth. Both tell the time left."""
    from rich.progress import MofNCompleteColumn, Progress, TaskID

    console = console_for(stderr=True)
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
                forecast = f", about {format_duration(left)} left" if left >= 1 else ""
                click.echo(f"{stage}: {done}/{total}{forecast}", err=True)

        yield update
