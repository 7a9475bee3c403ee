"""Flags that name something to write. None may replace an input, another output, or a file of another kind.

Such a flag has the type `Output`, and `guard` checks all of them before their command starts.
"""

import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import click

from cdmpp.commands.kinds import FileKind
from cdmpp.e2e.formats.names import file_of
from cdmpp.errors import DataError
from cdmpp.files.writing import is_stream

# Parameters that take a name or a path. Those that take only a path are known by their type.
_NAMED_INPUTS = ("model", "models", "old", "new", "against", "device", "devices", "base", "predictor", "database")


class Output(click.Path):
    """`updates` names a parameter that may be the same path, because what it holds is carried over."""

    def __init__(self, kind: FileKind, *, updates: str | None = None) -> None:
        super().__init__(file_okay=not kind.members, dir_okay=bool(kind.members), readable=False, path_type=Path)
        self.kind, self.updates = kind, updates


def guard(command: click.Command) -> click.Command:
    """Have the command, and any below it, check its outputs first."""
    for inner in getattr(command, "commands", {}).values():
        guard(inner)
    if run := command.callback:

        @functools.wraps(run)
        def checked(**values: Any) -> Any:
            _check_parameters(command.params, values)
            return run(**values)

        command.callback = checked
    return command


def _check_parameters(parameters: Iterable[click.Parameter], values: Mapping[str, Any]) -> None:
    outputs: dict[str, Path] = {}
    types: dict[str, Output] = {}
    inputs: dict[str | None, Any] = {}
    for parameter in parameters:
        if not (value := values.get(str(parameter.name))):
            continue
        if isinstance(parameter.type, Output):
            outputs[parameter.opts[0]], types[parameter.opts[0]] = value, parameter.type
        elif isinstance(parameter.type, click.Path) or parameter.name in _NAMED_INPUTS:
            inputs[parameter.name] = value if isinstance(value, list | tuple) else [value]
    updated = {output.updates for output in types.values()}
    check_outputs(outputs, [path for name, paths in inputs.items() if name not in updated for path in paths])
    for flag, path in outputs.items():
        _check_kind(flag, path, types[flag].kind)


def check_outputs(outputs: Mapping[str, Path | None], inputs: Iterable[str | Path | None]) -> None:
    """No output may land on an input, or on another output. A command calls this for the paths of a config."""
    files = (file_of(os.fspath(name)) for name in inputs if name)
    paths = (os.path.expanduser(name) for name in files)  # noqa: PTH111 (pathlib's raises on an unknown user)
    taken = {_identity(path): "an input" for path in paths if os.path.exists(path)}  # noqa: PTH110
    for flag, path in outputs.items():
        if path and not is_stream(path):
            if owner := taken.get(_identity(path)):
                raise DataError(f"{flag} {path} would overwrite {owner}.")
            taken[_identity(path)] = f"the file of {flag}"


def _identity(path: str | Path) -> object:
    """The same for every link to a file, also before the file is made."""
    real = Path(os.path.realpath(path))
    try:
        status = real.stat()
    except OSError:
        return real
    return status.st_dev, status.st_ino


def _check_kind(flag: str, path: Path, kind: FileKind) -> None:
    files = {path / name: is_own for name, is_own in kind.members.items()} or {path: kind.is_own}
    for file, is_own in files.items():
        real = Path(os.path.realpath(file))  # The writer makes missing folders, so `new/../model.onnx` is the model.
        try:
            if is_stream(file) or not real.stat().st_size or is_own(real):
                continue
        except FileNotFoundError:
            continue
        except NotADirectoryError:
            raise DataError(f"Cannot write {path}: a part of that path is a file.") from None
        except OSError as error:
            raise DataError(f"Cannot write {file}: {error.strerror}.") from None
        what = f"{file}, which" if kind.members else "a file that"
        raise DataError(
            f"{flag} {path} would overwrite {what} is not {kind.name}. Give another name, or delete it first."
        )
