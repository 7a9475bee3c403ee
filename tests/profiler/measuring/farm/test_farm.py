"""A real tracker and real workers, on loopback."""

import asyncio
import contextlib
import json
import resource
import signal
import socket
from unittest import mock

import psutil
import pytest
from tvm import rpc

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.farm import client as farm_client
from cdmpp.profiler.measuring.farm.channel import CONNECT_S, GREETING, Channel, within
from cdmpp.profiler.measuring.farm.client import Farm, Recruiter, dial
from cdmpp.profiler.measuring.farm.messages import PROTOCOL
from cdmpp.profiler.measuring.farm.secret import read_secret
from cdmpp.profiler.measuring.farm.tracker import listed_workers
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.profiler import ProfileOptions
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.store import open_store
from cdmpp.zoo.cpus import usable_cores
from processes import Command, eventually, on_core, products, trials

ORT = Setup("onnxruntime", "cpu", 1)


def address_of(part):
    return part.process.stdout.readline().split()[-1]


def split(address):
    host, port = address.split(":")
    return host, int(port)


def registered(tracker, key="pc"):
    return len(asyncio.run(listed_workers(split(tracker))).get(key, ()))


@pytest.fixture(scope="module")
def tracker():
    with Command("farm", "tracker", "--port", 0) as part:
        yield address_of(part)
        part.process.send_signal(signal.SIGINT)
        assert part.finish() == (0, "", "")


@contextlib.contextmanager
def farm_workers(tracker, count):
    with contextlib.ExitStack() as stack:
        command = "farm", "worker", "--tracker", tracker, "--key", "pc", "--port", 0
        parts = [stack.enter_context(Command(*command, before=on_core(place))) for place in range(count)]
        eventually(lambda: registered(tracker) == count)
        yield parts
    eventually(lambda: not registered(tracker))


def test_one_of_two_workers_dies_and_nothing_is_lost(tracker, tmp_path):
    store = tmp_path / "store.db"
    command = "profile", products(tmp_path / "m.onnx", 2), "--store", store, "--trials", 32, "--format", "json"
    with farm_workers(tracker, 2) as (victim, survivor), Command(*command, "--tracker", tracker, "--key", "pc") as run:
        for part in (victim, survivor):
            listening = [c for c in psutil.Process(part.process.pid).net_connections() if c.status == "LISTEN"]
            assert [connection.laddr.ip for connection in listening] == ["127.0.0.1"]
        run.wait_for(1)
        eventually(lambda: len(hosts_in(store)) == 2)
        before = trials(store)
        victim.process.kill()
        victim.finish()
        code, out, err = run.finish()
    assert code == 0 and err.count("is lost") == 1, err
    after = trials(store)
    assert len(before) < len(after) == json.loads(out)["measured"] == 64
    assert before.keys() <= after.keys() and {trial.status for trial in after.values()} == {"ok"}
    assert {json.loads(trial.host)["cores"] for trial in after.values()} == {1}


def hosts_in(store):
    return {json.loads(trial.host)["name"] for trial in trials(store).values()}


def test_a_worker_outlives_a_killed_run_and_a_run_ends_when_its_last_worker_does(tracker, tmp_path, refusal):
    store = tmp_path / "store.db"
    command = "profile", products(tmp_path / "m.onnx", 100), "--store", store, "--runtime", "onnxruntime"
    command += "--tracker", tracker, "--key"
    with farm_workers(tracker, 1) as (worker,):
        assert "no worker for the key 'pcc'. Did you mean pc?" in refusal(*command, "pcc")
        with Command(*command, "pc") as run:
            run.wait_for(1)
            run.process.kill()
            run.finish()
        with Command(*command, "pc") as run:
            run.wait_for(1)
            worker.process.kill()
            code, _, err = run.finish()
    assert code == 2 and "No worker for 'pc' is left" in err
    assert 2 <= len(trials(store)) < 100


async def take_turn(address):
    channel = await dial(address, read_secret())
    await within(60, channel.receive())
    return channel


def test_a_worker_serves_on_after_sessions_that_end_badly(tracker, tmp_path, cli):
    """One run hangs up before its answer comes, and one makes no sense. The worker's own folder may go too."""

    async def end_badly(address):
        for request in ([PROTOCOL, ORT, 30], []):
            with contextlib.closing(await take_turn(address)) as channel:
                channel.send(request)
        with contextlib.closing(await take_turn(address)) as channel:
            assert await channel.ask([PROTOCOL + 1], 60) == {"error": "It has another version of cdmpp."}

    store, folder = tmp_path / "store.db", tmp_path / "folder"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder):
            (worker,) = stack.enter_context(farm_workers(tracker, 1))
        asyncio.run(end_badly(split(address_of(worker))))
        folder.rmdir()
        command = "profile", products(tmp_path / "m.onnx", 1), "--store", store, "--runtime", "onnxruntime"
        run = cli(*command, "--tracker", tracker, "--key", "pc")
        worker.process.kill()
        (warning,) = worker.finish()[2].splitlines()
    assert run.exit_code == 0 and [trial.status for trial in trials(store).values()] == ["ok"], run.stderr
    assert "A run broke off" in warning


def test_a_worker_gives_way_to_a_run_on_its_cores(tracker, tmp_path, monkeypatch):
    store, answers, call = tmp_path / "store.db", [], Channel.ask
    (model,) = read_models([str(products(tmp_path / "m.onnx", 1))], Sizes(), None, ORT)
    farm = Farm(split(tracker), "pc")

    async def watched(*arguments, **options):
        answers.append(answer := await call(*arguments, **options))
        return answer

    async def main(session):
        async with holding(usable_cores(), print):
            run = asyncio.create_task(session.profile(runnable_tasks([model], ORT.runtime)))
            while answers.count({"busy": True}) < 2:
                assert not (await asyncio.wait([run], timeout=0.1))[0]
        return await run

    monkeypatch.setattr(Channel, "ask", watched)
    with farm_workers(tracker, 1), open_store(store, create=True) as opened:
        asyncio.run(main(Session(ORT, ProfileOptions(1, None, 30), opened, lambda *_: None, pytest.fail, farm=farm)))
    assert [trial.status for trial in trials(store).values()] == ["ok"]


def test_an_unfit_worker_is_left_out_and_no_candidate_is_blamed(tracker, tmp_path, cli, monkeypatch):
    store = tmp_path / "store.db"
    with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
        patch.setenv("CC", "no-such-compiler")
        stack.enter_context(farm_workers(tracker, 1))
        patch.undo()
        run = cli("profile", products(tmp_path / "m.onnx", 1), "--store", store, "--tracker", tracker, "--key", "pc")
    assert run.exit_code == 2 and "needs a C compiler" in run.stderr and "No worker for 'pc' is left" in run.stderr
    assert not trials(store)


def test_a_tracker_that_is_not_there_or_a_port_that_is_taken(tmp_path, refusal):
    command = "profile", products(tmp_path / "m.onnx", 1), "--store", tmp_path / "store.db"
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as taken:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert f"tracker at {address}: Connection refused" in refusal(*command, "--tracker", address, "--key", "pc")
        assert "already in use" in refusal("farm", "tracker", "--port", taken.getsockname()[1])
    assert "go together" in refusal(*command, "--key", "pc")
    assert "HOST:PORT" in refusal(*command, "--tracker", "localhost:99999", "--key", "pc")
    assert "only letters" in refusal("farm", "worker", "--key", "a b")


@pytest.fixture(scope="module")
def guarded(tracker):
    """The address of a worker with the key `own`. Whatever strangers do, it says nothing, and Ctrl-C ends it."""
    with Command("farm", "worker", "--tracker", tracker, "--key", "own", "--port", 0) as worker:
        address = split(address_of(worker))
        eventually(lambda: registered(tracker, "own"))
        yield address
        with socket.create_connection(address):
            worker.process.send_signal(signal.SIGINT)
            assert worker.finish() == (0, "", "")


@contextlib.contextmanager
def listed_by_a_stranger(tracker, key, address):
    with contextlib.closing(rpc.connect_tracker(*split(tracker))) as client:
        rpc.base.sendjson(client._sock, [rpc.base.TrackerCode.UPDATE_INFO, {"key": key, "addr": address}])
        assert rpc.base.recvjson(client._sock) == rpc.base.TrackerCode.SUCCESS
        yield


def recruiter_for(tracker, key, warn=pytest.fail):
    return contextlib.closing(Recruiter(Farm(split(tracker), key), ORT, 30, warn))


def test_a_plain_client_and_a_wrong_secret_are_turned_away_and_the_owner_is_served(
    tracker, guarded, tmp_path, cli, refusal, monkeypatch
):
    store, client = tmp_path / "store.db", rpc.connect_tracker(*split(tracker))
    command = "profile", products(tmp_path / "m.onnx", 1), "--store", store, "--runtime", "onnxruntime"
    command += "--tracker", tracker, "--key", "own"
    with pytest.raises(RuntimeError, match="Cannot request own"):
        client.request("own", max_retry=2)
    with pytest.raises(RuntimeError):
        rpc.connect(*guarded, key="own")
    with monkeypatch.context() as patch:
        patch.setenv("CDMPP_HOME", str(tmp_path / "stranger"))
        message, wrong = refusal(*command), read_secret()
    assert "does not share this run's secret" in message and not (store.exists() and trials(store))
    run = cli(*command)
    assert run.exit_code == 0 and [trial.status for trial in trials(store).values()] == ["ok"], run.stderr
    seen = f"{message} {run.output} {client.summary()}"
    assert read_secret().decode() not in seen and wrong.decode() not in seen


def test_silent_slow_and_garbled_clients_do_not_hold_a_worker_up(guarded):
    openings = [b"", b"cdm", GREETING, GREETING + b"\xff" * 80, b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 4096]

    async def owner():
        (await take_turn(guarded)).close()

    with contextlib.ExitStack() as stack:
        clients = []
        for opening in openings * 60:
            clients.append(stack.enter_context(socket.create_connection(guarded, CONNECT_S / 2)))
            clients[-1].sendall(opening)
        asyncio.run(within(CONNECT_S / 2, owner()))
        assert clients[0].recv(1) == b""  # It gave way to later ones, before its time was up.


def test_strangers_at_the_tracker_keep_no_worker_from_its_owner(tracker, guarded):
    async def owner():
        with recruiter_for(tracker, "own", warnings.append) as recruiter:
            return await within(60, recruiter.next_bench())

    warnings = []
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.create_connection(split(tracker)) as garbled,
        contextlib.closing(rpc.connect_tracker(*split(tracker))) as greedy,
        listed_by_a_stranger(tracker, "server:own", silent.getsockname()),
        listed_by_a_stranger(tracker, "server:own", ["127.0.0.1", "no port"]),
        listed_by_a_stranger(tracker, "server:own", ["localhost", guarded[1]]),
        listed_by_a_stranger(tracker, 5, silent.getsockname()),
    ):
        garbled.sendall(b"?")
        for _ in range(500):
            rpc.base.sendjson(greedy._sock, [rpc.base.TrackerCode.REQUEST, "own", "", 1000])
        assert asyncio.run(owner()).address == guarded
    assert len(warnings) == 1 and f"left out. The one at localhost:{guarded[1]} is refused" in warnings[0]


def test_a_tracker_recovers_from_more_clients_than_it_has_files_for():
    with Command(
        "farm", "tracker", "--port", 0, before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    ) as part:
        address = address_of(part)
        with contextlib.ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.create_connection(split(address)))
            eventually(lambda: psutil.Process(part.process.pid).num_fds() == 32)
        assert registered(address) == 0


def test_runs_take_their_turns_in_order(guarded):
    async def main():
        first = await take_turn(guarded)
        second, third = await dial(guarded, read_secret()), await dial(guarded, read_secret())
        for holder, waiting in ((first, second), (second, third)):
            turn = asyncio.create_task(waiting.receive())
            assert not (await asyncio.wait([turn], timeout=0.1))[0]
            holder.close()
            await within(60, turn)
        third.close()

    asyncio.run(main())


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("echo", "does not share this run's secret"),
        ("relay", "passes the connection on"),
        ("mute", "cannot be reached"),
    ],
)
def test_a_run_refuses_a_strangers_worker_and_tells_it_nothing(tracker, guarded, monkeypatch, kind, cause):
    heard = bytearray()

    async def copy(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(4096):
                heard.extend(data)
                writer.write(data)

    async def impostor(reader, writer):
        if kind == "relay":
            from_worker, to_worker = await asyncio.open_connection(*guarded)
            await asyncio.gather(copy(reader, to_worker), copy(from_worker, writer))
        elif kind == "echo":
            await copy(reader, writer)
        else:  # as TVM's plain server does
            heard.extend(await reader.read(4096))
            writer.close()

    async def main():
        async with await asyncio.start_server(impostor, "127.0.0.1", 0) as server:
            with (
                listed_by_a_stranger(tracker, "server:fake", server.sockets[0].getsockname()),
                recruiter_for(tracker, "fake") as recruiter,
                pytest.raises(DeviceError, match=cause),
            ):
                await within(60, recruiter.next_bench())

    monkeypatch.setattr(farm_client, "_PATIENCE_S", 1)
    asyncio.run(main())
    secret = read_secret()
    assert heard and not any(part in heard for part in (secret, bytes.fromhex(secret.decode()), b"onnxruntime"))


@pytest.mark.parametrize("fault", ["altered", "repeated", "from another connection"])
def test_a_worker_hangs_up_on_a_message_that_was_tampered_with(guarded, fault):
    def framed(channel, message):
        with mock.patch.object(channel._writer, "write") as write:
            channel.send(message)
        return write.call_args.args[0]

    async def main():
        with contextlib.closing(await take_turn(guarded)) as other:
            foreign = framed(other, [0])
        with contextlib.closing(await take_turn(guarded)) as channel:
            if fault == "repeated":
                channel._sent = 0
            sound = framed(channel, [0])  # In its place, this gets an answer about versions.
            channel._writer.write({"altered": sound.replace(b"[0]", b"[1]"), "repeated": sound}.get(fault, foreign))
            with pytest.raises(ConnectionError):
                await within(60, channel.receive())

    asyncio.run(main())
