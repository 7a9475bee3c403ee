"""A back end is one file behind one lookup."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from cdmpp.e2e.runtimes import find_runtime, runtime_names
from cdmpp.errors import Error
from cdmpp.profiler.measuring.backends import backend_names, find_backend
from helpers import ROOT
from processes import products

# Python runs it at the start of every process, and so of the workers too.
SITECUSTOMIZE = """
import os, sys
from cdmpp.profiler.measuring import backends
backends.__path__.append(os.path.join(os.path.dirname(__file__), "backends"))
sys.modules["tvm"] = sys.modules["tvm_ffi"] = None
"""


@pytest.mark.parametrize("name", ["vendor", "backend", "nothing"])
def test_an_unknown_name_is_an_error(name):
    with pytest.raises(Error, match=f"'{name}'. Choose from onnxruntime, torch-compile, torch-eager, tvm"):
        find_backend(name)


def test_the_runtimes_know_which_of_them_have_one():
    assert set(backend_names()) == {name for name in runtime_names() if find_runtime(name).can_be_measured}


def test_one_new_file_profiles_and_measures_without_tvm(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (tmp_path / "backends").mkdir()
    shutil.copy(ROOT / "tests/support/toy_backend.py", tmp_path / "backends/vendor.py")
    path, env = products(tmp_path / "m.onnx", 1), os.environ | {"PYTHONPATH": str(tmp_path)}

    def run(*args):
        command = [sys.executable, "-m", "cdmpp", *args, path, "--runtime", "vendor", "--format", "json"]
        return json.loads(subprocess.check_output(command, env=env))

    profiled = run("profile", "--store", tmp_path / "store.db")
    assert (profiled["measured"], profiled["failed"], profiled["host"]["library"]) == (1, 0, "toy 1")
    assert run("measure", "--seconds", "0.05")["measured_ms"] > 0
