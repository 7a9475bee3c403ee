"""What a version of cdmpp has written opens in every later one. The samples in stored/ are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import cdmpp
from helpers import ROOT


@pytest.fixture(autouse=True, params=sorted((ROOT / "tests/stored").iterdir()), ids=lambda path: path.name)
def _samples(request, project):
    shutil.copytree(request.param, project, dirs_exist_ok=True)


def test_a_store_and_its_export_hold_the_same_kernel_schedule_and_trial(cli, cli_json):
    assert cli("export", "--store", "store.sqlite", "--out", "again.csv").exit_code == 0
    assert cli_json("import", "again.csv", "--store", "new.db")["records"] == 3
    for store in ("store.sqlite", "new.db"):
        report = cli_json("import", "store.csv", "--store", store)
        assert (report["records"], sum(table["already_stored"] for table in report["tables"])) == (3, 3)


@pytest.mark.parametrize(("device", "evidence"), [("my-gpu.toml", "spec-sheet"), ("./my-jetson", "calibrated")])
def test_devices(device, evidence):
    assert cdmpp.estimate("model.onnxtxt", device).evidence == evidence


def test_a_config_finds_its_cases_in_the_baseline(cli):
    result = cli("check", "--format", "json")
    assert result.exit_code in (0, 4), result.stderr  # Another estimator makes it stale, and that is all.
    assert [case["old_latency_ms"] > 0 for case in json.loads(result.stdout)["cases"]] == [True, True]


@pytest.mark.parametrize(("runtime", "alone_us"), [("vendor", 1.585), ("tvm", 1.438)])
def test_a_trained_predictor_gives_the_times_that_it_gave(runtime, alone_us):
    given = {"runtime": runtime, "predictor": "my-predictor", "batch": 4096, "explain": "pointwise_0"}
    answer = cdmpp.estimate("model.onnxtxt", "h200", **given)
    assert answer.evidence == "kernels"
    assert answer.explanation[0].latency_us == pytest.approx(alone_us, abs=1e-3)


def test_a_measured_device_keeps_its_predictor_its_correction_and_its_trials(cli_json):
    answer = cdmpp.estimate("model.onnxtxt", "./my-cpu", batch=4096)
    assert (answer.evidence, answer.runtime, answer.warnings) == ("calibrated", "onnxruntime", ())
    assert answer.latency_ms == pytest.approx(0.044406, rel=1e-3)
    (trials,) = Path("my-cpu").glob("*/measurements.csv.xz")
    assert cli_json("import", trials, "--store", "trials.db")["records"] == 24


def test_a_saved_cost_model_keeps_every_measurement():
    from cdmpp.metaschedule import CostModel

    model = CostModel("cpu")
    model.load("cost-model.npz")
    model.save("again.npz")
    with np.load("cost-model.npz") as stored, np.load("again.npz") as again:
        assert len(stored["latency_us"]) == 4
        np.testing.assert_array_equal(again["latency_us"], stored["latency_us"])


def test_a_trained_predictor_can_still_be_scored_on_kernels(cli_json):
    Path("k.csv").write_text("m,n,k,dtype,device,latency_us\n4096,4096,4096,fp16,h200,200\n")
    cli_json("import", "k.csv", "--store", "k.db")
    assert cli_json("evaluate", "--store", "k.db", "--predictor", "my-predictor")["records"] == 1
