"""A farm's worker: it lends this machine as a bench, to one run at a time, and only to runs that have its secret."""

import asyncio
import contextlib
import errno
import os
import socket
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from cdmpp.errors import DeviceError, Error
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.bench import LocalBench, outcomes_of
from cdmpp.profiler.measuring.farm import messages
from cdmpp.profiler.measuring.farm.channel import CONNECT_S, Channel, reason, within
from cdmpp.profiler.measuring.farm.client import Farm
from cdmpp.profiler.measuring.farm.tracker import stay_listed
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.session import host_of
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.measuring.workers.serve import brief
from cdmpp.zoo.cpus import usable_cores

_RETRY_S = 2
_KEEPALIVE_S = 60  # A run whose machine vanishes would otherwise hold a worker for two hours.
_MOST_HANDSHAKES = 128  # at once. The oldest gives way, so silent clients cannot use up the file descriptors.


def listen(host: str, ports: Iterable[int]) -> socket.socket:
    """On the first of the ports that is free."""
    for port in ports:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            why = reason(error)
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                break
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
            return listener
    raise DeviceError(f"Cannot listen on {host}:{port}: {why}.")


def run_worker(listener: socket.socket, farm: Farm, secret: bytes, warn: Callable[[str], None]) -> NoReturn:
    os.chdir("/")  # The folder that it was started in may not last as long.
    asyncio.run(_Lender(listener, secret, warn).run(farm))


class _Lender:
    def __init__(self, listener: socket.socket, secret: bytes, warn: Callable[[str], None]) -> None:
        self._listener, self._secret, self._warn = listener, secret, warn
        host, self._port = listener.getsockname()[:2]
        self._host = None if host in ("0.0.0.0", "::") else host
        self._handshakes: list[Channel] = []  # oldest first
        self._clients: set[asyncio.Task[None]] = set()  # asyncio itself does not keep a task alive
        self._turn = asyncio.Lock()  # first come, first served

    async def run(self, farm: Farm) -> NoReturn:
        complaint: str | None = None

        def on_listed() -> None:
            nonlocal complaint
            complaint = None

        with contextlib.closing(await asyncio.start_server(self._accept, sock=self._listener)):
            while True:
                try:
                    await stay_listed(farm.tracker, farm.key, self._host, self._port, on_listed)
                except DeviceError as error:
                    if complaint != (complaint := str(error)):
                        self._warn(f"{error} This worker keeps trying.")
                await asyncio.sleep(_RETRY_S)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._clients.add(client := asyncio.create_task(self._serve(Channel(reader, writer))))
        client.add_done_callback(self._clients.remove)

    async def _serve(self, channel: Channel) -> None:
        """A broken connection is how every run ends. Strangers are not logged either, or they could fill the log."""
        with contextlib.closing(channel), contextlib.suppress(OSError):
            await self._admit(channel)
            async with self._turn:
                await self._lend(channel)

    async def _admit(self, channel: Channel) -> None:
        self._handshakes.append(channel)
        for oldest in self._handshakes[:-_MOST_HANDSHAKES]:
            oldest.close()
        try:
            await within(CONNECT_S, channel.admit(self._secret, self._is_own))
        finally:
            self._handshakes.remove(channel)

    def _is_own(self, host: str, port: int) -> bool:
        return self._host in (None, host) and port == self._port

    async def _lend(self, channel: Channel) -> None:
        """Each run gets a bench of its own. Programs and runtimes load in the bench's processes, never in this one."""
        channel.send("your turn")
        try:
            with contextlib.closing(bench := await self._open(await channel.receive())):
                channel.send({"host": bench.host._asdict(), "capacity": bench.capacity})
                while True:
                    channel.send(await _time(bench, await channel.receive()))
        except* Error as errors:
            channel.send({"error": str(errors.exceptions[0])})
        except* ConnectionError:
            pass
        except* Exception as errors:
            self._warn(f"A run broke off: {brief(errors.exceptions[0])}.")

    async def _open(self, request: list[Any]) -> LocalBench:
        protocol, *rest = request
        if protocol != messages.PROTOCOL:
            raise DeviceError("It has another version of cdmpp.")
        setup, timeout_s = Setup(*rest[0]), rest[1]
        host = await host_of(setup)
        host = host._replace(name=f"{host.name}:{self._port}")  # A machine with several GPUs has a worker for each.
        return LocalBench(find_backend(setup.runtime)(setup, host, remote=True), usable_cores(), timeout_s)


class _BusyError(Exception):
    """Another run is timing on this machine's cores."""


async def _time(bench: LocalBench, request: list[Any]) -> dict[str, Any]:
    """It does not wait for its cores, since the run would take the silence for its death."""

    def give_way(message: str) -> NoReturn:
        raise _BusyError(message)

    try:
        async with holding(usable_cores(), give_way):
            return {"outcomes": await outcomes_of(bench, *messages.read_wave(request))}
    except _BusyError:
        return {"busy": True}
