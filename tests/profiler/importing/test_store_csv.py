"""A store as CSV, and back. The latencies here are made up: they test reading, and train nothing."""

import base64
import csv
import io
import json
import lzma
import re
import sqlite3
import subprocess
import sys

import pytest

from cdmpp.e2e.programs.program import definition_of
from cdmpp.predictor.workload import Conv
from cdmpp.profiler.store import Measurement, ScheduleRecord, Trial, open_store
from cdmpp.zoo.cpus import nominal_cpu
from cdmpp.zoo.lookup import find_device
from helpers import kernels_of, model

CONV = Conv(2, 8, (9, 10), (5, 10), (3, 1), (2, 1), 16, 4, (1, 1), 1)
TIMED = Trial(
    *(-(2**63), 2**63 - 1, nominal_cpu(1, 32), json.dumps({"name": "b\u00fcro"}), "+QUJD", '[[["Split",[1,2]]],[]]'),
    *((1.5, 2.25), "tvm", "cpu", 1, True, "1234e5", "=cmd|' /C calc'!A0", "ok", "", 1.875, 2, -0.0125, False),
    "2026-01-02T03:04:05+00:00",
)
FAILED = TIMED._replace(id=7, status="wrong", error='a "b", c; d', latency_us=None, repeats_us=(), contention=None)


def contents(path):
    with open_store(path) as store:
        return list(store.measurements()), list(store.imported_schedules()), list(store.trials())


@pytest.fixture
def store(tmp_path):
    with open_store(tmp_path / "store.db", create=True) as opened:
        t4 = find_device("t4")
        opened.add([Measurement(1, "@mine", t4, "vendor", "cudnn", CONV, "fp16", "add", "NHWC", 1200.25)])
        opened.add_schedules([ScheduleRecord(2, "roller", t4, "ansor", "key", '[["SP",2,0]]', 3.5, (3.0, 4.0))])
        opened.add_trials([TIMED, FAILED])
    return tmp_path / "store.db"


def test_an_xz_export_holds_every_kind_of_definition_exactly(store, tmp_path, cli, cli_json):
    (task,) = kernels_of(model("g (float[4,8] x) => (float[4,8] y) { y = LeakyRelu<alpha=0.2>(x) }"))
    odd = base64.b64encode(bytes(8) + b"{ it's no graph\n").decode()
    with open_store(store, create=True) as opened:
        opened.add_trials([TIMED._replace(id=i, workload=x) for i, x in enumerate([definition_of(task), "QUJD", odd])])
    assert cli("export", "--store", store, "--out", tmp_path / "all.csv.xz").exit_code == 0
    with lzma.open(tmp_path / "all.csv.xz", "rt") as file:
        assert {row["definition"][:1] for row in csv.DictReader(file)} == {"", "{", "h", "x"}
    cli_json("import", tmp_path / "all.csv.xz", "--store", tmp_path / "copy.db")
    assert contents(tmp_path / "copy.db") == contents(store)


def resaved(text, change=lambda rows: rows, separator=",", cell=str, encoding="utf-8"):
    header, *rows = csv.reader(io.StringIO(text))
    csv.writer(out := io.StringIO(), delimiter=separator).writerows([header, *(map(cell, row) for row in change(rows))])
    return out.getvalue().encode(encoding)


def german(cell):
    return cell.replace(".", ",") if re.fullmatch(r"-?\d+\.\d+", cell) else {"false": "FALSE"}.get(cell, cell)


@pytest.mark.parametrize(
    "saving",
    [
        {},
        {"change": reversed, "encoding": "utf-8-sig"},
        {"separator": ";", "cell": german, "encoding": "cp1252"},
        {"separator": ";"},
        {"cell": lambda cell: cell.replace("T03:04:05+00:00", " 08:34:05+0530").replace("-0.0", "\N{MINUS SIGN}0.0")},
        {"separator": "\t", "encoding": "utf-16"},
    ],
)
def test_every_kind_of_record_comes_back_as_it_was(store, tmp_path, cli, cli_json, saving):
    (tmp_path / "t.csv").write_bytes(resaved(cli("export", "--store", store).stdout, **saving))
    assert cli_json("import", tmp_path / "t.csv", "--store", tmp_path / "copy.db")["records"] == 4
    assert contents(tmp_path / "copy.db") == contents(store)
    assert cli_json("import", tmp_path / "t.csv", "--store", store)["tables"][0]["already_stored"] == 4


def test_no_cell_is_a_formula_or_a_number_that_a_spreadsheet_would_round(store, tmp_path, cli):
    assert cli("export", "--store", store, "--out", tmp_path / "t.csv").exit_code == 0
    rows = list(csv.DictReader(io.StringIO((tmp_path / "t.csv").read_text())))
    assert [row["latency_us"] for row in rows] == ["1200.25", "3.5", "1.875", ""]
    assert [cell for row in rows for cell in row.values() if re.match(r"[=+@-]|\d{10}|\d+e\d", cell)] == ["-0.0125"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["store.db", "t.csv"]


def test_rows_that_lost_something_are_skipped_by_name(store, tmp_path, cli, cli_json):
    text = cli("export", "--store", store).stdout.replace("1200.25", "fast")
    (tmp_path / "t.csv").write_bytes(resaved(text, lambda rows: [rows[0], rows[1], rows[3]]))
    (table,) = cli_json("import", tmp_path / "t.csv", "--store", tmp_path / "copy.db")["tables"]
    assert table["added"] == 1
    assert list(table["reasons"]) == [
        "latency_us is damaged",
        "no row has the spec of its device, or that cell is damaged",
    ]


@pytest.mark.parametrize("threads", ["0", "1.5", "1e30"])
def test_a_count_that_cannot_be_is_skipped(store, tmp_path, cli, cli_json, threads):
    (tmp_path / "t.csv").write_text(cli("export", "--store", store).stdout.replace(",cpu,1,", f",cpu,{threads},", 1))
    (table,) = cli_json("import", tmp_path / "t.csv", "--store", tmp_path / "copy.db")["tables"]
    assert (table["added"], list(table["reasons"])) == (3, ["threads is damaged"])


def test_device_stands_in_for_a_deleted_spec(store, tmp_path, cli, cli_json):
    (tmp_path / "t.csv").write_bytes(resaved(cli("export", "--store", store).stdout, lambda rows: rows[1:]))
    assert cli_json("import", tmp_path / "t.csv", "--store", tmp_path / "copy.db", "--device", "t4")["records"] == 3


def test_a_stalled_export_holds_up_no_writer(store, cli, monkeypatch):
    def stalled(rows, _):
        next(rows), next(rows), next(rows)
        with sqlite3.connect(store, timeout=0) as database:
            database.execute("DELETE FROM trials")
        assert len(list(rows)) == 1

    monkeypatch.setattr("cdmpp.commands.export.write_csv", stalled)
    assert cli("export", "--store", store).exit_code == 0
    assert contents(store)[2] == []


def test_stdout_is_utf_8_in_any_locale(store, monkeypatch):
    with open_store(store) as opened:
        opened.add_trials([FAILED._replace(id=8, error="\u5c1d")])
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    run = subprocess.run([sys.executable, "-m", "cdmpp", "export", "--store", store], capture_output=True, check=True)
    assert ",\u5c1d,".encode() in run.stdout


def test_refusals(store, tmp_path, cli, refusal):
    before = store.read_bytes()
    assert "would overwrite an input" in refusal("export", "--store", store, "--out", store)
    assert "a part of that path is a file" in refusal("export", "--store", store, "--out", store / "t.csv")
    (tmp_path / "t.csv").write_text(cli("export", "--store", store).stdout.replace(",2\n", ",3\n"))
    assert "has format 3" in refusal("import", tmp_path / "t.csv", "--store", store)
    assert store.read_bytes() == before
