"""The file that holds a farm's secret, and the command that passes it on."""

import os
import pty
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from click.testing import CliRunner

from cdmpp.cli import main
from cdmpp.profiler.measuring.farm.secret import read_secret, secret_path


@pytest.fixture(autouse=True)
def _new_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CDMPP_HOME", str(tmp_path / "home"))


def test_first_uses_at_once_agree_on_one_private_secret(monkeypatch):
    together, touch = threading.Barrier(4), type(secret_path()).touch

    def touch_together(*arguments):
        together.wait(60)  # Each has found no secret, and is writing its own.
        touch(*arguments)

    monkeypatch.setattr(type(secret_path()), "touch", touch_together)
    umask = os.umask(0)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = set(pool.map(lambda _: read_secret(), range(4)))
    finally:
        os.umask(umask)
    assert found == {read_secret()}
    assert list(secret_path().parent.iterdir()) == [secret_path()]
    assert stat.S_IMODE(secret_path().stat().st_mode) == 0o600


@pytest.mark.parametrize("mode", [0o640, 0o604, 0o620])
def test_a_secret_that_is_open_to_others_is_refused(refusal, mode):
    secret = read_secret().decode()
    secret_path().chmod(mode)
    message = refusal("farm", "secret")
    assert "open to other users" in message and str(secret_path()) in message and secret not in message


def test_another_users_secret_is_refused(refusal, monkeypatch):
    read_secret()
    monkeypatch.setattr(os, "geteuid", lambda: secret_path().stat().st_uid + 1)
    assert "belongs to another user" in refusal("farm", "secret")


@pytest.mark.parametrize("text", ["", "hunter2\n"])
def test_an_empty_or_weak_secret_is_refused(refusal, text):
    read_secret()
    secret_path().write_text(text)
    message = refusal("farm", "secret")
    assert "damaged" in message and "hunter2" not in message


def test_the_secret_passes_to_another_home_and_bad_input_changes_nothing(cli, tmp_path, monkeypatch):
    secret, printed = read_secret(), cli("farm", "secret").stdout
    monkeypatch.setenv("CDMPP_HOME", str(tmp_path / "device"))
    assert read_secret() != secret
    for text, code in ((printed, 0), (printed.replace("\n", "\r\n"), 0), ("", 2), (printed[:40], 2)):
        result = CliRunner().invoke(main, ["farm", "secret", "--set"], input=text)
        assert (result.exit_code, read_secret()) == (code, secret) and printed[:40] not in result.output


def test_the_secret_is_not_shown_on_a_terminal():
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        done = subprocess.run(
            [sys.executable, "-m", "cdmpp", "farm", "secret"], stdout=terminal, stderr=subprocess.PIPE
        )
    assert done.returncode == 2 and b"through a pipe only" in done.stderr
