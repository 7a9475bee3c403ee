"""A real tracker and real workers, on loopback."""

import asyncio
import contextlib
import json
import signal
import socket
import struct

import psutil
import pytest
from tvm import rpc

from cdmpp.e2e.sizes import Sizes
from cdmpp.profiler.measuring import farm_client
from cdmpp.profiler.measuring.cores import holding
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, subjects_of
from cdmpp.profiler.measuring.profiler import Options
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.measuring.workers import Worker
from cdmpp.profiler.store import open_store
from cdmpp.zoo.cpus import usable_cores
from processes import Command, eventually, on_core, products, trials

ORT = Setup("onnxruntime", "cpu", 1)


def address_of(part):
    return part.process.stdout.readline().split()[-1]


def registered(tracker):
    return len(farm_client._listed_keys(farm_client.Farm("127.0.0.1", int(tracker.rpartition(":")[2]), "")))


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


def open_session(tracker):
    """A bare socket, as far as the end of the handshake."""
    client = rpc.connect_tracker("127.0.0.1", int(tracker.rpartition(":")[2]))
    rpc.base.sendjson(client._sock, [rpc.base.TrackerCode.REQUEST, "pc", "", 1])
    host, port, key = rpc.base.recvjson(client._sock)[1]
    session, greeting = socket.create_connection((host, port), 60), f"client:{key}".encode()
    session.sendall(struct.pack("<ii", rpc.base.RPC_MAGIC, len(greeting)) + greeting)
    assert rpc.base.recvall(session, 8 + len("server:pc")).endswith(b"server:pc")
    return session


def test_a_worker_serves_on_after_sessions_that_end_badly(tracker, tmp_path, cli):
    """A killed run resets its connection if an answer was still unread. The worker's own folder may go too."""
    store, folder = tmp_path / "store.db", tmp_path / "folder"
    folder.mkdir()
    with contextlib.ExitStack() as stack:
        with contextlib.chdir(folder):
            (worker,) = stack.enter_context(farm_workers(tracker, 1))
        children = psutil.Process(worker.process.pid).children
        with open_session(tracker) as session:
            session.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with open_session(tracker) as session:
            eventually(children, 10)
            children()[0].kill()
            assert session.recv(1) == b"" and registered(tracker) == 1
        folder.rmdir()
        command = "profile", products(tmp_path / "m.onnx", 1), "--store", store, "--runtime", "onnxruntime"
        run = cli(*command, "--tracker", tracker, "--key", "pc")
        worker.process.kill()
        warnings = worker.finish()[2].splitlines()
    assert run.exit_code == 0 and [trial.status for trial in trials(store).values()] == ["ok"], run.stderr
    assert len(warnings) == 2 and "reset by peer" in warnings[0] and "code -9" in warnings[1]


def test_a_worker_gives_way_to_a_run_on_its_cores(tracker, tmp_path, monkeypatch):
    store, answers, call = tmp_path / "store.db", [], Worker.call
    (model,) = read_models([str(products(tmp_path / "m.onnx", 1))], Sizes(), None, ORT)
    farm = farm_client.Farm("127.0.0.1", int(tracker.rpartition(":")[2]), "pc")

    async def watched(*arguments, **options):
        answers.append(answer := await call(*arguments, **options))
        return answer

    async def main(session):
        async with holding(usable_cores(), print):
            run = asyncio.create_task(session.profile(subjects_of([model], ORT.runtime)))
            while answers.count({"busy": True}) < 2:
                assert not (await asyncio.wait([run], timeout=0.1))[0]
        return await run

    monkeypatch.setattr(Worker, "call", watched)
    with farm_workers(tracker, 1), open_store(store, create=True) as opened:
        asyncio.run(main(Session(ORT, Options(1, None, 30), opened, lambda *_: None, pytest.fail, farm=farm)))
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
