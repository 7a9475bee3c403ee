"""The command line, and its exit codes. Commands import what they need when they run, so that --help is instant."""

import contextlib
import errno
import io
import os
import sys
import traceback
from collections.abc import Iterator
from typing import Any

import click

from cdmpp import __version__
from cdmpp.commands.advise import advise
from cdmpp.commands.calibrate import calibrate
from cdmpp.commands.check import check
from cdmpp.commands.completion import completion
from cdmpp.commands.devices import devices
from cdmpp.commands.diff import diff
from cdmpp.commands.estimate import estimate
from cdmpp.commands.evaluate import evaluate
from cdmpp.commands.export import export
from cdmpp.commands.farm import farm
from cdmpp.commands.import_ import import_
from cdmpp.commands.measure import measure
from cdmpp.commands.outputs import guard
from cdmpp.commands.profile import profile
from cdmpp.commands.rank import rank
from cdmpp.commands.train import train
from cdmpp.commands.tune import tune
from cdmpp.errors import Error
from cdmpp.files.text import plain
from cdmpp.interrupts import INTERRUPTED
from cdmpp.process import prepare_process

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
        """The main ones first."""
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
            click.echo(f"{traceback.format_exc()}\nThis is a fault in cdmpp {__version__}. Please report it.", err=True)
            ctx.exit(OUR_FAULT)


@click.group(
    cls=_Commands,
    commands=[
        *map(guard, (estimate, rank, advise, check, diff, devices, calibrate, measure, tune)),
        *map(guard, (profile, farm, import_, export, train, evaluate, completion)),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(__version__, prog_name="cdmpp")
def main() -> None:
    """Estimate how long a neural network takes on a device you don't have.

    \b
    Try: cdmpp estimate zoo:resnet50 --device a100
    """
