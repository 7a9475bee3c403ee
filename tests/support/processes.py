"""Real runs of the command line, which a test can watch, signal and kill."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
import uuid

import onnx
import psutil

from cdmpp.profiler.store import open_store
from helpers import model


def products(path, count):
    """A model whose tasks are small matrix products, each of another width, under every runtime's fusions."""
    nodes = " ".join(f"m{i} = Gemm(x{i}, w{i}) x{i + 1} = Relu(m{i})" for i in range(count))
    weights = {f"w{i}": (8 + 4 * i, 12 + 4 * i) for i in range(count)}
    onnx.save(model(f"g (float[8,8] x0) => (float[8,N] x{count}) {{ {nodes} }}", **weights), path)
    return path


def trials(store):
    with open_store(store) as opened:
        return {trial.id: trial for trial in opened.trials()}


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.1)


class Command:
    """It leads a process group, as under a shell. Whatever it starts inherits a mark, even once it is an orphan."""

    def __init__(self, *args, before=lambda: None):
        def prepare():
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Tests that a script starts with `&` inherit it as ignored.
            before()

        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            [sys.executable, "-m", "cdmpp", *map(str, args)],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            env=os.environ | {"TEST_MARK": self._mark},
            start_new_session=True,
            preexec_fn=prepare,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.process.communicate()

    def alive(self):
        return [p for p in psutil.process_iter(["environ"]) if (p.info["environ"] or {}).get("TEST_MARK") == self._mark]

    def wait_for(self, count):
        """Until it says that it has measured this many, and return what it said."""
        for line in self.process.stderr:
            if (said := re.match(r"Measuring: (\d+)/", line)) and int(said[1]) >= count:
                return int(said[1])
        raise AssertionError(f"it ended first, with {self.process.wait()}")

    def finish(self):
        """Its exit code and its two streams, once nothing of it is left."""
        out, err = self.process.communicate(timeout=300)
        eventually(lambda: not self.alive(), 10)
        return self.process.returncode, out, err

    def json(self):
        code, out, err = self.finish()
        assert code == 0, err
        return json.loads(out)


def on_core(place):
    """For `before`: one of the cores that the tests may use."""
    cores = sorted(os.sched_getaffinity(0))
    return lambda: os.sched_setaffinity(0, [cores[place % len(cores)]])
