"""The workers that sample and compile. They fill every core that is not timing a candidate."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeVar

from cdmpp.profiler.measuring.workers.process import Worker, WorkerError

T = TypeVar("T")

_MOST_BUILDERS = 32  # Each takes about 300 MB.


class Builders:
    def __init__(self, cores: Sequence[int], prepare: Callable[[], object]) -> None:
        self._workers = [Worker([core], prepare) for core in cores[-_MOST_BUILDERS:]]
        # A small run keeps to the workers that have started, and to the cores that are the last to time anything.
        self._idle: asyncio.LifoQueue[Worker] = asyncio.LifoQueue()
        for worker in self._workers:
            self._idle.put_nowait(worker)

    def __len__(self) -> int:
        return len(self._workers)

    async def start(self) -> None:
        await asyncio.gather(*(worker.start() for worker in self._workers))

    async def call(self, function: Callable[..., T], *arguments: Any, timeout_s: float) -> T:
        """A crash gets a second try, since the system kills processes too, as when it runs out of memory."""
        worker = await self._idle.get()
        try:
            return await worker.call(function, *arguments, timeout_s=timeout_s)
        except WorkerError as error:
            if error.kind != "crash":
                raise
            return await worker.call(function, *arguments, timeout_s=timeout_s)
        finally:
            self._idle.put_nowait(worker)

    @contextlib.contextmanager
    def paused(self, cores: Collection[int] | None) -> Iterator[None]:
        """Pause the builders on these cores, or all of them."""
        with contextlib.ExitStack() as stack:
            for worker in self._workers:
                if cores is None or worker.cores[0] in cores:
                    stack.enter_context(worker.paused())
            yield

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
