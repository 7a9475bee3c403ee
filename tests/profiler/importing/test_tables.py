"""The latencies here are made up: they test reading, and train nothing."""

import gzip
import sqlite3

import pytest

from cdmpp.predictor.workload import (
    Attention,
    Conv,
    ConvGradient,
    MatMul,
    Pointwise,
    Pool,
    Rows,
    parse_shape,
    shape_key,
)
from cdmpp.profiler.store import open_store
from helpers import ROOT

TABLE = "device,dtype,latency_us,m,n,k\na100,fp16,12.5,64,128,256\nt4,fp32,1200.25,1024,1024,1024\n"
STORED = {
    ("a100-sxm4-80gb", "fp16", 12.5, MatMul(1, 64, 128, 256)),
    ("t4", "fp32", 1200.25, MatMul(1, 1024, 1024, 1024)),
}


@pytest.fixture
def imported(tmp_path, cli_json):
    def run(content, *flags):
        (tmp_path / "table.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        (report,) = cli_json("import", tmp_path, "--store", tmp_path / "store.db", *flags)["tables"]
        with open_store(tmp_path / "store.db") as store:
            return report, {(r.device.name, r.dtype, r.latency_us, r.shape) for r in store.measurements("vendor")}

    return run


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        gzip.compress(TABLE.encode(), mtime=0),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        TABLE.replace(",", ";").replace(".", ","),
        TABLE.replace(",", " , ").upper(),
        TABLE.replace("1200.25", '"1,200.25"').replace("64", "64.0"),
        TABLE.replace("1024", '"1,024"').replace("64", "\uff16\uff14"),
        TABLE.replace(",", ";").replace(".", ",").replace("1024", "1.024").replace("1200", "1\u202f200"),
        "My timings,,,\n\n" + TABLE.replace("\n", ",,\n,,,,,,,\n"),
    ],
)
def test_tables_as_people_save_them(imported, content):
    report, rows = imported(content)
    assert (rows, report["skipped"]) == (STORED, 0)


@pytest.mark.parametrize(
    ("columns", "cells", "shape"),
    [
        (
            "n,c_in,h,w,c_out,kh,kw,stride_h,stride_w,pad_h,pad_w,groups,epilogue",
            "2,8,9,10,16,3,1,2,1,1,0,4,add",
            Conv(2, 8, (9, 10), (5, 10), (3, 1), (2, 1), 16, 4, (1, 1), 1),
        ),
        *(
            (
                "n,c_in,h,w,c_out,kh,kw,pass",
                f"2,8,9,9,16,3,3,{name}",
                ConvGradient(2, 8, (9, 9), (7, 7), (3, 3), (1, 1), 16, of=of),
            )
            for name, of in (("backward_data", "input"), ("backward_weights", "weight"))
        ),
        ("op,n,c_in,h,w,kh,kw,stride_h,stride_w", "max,1,4,8,8,2,2,2,2", Pool(1, 4, (8, 8), (4, 4), (2, 2), (2, 2))),
        ("batch,q_len,kv_len,heads,kv_heads,head_dim,causal", "2,1,9,8,2,64,1", Attention(2, 8, 2, 1, 9, 64, 64, True)),
        ("op,rows,cols", "rmsnorm,3,512", Rows(3, 512, 1)),
        ("op,elements,inputs", "add,100,2", Pointwise(100, 200)),
    ],
)
def test_families(imported, columns, cells, shape):
    _, rows = imported(f"dtype,latency_us,{columns}\nfp16,5,{cells}\n", "--device", "t4")
    assert rows == {("t4", "fp16", 5, shape)}
    assert parse_shape(shape_key(shape)) == shape


def test_repeats_are_kept_and_a_second_import_adds_only_new_rows(imported):
    repeated = TABLE + "a100,fp16,12.5,64,128,256\n"
    assert imported(repeated)[0]["added"] == 3
    report, _ = imported(repeated + "t4,fp16,3,1,1,1\n")
    assert (report["added"], report["already_stored"]) == (1, 3)


def test_bad_rows_are_counted_and_the_rest_are_kept(imported):
    bad = ["t4,fp16,-1,1,1,1", "t4,fp16,nan,1,1,1", "t4,fp64,1,1,1,1", "t5,fp16,1,1,1,1", "t4,fp16,1,1.024,1,1"]
    report, rows = imported(TABLE + "\n".join([*bad, 't4,fp16,"1,234",1,1,1', "t4,fp16,1,1"]))
    assert (rows, report["skipped"], len(report["reasons"])) == (STORED, 7, 6)


def test_a_kernel_with_quantised_weights_is_not_taken_for_a_plain_one(imported):
    report, rows = imported("device,dtype,weight_dtype,latency_us,m,n,k\nt4,fp16,int4,1,8,8,8\nt4,fp16,fp16,2,8,8,8\n")
    assert (rows, report["skipped"]) == ({("t4", "fp16", 2, MatMul(1, 8, 8, 8))}, 1)


def test_a_device_of_the_user_is_stored_with_its_figures(imported, tmp_path, refusal):
    spec = (ROOT / "zoo/devices/t4.toml").read_text().replace('name = "t4"', 'name = "mine"')
    (tmp_path / "mine.toml").write_text(spec)
    _, rows = imported(TABLE.replace("t4", "mine"), "--device", tmp_path / "mine.toml")
    assert {row[0] for row in rows} == {"mine", "a100-sxm4-80gb"}
    (tmp_path / "mine.toml").write_text(spec.replace("sm_count = 40", "sm_count = 20"))
    assert "other figures" in refusal(
        "import", tmp_path, "--store", tmp_path / "store.db", "--device", tmp_path / "mine.toml"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header has a latency_us column"),
        (gzip.compress(TABLE.encode(), mtime=0)[:-9], "Cannot read"),
        (b"device,dtype,latency_us,m,n\n", "looks like a matmul table, but lacks the columns k"),
        (b"dtype,latency_us,m,n,k\n", "--device"),
        (b"device,dtype,latency_us,m,n,k\nt4,fp16,x,1,1,1\n", "from line 2: latency_us is not a plain number"),
    ],
)
def test_unusable_files(tmp_path, refusal, content, message):
    (tmp_path / "table.csv").write_bytes(content)
    assert message in refusal("import", tmp_path / "table.csv", "--store", tmp_path / "store.db")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("PRAGMA user_version = 5", "has format 5"),
        ("PRAGMA user_version = 2", "no release wrote"),
        ("PRAGMA application_id = 1", "not a cdmpp store"),
    ],
)
def test_a_newer_unreleased_or_foreign_store_is_refused_untouched(imported, tmp_path, refusal, change, message):
    imported(TABLE)
    store = tmp_path / "store.db"
    database = sqlite3.connect(store)
    database.execute(change)
    database.close()
    before = store.read_bytes()
    assert message in refusal("import", tmp_path, "--store", store)
    assert store.read_bytes() == before


def test_a_file_that_is_no_database_is_left_alone(tmp_path, refusal):
    (tmp_path / "table.csv").write_text(TABLE)
    assert "not a cdmpp store" in refusal("import", tmp_path, "--store", tmp_path / "table.csv")
    assert (tmp_path / "table.csv").read_text() == TABLE
