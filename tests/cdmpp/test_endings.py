"""Lost output and Ctrl-C end a command with an exit code of their own, and no traceback."""

import os
import resource
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from cdmpp.cli import main
from cdmpp.output.render import FORMATS
from helpers import ROOT

STORED = ROOT / "tests/stored/0.1"
CHECK = ("check", STORED / "model.onnxtxt", "--device", "t4", "--budget-ms")
FULL = "Error: Cannot write the output: No space left on device.\n"
MODULE = "import runpy; runpy.run_module('cdmpp', run_name='__main__')"
SCRIPT = "from {} import {} as start; start()".format(
    *tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["cdmpp"].split(":")
)
# Ctrl-C as a module is imported, by a library that does not let it pass.
INTERRUPTING = """
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Finder:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise {raised}
sys.meta_path.insert(0, Finder())
"""

needs_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


def run(*args, start=MODULE, **options):
    done = subprocess.run([sys.executable, "-c", start, *map(str, args)], stderr=subprocess.PIPE, text=True, **options)
    return done.returncode, done.stderr


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


@needs_full_device
@pytest.mark.parametrize(("sink", "code", "message"), [(lambda: "/dev/full", 2, FULL), (closed_pipe, 141, "")])
@pytest.mark.parametrize(
    "args",
    [
        *((*CHECK, budget, "--format", name) for name in FORMATS for budget in (5, 1e-6)),
        *((name, "--help") for name in main.commands),
        ("export", "--store", STORED / "store.sqlite"),
        ("completion", "bash"),
        ("--version",),
    ],
)
def test_lost_output(args, sink, code, message, tmp_path, monkeypatch):
    with open(sink(), "w") as stdout, (tmp_path / "errors").open("w") as stderr, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", stdout)
        patch.setattr(sys, "stderr", stderr)
        with pytest.raises(SystemExit) as ended:
            main.main(list(map(str, args)))
    assert (ended.value.code, (tmp_path / "errors").read_text()) == (code, message)


@needs_full_device
def test_python_adds_no_complaint_of_its_own_at_exit():
    with Path("/dev/full").open("w") as full:
        assert run("devices", stdout=full) == (2, FULL)


def test_a_closed_stdout_is_lost_output():
    assert run("--version", preexec_fn=lambda: os.close(1)) == (
        2,
        "Error: Cannot write the output: Bad file descriptor.\n",
    )


def test_a_disk_that_fills_halfway_is_noticed_without_buffering(tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    with (tmp_path / "out").open("w") as out:
        env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
        assert run("--help", stdout=out, env=env, preexec_fn=limit)[0] == 2


@pytest.mark.parametrize("start", [MODULE, SCRIPT], ids=["module", "script"])
@pytest.mark.parametrize(
    ("module", "raised"), [("cdmpp.interrupts", ""), ("cdmpp.errors", ""), ("click", ""), ("numpy", "ImportError")]
)
def test_ctrl_c_during_start_up(start, module, raised):
    code, errors = run(*CHECK, 5, start=INTERRUPTING.format(module=module, raised=raised) + start)
    assert code == 128 + signal.SIGINT and errors in ("", "Interrupted.\n")
