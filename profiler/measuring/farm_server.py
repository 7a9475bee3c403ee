"""The two parts of a farm: TVM's RPC tracker, and an RPC server that lends this machine as a bench.

TVM's own classes for them start processes that outlive a killed parent, so their loops run here directly.
"""

import asyncio
import contextlib
import errno
import functools
import json
import logging
import multiprocessing
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from cdmpp.errors import DeviceError, Error
from cdmpp.profiler.measuring import farm_messages, workers
from cdmpp.profiler.measuring.backend import Outcome, backend_type
from cdmpp.profiler.measuring.bench import LocalBench
from cdmpp.profiler.measuring.cores import holding
from cdmpp.profiler.measuring.farm_client import Farm
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.serve import brief, die_with_parent
from cdmpp.profiler.measuring.session import host_of
from cdmpp.zoo.cpus import usable_cores

_RETRY_S = 2
_KEEPALIVE_S = 60  # A run whose machine vanishes would otherwise hold a worker for two hours.


def listen(host: str, ports: Iterable[int]) -> socket.socket:
    """On the first of the ports that is free."""
    for port in ports:
        try:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            listener = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            reason = os.strerror(error.errno) if type(error) is OSError and error.errno else str(error)
            if getattr(error, "errno", None) != errno.EADDRINUSE:
                break
        else:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if hasattr(socket, "TCP_KEEPIDLE"):
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
            return listener
    raise DeviceError(f"Cannot listen on {host}:{port}: {reason}.")


def run_tracker(listener: socket.socket) -> None:
    from tvm.rpc import tracker

    tracker.logger.setLevel(logging.ERROR)  # It warns of each run that ends while it waits for one more worker.
    tracker._tracker_server(listener, secrets.token_hex())


def run_worker(listener: socket.socket, farm: Farm, warn: Callable[[str], None]) -> NoReturn:
    """Each run that it serves gets a forked process, and a bench of its own."""
    import tvm_ffi
    from tvm.rpc import server

    host, port = listener.getsockname()[:2]
    lender = _Lender(port)
    tvm_ffi.register_global_func(farm_messages.OPEN, _answering(lender.open))
    tvm_ffi.register_global_func(farm_messages.TIME, _answering(lender.time))
    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(after_in_child=die_with_parent)
    server.logger.setLevel(logging.ERROR)
    _contain_sessions(server, warn)
    os.chdir("/")  # The folder that it was started in may not last as long.
    advertised = None if host in ("0.0.0.0", "::") else host  # None leaves it to the tracker, which sees the way in
    complaint = None
    while True:
        try:
            farm.check_tracker()
            complaint = None
            server._listen_loop(listener, port, farm.key, (farm.host, farm.port), None, advertised)
        except DeviceError as error:
            if complaint != (complaint := str(error)):
                warn(f"{error} This worker keeps trying.")
        except Exception as error:  # TVM's loop ends when a stranger connects.
            warn(f"A connection broke off: {brief(error)}.")
        time.sleep(_RETRY_S)


def _contain_sessions(server: Any, warn: Callable[[str], None]) -> None:
    """When a session fails, TVM leaves the tracker, and stays in a deleted folder from which it can start no other."""
    fork, serve = server._serving, server._serve_loop

    def warning(step: Callable[..., None], *arguments: object) -> None:
        try:
            step(*arguments)
        except Exception as error:
            warn(f"A run broke off: {brief(error)}.")

    def session(connection: socket.socket, *arguments: object) -> None:
        with connection, contextlib.chdir("/"):
            warning(fork, connection, *arguments)

    server._serving, server._serve_loop = session, functools.partial(warning, serve)


class _BusyError(Exception):
    pass


class _Lender:
    def __init__(self, port: int) -> None:
        self._port = port

    def open(self, request: str) -> dict[str, Any]:
        protocol, *rest = json.loads(request)
        if protocol != farm_messages.PROTOCOL:
            raise DeviceError("It has another version of cdmpp.")
        setup, timeout_s = Setup(*rest[0]), rest[1]
        self._runner, self._cores = asyncio.Runner(), usable_cores()
        host = workers.run(host_of(setup), self._runner.run)
        host = host._replace(name=f"{host.name}:{self._port}")  # A machine with several GPUs has a worker for each.
        self._bench = LocalBench(backend_type(setup.runtime)(setup, host, remote=True), self._cores, timeout_s)
        return {"host": host._asdict(), "capacity": self._bench.capacity}

    def time(self, request: str) -> dict[str, Any]:
        """It does not wait for its cores, since the run would take the silence for its death."""
        try:
            return workers.run(self._time(request), self._runner.run)
        except _BusyError:
            return {"busy": True}

    async def _time(self, request: str) -> dict[str, Any]:
        def give_way(message: str) -> NoReturn:
            raise _BusyError(message)

        outcomes: dict[int, Outcome] = {}
        async with holding(self._cores, give_way):
            await self._bench.time(*farm_messages.read_wave(request), outcomes.__setitem__)
        return {"outcomes": [outcomes[place] for place in sorted(outcomes)]}


def _answering(function: Callable[[str], dict[str, Any]]) -> Callable[[str], str]:
    def answer(request: str) -> str:
        try:
            return json.dumps(function(str(request)))
        except Error as error:
            return json.dumps({"error": str(error)})

    return answer
