"""Real calibrations of this machine, far too short to be accurate. benchmarks/calibration.py judges the accuracy."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.programs.ast_cache import cache_folder
from cdmpp.profiler.calibrating import rounds, saving
from cdmpp.profiler.calibrating.choosing import representatives
from cdmpp.profiler.calibrating.correction import summing_factor
from cdmpp.profiler.calibrating.pool import pool_tasks
from cdmpp.profiler.measuring.host import Setup
from cdmpp.zoo.calibrated import devices_folder, read_calibrated
from processes import Command, eventually, products, trials

BRIEF = ("--minutes", 0.25, "--threads", 1)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    command = "calibrate", "box", *BRIEF, "--for", products(folder / "m.onnx", 3), "--out", folder / "box"
    with Command(*command, "--format", "json") as run:
        return folder, run.json()


def test_it_records_what_ran_and_scores_what_it_held_back(calibrated, tmp_path, cli_json):
    folder, report = calibrated
    assert (report["runtime"], report["provider"], report["threads"]) == ("onnxruntime", "cpu", 1)
    assert 0 < report["error"]["records"] < report["measured"] and report["constants"]["call_us"] > 0
    (card,) = folder.glob("box/*/card.json")
    learned = json.loads(card.read_text())["runtimes"]["onnxruntime"]["sources"]["profile"]["rows"]
    assert learned + report["error"]["records"] == report["measured"]
    cli_json("import", card.with_name("measurements.csv.xz"), "--store", tmp_path / "s.db")
    measured = {trial.description for trial in trials(tmp_path / "s.db").values()}
    assert {f"Gemm+Relu 8x{n}, {n}x{n + 4} to 8x{n + 4} float32" for n in (8, 12, 16)} <= measured


def test_the_folder_estimates_without_torch_or_the_hardware(calibrated, tmp_path):
    shutil.copytree(calibrated[0] / "box", tmp_path / "copy")
    script = "import sys; sys.modules['torch'] = None; from cdmpp.cli import main; main()"
    command = [sys.executable, "-c", script, "estimate", "zoo:resnet18", "--device", "copy", "--format", "json"]
    environment = os.environ | {"CDMPP_HOME": str(tmp_path / "elsewhere")}
    answer = json.loads(subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout)
    assert answer == json.loads(json.dumps(cdmpp.estimate("zoo:resnet18", calibrated[0] / "box").to_dict()))
    assert (answer["evidence"], answer["runtime"], answer["warnings"]) == ("calibrated", "onnxruntime", [])


def test_measure_finds_the_calibration_of_this_machine(calibrated, cli_json):
    shutil.copytree(calibrated[0] / "box", devices_folder() / "box")
    for flags in (["--threads", 1], ["--device", "box"]):
        report = cli_json("measure", calibrated[0] / "m.onnx", "--seconds", 0.05, *flags)
        assert (report["device"], report["threads"]) == ("box", 1)
        assert report["estimate_error"] == pytest.approx(report["estimated_ms"] / report["measured_ms"] - 1, abs=1e-2)
    assert cli_json("devices", "box")["devices"][0]["calibrations"]["onnxruntime"]["setup"]["provider"] == "cpu"


def test_an_interrupted_run_leaves_the_earlier_one_whole_and_its_measurements_count(
    calibrated, tmp_path, cli_json, monkeypatch
):
    folder = shutil.copytree(calibrated[0] / "box", tmp_path / "box")
    before, unfinished = contents(folder), cache_folder() / "calibrating"

    def measured():
        try:
            return sum(len(trials(path)) for path in unfinished.glob("*.db"))
        except cdmpp.Error:  # It is still being made.
            return 0

    with Command("calibrate", "box", "--threads", 1, "--out", folder) as run:
        eventually(lambda: measured() > 40)
        os.killpg(run.process.pid, signal.SIGINT)
        assert run.finish()[0] == 130
    assert contents(folder) == before

    kept = measured()
    monkeypatch.setattr(rounds, "STEADY", 10)
    monkeypatch.setattr(rounds, "_ROUNDS", 600)
    monkeypatch.setattr(rounds, "_SHORTEST_ROUND_S", 1)
    report = cli_json("calibrate", "box", "--threads", 1, "--out", folder)
    assert report["stopped"] == "steady" and report["measured"] >= kept - 2
    assert len(contents(folder)) == len(before) and not list(unfinished.glob("*.db"))


def test_a_save_that_fails_leaves_the_earlier_one_whole(calibrated, tmp_path, monkeypatch):
    folder = shutil.copytree(calibrated[0] / "box", tmp_path / "box")
    before, earlier, rename = cdmpp.estimate("zoo:resnet18", folder), read_calibrated(folder), Path.replace

    def full_disk(path, target):
        if target.name == "device.json":
            raise OSError(28, "No space left on device")
        rename(path, target)

    monkeypatch.setattr(Path, "replace", full_disk)
    with pytest.raises(cdmpp.Error, match="No space left"):
        saving.save(folder, earlier.device, "onnxruntime", earlier.runtimes["onnxruntime"], {"network.onnx": b"new"})
    assert cdmpp.estimate("zoo:resnet18", folder) == before


def test_a_second_runtime_joins_the_first(calibrated, tmp_path, cli_json):
    folder, model = shutil.copytree(calibrated[0] / "box", tmp_path / "box"), calibrated[0] / "m.onnx"
    before = cdmpp.estimate(model, folder)
    assert (
        cli_json("calibrate", "box", *BRIEF, "--runtime", "tvm", "--method", "moses", "--out", folder)["method"]
        == "moses"
    )
    assert cdmpp.estimate(model, folder) == before
    result = cdmpp.estimate(model, folder, runtime="tvm")
    assert (result.evidence, {kernel.schedule for kernel in result.kernels}) == ("calibrated", {"candidate"})


def test_a_missing_provider_is_an_error_and_no_fallback(tmp_path, refusal):
    assert "has no provider 'cuda' here" in refusal("calibrate", "gpu", "--provider", "cuda", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("runtime", ["onnxruntime", "tvm"])
def test_this_cpu_has_a_first_answer_that_is_marked(tmp_path, runtime):
    result = cdmpp.estimate(products(tmp_path / "m.onnx", 2), "cpu", runtime=runtime)
    assert [warning.code for warning in result.warnings] == ["uncalibrated"] and result.evidence == "spec-sheet"
    assert result.interval_ms == pytest.approx((result.latency_ms / 2, result.latency_ms * 2), abs=1e-5)


def test_kmeans_spreads_few_measurements_over_the_kinds_of_task():
    pool = list(pool_tasks(range(8), Setup("onnxruntime", "cpu", 1), None, 8))
    chosen = representatives(pool, 24, seed=0)
    assert len(set(chosen)) == 24 and {runnable.task.kind for runnable in chosen} >= {
        "conv",
        "matmul",
        "rows",
        "pointwise",
    }


@pytest.mark.parametrize(("slowest", "factor"), [(1, 1), (4, 1.3), (1000, 1.9)])
def test_a_few_slow_kernels_raise_the_sum_but_no_one_sets_it(slowest, factor):
    assert summing_factor(np.full(10, 50.0), 50.0 * np.array([1] * 9 + [slowest])) == pytest.approx(factor)
