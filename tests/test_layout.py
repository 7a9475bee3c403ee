"""Each package is a series of stages that import only earlier ones, and the package is whole when installed."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from itertools import pairwise

import networkx as nx
import onnx
import pytest

import cdmpp
from cdmpp.cli import main
from helpers import ROOT, model

FOLDERS = ("zoo", "predictor", "e2e", "profiler")  # beside cdmpp/ in the tree, and inside it once installed
# Each package's folders and flat modules. One imports only those before it. Every folder has to be listed, and a flat
# module that is not has to fit in somewhere.
STAGES = {
    "cdmpp": """errors files zoo predictor e2e profiler interrupts process result output estimating comparing ranking
        advising gate api reports commands cli __main__ metaschedule""",
    "cdmpp.zoo": "dtypes catalogue cpus calibrated usable_memory lookup networks language_models",
    "cdmpp.predictor": "workload roofline llm_kernels ast heads inputs settings metrics trained learning",
    "cdmpp.e2e": """ir kernels operators formats loading case passes fusion lowering schedules programs pricing replay
        runtimes cut estimator pipeline plan request transfer""",
    "cdmpp.profiler": """packing store sources ansor_workloads importing measuring training whole_models calibrating
        tuning""",
}
# A notebook asks the result itself for its table, and only then is that imported.
CALLBACK = "cdmpp.result", "cdmpp.reports.notebook", "in a function"
MAY_IMPORT_TORCH = ("cdmpp.predictor.learning.", "cdmpp.e2e.formats.pytorch.")
MAY_IMPORT_TORCH += (
    "cdmpp.e2e.lowering.to_torch",
    "cdmpp.e2e.lowering.torch_rules",
    "cdmpp.profiler.measuring.torch_steps",
    "cdmpp.profiler.measuring.own_modules",
)


def dotted(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "cdmpp" else ("cdmpp", *parts)).removesuffix(".__init__")


MODULES = {dotted(path): path for folder in ("cdmpp", *FOLDERS) for path in sorted((ROOT / folder).rglob("*.py"))}
PACKAGES = {dotted(path.parent) for path in MODULES.values()}


def imports_in(node, when="at the top"):
    """Each module that is imported, and when: "at the top", "in a function" or "for types"."""
    if isinstance(node, ast.Import):
        yield from ((alias.name, when) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert node.level == 0, f"{ast.unparse(node)} is a relative import"
        for name in (f"{node.module}.{alias.name}" for alias in node.names):
            yield name if name in MODULES else node.module, when
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        when = "in a function"
    elif isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
        when = "for types"
    for child in ast.iter_child_nodes(node):
        yield from imports_in(child, when)


@pytest.fixture(scope="module")
def imports():
    trees = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}
    found = [(module, imported, when) for module, tree in trees.items() for imported, when in imports_in(tree)]
    return [each for each in found if each != CALLBACK]


def stage_of(module, package):
    """The folder or flat module of the package that holds the module, or None."""
    if module == package:
        return "__init__"
    return module.removeprefix(f"{package}.").split(".")[0] if module.startswith(f"{package}.") else None


def a_cycle(graph):
    return [] if nx.is_directed_acyclic_graph(graph) else nx.find_cycle(graph)


@pytest.mark.parametrize("package", STAGES)
def test_a_stage_imports_only_earlier_ones(package, imports):
    order = STAGES[package].split()
    assert {stage_of(name, package) for name in PACKAGES - {package}} - {None} <= set(order)
    graph = nx.DiGraph()
    graph.add_edges_from(pairwise(reversed(order)), why="")
    for module, imported, _ in imports:
        stage, other = stage_of(module, package), stage_of(imported, package)
        if stage and other and stage != other:
            why = f"{module} imports {imported}"
            assert stage not in order or other not in order[order.index(stage) :], why
            graph.add_edge(stage, other, why=why)
    assert [graph.edges[edge]["why"] for edge in a_cycle(graph)] == []


def test_no_modules_import_each_other_in_a_cycle(imports):
    graph = nx.DiGraph()
    for module, imported, when in imports:
        if imported in MODULES and (when != "for types" or MODULES[module].parent != MODULES[imported].parent):
            graph.add_edge(module, imported)
    assert a_cycle(graph) == []


def test_only_learning_and_the_pytorch_reader_import_torch_at_the_top(imports):
    users = {module for module, imported, when in imports if imported.split(".")[0] == "torch" and when == "at the top"}
    assert users and {module for module in users if not module.startswith(MAY_IMPORT_TORCH)} == set()


def test_each_folder_of_tests_mirrors_one_of_the_source():
    folders = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    assert {folder for folder in folders if folder.parts and dotted(ROOT / folder) not in PACKAGES} == set()


def test_pyproject_lists_every_package():
    assert set(tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]) == PACKAGES


def test_public_names():
    assert cdmpp.__all__ == [
        "Advice",
        "Check",
        "Diff",
        "Error",
        "Estimate",
        "Ranking",
        "advise",
        "check",
        "diff",
        "estimate",
        "rank",
    ]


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
    wanted = tracked("cdmpp") | {f"cdmpp/{name}" for name in tracked(*FOLDERS, ":!zoo/measurements")}
    assert {"cdmpp/cli.py", "cdmpp/zoo/predictor/network.onnx"} <= wanted
    assert sorted(wanted - names) == []
