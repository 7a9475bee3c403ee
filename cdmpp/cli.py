"""The command line, and its exit codes. Commands import what they need when they run, so that --help is instant."""

import contextlib
import errno
import importlib
import io
import keyword
import os
import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

import click

from cdmpp import __version__
from cdmpp.errors import Error
from cdmpp.files.text import plain
from cdmpp.interrupts import INTERRUPTED
from cdmpp.process import prepare_process

# In the order of --help, the main ones first. Each is a function in the module of that name in commands/.
COMMANDS = (
    *("estimate", "rank", "advise", "check", "diff", "devices", "calibrate", "measure", "tune"),
    *("profile", "farm", "import", "export", "train", "evaluate", "completion"),
)
BAD_INPUT, OUR_FAULT, CLOSED_PIPE = 2, 3, 141
_WRITE_FAILURES = (errno.EPIPE, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO, errno.EBADF)


@contextlib.contextmanager
def _delivering() -> Iterator[None]:
    """Ctrl-C and lost output get their own exit codes. Click's is 1 for both, which would read as a failed check."""
    try:
        try:
            yield
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            sys.exit(INTERRUPTED)
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in _WRITE_FAILURES:
            raise
        if error.errno != errno.EPIPE:
            with contextlib.suppress(OSError):
                click.echo(
                    f"Error: Cannot write {plain(str(error.filename or 'the output'))}: {error.strerror}.", err=True
                )
        # Python would complain again when it flushes the streams at exit.
        for stream in filter(None, (sys.stdout, sys.stderr)):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        sys.exit(CLOSED_PIPE if error.errno == errno.EPIPE else BAD_INPUT)


class _ImportedOnUse(MutableMapping[str, click.Command]):
    def __init__(self, names: tuple[str, ...]) -> None:
        self._commands: dict[str, click.Command | None] = dict.fromkeys(names)

    def __getitem__(self, name: str) -> click.Command:
        if (command := self._commands[name]) is None:
            from cdmpp.commands.outputs import guard

            own = f"{name}_" if keyword.iskeyword(name) else name
            command = self._commands[name] = guard(getattr(importlib.import_module(f"cdmpp.commands.{own}"), own))
        return command

    def __setitem__(self, name: str, command: click.Command) -> None:
        self._commands[name] = command

    def __delitem__(self, name: str) -> None:
        del self._commands[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._commands)

    def __len__(self) -> int:
        return len(self._commands)


class _Commands(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The entry point of a process."""
        prepare_process("".join(sys.argv[1:2]))
        with _delivering():
            return super().__call__(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _delivering():  # --help and --version print here.
            return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    @_delivering()
    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # Files and pipes get UTF-8 in any locale, as `import` reads it.
            sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except click.exceptions.NoArgsIsHelpError:
            raise
        except (Error, click.UsageError) as error:
            message = error.format_message() if isinstance(error, click.UsageError) else str(error)
            click.echo(f"Error: {plain(message)}", err=True)
            ctx.exit(BAD_INPUT)
        except click.exceptions.Exit:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in _WRITE_FAILURES:
                raise
            import traceback

            click.echo(f"{traceback.format_exc()}\nThis is a fault in cdmpp {__version__}. Please report it.", err=True)
            ctx.exit(OUR_FAULT)


@click.group(
    cls=_Commands,
    commands=_ImportedOnUse(COMMANDS),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="cdmpp")
def main() -> None:
    """Estimate how long a neural network takes on a device you don't have.

    \b
    Try: cdmpp estimate zoo:resnet50 --device a100
    """
