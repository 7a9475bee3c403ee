"""Which cores this process may time programs on."""

import asyncio
import contextlib
import fcntl
import math
import os
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import TextIO

from cdmpp.e2e.ast_cache import cache_folder


def usable_cores() -> list[int]:
    """One hardware thread of each core that `taskset` allows, and no more than a container's quota can feed."""
    allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    first: dict[str, int] = {}
    for cpu in allowed:
        first.setdefault(_read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu), cpu)
    quota, _, period = _read("fs/cgroup/cpu.max").partition(" ")
    return list(first.values())[: max(1, math.floor(int(quota) / int(period))) if quota.isdecimal() else None]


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


def _read(name: str) -> str:
    try:
        return Path("/sys", name).read_text().strip()
    except OSError:
        return ""
