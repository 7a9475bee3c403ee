import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

import cdmpp
from cdmpp.zoo.networks.network import find_network
from helpers import ROOT
from networks import mlp, renamed, save

WIDE = (1024, 1024, 1024, 4096, 1024)
GATE = ("check", "m.onnx", "--device", "a100", "--baseline", "base.json")


@pytest.fixture
def baseline(project, cli):
    save(mlp(), "m.onnx")
    assert cli(*GATE, "--update").exit_code == 0
    return project / "base.json"


def test_an_unchanged_or_renamed_model_passes_at_no_tolerance(baseline, cli_json):
    for model in (mlp(), renamed(mlp())):
        save(model, "m.onnx")
        (case,) = cli_json(*GATE, "--tolerance", "0%")["cases"]
        assert (case["status"], case["change"], case["kernels"]) == ("passed", 0, [])


@pytest.mark.parametrize("name", ["resnet50", "bert_base"])
def test_renaming_a_real_network_changes_nothing(project, cli_json, name):
    model = find_network(name).model
    files = save(renamed(model), "new.onnx"), "--against", save(model, "old.onnx")
    (case,) = cli_json("check", *files, "--device", "t4", *["--dim", "seq=128"] * (name == "bert_base"))["cases"]
    assert (case["change"], case["kernels"]) == (0, [])


@pytest.mark.parametrize("rename", [False, True])
def test_a_widened_layer_fails_and_is_named(baseline, cli, rename):
    model = renamed(mlp(WIDE)) if rename else mlp(WIDE)
    products = [node.name for node in model.graph.node if node.op_type == "MatMul"][:: -1 if rename else 1]
    save(model, "m.onnx")
    before = baseline.read_bytes()
    for form in ("table", "json", "csv", "markdown"):
        result = cli(*GATE, "--format", form)
        assert result.exit_code == 1 and products[2] in result.stdout
    (case,) = json.loads(cli(*GATE, "--format", "json").stdout)["cases"]
    assert {kernel["layer"] for kernel in case["kernels"]} == set(products[2:])  # the layer, and the one that reads it
    assert baseline.read_bytes() == before
    assert cli(*GATE, "--tolerance", "500%").exit_code == 0


def test_every_output_is_the_same_in_each_process(project):
    save(mlp(), "old.onnx"), save(mlp(WIDE), "m.onnx")
    outputs = []
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed, "CDMPP_HOME": str(project / "home")}  # empty at first, then warm
        common = [sys.executable, "-m", "cdmpp", "check", "m.onnx", "--device", "t4,a100", "--batch", "8,1"]
        files = ["--markdown", f"{seed}.md", "--junit", f"{seed}.xml", "--benchmark-json", f"{seed}.json"]
        failed = subprocess.run([*common, "--against", "old.onnx", *files], env=env, capture_output=True)
        subprocess.run([*common, "--baseline", f"{seed}.base", "--update"], env=env, capture_output=True, check=True)
        assert failed.returncode == 1
        outputs.append(
            [failed.stdout, failed.stderr, *(path.read_bytes() for path in sorted(project.glob(f"{seed}.*")))]
        )
    assert outputs[0] == outputs[1] and len(outputs[0]) == 6


def test_the_files_for_ci(baseline, cli):
    save(mlp(WIDE), "m.onnx")
    result = cli(*GATE, "--markdown", "out/pr.md", "--junit", "out/junit.xml", "--benchmark-json", "out/bench.json")
    suite = ElementTree.parse("out/junit.xml").find("testsuite")
    assert (result.exit_code, suite.get("tests"), suite.get("failures"), suite.get("errors")) == (1, "1", "1", "0")
    assert "fc2" in suite.find("testcase/failure").text
    assert Path("out/pr.md").read_text() == cli(*GATE, "--format", "markdown").stdout
    (entry,) = json.loads(Path("out/bench.json").read_text())
    latency = cdmpp.estimate("m.onnx", "a100").latency_ms
    assert (entry["name"], entry["unit"], entry["value"]) == ("m.onnx on a100-sxm4-80gb", "ms", latency)


def test_a_budget_holds_with_or_without_a_baseline(baseline, cli):
    latency = cdmpp.estimate("m.onnx", "a100").latency_ms
    for gate in (GATE, GATE[:4], (*GATE, "--update")):
        assert cli(*gate, "--budget-ms", latency).exit_code == 0
        over = cli(*gate, "--budget-ms", latency * 0.99)
        assert over.exit_code == 1 and "over the budget" in " ".join(over.stdout.split()) and "fc0" in over.stdout


def test_a_model_that_no_longer_fits_fails(project, cli):
    spec = (ROOT / "zoo/devices/t4.toml").read_text().replace("memory_gb = 16", "memory_gb = 0.03")
    Path("small.toml").write_text(spec)
    files = save(mlp(WIDE), "m.onnx"), "--against", save(mlp(), "old.onnx")
    result = cli("check", *files, "--device", "small.toml", "--tolerance", "900%")
    assert result.exit_code == 1 and "does not fit" in result.stdout
    assert cli("check", "m.onnx", "--device", "small.toml", "--budget-ms", "999").exit_code == 1


def test_a_stale_baseline_exits_4_and_its_advice_works(baseline, cli):
    baseline.write_text(re.sub('(?<="estimator_id": ")[0-9a-f]+', "0" * 16, baseline.read_text()))
    result = cli(*GATE, "--junit", "junit.xml")
    assert result.exit_code == 4 and ElementTree.parse("junit.xml").find(".//error").get("type") == "stale"
    assert "junit" not in result.stderr
    assert cli(*shlex.split(result.stderr.partition("with: cdmpp ")[2])).exit_code == 0
    assert cli(*GATE).exit_code == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("m.onnx --device a100 --baseline none.json", "none.json does not exist. Write it by adding --update"),
        ("m.onnx --device t4 --baseline base.json", "no case for m.onnx on t4"),
        ("m.onnx --device a100 --baseline base.json --batch 2", "no case for m.onnx on a100-sxm4-80gb, batch 2"),
        ("m.onnx sub/m.onnx --device a100 --baseline base.json", "no case for sub/m.onnx"),
        ("m.onnx --device a100", "nothing to compare with"),
        ("m.onnx --device a100 --budget-ms 9 --tolerance 5%", "nothing to compare with"),
        ("m.onnx --baseline base.json", "No device is named"),
        ("--baseline base.json", "nothing to check"),
        ("m.onnx --device a100 --baseline base.json --tolerance 5", "needs a percent sign"),
        ("m.onnx --device a100 --baseline base.json --tolerance=-5%", "below zero"),
        ("m.onnx --device a100 --baseline base.json --tolerance nan%", "not a number"),
        ("m.onnx --device a100 --baseline base.json --prompt-tokens 0", "--prompt-tokens must be"),
        ("m.onnx --device a100 --budget-ms nan", "not a number"),
        ("m.onnx --device a100 --against none.onnx", "none.onnx does not exist"),
        ("zoo:resnet18 m.onnx --device a100 --against .", "no old version of m.onnx"),
        ("m.onnx --device a100 --against m.onnx --update", "--against"),
        ("m.onnx --device a100 --against m.onnx --dim seq=3", "--dim seq matches no dimension"),
        ("m.onnx --device a100 --baseline m.onnx --update", "would overwrite an input"),
        ("m.onnx --device a100 --baseline base.json --junit base.json", "would overwrite the file of --baseline"),
        ("m.onnx --device a100 --against m.onnx --junit base.json", "is not the JUnit XML"),
        ("m.onnx sub/m.onnx --device a100 --against sub", "no old version of sub/m.onnx"),
        ("m.onnx --device a100 --baseline notes.json --update", "no baseline of cdmpp"),
    ],
)
def test_what_cannot_be_checked_is_an_error_and_changes_no_file(baseline, project, refusal, args, message):
    Path("sub").mkdir(), save(mlp(), "sub/m.onnx"), Path("notes.json").write_text('{"mine": 1}')
    before = {path: path.read_bytes() for path in project.glob("*.*") if path.is_file()}
    assert message in refusal("check", *args.split())
    assert before == {path: path.read_bytes() for path in project.glob("*.*") if path.is_file()}


def test_a_baseline_is_sorted_and_keeps_other_cases_unless_pruned(baseline, cli):
    assert (
        cli("check", "m.onnx", "--device", "t4,l4", "--batch", "16,8", "--baseline", baseline, "--update").exit_code
        == 0
    )

    def cases():
        return [(case["device"], case["settings"].get("batch")) for case in json.loads(baseline.read_text())["cases"]]

    assert cases() == [("a100-sxm4-80gb", None), ("l4", 8), ("l4", 16), ("t4", 8), ("t4", 16)]
    assert sum('"layer"' in line for line in baseline.read_text().splitlines()) == 5 * 4
    assert cli(*GATE, "--update", "--prune").exit_code == 0
    assert cases() == [("a100-sxm4-80gb", None)]


def test_a_baseline_serves_from_any_folder_and_after_a_move(baseline, project, cli, monkeypatch):
    (project / "sub").mkdir()
    monkeypatch.chdir(project / "sub")
    assert cli("check", project / "m.onnx", "--device", "A100-80GB", "--baseline", "../base.json").exit_code == 0
    baseline.rename("moved.json")
    assert cli("check", "../m.onnx", "--device", "a100", "--baseline", "moved.json").exit_code == 0


@pytest.mark.parametrize("name", ["a\\b.onnx", " caf\xe9.onnx"])
def test_an_odd_file_name_finds_its_case(project, cli, name):
    gate = "check", save(mlp((8, 8)), name), "--device", "t4", "--baseline", "base.json"
    assert (cli(*gate, "--update").exit_code, cli(*gate).exit_code) == (0, 0)


def test_a_namesake_neither_passes_for_an_absent_model_nor_replaces_it(baseline, project, cli, refusal):
    (project / "other").mkdir()
    (project / "m.onnx").rename("other/m.onnx")
    assert "no case for other/m.onnx" in refusal("check", "other/m.onnx", *GATE[2:])
    assert cli("check", "other/m.onnx", *GATE[2:], "--update").exit_code == 0
    assert [case["model"] for case in json.loads(baseline.read_text())["cases"]] == ["m.onnx", "other/m.onnx"]


def test_against_a_folder_finds_each_old_model(project, cli):
    for folder in ("models", "main/models"):
        Path(folder).mkdir(parents=True)
        save(mlp(), f"{folder}/a.onnx"), save(mlp(WIDE if folder == "models" else (1024,) * 5), f"{folder}/b.onnx")
    result = cli("check", "models/a.onnx", "models/b.onnx", "--device", "t4", "--against", "main", "--format", "json")
    assert [case["status"] for case in json.loads(result.stdout)["cases"]] == ["passed", "failed"]


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.upper().replace("TRUE", "true").encode(),
    ],
)
def test_a_baseline_reads_the_same_however_it_was_saved(baseline, cli_json, resave):
    clean = cli_json(*GATE)
    baseline.write_bytes(resave(baseline.read_text()))
    assert cli_json(*GATE) == clean


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"latency_ms": [\d.]+', '"latency_ms": 1,250', "line 10: it is not valid JSON"),
        (r'"latency_ms": [\d.]+', '"latency_ms": NaN', "line 10: latency_ms"),
        (r'"latency_ms": [\d.]+', '"latency_ms": 0', "line 10: latency_ms must be above zero"),
        (r'"fits": true', '"Latency_ms": 99', "line 11: latency_ms is given twice"),
        (r'"estimator_id": "\w+",', "", "line 4: it lacks estimator_id"),
        (r'      "fits"', '<<<<<<< HEAD\n"fits"', "line 11: it has an unresolved merge conflict"),
        (r'"format_version": 1', '"format_version": 2', "line 2: format_version is 2"),
        (r"(?s)\"kernels.*", "", "not valid JSON"),
    ],
)
def test_an_unclear_baseline_names_its_line(baseline, refusal, old, new, message):
    baseline.write_text(re.sub(old, new, baseline.read_text()))
    assert message in refusal(*GATE)
