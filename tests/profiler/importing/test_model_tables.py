"""Whole-model times in a store. The latencies here are made up: they test reading, and train nothing."""

import csv
import io
import json
import shutil
import sqlite3
import zipfile
from pathlib import Path

import onnx
import pytest

from cdmpp.e2e.case import Case
from cdmpp.e2e.formats.sources import open_model
from cdmpp.errors import DataError
from cdmpp.profiler.packing import pack_network, unpack_network
from cdmpp.profiler.store import Store, open_store
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks.network import Network, Packed
from helpers import ROOT, model

RELEASED = ROOT / "tests/stored/0.1"
HEADER = "file,device,latency_ms"


@pytest.fixture(autouse=True)
def _models(project):
    Path("data/graphs").mkdir(parents=True)
    dense = model("g (float[batch,seq,512] x) => (float[] y) { y = MatMul(x, w) }", w=(512, 512))
    onnx.save(dense, "data/graphs/Dense2_b.onnx")
    Path("data/relu.relay").write_text("def @main(%x: Tensor[(1, 8), float32]) {\nnn.relu(%x)\n}")
    shutil.copy(RELEASED / "upgrade/llm.json", "data")


@pytest.fixture
def imported(cli_json):
    def run(*lines, flags=()):
        Path("data/mine.csv").write_text("\n".join(lines))
        (report,) = cli_json("import", "data/mine.csv", "--store", "s.db", *flags)["tables"]
        return report, times_in("s.db")

    return run


def times_in(path):
    with open_store(Path(path)) as store:
        return list(store.model_times())


def test_defaults(imported):
    report, (time,) = imported("model,latency_us", "Dense2_b.onnx,250", flags=["--device", "t4"])
    assert (report["format"], report["added"]) == ("models", 1)
    assert time == (find_device("t4"), "vendor", "Dense2_b.onnx", time.graph, {}, 250, "mine", "dense", "", False)


def test_every_column(imported):
    _, (time,) = imported(
        f"{HEADER},runtime,source,family,engine,includes_transfer,batch,seq,dims,shapes,dtype,precision,weight_dtype,"
        "prompt_tokens,output_tokens,streams,mode,notes",
        "graphs/Dense2_b.onnx,t4,1.5,TVM,lab,mlp,tvm 0.9,yes,8,128,past=4,x:8x128x512,half,whole,int4,16,32,2,infer,hi",
    )
    assert (time.runtime, time.model, *time[5:]) == ("tvm", "Dense2_b.onnx", 1500, "lab", "mlp", "tvm 0.9", True)
    sizes = 8, {"seq": 128, "past": 4}, {"x": [8, 128, 512]}
    stated = {"dtype": "fp16", "weight_dtype": "int4", "prompt_tokens": 16, "output_tokens": 32, "streams": 2}
    assert time.settings == Case(*sizes, **stated).settings()


@pytest.mark.parametrize(
    ("name", "family"),
    [("graphs/Dense2_b.onnx", "dense"), ("relu.relay", "relu"), ("llm.json", "llm"), ("zoo:bert_base", "bert")],
)
def test_the_store_gives_the_model_back_after_its_file_has_gone(imported, name, family):
    _, (time,) = imported(HEADER, f"{name},t4,1")
    _, opened = open_model(name if name.startswith("zoo:") else f"data/{name}")
    shutil.rmtree("data")
    with open_store(Path("s.db")) as store:
        assert (store.network(time.graph), time.family) == (opened, family)
        with pytest.raises(DataError, match="no model with the digest"):
            store.network("0")


def test_every_field_of_a_network_is_packed_and_no_weight_is():
    dense, int4 = onnx.load("data/graphs/Dense2_b.onnx"), Packed("int4", 4.125, "int8")
    # Stores hold these names, so a field that is renamed needs its old name read.
    fields = {"default_dims": {"seq": 3}, "decodes": True, "most_tokens": 9, "dtype": "fp16", "weight_dtype": "int4"}
    fields |= {"assumptions": ("a",), "warnings": (("code", "b"),), "packed": {"w": int4}, "spared": ("v",)}
    fields |= {"idle": {None: 1, int4: 2}, "kv_dtype": "fp8", "repeats": {"layers.0": ("layers.1",)}}
    assert {*fields, "model", "module"} == set(Network._fields)
    packed = pack_network(Network(dense, **fields))
    assert len(packed) < 1000
    assert unpack_network(packed) == Network(open_model("data/graphs/Dense2_b.onnx")[1].model, **fields)


def test_repeats_are_kept_a_model_is_kept_once_and_a_second_import_adds_nothing(imported):
    shutil.copy("data/graphs/Dense2_b.onnx", "data/copy.onnx")
    rows = HEADER, "Dense2_b.onnx,t4,1", "Dense2_b.onnx,t4,1", "Dense2_b.onnx,t4,2", "copy.onnx,t4,1"
    (first, times), (second, again) = imported(*rows), imported(rows[0], *reversed(rows[1:]))
    assert (first["added"], second["added"], second["already_stored"], again) == (4, 0, 4, times)
    assert len({time.graph for time in times}) == 1


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("relu.relay,t4,1,jax,,,", "unknown runtime 'jax'"),
        ("relu.relay,t5,1,,,,", "unknown device 't5'"),
        ("gone.onnx,t4,1,,,,", "gone.onnx does not exist"),
        ("mine.csv,t4,1,,,,", "is not an ONNX model"),
        ("zoo:nothing,t4,1,,,,", "The zoo has no network"),
        (",t4,1,,,,", "names no model"),
        ("relu.relay,t4,0,,,,", "above zero"),
        ("relu.relay,t4,1e308,,,,", "above zero"),
        ("relu.relay,t4,1,,1.5,,", "whole number"),
        ("relu.relay,t4,1,,,serve,", "is not one of infer"),
        ("relu.relay,t4,1,,,,partly", "includes_transfer is not"),
        ("relu.relay,t4", "number of cells"),
    ],
)
def test_a_bad_row_is_skipped_with_its_reason(imported, row, reason):
    report, times = imported(f"{HEADER},runtime,batch,mode,includes_transfer", row, "relu.relay,t4,1,,,,unknown")
    (given,) = report["reasons"]
    assert reason in given and len(times) == 1


def test_a_table_with_many_reasons_lists_only_the_first(cli):
    Path("t.csv").write_text("\n".join([HEADER, "data/relu.relay,t4,1", *(f"{i}.onnx,t4,1" for i in range(30))]))
    warnings = cli("import", "t.csv", "--store", "s.db").stderr
    assert warnings.count("does not exist") == 20 and "Skipped 10 more" in warnings


def test_a_table_in_an_archive_has_only_the_zoo(cli_json):
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("lab/times.csv", f"{HEADER}\nrelu.relay,t4,1\nzoo:resnet18,t4,2\n")
        archive.write("data/relu.relay", "lab/relu.relay")
    (report,) = cli_json("import", "a.zip", "--store", "s.db")["tables"]
    assert list(report["reasons"]) == ["models are not read from an archive (unpack it, and import the folder)"]
    assert [(time.model, time.source) for time in times_in("s.db")] == [("zoo:resnet18", "times")]


def test_other_tables_in_a_folder_do_not_stop_the_import(cli_json, refusal):
    tables = {
        "times": f"{HEADER}\nrelu.relay,t4,1",
        "kernels": "model,device,dtype,latency_us,m,n,k\nbert,t4,fp16,5,8,8,8",
        "links": "device,dtype,latency_us,gpus,bytes\nt4,fp16,5,2,64",
        "deviceless": "model,latency_ms\nrelu.relay,1",
        "metrics": "config,dtype,kv_dtype,metric,value\nllm,fp16,fp16,latency_ms,9",
        "macs": "file,batch,macs\nrelu.relay,1,0",
    }
    for name, text in tables.items():
        Path(f"data/{name}.csv").write_text(text)
    report = cli_json("import", "data", "--store", "s.db")
    assert {
        Path(table["path"]).stem: (table["format"], table["added"], table["skipped"]) for table in report["tables"]
    } == {
        "times": ("models", 1, 0),
        "kernels": ("table", 1, 0),
        "links": ("table", 0, 1),
        "deviceless": ("models", 0, 1),
        "metrics": ("models", 0, 1),
    }
    assert "--device" in refusal("import", "data/deviceless.csv", "--store", "s.db")


@pytest.mark.parametrize("out", ["all.csv", "all.csv.xz"])
def test_an_export_loses_nothing(imported, cli, cli_json, out):
    rows = ["llm.json,t4,1.234,,'=x,yes", "llm.json,t4,1.234,,'=x,yes", 'Dense2_b.onnx,a100,0.1,64,"-O3,\nfast",no']
    _, times = imported(f"{HEADER},seq,engine,includes_transfer", *rows)
    shutil.rmtree("data")
    assert cli("export", "--store", "s.db", "--out", out).exit_code == 0
    assert cli_json("import", out, "--store", "copy.db")["records"] == 3
    assert times_in("copy.db") == times
    with open_store(Path("s.db")) as store, open_store(Path("copy.db")) as copy:
        assert all(copy.network(time.graph) == store.network(time.graph) for time in times)
    assert cli_json("import", out, "--store", "s.db")["tables"][0]["already_stored"] == 3


@pytest.mark.parametrize(
    ("column", "cell", "reason"),
    [("definition", "xAAAA", "definition of its graph"), ("settings", json.dumps([1]), "settings is damaged")],
)
def test_a_damaged_row_of_an_export_is_skipped(imported, cli, refusal, column, cell, reason):
    imported(HEADER, "relu.relay,t4,1")
    (row,) = csv.DictReader(io.StringIO(cli("export", "--store", "s.db").stdout))
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([row, (row | {column: cell}).values()])
    assert reason in refusal("import", "t.csv", "--store", "copy.db")


def test_a_released_store_is_read_without_writing_and_migrates_when_written(imported):
    def older_records(store):
        return [*store.measurements(), *store.imported_schedules(), *store.trials()]

    shutil.copyfile(RELEASED / "store.sqlite", "s.db")
    read_only = sqlite3.connect("file:s.db?mode=ro", uri=True)
    before = older_records(Store(read_only))
    assert (len(before), len(Store(read_only)), list(Store(read_only).model_times())) == (3, 3, [])
    read_only.close()
    assert times_in("s.db") == [] and Path("s.db").read_bytes() == (RELEASED / "store.sqlite").read_bytes()
    imported(HEADER, "relu.relay,t4,1")
    with open_store(Path("s.db")) as store:
        assert (older_records(store), len(store)) == (before, 4)
