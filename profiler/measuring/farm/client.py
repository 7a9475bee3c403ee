"""Borrow a farm's workers as benches."""

import asyncio
import itertools
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, NamedTuple

from cdmpp.errors import DeviceError, suggestion
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.backends.backend import TimingJob
from cdmpp.profiler.measuring.bench import Bench, BenchLostError, OnOutcome
from cdmpp.profiler.measuring.farm import messages
from cdmpp.profiler.measuring.farm.channel import CONNECT_S, Address, Channel, StrangerError, reason, within
from cdmpp.profiler.measuring.farm.secret import read_secret
from cdmpp.profiler.measuring.farm.tracker import address_text, listed_workers
from cdmpp.profiler.measuring.host import Host, Setup
from cdmpp.profiler.measuring.timing import Budget
from cdmpp.profiler.measuring.workers.process import START_S

_POLL_S = 1  # between two looks at the tracker, and two tries at a worker that cannot be reached
_PATIENCE_S = 10  # with no worker, before a run gives up
_BUSY_S = 0.2  # before asking again a worker whose cores another run is timing on
_SLACK_S = 60  # beyond a candidate's timeout: for the transfer, and for starting the processes of a wave
_TRIES_BEFORE_WARNING = 3  # The tracker may list a worker that has just died.


class Farm(NamedTuple):
    tracker: Address
    key: str


class RemoteBench:
    def __init__(self, address: Address, channel: Channel, host: Host, capacity: int, timeout_s: float) -> None:
        self.address, self.host, self.capacity = address, host, capacity
        self._channel, self._timeout_s = channel, timeout_s

    async def time(self, jobs: Sequence[TimingJob], budget: Budget, report: OnOutcome) -> None:
        request = messages.write_wave(jobs, budget)
        try:
            while "busy" in (answer := await self._channel.ask(request, self._timeout_s + _SLACK_S)):
                await asyncio.sleep(_BUSY_S)
        except OSError as error:
            raise BenchLostError(reason(error)) from None
        if "error" in answer:
            raise DeviceError(answer["error"])
        for place, entry in enumerate(answer["outcomes"]):
            report(place, messages.read_outcome(entry))


class Recruiter:
    """It queues at every worker that the tracker lists, so one that starts, comes back or falls free joins the run."""

    def __init__(self, farm: Farm, setup: Setup, timeout_s: float, warn: Callable[[str], None]) -> None:
        self._farm, self._setup, self._timeout_s, self._warn = farm, setup, timeout_s, warn
        self._secret = read_secret()
        self._first: Host | None = None
        self._serving = 0
        self._channels: dict[Address, Channel] = {}  # to workers that have the secret, at work or still to come
        self._approaches: dict[Address, asyncio.Task[None]] = {}  # each ends with this run's turn, or a refusal
        self._left_out: dict[Address, str] = {}  # why; until the worker leaves the tracker
        self._last_failure = "no answer"

    async def next_bench(self) -> RemoteBench:
        while True:
            address = await self._next_turn()
            channel = self._channels[address]
            try:
                answer = await channel.ask([messages.PROTOCOL, self._setup, self._timeout_s], START_S)
            except OSError as error:
                answer = {"error": f"The one at {address_text(*address)} broke off: {reason(error)}."}
            host = None if "error" in answer else Host(**answer["host"])
            if host and host.kind == (self._first or host).kind:
                if not self._first:
                    self._first = host
                    for why in self._left_out.values():
                        self._warn_left_out(why)
                build_s = find_backend(self._setup.runtime).build_on_device_s(self._setup)
                wave_s = self._timeout_s + answer["capacity"] * build_s  # Engines build in turn.
                return RemoteBench(address, channel, host, answer["capacity"], wave_s)
            self._leave_out(
                address,
                answer.get("error")
                or f"{host and host.title} differs from the first in its hardware or its runtime's version.",
            )

    async def serve_all(self, first: RemoteBench, serve: Callable[[Bench], Coroutine[Any, Any, None]]) -> None:
        async def until_lost(bench: RemoteBench) -> None:
            try:
                await serve(bench)
            except BenchLostError as error:
                self._serving -= 1
                self._warn(f"The worker {bench.host.name} is lost: {error}. Its candidates go to the others.")
                self._hang_up(bench.address)
            except DeviceError as error:
                self._serving -= 1
                self._leave_out(bench.address, str(error))
                if not self._serving:
                    self._require_worker(await listed_workers(self._farm.tracker))

        async with asyncio.TaskGroup() as group:
            bench = first
            while True:
                self._serving += 1
                group.create_task(until_lost(bench))
                bench = await self.next_bench()

    def close(self) -> None:
        for approach in self._approaches.values():
            approach.cancel()
        for channel in self._channels.values():
            channel.close()

    async def _next_turn(self) -> Address:
        """Wait for a free worker, for as long as one may come or another is at work."""
        stranded_s = queued_s = 0  # without any worker, and behind other runs
        while True:
            for address in [address for address, approach in self._approaches.items() if approach.done()]:
                self._approaches.pop(address).result()
                if address in self._channels:
                    return address
            out_of_patience = stranded_s >= _PATIENCE_S and not self._channels
            try:
                self._follow(listed := await listed_workers(self._farm.tracker))
                self._require_worker(listed)
            except DeviceError:
                if out_of_patience or not (self._first or self._channels):
                    raise
            if out_of_patience:
                raise DeviceError(f"The tracker lists a worker for '{self._farm.key}', but {self._unreachable('it')}")
            pause = asyncio.create_task(asyncio.sleep(_POLL_S))
            await asyncio.wait([pause, *self._approaches.values()], return_when=asyncio.FIRST_COMPLETED)
            if pause.done():
                stranded_s = 0 if self._channels else stranded_s + _POLL_S
                queued_s = queued_s + _POLL_S if self._channels and not self._serving else 0
                if queued_s == _PATIENCE_S:
                    self._warn(f"Every worker for '{self._farm.key}' serves another run. This one waits its turn.")

    def _follow(self, listed: dict[str, set[Address]]) -> None:
        """Approach the workers that are new in the tracker's listing, and forget those that have left it."""
        addresses = listed.get(self._farm.key, set())
        self._left_out = {address: why for address, why in self._left_out.items() if address in addresses}
        for address in self._approaches.keys() - addresses:
            self._approaches.pop(address).cancel()
            self._hang_up(address)
        for address in addresses.difference(self._approaches, self._channels, self._left_out):
            self._approaches[address] = asyncio.create_task(self._approach(address))

    async def _approach(self, address: Address) -> None:
        for tries in itertools.count(1):
            try:
                channel = self._channels[address] = await within(CONNECT_S, dial(address, self._secret))
                await channel.receive()  # this run's turn
                return
            except StrangerError as error:
                self._leave_out(
                    address, f"The one at {address_text(*address)} is refused: {error}. See `cdmpp farm secret --help`."
                )
                return
            except (OSError, UnicodeError) as error:
                self._hang_up(address)
                self._last_failure = reason(error)
                if tries == _TRIES_BEFORE_WARNING:
                    self._warn_left_out(self._unreachable(f"The one at {address_text(*address)}"))
            await asyncio.sleep(_POLL_S)

    def _unreachable(self, worker: str) -> str:
        return (
            f"{worker} cannot be reached: {self._last_failure}. It must be a `cdmpp farm worker` of this version,"
            " and one that listens on loopback on another machine needs a tunnel."
        )

    def _hang_up(self, address: Address) -> None:
        if channel := self._channels.pop(address, None):
            channel.close()

    def _leave_out(self, address: Address, why: str) -> None:
        self._hang_up(address)
        self._left_out[address] = why
        self._warn_left_out(why)

    def _warn_left_out(self, why: str) -> None:
        if self._first:  # Until then it may yet be the run's one error.
            self._warn(f"A worker is left out. {why}")

    def _require_worker(self, listed: dict[str, set[Address]]) -> None:
        key = self._farm.key
        if listed.get(key, set()).difference(self._left_out):
            return
        if self._first:
            raise DeviceError(f"No worker for '{key}' is left.")
        if self._left_out:
            raise DeviceError(f"The worker for '{key}' cannot be used. {next(iter(self._left_out.values()))}")
        known = suggestion(key, listed) or (f" It has {', '.join(sorted(listed))}." if listed else "")
        raise DeviceError(
            f"The tracker at {address_text(*self._farm.tracker)} has no worker for the key '{key}'.{known}"
        )


async def dial(address: Address, secret: bytes) -> Channel:
    channel = Channel(*await asyncio.open_connection(*address))
    try:
        await channel.greet(secret, address)
    except BaseException:
        channel.close()
        raise
    return channel
