"""A connection between a run and a worker, on which each proves that it has the farm's secret, and neither sends it.

1. The run sends the greeting and a random challenge, and the worker answers likewise.
2. Both derive the connection's key from the secret and the two challenges.
3. From then on all that is sent has an HMAC under that key, over its sender, its place in the stream and its content.
   So nothing can be altered, repeated, sent back, or used on another connection. It is not encrypted.
4. The run's first message is the address that it dialled, and the worker's is whether that address is its own. Anyone
   can list an address with the tracker, and could otherwise pass a run on to a real worker and sit between the two.

TVM's RPC cannot carry this: its client opens a socket of its own, and starts the session at once.
"""

import asyncio
import hmac
import json
import os
import secrets
import struct
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")
Address = tuple[str, int]

CONNECT_S = 10  # for a whole handshake, however slowly its bytes come
GREETING = b"cdmpp/1\n"
_CHALLENGE_BYTES = _SIGNATURE_BYTES = 32
_LENGTH = struct.Struct("<Q")
_REFUSAL = bytes(_LENGTH.size + _SIGNATURE_BYTES)  # It fails the run's check, and tells nothing of the secret.
_TICK_S = 0.1


class StrangerError(ConnectionError):
    """The other side does not share the secret, or someone sits between the two."""


class Channel:
    """Messages are JSON, and none is read before its signature holds. Every failure is an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._sent = self._received = 0

    async def greet(self, secret: bytes, dialled: Address) -> None:
        """The run's side of the handshake."""
        challenge = secrets.token_bytes(_CHALLENGE_BYTES)
        self._writer.write(GREETING + challenge)
        self._sending_key, self._receiving_key = _keys(secret, challenge + await self._read_challenge())
        self.send(dialled)
        if not await self.receive():
            raise StrangerError("it passes the connection on to another address")

    async def admit(self, secret: bytes, is_own: Callable[[str, int], bool]) -> None:
        """The worker's side of the handshake."""
        theirs, challenge = await self._read_challenge(), secrets.token_bytes(_CHALLENGE_BYTES)
        self._writer.write(GREETING + challenge)
        self._receiving_key, self._sending_key = _keys(secret, theirs + challenge)
        try:
            direct = is_own(*await self.receive())
        except StrangerError:
            self._writer.write(_REFUSAL)
            raise
        self.send(direct)
        if not direct:
            raise StrangerError("it dialled another address")

    def send(self, message: object) -> None:
        """The length is signed by itself, so that a stranger cannot make the other side wait for gigabytes."""
        body = json.dumps(message).encode()
        self._writer.write(self._signed(_LENGTH.pack(len(body))) + self._signed(body))

    async def receive(self) -> Any:
        (length,) = _LENGTH.unpack(await self._read_signed(_LENGTH.size))
        return json.loads(await self._read_signed(length))

    async def ask(self, message: object, timeout_s: float) -> Any:
        self.send(message)
        return await within(timeout_s, self.receive())

    def close(self) -> None:
        self._writer.transport.abort()

    def _signed(self, content: bytes) -> bytes:
        self._sent += 1
        return content + _signature(self._sending_key, self._sent, content)

    async def _read_signed(self, length: int) -> bytes:
        content, signature = await read(self._reader, length), await read(self._reader, _SIGNATURE_BYTES)
        self._received += 1
        if not hmac.compare_digest(signature, _signature(self._receiving_key, self._received, content)):
            raise StrangerError("it does not share this run's secret")
        return content

    async def _read_challenge(self) -> bytes:
        if await read(self._reader, len(GREETING)) != GREETING:
            raise ConnectionError("it is another kind of server")
        return await read(self._reader, _CHALLENGE_BYTES)


def _keys(secret: bytes, challenges: bytes) -> tuple[bytes, bytes]:
    """For what the run sends, and for what the worker sends."""
    return hmac.digest(secret, b"run" + challenges, "sha256"), hmac.digest(secret, b"worker" + challenges, "sha256")


def _signature(key: bytes, place: int, content: bytes) -> bytes:
    return hmac.digest(key, _LENGTH.pack(place) + content, "sha256")


async def read(reader: asyncio.StreamReader, length: int) -> bytes:
    try:
        return await reader.readexactly(length)
    except asyncio.IncompleteReadError:
        raise ConnectionError("it closed the connection") from None


async def within(timeout_s: float, step: Awaitable[T]) -> T:
    """Counting ticks leaves out the time that this process was suspended or waited for the store."""
    task, spent = asyncio.ensure_future(step), 0.0
    try:
        while not (await asyncio.wait([task], timeout=_TICK_S))[0]:
            if (spent := spent + _TICK_S) >= timeout_s:
                raise TimeoutError(f"no answer within {timeout_s:g} s")
        return task.result()
    finally:
        task.cancel()


def reason(error: Exception) -> str:
    """asyncio words a system call's failure in its own way, without the cause."""
    number = error.errno if isinstance(error, OSError) else None
    return os.strerror(number) if number and number > 0 else getattr(error, "strerror", None) or str(error)
