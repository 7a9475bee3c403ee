"""The GitHub Action's own steps, run with the variables that a runner would set, and the pre-commit hook's entry."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import pytest
import yaml
from repositories import commit, git

from cdmpp.cli import main
from helpers import ROOT
from processes import products

ACTION = yaml.safe_load((ROOT / "action.yml").read_text())
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}
(HOOK,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
CDMPP = Path(sysconfig.get_path("scripts")) / "cdmpp"
REPORTS = ("markdown", "junit", "benchmark-json")
ODD = "-a b 'c' \"d\" $(touch ran) `touch ran`; * \\n $HOME"


def expand(text, context):
    return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: context.get(found[1], ""), text)


class Result(NamedTuple):
    code: int
    outputs: dict
    stderr: str


class Job:
    def __init__(self, folder):
        self.workspace, self.temp, self.action = folder / "work space", folder / "runner temp", ROOT
        self.workspace.mkdir()
        self.temp.mkdir()
        self.summary = self.temp / "summary"
        self.context = {"steps.python.outputs.python-path": sys.executable, "steps.install.outputs.cdmpp": str(CDMPP)}

    def step(self, name, inputs):
        step, script, output = STEPS[name], self.temp / "step.sh", self.temp / "output"
        values = {key: spec.get("default", "") for key, spec in ACTION["inputs"].items()} | inputs
        assert values.keys() == ACTION["inputs"].keys()
        self.context |= {f"inputs.{key}": value for key, value in values.items()}
        script.write_text(expand(step["run"], self.context))
        output.write_text("")
        runner = {
            "GITHUB_ACTION_PATH": self.action,
            "GITHUB_OUTPUT": output,
            "GITHUB_STEP_SUMMARY": self.summary,
            "RUNNER_TEMP": self.temp,
        }
        done = subprocess.run(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", script],
            cwd=self.workspace / expand(step.get("working-directory", "."), self.context),
            env=os.environ | runner | {key: expand(value, self.context) for key, value in step["env"].items()},
            capture_output=True,
            text=True,
        )
        for key, value in (line.split("=", 1) for line in output.read_text().splitlines()):
            self.context[f"steps.{name}.outputs.{key}"] = value
        outputs = {key: expand(spec["value"], self.context) for key, spec in ACTION["outputs"].items()}
        return Result(done.returncode, outputs, done.stderr)

    def check(self, **inputs):
        self.context = {key: value for key, value in self.context.items() if not key.startswith("steps.check.")}
        result = self.step("check", {key.replace("_", "-"): value for key, value in inputs.items()})
        assert result.outputs["exit-code"] == str(result.code), result.stderr
        return result


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_no_expression_is_pasted_into_a_script():
    assert not [step for step in STEPS.values() if "${{" in step.get("run", "")]


def test_every_input_reaches_its_option_as_the_text_that_it_is(job):
    recorder = job.temp / "recorder"
    recorder.write_text('#!/bin/sh\nprintf "%s\\n" "$@" >arguments\n')
    recorder.chmod(0o755)
    job.context["steps.install.outputs.cdmpp"] = str(recorder)
    flags, lists = {"update", "accept-changes", "prune", "strict"}, {"devices", "dims", "shapes"}
    texts = ACTION["inputs"].keys() - flags - lists - {"models", "requirements", "working-directory", "python-version"}
    inputs = {name: f"{ODD}{name}" for name in texts} | dict.fromkeys(flags, "true")
    inputs |= {name: f"{ODD}{name}\r\n\n  second \n" for name in [*lists, "models"]}
    assert job.check(**inputs).code == 0

    command, *options, dashes, first, second = (job.workspace / "arguments").read_text().splitlines()
    assert (command, dashes, first, second) == ("check", "--", f"{ODD}models", "second")
    wanted = [f"--{name}={ODD}{name}" for name in texts] + [f"--{name}" for name in flags]
    wanted += [f"--{name[:-1]}={value}" for name in lists for value in (f"{ODD}{name}", "second")]
    assert sorted(option for option in options if str(job.temp) not in option) == sorted(wanted)
    assert {option.split("=")[0] for option in options} <= {x for p in main.commands["check"].params for x in p.opts}
    assert [path.name for path in job.workspace.iterdir()] == ["arguments"]


def test_a_baseline_is_written_holds_and_catches_a_regression(job):
    (folder := job.workspace / ODD).mkdir()
    model, baseline = products(folder / "-a 'b' $(touch ran).onnx", 1), folder / f"{ODD}.json"
    inputs = {"models": model.name, "devices": "t4\na100", "baseline": baseline.name, "working_directory": folder.name}
    assert job.check(**inputs, update="true").code == 0
    job.summary.write_text("Earlier.\n")
    passed = job.check(**inputs)
    products(model, 4)
    failed = job.check(**inputs)

    assert (passed.code, failed.code) == (0, 1)
    reports = [Path(result.outputs["markdown"]).read_text() for result in (passed, failed)]
    assert job.summary.read_text() == "".join(["Earlier.\n", *reports]) and reports[0] != reports[1]
    for result, failures in ((passed, 0), (failed, 2)):
        assert len(ElementTree.parse(result.outputs["junit"]).findall(".//failure")) == failures
        assert json.loads(Path(result.outputs["benchmark-json"]).read_text())
    assert set(job.workspace.rglob("*")) == {folder, model, baseline}


def test_without_inputs_the_cases_come_from_the_project_and_a_stale_baseline_ends_with_4(job):
    products(job.workspace / "m.onnx", 1)
    (job.workspace / "cdmpp.toml").write_text('baseline = "b.json"\n[[cases]]\nmodel = "m.onnx"\ndevice = "t4"\n')
    assert job.check(update="true").code == 0
    baseline = json.loads((job.workspace / "b.json").read_text())
    baseline["cases"][0]["estimator_id"] = "older"
    (job.workspace / "b.json").write_text(json.dumps(baseline))
    assert job.check().code == 4 and "is stale" in job.summary.read_text()


def test_a_pull_request_is_compared_with_its_base_unless_the_project_has_a_baseline(job, tmp_path):
    (origin := tmp_path / "origin").mkdir()
    products(origin / "m.onnx", 1)
    job.context["github.event.pull_request.base.sha"] = commit(origin)
    git("branch", "base", folder=origin), products(origin / "m.onnx", 4), commit(origin)
    git("clone", "--depth=1", origin.as_uri(), job.workspace)
    result = job.check(models="m.onnx", devices="t4")
    assert result.code == 1 and "slower" in job.summary.read_text() and "nothing to compare" not in result.stderr
    assert git("status", "--porcelain", folder=job.workspace) == ""
    assert job.check(models="m.onnx", devices="t4", against="git:origin/base").code == 1
    (job.workspace / "cdmpp.toml").write_text('baseline = "b.json"\n[[cases]]\nmodel = "m.onnx"\ndevice = "t4"\n')
    assert (job.check(update="true").code, job.check().code) == (0, 0)


@pytest.mark.parametrize(
    ("inputs", "message"), [({"devices": "t5"}, "t5"), ({"strict": "yes"}, "strict must be true or false")]
)
def test_bad_input_is_named_in_the_log_and_the_summary_and_leaves_no_report(job, inputs, message):
    result = job.check(**{"models": "zoo:resnet18", "devices": "t4", "budget_ms": "100"} | inputs)
    assert result.code == 2 and message in result.stderr and message in job.summary.read_text()
    assert [result.outputs[name] for name in REPORTS] == [""] * 3


@pytest.mark.skipif(os.environ.get("CDMPP_TEST_TOOLS") != "required", reason="downloads; set CDMPP_TEST_TOOLS=required")
def test_it_installs_once_from_its_own_folder_into_its_own_environment(job, tmp_path, monkeypatch):
    ignored = shutil.ignore_patterns(".git", ".venv", ".*_cache", "build", "*.egg-info", "__pycache__", "*.db")
    job.action = shutil.copytree(ROOT, tmp_path / "the action", ignore=ignored)
    for name in ("venv", "pip", "cdmpp"):
        (job.workspace / f"{name}.py").write_text("raise SystemExit('a module of the project ran')")
    monkeypatch.setenv("PYTHONPATH", str(job.workspace))
    monkeypatch.setenv("PIP_NO_DEPS", "1")  # .ci/wheel installs them. Here those of the tests stand in.
    installed = job.step("install", {})
    assert installed.code == 0, installed.stderr
    (package,) = job.temp.glob("*/lib/*/site-packages/cdmpp")
    package.with_name("dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert Path(job.context["steps.install.outputs.cdmpp"]) == package.parents[3] / "bin/cdmpp"

    (job.action / "pyproject.toml").write_text("a second build would fail")
    assert job.step("install", {}).code == 0
    assert job.check(models="zoo:resnet18", devices="t4", budget_ms="100").code == 0


def test_the_hook_checks_the_cases_of_the_project_when_a_file_that_they_rest_on_changes(tmp_path):
    names = [
        "net.py",
        "m.onnx",
        "a/b.onnxtxt",
        "m.relay",
        "llm/config.json",
        "latency.json",
        "cdmpp.toml",
        "pyproject.toml",
    ]
    assert [name for name in [*names, "README.md", "onnx.txt"] if re.search(HOOK["files"], name)] == names
    assert HOOK["pass_filenames"] is False
    products(tmp_path / "m.onnx", 1)
    (tmp_path / "pyproject.toml").write_text('[[tool.cdmpp.cases]]\nmodel = "m.onnx"\ndevice = "t4"\n')
    program, *arguments = shlex.split(HOOK["entry"])
    done = subprocess.run([CDMPP.with_name(program), *arguments, "--budget-ms=1e-6"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1 and b"m.onnx" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("inputs", "extra", "more"),
    [
        ({"models": "model.onnx"}, "", []),
        ({"models": "model.onnx\nnet.py:build"}, "[torch]", []),
        ({"requirements": "-a b.txt"}, "[torch]", ["--requirement={}/-a b.txt"]),
    ],
)
def test_pytorch_and_the_projects_requirements_are_installed_for_a_module(job, inputs, extra, more):
    python = job.temp / "python"
    python.write_text(
        '#!/bin/sh\nif [ "$3" = venv ]; then mkdir -p "$4/bin"; cp "$0" "$4/bin/python"; else printf "%s\\n" "$@" >pip; fi\n'
    )
    python.chmod(0o755)
    job.context["steps.python.outputs.python-path"] = str(python)
    assert job.step("install", inputs).code == 0
    wanted = [f"{ROOT}{extra}", *(x.format(job.workspace.resolve()) for x in more)]
    assert (job.workspace / "pip").read_text().splitlines()[6:] == wanted
