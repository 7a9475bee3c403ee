"""`cdmpp evaluate`, on invented timings."""

import csv
import io
import json

import numpy as np
import pytest
from timings import SHAPES, kernel_rows, schedule_records, schedules_of, write_store

from cdmpp.predictor.trained import SHIPPED, shipped_predictor
from cdmpp.profiler.training.splits import by_record, by_workload
from tuning import write_database

BRIEF = ("--runtime", "tvm", "--epochs", 1, "--members", 1)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    schedules = schedule_records("t4") + schedule_records("k80")
    return write_store(tmp_path_factory.mktemp("evaluate") / "store.db", kernel_rows("mine", "t4"), schedules)


def test_the_scores_are_those_of_the_shipped_predictor(store, cli_json):
    report, samples = cli_json("evaluate", "--store", store), schedules_of("k80").samples
    errors = abs(shipped_predictor().predict(samples.inputs).latency_us / samples.latency_us - 1)
    k80, vendor = report["breakdown"]["device"]["k80"], report["breakdown"]["runtime"]["vendor"]
    expected = [errors.mean(), np.median(errors), (errors <= 0.2).mean()]
    assert [k80["mape"], k80["median_ape"], k80["within_20"]] == pytest.approx(expected, abs=1e-3)
    assert 0 < k80["top1"] <= k80["top5"] <= 1 and k80["pairwise"] > 0.5
    assert (vendor["records"], vendor["top1"], report["predictor"]) == (len(SHAPES), None, "shipped")
    assert cli_json("evaluate", "--store", store, "--device", "K80")["mape"] == k80["mape"]


@pytest.mark.parametrize(("name", "split"), [("record", by_record), ("workload", by_workload)])
def test_a_split_scores_its_test_side(store, cli_json, name, split):
    report = cli_json("evaluate", "--store", store, "--split", name, *BRIEF, "--cmd", 0.1, "--label", "roofline")
    assert (report["records"], report["predictor"]) == (len(split(schedules_of("t4", "k80")).test), None)


def test_each_device_is_left_out_in_turn_and_sampled_tasks_are_not_scored(store, cli_json):
    devices = cli_json("evaluate", "--store", store, "--split", "device", *BRIEF)["breakdown"]["device"]
    assert set(devices) == {"k80", "t4"}
    tuned = cli_json("evaluate", "--store", store, "--split", "device", "--device", "t4", "--tasks", 5, *BRIEF)
    assert tuned["ranked_tasks"] == devices["t4"]["ranked_tasks"] - 5


def test_a_device_limits_what_is_scored_and_not_what_is_trained_on(store, cli_json):
    command = "evaluate", "--store", store, "--split", "workload", *BRIEF
    assert cli_json(*command, "--device", "k80")["mape"] == cli_json(*command)["breakdown"]["device"]["k80"]["mape"]


def test_a_part_that_cannot_be_split_does_not_lose_the_others(store, cli_json):
    report = cli_json("evaluate", "--store", store, "--split", "device", "--epochs", 1, "--members", 1)
    assert (list(report["breakdown"]["runtime"]), list(report["skipped"].values())) == (["tvm"], [len(SHAPES)])


def test_records_that_the_predictor_may_have_seen_are_set_apart_whatever_their_source(tmp_path, cli, cli_json):
    store = write_store(tmp_path / "s.db", [], schedule_records("k80"))
    result = cli("evaluate", "--store", store, "--format", "json")
    assert "may have been trained on" in result.stderr
    held_out = json.loads(result.stdout)["breakdown"]["exposure"]["held out"]
    only = cli_json("evaluate", "--store", store, "--predictor", SHIPPED, "--split", "workload")
    assert (only["records"], only["mape"]) == (held_out["records"], held_out["mape"])


def test_a_metaschedule_database_is_scored_and_a_bad_record_is_counted(tmp_path, cli_json):
    store = write_store(
        tmp_path / "s.db", [], [schedule_records("t4", SHAPES[-1:], 1)[0]._replace(schedule='[["XX"]]')]
    )
    cli_json("import", write_database(tmp_path / "tuned"), "--store", store, "--device", "a100")
    report = cli_json("evaluate", "--store", store)
    assert (report["records"], report["ranked_tasks"]) == (3, 1)
    assert [(reason[:9], count) for reason, count in report["skipped"].items()] == [("no replay", 1)]


def test_the_table_the_sheet_and_the_plot(store, tmp_path, cli):
    table = cli("evaluate", "--store", store, "--plot", tmp_path / "errors.png").stdout
    assert all(title in table for title in ("MAPE", "Median", "In 10%", "In 20%", "Pairs", "Top-1", "Top-5"))
    assert (tmp_path / "errors.png").read_bytes().startswith(b"\x89PNG")
    sheet = csv.DictReader(io.StringIO(cli("evaluate", "--store", store, "--format", "csv").stdout))
    assert {("all", "all"), ("device", "k80"), ("kind", "matmul")} <= {(row["by"], row["name"]) for row in sheet}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--epochs 3", "--epochs applies to training afresh"),
        ("--split record --predictor somewhere", "cannot score --predictor"),
        ("--split workload --tasks 3", "--tasks applies to --split device"),
        ("--split device --sampling random", "--sampling applies to --tasks"),
        ("--split device --runtime vendor", "needs two chips"),
        ("--split device --runtime tvm --tasks 999", "leaves none"),
        ("--split workload --cmd nan", "--cmd"),
        ("--device h100", "no measurement of h100-sxm"),
        ("--device nonsense", "Unknown device"),
        ("--plot errors.pgf", "image format"),
        ("--plot nowhere/errors.png", "no folder"),
    ],
)
def test_bad_usage_gets_one_line(store, refusal, flags, message):
    assert message in refusal("evaluate", "--store", store, *flags.split())
