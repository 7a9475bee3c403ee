import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import cdmpp
from cdmpp.cli import main
from cdmpp.commands.completion import complete_model
from cdmpp.e2e.formats.sources import open_model

NET = """
import torch
from sizes_of_net import WIDTH

def build():
    print("building")
    layers = torch.nn.Sequential(torch.nn.Linear(512, WIDTH), torch.nn.ReLU(), torch.nn.Linear(WIDTH, 8))
    return layers, torch.zeros(256, 512)

def huge():
    return torch.nn.Linear(1 << 18, 1 << 18), torch.zeros(1, 1 << 18)

class Gate(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else x.relu()

def gated():
    return Gate(4, 4), torch.ones(2, 4)

def alone():
    return torch.nn.ReLU()

def broken():
    raise KeyError("width")

pair = torch.nn.Linear(4, 4), (torch.zeros(2, 4),)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(NET)
    Path("sizes_of_net.py").write_text("WIDTH = 512")


def run(line):
    return CliRunner().invoke(main, line.split())


def widen():
    Path("sizes_of_net.py").write_text("WIDTH = 8192")


@pytest.mark.parametrize(("name", "macs"), [("pair", 32), ("gated", 32), ("huge", 1 << 36)])
def test_functions_and_pairs(name, macs):
    assert cdmpp.estimate(f"net.py:{name}", "t4").macs == macs


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("net.py", "Write net.py:NAME"),
        ("nets.py:build", "nets.py does not exist"),
        ("net.py:biuld", "defines no 'biuld'.*build"),
        ("net.py:alone", "must give a module and its example inputs"),
        ("net.py:broken", "fails at line 24: KeyError"),
    ],
)
def test_mistakes(model, message):
    with pytest.raises(cdmpp.Error, match=message):
        cdmpp.estimate(model, "t4")


def test_a_new_process_prints_only_the_result():
    command = [
        sys.executable,
        "-m",
        "cdmpp",
        "estimate",
        "net.py:build",
        "--device",
        "t4",
        "--batch",
        "2",
        "--format=json",
    ]
    result = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert (result["model"], result["batch"], result["kernels"][0]["nodes"]) == ("net.py:build", 2, ["0", "1"])


@pytest.mark.parametrize("line", ["rank net.py:build net.py:pair", "diff net.py:pair net.py:gated"])
def test_other_commands(line):
    result = run(f"{line} --device t4")
    assert result.exit_code == 0, result.output


def test_without_torch_the_message_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = run("estimate net.py:build --device t4")
    assert result.exit_code == 2 and "cdmpp[torch]" in result.stderr


def test_a_table_and_completion_run_no_code():
    Path("net.py").write_text("open('ran', 'w')\ndef build(): ...")
    Path("times.csv").write_text("model,device,batch,dtype,latency_ms\nnet.py:build,t4,1,fp32,1.5\n")
    assert "is Python code" in " ".join(run("import times.csv --store times.db").output.split())
    with pytest.raises(cdmpp.Error, match="is Python code"):
        open_model("net.py:build")
    assert [item.value for item in complete_model(None, None, "net.py:b")] == ["net.py:build"]
    assert not Path("ran").exists()


def test_no_output_replaces_the_file():
    result = run("check net.py:build --device t4 --baseline net.py --update")
    assert "would overwrite an input" in result.stderr and Path("net.py").read_text() == NET


def test_a_config_and_its_baseline():
    Path("cdmpp.toml").write_text('baseline = "base.json"\nmodel = "net.py:build"\ndevice = "t4"')
    assert (run("check --update").exit_code, run("check").exit_code) == (0, 0)
    assert json.loads(Path("base.json").read_text())["cases"][0]["model"] == "net.py:build"
    widen()
    assert run("check").exit_code == 1


def test_against_a_revision_runs_the_old_imports_too():
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m net"):
        subprocess.run(["git", *command.split()], check=True, capture_output=True)
    line = "check net.py:build --device t4 --batch 512 --against git:HEAD"
    assert run(line).exit_code == 0
    widen()
    assert run(line).exit_code == 1


def test_against_a_folder():
    Path("old").mkdir()
    Path("old/net.py").write_text(NET)
    Path("old/sizes_of_net.py").write_text("WIDTH = 512")
    widen()
    assert run("check net.py:build --device t4 --against old").exit_code == 1


def test_old_code_may_not_import_new_code(monkeypatch):
    Path("old").mkdir()
    Path("old/net.py").write_text(NET)
    monkeypatch.syspath_prepend(Path.cwd())
    result = run("check net.py:build --device t4 --against old")
    assert result.exit_code == 2 and "new code" in " ".join(result.stderr.split())
