"""Keep two runs from timing programs on the same cores."""

import asyncio
import contextlib
import itertools
import platform
from collections.abc import AsyncIterator, Callable, Sequence

from filelock import FileLock, Timeout

from cdmpp.e2e.programs.ast_cache import cache_folder

_POLL_S = 0.1


@contextlib.asynccontextmanager
async def holding(cores: Sequence[int], on_wait: Callable[[str], object]) -> AsyncIterator[None]:
    """Two runs on the same cores would spoil each other's times, so the second waits. A lock ends with its process."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A cache that cannot be written only loses this guard.
            for core in sorted(cores):
                lock = FileLock(cache_folder() / "cores" / f"{platform.node()}-{core}")
                for attempt in itertools.count():
                    with contextlib.suppress(Timeout):  # A blocking call would not let Ctrl-C through.
                        stack.enter_context(lock.acquire(blocking=False))
                        break
                    if attempt == 0:
                        on_wait(f"Another run of cdmpp is timing on core {core}. This one starts when it ends.")
                    await asyncio.sleep(_POLL_S)
        yield
