"""Ctrl-C in the command line's own process."""

import contextlib
import os
import signal
from collections.abc import Iterator
from types import FrameType

INTERRUPTED = 130
_STDERR = 2
_SHOW_CURSOR = b"\x1b[?25h"  # A progress bar hides it.


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Within an import, end the process. A library would print a KeyboardInterrupt there, swallow it, or crash."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame is None:
        raise KeyboardInterrupt
    with contextlib.suppress(OSError):
        os.write(_STDERR, (_SHOW_CURSOR if os.isatty(_STDERR) else b"") + b"Interrupted.\n")
    os._exit(INTERRUPTED)


@contextlib.contextmanager
def quiet_interrupts() -> Iterator[None]:
    """For the whole life of a command. Afterwards, while Python shuts down, the signal just ends the process."""
    if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:  # as in a script's background job
        yield
        return
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


@contextlib.contextmanager
def python_interrupts() -> Iterator[None]:
    """For work that has processes to end. asyncio cancels its tasks in good order only under Python's own handler."""
    if signal.getsignal(signal.SIGINT) is not _interrupt:
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, _interrupt)


@contextlib.contextmanager
def sparing_new_processes() -> Iterator[None]:
    """Ctrl-C never reaches a process that is started within, where it would print a traceback. Its parent ends it."""
    if os.name != "posix":
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # Starting it would unblock the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
