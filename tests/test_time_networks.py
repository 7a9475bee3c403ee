"""`benchmarks/time_networks.py`, on the CPU."""

import csv
import json
import runpy
import subprocess
import sys

import pytest

from helpers import ROOT

SCRIPT = ROOT / "benchmarks/time_networks.py"
BRIEF = ["--networks", "own_encoder", "--batches", "1", "--seconds", "0", "--device", "t4"]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(SCRIPT))


def test_it_goes_on_where_it_stopped_and_its_table_can_be_imported(script, tmp_path, cli_json):
    script["main"]([str(tmp_path), *BRIEF, "--modes", "eager"])
    first = (results := tmp_path / "results.jsonl").read_text()
    results.write_text(first + '{"network": "own_enc')
    script["main"]([str(tmp_path), *BRIEF])
    assert results.read_text().startswith(first)
    records = [x for x in script["read_records"](results) if not x["run"]]
    assert [x["mode"] for x in records] == ["eager", "train"]
    assert all(len(x["repeats_ms"]) >= 5 and x["versions"]["torch"] for x in records)
    rows = list(csv.DictReader((tmp_path / "times.csv").read_text().splitlines()))
    assert [(row["mode"], row["optimizer"]) for row in rows] == [("infer", ""), ("train", "adam")]

    script["main"]([str(tmp_path), "--graphs"])
    assert cli_json("import", tmp_path / "times.csv", "--store", tmp_path / "s.db")["tables"][0]["added"] == 2
    with pytest.raises(SystemExit, match="another device"):
        script["main"]([str(tmp_path), *BRIEF, "--device", "l4"])


def test_it_needs_no_cdmpp_and_keeps_to_its_budget(tmp_path):
    code = f"import runpy, sys; sys.modules['cdmpp'] = None; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path, "--minutes", "0"], text=True)
    assert "The time is spent" in printed and not (tmp_path / "results.jsonl").exists()


def test_it_lists_what_a_step_launches(script, tmp_path):
    script["main"]([str(tmp_path), *BRIEF, "--batches", "8", "--modes", "eager", "--kernels-only"])
    counts = {name: count for name, count, _ in json.loads((tmp_path / "kernels.jsonl").read_text())["kernels"]}
    assert counts["aten::addmm"] == 16


def test_a_case_keeps_its_place_among_more(script):
    few, many = (script["experiments"](list(names), [1, 8], ["fp32"], ["eager", "train"]) for names in ("ab", "abcd"))
    assert few == [x for x in many if x.network in "ab"] != sorted(few)
