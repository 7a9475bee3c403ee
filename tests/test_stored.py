"""What a version of cdmpp has written opens in every later one. The samples in stored/ are never rewritten."""

import json
import shutil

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
