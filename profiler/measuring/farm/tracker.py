"""TVM's RPC tracker, as the list of a farm's workers. It has no secret, so nothing that it says is trusted.

Runs go by its listing and take their turns at the workers. Its own queue serves whoever claims the highest priority.
"""

import asyncio
import contextlib
import errno
import json
import logging
import secrets
import socket
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.farm.channel import CONNECT_S, Address, read, reason, within

_INT = struct.Struct("<i")
_MAGIC = _INT.pack(0x2F271)
_PUT, _UPDATE_INFO, _SUMMARY, _GET_PENDING_MATCHKEYS = 3, 5, 6, 7  # tvm.rpc.base.TrackerCode
_POLL_S = 1
_PORTS = range(1, 2**16)


class _YieldingListener(socket.socket):
    """Out of file descriptors, TVM would retry `accept` for ever, and never get to close a connection."""

    def accept(self) -> tuple[socket.socket, Any]:
        try:
            return super().accept()
        except OSError:
            raise BlockingIOError(errno.EAGAIN, "try again") from None


def run_tracker(listener: socket.socket) -> None:
    """TVM's own class for it starts a process that outlives a killed parent, so its loop runs here directly."""
    from tvm.rpc import tracker

    logging.disable()  # It would print a traceback for each garbled client.
    # One client whose key is not text would make every listing fail.
    tracker.TCPEventHandler.summary = lambda client: client._info if isinstance(client._info.get("key"), str) else {}
    tracker._tracker_server(_YieldingListener(fileno=listener.detach()), secrets.token_hex())


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def listed_workers(tracker: Address) -> dict[str, set[Address]]:
    """The workers' addresses, by their keys."""
    workers: dict[str, set[Address]] = {}
    async with _connected(tracker) as ask:
        for entry in (await ask(_SUMMARY))[1]["server_info"]:
            match entry:
                case {"key": str(key), "addr": [str(host), int(port)]} if (key + host).isprintable() and port in _PORTS:
                    workers.setdefault(key.partition(":")[2], set()).add((host, port))
    return workers


async def stay_listed(
    tracker: Address, key: str, host: str | None, port: int, on_listed: Callable[[], None]
) -> NoReturn:
    """Register a worker until the tracker goes. Without a host, the tracker lists the address that it sees."""
    async with _connected(tracker) as ask:
        await ask(_UPDATE_INFO, {"key": f"server:{key}", "addr": (host, port)})
        on_listed()
        while True:
            # The offer grants nothing. Without one, TVM's own client would wait for ever and not be turned away.
            if not await ask(_GET_PENDING_MATCHKEYS):
                await ask(_PUT, key, (port, f"{key}:{secrets.token_hex(8)}"), host)
            await asyncio.sleep(_POLL_S)


@contextlib.asynccontextmanager
async def _connected(tracker: Address) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
    async def exchange(request: bytes) -> Any:
        writer.write(_INT.pack(len(request)) + request)
        return json.loads(await read(reader, *_INT.unpack(await read(reader, _INT.size))))

    try:
        reader, writer = await within(CONNECT_S, asyncio.open_connection(*tracker))
        with contextlib.closing(writer):
            writer.write(_MAGIC)
            if await within(CONNECT_S, reader.read(len(_MAGIC))) != _MAGIC:
                raise ConnectionError("it is not an RPC tracker")
            yield lambda *request: within(CONNECT_S, exchange(json.dumps(request).encode()))
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:  # gone, or garbled
        raise DeviceError(f"Cannot reach a tracker at {address_text(*tracker)}: {reason(error)}.") from None
