import contextlib
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from cdmpp.e2e.programs import ast_cache, disk_cache
from cdmpp.e2e.programs.ast_cache import DEFAULT_MB, cache_folder, compact_asts, read_cached, write_cached
from cdmpp.e2e.programs.disk_cache import DiskCache
from cdmpp.e2e.programs.program import Reference, Scheduled, ast_of
from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.predictor.ast.compact import PROGRAM_VERSION
from cdmpp.predictor.workload import Conv, MatMul, Workload, reference_tiling

NOBODY = 65534
PROGRAMS = [Reference(shape := MatMul(1, 64 + i, 96, 64), reference_tiling(shape)) for i in range(60)]
ASTS = {program: ast_of(program) for program in PROGRAMS}


@pytest.fixture(autouse=True)
def _empty_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CDMPP_HOME", str(tmp_path))


@pytest.fixture
def file():
    write_cached(ASTS)
    (path,) = cache_folder().iterdir()
    return path


def right(asts):
    """How many there are, given that none is wrong."""
    assert all(ast.to_bytes() == ASTS[program].to_bytes() for program, ast in asts.items())
    return len(asts)


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript(script)


def values(keys):
    """A kilobyte each, which does not compress."""
    return {str(key): random.Random(str(key)).randbytes(1000) for key in keys}


@contextlib.contextmanager
def unprivileged():
    """Permissions do not stop root."""
    user = os.geteuid()
    os.seteuid(user or NOBODY)
    try:
        yield
    finally:
        os.seteuid(user)


def test_a_program_is_featurised_once_and_read_from_disk_once(file, monkeypatch):
    monkeypatch.delattr(ast_cache, "ast_of")
    before = file.read_bytes()
    assert right(compact_asts(PROGRAMS)) == len(PROGRAMS)
    assert file.read_bytes() == before
    file.unlink()
    assert right(compact_asts(PROGRAMS)) == len(PROGRAMS)


def test_memory_holds_only_the_latest(monkeypatch):
    monkeypatch.setattr(ast_cache, "_MOST_IN_MEMORY", 10)
    first, *_, last = (compact_asts([program])[program] for program in PROGRAMS)
    assert compact_asts(PROGRAMS[-1:])[PROGRAMS[-1]] is last
    assert compact_asts(PROGRAMS[:1])[PROGRAMS[0]] is not first


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"not a database" * 100,
        lambda data: b"",
        lambda data: data[:50],
        lambda data: data[: len(data) // 2],
        lambda data: data[:4096] + bytes(len(data) - 4096),
        lambda data: data.replace(b"CREATE TABLE", b"CREATE \xff\xfeBLE"),
        lambda data: data.replace(b"value BLOB", b"other BLOB"),
    ],
    ids=["garbage", "empty", "half a header", "truncated", "zeroed", "garbled schema", "another schema"],
)
def test_a_damaged_file_is_made_again(file, damage):
    file.write_bytes(damage(file.read_bytes()))
    assert right(compact_asts(PROGRAMS)) == right(read_cached(PROGRAMS)) == len(PROGRAMS)


@pytest.mark.parametrize(
    "value",
    ["x''", "'text'", "7", "substr(value, 1, 100)", "(SELECT value FROM entries WHERE rowid = 60)"],
    ids=["empty", "text", "number", "truncated", "another row's"],
)
def test_damaged_rows_are_replaced_and_the_others_kept(file, value):
    sql(file, f"UPDATE entries SET value = {value} WHERE rowid <= 10")
    assert right(read_cached(PROGRAMS)) == len(PROGRAMS) - 10
    assert right(compact_asts(PROGRAMS)) == right(read_cached(PROGRAMS)) == len(PROGRAMS)


def test_no_changed_bytes_give_a_wrong_ast(file):
    sound, rng, lost = file.read_bytes(), random.Random(0), 0
    for _ in range(150):
        data = bytearray(sound)
        for _ in range(rng.choice([1, 10, 100])):
            data[rng.randrange(rng.choice([100, len(data), len(data)]))] = rng.randrange(256)
        file.write_bytes(data)
        lost += len(PROGRAMS) - right(read_cached(PROGRAMS))
        write_cached(ASTS)
        right(read_cached(PROGRAMS))
    assert lost


def test_the_file_of_another_version_is_left_unread():
    other = cache_folder() / f"asts-{PROGRAM_VERSION + 1}.1.db"
    DiskCache(other, 10**6).write({PROGRAMS[0].key: ASTS[PROGRAMS[1]].to_bytes()})
    assert right(compact_asts(PROGRAMS)) == len(PROGRAMS) and other.exists()


@pytest.mark.parametrize(("folder_mode", "file_mode"), [(0o555, 0o444), (0o555, 0o666), (0o777, 0o444)])
def test_a_read_only_cache_is_read_and_left_as_it_is(monkeypatch, folder_mode, file_mode):
    with tempfile.TemporaryDirectory() as home:  # Only its owner can enter pytest's folder.
        monkeypatch.setenv("CDMPP_HOME", home)
        write_cached({program: ASTS[program] for program in PROGRAMS[:20]})
        (path,) = cache_folder().iterdir()
        sql(path, "UPDATE entries SET used = 0")
        before = path.read_bytes()
        for place, mode in ((path, file_mode), (path.parent, folder_mode), (Path(home), 0o755)):
            place.chmod(mode)
        with unprivileged():
            assert right(compact_asts(PROGRAMS)) == len(PROGRAMS)
            assert right(read_cached(PROGRAMS)) == 20
        assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


@pytest.mark.parametrize("content", [None, b"garbage" * 100])
def test_a_read_only_folder_with_no_usable_file_is_done_without(monkeypatch, file, content):
    with tempfile.TemporaryDirectory() as home:
        monkeypatch.setenv("CDMPP_HOME", home)
        if content:
            cache_folder().mkdir()
            (cache_folder() / file.name).write_bytes(content)
            cache_folder().chmod(0o555)
        Path(home).chmod(0o555)
        with unprivileged():
            assert (right(compact_asts(PROGRAMS)), read_cached(PROGRAMS)) == (len(PROGRAMS), {})


def test_a_home_that_is_a_file_is_done_without(file, monkeypatch):
    monkeypatch.setenv("CDMPP_HOME", str(file))
    assert (right(compact_asts(PROGRAMS)), read_cached(PROGRAMS)) == (len(PROGRAMS), {})


def test_a_lock_that_is_never_released_is_waited_for_once(file, monkeypatch):
    waits, connect = [], sqlite3.connect
    with contextlib.closing(connect(file)) as other:
        other.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(disk_cache, "_WAIT_SECONDS", 0.01)
        monkeypatch.setattr(sqlite3, "connect", lambda path, wait: waits.append(wait) or connect(path, wait))
        assert right(compact_asts(PROGRAMS)) == len(PROGRAMS)
    assert right(read_cached(PROGRAMS)) == len(PROGRAMS)
    write_cached(ASTS)
    write_cached(ASTS)
    assert waits == [0.01, 0, 0, 0, 0.01]


WORKER = """
import random, sys
from pathlib import Path
from cdmpp.e2e.programs import disk_cache
disk_cache._WAIT_SECONDS = 300  # however busy the machine is
cache, own = disk_cache.DiskCache(Path(sys.argv[1]), int(sys.argv[2])), sys.argv[3]
value = lambda key: random.Random(key).randbytes(1000)
print(flush=True)
sys.stdin.read()
for turn in range(25):
    cache.write({key: value(key) for i in range(5) for key in (f"{own} {turn} {i}", f"all {turn} {i}")})
    found = cache.read([f"{other} {turn} {i}" for other in ("all", *"abcd") for i in range(5)])
    assert all(data == value(key) for key, data in found.items())
"""


@pytest.mark.parametrize("bound", [10**8, 10**5])
def test_processes_that_start_together_share_one_file(tmp_path, bound):
    path = tmp_path / "new" / "cache.db"
    command, pipe = [sys.executable, "-c", WORKER, path, str(bound)], subprocess.PIPE
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(subprocess.Popen([*command, own], stdin=pipe, stdout=pipe)) for own in "abcd"]
        for worker in workers:
            worker.stdout.readline()
        for worker in workers:
            worker.stdin.close()
    assert [worker.returncode for worker in workers] == [0] * 4
    written = values(f"{own} {turn} {i}" for own in ("all", *"abcd") for turn in range(25) for i in range(5))
    found = DiskCache(path, bound).read(list(written))
    assert found and found.items() <= written.items() and path.stat().st_size <= bound
    assert (found == written) == (bound == 10**8)


def test_the_least_recently_used_go_first(tmp_path):
    cache = DiskCache(tmp_path / "cache.db", 400_000)
    for day in range(24):
        cache.write(values(range(50 * day, 50 * day + 50)))
        assert cache.read(list(values(range(20)))) == values(range(20))
        assert cache.path.stat().st_size <= 400_000
        sql(cache.path, "UPDATE entries SET used = used - 86400")
    kept = sorted(map(int, cache.read(list(values(range(1200))))))
    assert len(kept) > 150 and kept == [*range(20), *range(kept[20], 1200)]


def test_a_lower_bound_shrinks_the_file_at_the_next_write(file, monkeypatch):
    monkeypatch.setenv("CDMPP_CACHE_MB", "2")
    DiskCache(file, 10**8).write(values(range(3000)))
    write_cached(ASTS)
    assert 10**6 < file.stat().st_size <= 2 * 10**6 and right(read_cached(PROGRAMS)) == len(PROGRAMS)
    monkeypatch.setenv("CDMPP_CACHE_MB", "0")
    write_cached(ASTS)
    assert (read_cached(PROGRAMS), right(compact_asts(PROGRAMS))) == ({}, len(PROGRAMS))


@pytest.mark.parametrize("bound", ["1 GB", "-1", "0.5"])
def test_a_bound_that_is_no_whole_number_is_refused(refusal, monkeypatch, bound):
    monkeypatch.setenv("CDMPP_CACHE_MB", bound)
    assert "CDMPP_CACHE_MB must be a whole number" in refusal(
        "estimate", "zoo:resnet18", "--device", "a100", "--runtime", "tvm"
    )


def test_the_default_bound_holds_a_training_run_of_the_larger_programs():
    key = workload_key(Workload(Conv(8, 64, (56, 56), (56, 56), (3, 3), (1, 1), 128), "fp32"))
    programs = [Scheduled("ansor", key, steps) for steps in candidates(key, 300)]
    compact_asts(programs)
    (path,) = cache_folder().iterdir()
    assert path.stat().st_size / len(read_cached(programs)) * 250_000 < DEFAULT_MB * 10**6 / 2
