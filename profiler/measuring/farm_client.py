"""Borrow a farm's workers as benches. Each connection lives in a process, since TVM's RPC calls cannot be cancelled."""

import asyncio
import contextlib
import functools
import importlib
import json
import socket
import struct
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from cdmpp.errors import DeviceError, suggestion
from cdmpp.profiler.measuring import farm_messages
from cdmpp.profiler.measuring.backend import Job
from cdmpp.profiler.measuring.bench import Bench, BenchLostError, Report
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.timing import Budget
from cdmpp.profiler.measuring.workers import START_S, Worker, WorkerError

_PATIENCE_S = 10  # with no worker, before a run gives up
_CONNECT_S = 10
_BUSY_S = 0.2  # before asking again a worker whose cores another run is timing on
_SLACK_S = 60  # beyond a candidate's timeout: for the transfer, and for starting the processes of a wave
_MOST_REFUSALS = 3  # in a row; the tracker may hand out a worker that has just died
_TRACKER_MAGIC = struct.pack("<i", 0x2F271)

_session: Any = None  # in a connection's process


class Farm(NamedTuple):
    host: str  # of the tracker
    port: int
    key: str

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def check_tracker(self) -> None:
        """TVM would try for a minute, or wait for ever on a server of another kind."""
        try:
            with socket.create_connection((self.host, self.port), _CONNECT_S) as connection:
                connection.sendall(_TRACKER_MAGIC)
                if connection.recv(len(_TRACKER_MAGIC)) != _TRACKER_MAGIC:
                    raise OSError("it is not an RPC tracker")
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise DeviceError(f"Cannot reach a tracker at {self.address}: {reason}.") from None


class RemoteBench:
    def __init__(self, connection: Worker, host: Host, capacity: int, timeout_s: float) -> None:
        self.connection, self.host, self.capacity, self._timeout_s = connection, host, capacity, timeout_s

    async def time(self, jobs: Sequence[Job], budget: Budget, report: Report) -> None:
        request = farm_messages.write_wave(jobs, budget)
        ask = functools.partial(self.connection.call, _ask, farm_messages.TIME, timeout_s=self._timeout_s + _SLACK_S)
        try:
            while "busy" in (answer := await ask(request)):
                await asyncio.sleep(_BUSY_S)
        except WorkerError as error:
            raise BenchLostError(str(error) if error.kind == "timeout" else "its connection broke") from None
        if "error" in answer:
            raise DeviceError(answer["error"])
        for place, entry in enumerate(answer["outcomes"]):
            report(place, farm_messages.read_outcome(entry))


class Recruiter:
    """It always has a request at the tracker, so a worker that starts or comes back joins the run."""

    def __init__(self, farm: Farm, setup: Setup, timeout_s: float, warn: Callable[[str], None]) -> None:
        self._farm, self._setup, self._timeout_s, self._warn = farm, setup, timeout_s, warn
        self._connections: list[Worker] = []
        self._first: Host | None = None
        self._serving = 0
        self._unfit: list[str] = []  # Why. Their sessions stay open, or the tracker would offer them again at once.

    async def next_bench(self) -> RemoteBench:
        refusals = 0
        while True:
            connection = Worker(prepare=_import_rpc)
            self._connections.append(connection)
            try:
                await self._request(connection)
                opening = json.dumps([farm_messages.PROTOCOL, self._setup, self._timeout_s])
                answer = await connection.call(_ask, farm_messages.OPEN, opening, timeout_s=START_S)
            except WorkerError as error:
                connection.close()
                if (refusals := refusals + 1) >= _MOST_REFUSALS and not self._serving:
                    raise DeviceError(
                        f"The tracker lists a worker for '{self._farm.key}', but it cannot be reached: {error}."
                        " One that listens on loopback on another machine needs a tunnel."
                    ) from None
                await asyncio.sleep(min(refusals, _PATIENCE_S))
                continue
            host = None if "error" in answer else Host(**answer["host"])
            if host and host.kind == (self._first or host).kind:
                self._first = self._first or host
                return RemoteBench(connection, host, answer["capacity"], self._timeout_s)
            self._leave_out(
                answer.get("error")
                or f"{host and host.title} differs from the first in its hardware or its runtime's version."
            )

    async def serve_all(self, first: RemoteBench, serve: Callable[[Bench], Coroutine[Any, Any, None]]) -> None:
        async def until_lost(bench: RemoteBench) -> None:
            try:
                await serve(bench)
            except BenchLostError as error:
                self._serving -= 1
                self._warn(f"The worker {bench.host.name} is lost: {error}. Its candidates go to the others.")
                bench.connection.close()
            except DeviceError as error:
                self._serving -= 1
                self._leave_out(str(error))
                if not self._serving:
                    await self._check_listed()

        async with asyncio.TaskGroup() as group:
            bench = first
            while True:
                self._serving += 1
                group.create_task(until_lost(bench))
                bench = await self.next_bench()

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _leave_out(self, reason: str) -> None:
        self._unfit.append(reason)
        if self._first:
            self._warn(f"A worker is left out. {reason}")

    async def _request(self, connection: Worker) -> None:
        """Wait for a free worker, for as long as one may come or another is at work."""
        if not self._first:
            await self._check_listed()
        request, told = asyncio.create_task(connection.call(_connect, self._farm, timeout_s=float("inf"))), False
        try:
            idle = 0
            while not (await asyncio.wait([request], timeout=1))[0]:
                idle = 0 if self._serving else idle + 1
                if idle >= _PATIENCE_S:
                    await self._check_listed()
                    if not told:
                        self._warn(f"Every worker for '{self._farm.key}' serves another run. This one waits its turn.")
                    idle, told = 0, True
            request.result()
        finally:
            request.cancel()

    async def _check_listed(self) -> None:
        farm = self._farm
        await asyncio.to_thread(farm.check_tracker)
        with contextlib.closing(Worker()) as worker:
            keys = await worker.call(_listed_keys, farm, timeout_s=START_S)
        if keys.count(farm.key) > len(self._unfit):
            return
        if self._first:
            raise DeviceError(f"No worker for '{farm.key}' is left.")
        if self._unfit:
            raise DeviceError(f"The worker for '{farm.key}' cannot be used. {self._unfit[0]}")
        known = suggestion(farm.key, set(keys)) or (f" It has {', '.join(sorted(set(keys)))}." if keys else "")
        raise DeviceError(f"The tracker at {farm.address} has no worker for the key '{farm.key}'.{known}")


def _import_rpc() -> None:
    importlib.import_module("tvm.rpc")


def _listed_keys(farm: Farm) -> list[str]:
    from tvm import rpc

    servers = rpc.connect_tracker(farm.host, farm.port).summary()["server_info"]
    return [server["key"].partition(":")[2] for server in servers]


def _connect(farm: Farm) -> None:
    from tvm import rpc

    global _session
    try:
        _session = rpc.connect_tracker(farm.host, farm.port).request(farm.key, max_retry=1)
    except OSError as error:
        raise RuntimeError(error) from None


def _ask(function: str, request: str) -> Any:
    if _session is None:
        raise RuntimeError("the connection's process has ended")
    try:
        remote = _session.get_function(function)
    except AttributeError:
        return {"error": "It is a plain RPC server. Start it with `cdmpp farm worker`."}
    return json.loads(str(remote(request)))
