"""Whatever happens to a candidate or to the run, what was measured stays and no worker does."""

import asyncio
import json
import os
import resource
import shutil
import signal
import sqlite3
import time
from unittest import mock

import psutil
import pytest

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.errors import DeviceError
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.profiler import ProfileOptions
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.measuring.workers import process as workers
from cdmpp.profiler.measuring.workers.cores import holding
from cdmpp.profiler.store import open_store
from cdmpp.zoo.cpus import usable_cores
from faulty import FAULTS, Faulty, Unlucky
from processes import Command, eventually, on_core, products, trials

ORT = ("--runtime", "onnxruntime", "--format", "json")


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store.db"


def profile_with(backend, store, tasks, count):
    setup, path = Setup("tvm", "cpu", 1), products(store.with_name("m.onnx"), tasks)
    runnables = runnable_tasks(read_models([str(path)], Sizes(), None, setup), "tvm")
    with (
        open_store(store, create=True) as opened,
        mock.patch("cdmpp.profiler.measuring.session.find_backend", lambda _: backend),
    ):
        session = Session(setup, ProfileOptions(count, 1, timeout_s=4), opened, lambda *_: None, print)
        return workers.run(session.profile(runnables))


def test_a_candidate_that_crashes_hangs_or_is_wrong_is_recorded_and_the_run_goes_on(store):
    before = psutil.Process().children()
    profile_with(Faulty, store, 1, 9)
    assert not profile_with(Faulty, store, 1, 9).measured
    assert sum(trial.status == "ok" and trial.latency_us > 0 for trial in trials(store).values()) == 4
    failed = {trial.schedule: trial for trial in trials(store).values() if trial.status != "ok"}
    assert [failed[fault].status for fault in FAULTS.values()] == ["crash", "timeout", "wrong", "wrong", "build"]
    causes = ["Segmentation fault", "within 4 s", "off the reference", "never written", "no such program"]
    assert all(cause in failed[fault].error for fault, cause in zip(FAULTS.values(), causes, strict=True))
    assert {trial.latency_us for trial in failed.values()} == {None}
    assert psutil.Process().children() == before


def test_bad_luck_is_not_stored_as_a_candidates_fault(tmp_path, store, monkeypatch):
    (mark := tmp_path / "kill").touch()
    monkeypatch.setenv("UNLUCKY_MARK", str(mark))
    profiler = profile_with(Unlucky, store, 2, 3)
    assert [(trial.status, trial.confirmed) for trial in trials(store).values()] == [("ok", False)] * 3
    assert [reason.endswith("too wide") for reason in profiler.skipped.values()] == [True]
    assert len(profiler.measured) == 3 and not mark.exists()


def test_no_failure_is_stored_while_the_temporary_folder_is_full(store, monkeypatch):
    full = shutil.disk_usage(store.parent)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(DeviceError, match="set TMPDIR"):
        profile_with(Faulty, store, 1, 2)
    assert {trial.status for trial in trials(store).values()} <= {"ok"}


def assert_resumes(command, store, total):
    kept = trials(store)
    assert 0 < len(kept) < total
    with Command(*command) as again:
        report = again.json()
    assert (report["already_stored"], report["measured"], report["failed"]) == (len(kept), total - len(kept), 0)
    after = trials(store)
    assert len(after) == total
    assert all(after[key] == trial or after[key].confirmed for key, trial in kept.items())


def test_kill_9(tmp_path, store):
    command = "profile", products(tmp_path / "m.onnx", 2), "--store", store, "--trials", 12, "--format", "json"
    with Command(*command) as run:
        said = run.wait_for(4)
        assert len(run.alive()) > 2
        run.process.kill()
        assert run.finish()[0] == -signal.SIGKILL
    assert len(trials(store)) >= said
    assert_resumes(command, store, 24)


def test_ctrl_c(tmp_path, store):
    command = "profile", products(tmp_path / "m.onnx", 50), "--store", store, *ORT
    with Command(*command) as run:
        said = run.wait_for(5)
        os.killpg(run.process.pid, signal.SIGINT)
        code, out, err = run.finish()
    assert (code, out) == (130, "") and err.endswith("Interrupted.\n") and "Traceback" not in err
    assert len(trials(store)) >= said
    assert_resumes(command, store, 50)


def test_a_full_disk(tmp_path, store):
    with open_store(store, create=True):
        room = store.stat().st_size + 3 * 4096
    command = "profile", products(tmp_path / "m.onnx", 50), "--store", store, *ORT
    with Command(*command, before=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))) as run:
        code, _, err = run.finish()
    *progress, message = err.splitlines()
    assert code == 2 and message.startswith(f"Error: Cannot use the store {store}") and "disk" in message
    assert len(trials(store)) >= int(progress[-1].split()[1].split("/")[0]) > 0
    assert_resumes(command, store, 50)


def test_a_fault_of_the_machine_is_not_stored_as_one_of_the_candidates(tmp_path, store, refusal, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert "needs a C compiler" in refusal("profile", products(tmp_path / "m.onnx", 1), "--store", store)
    assert not trials(store)


def test_two_runs_share_a_store(tmp_path, store):
    command = "profile", products(tmp_path / "m.onnx", 30), "--store", store, *ORT
    with (
        Command(*command, before=on_core(0)) as first,
        Command(*command, "--batch", 4, before=on_core(1)) as second,
        Command(*command, before=on_core(0)) as twin,
    ):
        counts = [run.json()["measured"] for run in (first, second, twin)]
    assert (counts[0] + counts[2], counts[1], len(trials(store))) == (30, 30, 60)


def test_a_run_waits_for_cores_that_another_is_timing_on_and_can_be_interrupted(tmp_path, store):
    command = "profile", products(tmp_path / "m.onnx", 1), "--store", store, *ORT

    async def hold(patient, impatient):
        async with holding(usable_cores(), print):
            assert all("Another run of cdmpp is timing" in x.process.stderr.readline() for x in (patient, impatient))
            impatient.process.send_signal(signal.SIGINT)
            assert impatient.finish()[0] == 130 and not trials(store)

    with Command(*command) as patient, Command(*command) as impatient:
        asyncio.run(hold(patient, impatient))
        assert patient.json()["measured"] == 1


def test_a_newer_store_is_refused_untouched(tmp_path, store, refusal):
    with open_store(store, create=True), sqlite3.connect(store) as database:
        database.execute("PRAGMA user_version = 5")
    before, model = store.read_bytes(), products(tmp_path / "m.onnx", 1)
    for command in (["profile", model], ["export"]):
        assert "has format 5" in refusal(*command, "--store", store)
    assert store.read_bytes() == before


def test_retry_runs_only_the_failures_again(tmp_path, store, cli_json):
    command = "profile", products(tmp_path / "m.onnx", 3), "--store", store, *ORT[:2]
    cli_json(*command)
    with open_store(store) as opened:
        failed = next(iter(trials(store).values()))._replace(status="timeout", error="too slow", latency_us=None)
        opened.add_trials([failed], replace=True)
    counts = [(report["measured"], report["failed"]) for report in (cli_json(*command), cli_json(*command, "--retry"))]
    assert counts == [(0, 1), (1, 0)]


def test_a_paused_worker_stands_still_and_its_timeout_with_it():
    async def main():
        worker = workers.Worker(usable_cores()[-1:])
        process = psutil.Process(await worker.call(os.getpid, timeout_s=5))
        assert process.cpu_affinity() == usable_cores()[-1:]
        with worker.paused():
            call = asyncio.create_task(worker.call(json.dumps, [1], timeout_s=0.5))
            eventually(lambda: process.status() == psutil.STATUS_STOPPED)
            await asyncio.sleep(1)
            assert not call.done()
        assert await call == "[1]"
        with pytest.raises(workers.WorkerError, match=r"within 0\.2 s"):
            await worker.call(time.sleep, 60, timeout_s=0.2)
        assert not process.is_running()

    asyncio.run(main())
