"""The folders import each other in one direction, and the package is whole when installed."""

import ast
import os
import shutil
import subprocess
import sys
import zipfile

import onnx
import pytest

import cdmpp
from cdmpp.cli import main
from helpers import ROOT, model

MAY_IMPORT = {
    "zoo": set(),
    "predictor": {"zoo"},
    "e2e": {"predictor", "zoo"},
    "profiler": {"e2e", "predictor", "zoo"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_folder_imports_only_those_below_it(folder):
    names = set()
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, path
                names |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
    ours = {f"{name}.".split(".")[1] for name in names if name.split(".")[0] == "cdmpp"}
    assert ours and ours <= MAY_IMPORT[folder] | {folder, "errors"}


def test_public_names():
    assert cdmpp.__all__ == ["Error", "Estimate", "Ranking", "estimate", "rank"]


def heavy_modules_after(*args):
    script = (
        "import sys; from cdmpp.cli import main; main(sys.argv[1:], standalone_mode=False);"
        "print(sorted({'tvm', 'onnx', 'torch', 'onnxruntime'} & set(sys.modules)))"
    )
    done = subprocess.run([sys.executable, "-c", script, *args], capture_output=True, text=True, check=True)
    return ast.literal_eval(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("command", [[], *([name] for name in main.commands)])
def test_help_imports_nothing_heavy(command):
    assert heavy_modules_after(*command, "--help") == []


def test_estimating_never_imports_torch_and_needs_tvm_only_for_new_cpu_programs(tmp_path, monkeypatch):
    monkeypatch.setenv("CDMPP_HOME", str(tmp_path))
    assert heavy_modules_after("estimate", "zoo:resnet18", "--device", "a100") == ["onnx", "onnxruntime"]
    path = tmp_path / "model.onnx"
    onnx.save(model("g (float[8,64] x) => (float[] y) { y = Relu(x) }"), path)
    on_cpu = "estimate", str(path), "--device", "cpu", "--runtime", "tvm"
    assert heavy_modules_after(*on_cpu) == ["onnx", "onnxruntime", "tvm"]
    assert heavy_modules_after(*on_cpu) == ["onnx", "onnxruntime"]


@pytest.mark.parametrize(("command", "threads"), [("estimate", "1"), ("train", None)])
def test_the_command_line_turns_telemetry_off_and_tunes_only_brief_commands(command, threads):
    names = ["ORT_DISABLE_TELEMETRY", "OPENBLAS_NUM_THREADS"]
    script = (
        "import gc, os, sys; from cdmpp.cli import main; before = gc.get_threshold(); main(standalone_mode=False);"
        f"print([*map(os.environ.get, {names}), gc.get_threshold() > before, 'numpy' in sys.modules])"
    )
    env = {name: value for name, value in os.environ.items() if name not in names}
    printed = subprocess.check_output([sys.executable, "-c", script, command, "--help"], env=env, text=True)
    assert ast.literal_eval(printed.splitlines()[-1]) == ["1", threads, bool(threads), False]


def tracked(*folders):
    done = subprocess.run(["git", "ls-files", "-z", *folders], cwd=ROOT, capture_output=True, text=True, check=True)
    return {name for name in done.stdout.split("\0") if (ROOT / name).is_file()}


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_wheel_holds_one_package_with_every_tracked_file_but_the_training_data(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.db"))
    build = "import setuptools.build_meta as meta; meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    names = set(zipfile.ZipFile(next((source / "dist").iterdir())).namelist())
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"cdmpp"}
    wanted = tracked("cdmpp") | {f"cdmpp/{name}" for name in tracked(*MAY_IMPORT, ":!zoo/measurements")}
    assert {"cdmpp/cli.py", "cdmpp/zoo/predictor/network.onnx"} <= wanted
    assert sorted(wanted - names) == []
