"""Long-lived worker processes that can crash, hang, and be paused, without harm to the run."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, TypeVar

from cdmpp.errors import DeviceError

T = TypeVar("T")

_TICK_S = 0.1
START_S = 300


class WorkerError(Exception):
    """A call raised something other than a DeviceError, took too long, or ended its process."""

    def __init__(self, kind: Literal["error", "timeout", "crash"], message: str) -> None:
        super().__init__(message)
        self.kind = kind


class Worker:
    """One process, pinned to `cores`. It starts with the first call, and again with the first after its end."""

    def __init__(self, cores: Sequence[int] = (), prepare: Callable[[], object] = tuple) -> None:
        self.cores, self._prepare = tuple(cores), prepare
        self._process: subprocess.Popen[bytes] | None = None
        self._pauses = 0

    async def start(self) -> None:
        if self._process and self._process.poll() is None:
            return
        self.close()
        try:
            self._spawn()
            await self._exchange(self._prepare, (), START_S)
        except (OSError, EOFError, WorkerError) as error:
            self.close()
            raise DeviceError(f"A worker process cannot start: {error or 'it ended at once'}.") from None

    async def call(self, function: Callable[..., T], *arguments: Any, timeout_s: float) -> T:
        """`function` must be importable by name. Time spent paused does not count."""
        await self.start()
        return await self._exchange(function, arguments, timeout_s)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._pauses += 1
        self._signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses:
                self._signal(signal.SIGCONT)

    def close(self) -> None:
        if self._process:
            self._signal(signal.SIGKILL)
            self._process.wait()
            self._process = None
            self._thread.submit(self._connection.close)
            self._thread.shutdown(wait=False)

    def _spawn(self) -> None:
        self._connection, theirs = Pipe()
        self._thread = ThreadPoolExecutor(1)
        # Left to itself, TVM moves its threads to cores of its own choice.
        threads = {"TVM_NUM_THREADS": str(len(self.cores) or 1), "TVM_BIND_THREADS": "0", "OPENBLAS_NUM_THREADS": "1"}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.serve", *map(str, (theirs.fileno(), *self.cores))],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | threads,
                pass_fds=[theirs.fileno()],
                process_group=0,  # Ctrl-C is for the parent, and a pause has to reach the compilers that it starts
            )
        self._connection.recv()  # From here on it dies with this process, so it is safe to pause.
        if self._pauses:
            self._signal(signal.SIGSTOP)

    async def _exchange(self, function: Callable[..., T], arguments: tuple[Any, ...], timeout_s: float) -> T:
        reply = asyncio.wrap_future(self._thread.submit(_send_and_receive, self._connection, (function, arguments)))
        try:
            # Counting ticks leaves out the time that this process was suspended or waited for the store.
            spent = 0.0
            while spent < timeout_s and not (await asyncio.wait([reply], timeout=_TICK_S))[0]:
                spent += 0 if self._pauses else _TICK_S
            if not reply.done():
                raise WorkerError("timeout", f"no answer within {timeout_s:g} s")
            if (answer := reply.result()) is None:
                raise WorkerError("crash", self._ending())
        except BaseException:
            reply.cancel()
            self.close()
            raise
        result: T
        result, error = answer
        if error:
            raise WorkerError("error", error) if isinstance(error, str) else error
        return result

    def _ending(self) -> str:
        assert self._process
        self._signal(signal.SIGKILL)
        code = self._process.wait()
        return f"its process ended with {signal.strsignal(-code) if code < 0 else f'the exit code {code}'}"

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)


def _send_and_receive(connection: Connection, call: object) -> Any:
    try:
        connection.send(call)
        return connection.recv()
    except (EOFError, OSError):
        return None


def run(main: Coroutine[Any, Any, T]) -> T:
    """Of several tasks that fail together, the first one's error stands for all."""
    try:
        return asyncio.run(main)
    except BaseExceptionGroup as group:
        first: BaseException = group
        while isinstance(first, BaseExceptionGroup):
            first = first.exceptions[0]
        raise first from None
