"""Keep two runs from timing programs on the same cores."""

import asyncio
import contextlib
import fcntl
import os
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TextIO

from cdmpp.e2e.programs.ast_cache import cache_folder


@contextlib.asynccontextmanager
async def holding(cores: Sequence[int], on_wait: Callable[[str], object]) -> AsyncIterator[None]:
    """Two runs on the same cores would spoil each other's times, so the second waits. A lock ends with its process."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache that cannot be written only loses this guard.
            (folder := cache_folder() / "cores").mkdir(parents=True, exist_ok=True)
            for core in sorted(cores):
                file = stack.enter_context((folder / f"{os.uname().nodename}-{core}").open("a"))
                if not _locked(file):
                    on_wait(f"Another run of cdmpp is timing on core {core}. This one starts when it ends.")
                while not _locked(file):  # A blocking call would not let Ctrl-C through.
                    await asyncio.sleep(0.1)
        yield


def _locked(file: TextIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
