"""The tables in zoo/measurements, and the rules that keep some of their rows out of training."""

import json

import pytest

from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.workload import KINDS, Attention, Conv, MatMul, Pointwise, Pool, Rows
from cdmpp.profiler.sources import has_overhead, source_named, unfit
from cdmpp.profiler.store import Measurement, open_store
from cdmpp.profiler.training.selection import usable, workload_of
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

FOLDER = ROOT / "zoo" / "measurements"


def row(shape, dtype="fp16", operation="none", library="pytorch-graph"):
    return Measurement(0, "cdmpp", find_device("h200-sxm"), "vendor", library, shape, dtype, operation, "NHWC", 10.0)


def conv(channels, filters, groups=1):
    return Conv(8, channels, (28, 28), (28, 28), (3, 3), (1, 1), filters, groups)


def attention(length, library):
    return row(Attention(4, 8, 8, length, length, 64, 64), library=library)


@pytest.mark.parametrize(
    ("slow", "sound"),
    [
        (row(conv(64, 64), "fp32"), row(conv(64, 64), "tf32")),
        (row(conv(64, 64, 4), "fp32"), row(conv(64, 64, 64), "fp32")),
        (row(conv(96, 96, 4)), row(conv(96, 96, 3))),
        (row(conv(64, 128, 4)), row(conv(64, 128))),
        (row(MatMul(1, 4096, 4096, 128), "int8"), row(MatMul(1, 512, 512, 4096), "int8")),
        (row(MatMul(1, 512, 1001, 512)), row(MatMul(1, 1001, 512, 512))),
        (row(MatMul(1, 512, 512, 100)), row(MatMul(1, 512, 512, 100), "tf32")),
        (row(MatMul(1, 512, 512, 99), "tf32"), row(MatMul(1, 512, 512, 99), "fp32")),
        (attention(512, "flash-graph"), attention(512, "cudnn-graph")),
        (attention(2048, "flash-graph"), attention(197, "flash-graph")),
        (row(Pool(8, 64, (8, 8), (4, 4), (2, 2), (2, 2))), row(Pool(8, 64, (8, 8), (1, 1), (8, 8), (1, 1)))),
        (row(Rows(64, 256, 2), operation="layernorm"), row(Rows(64, 1024, 2), operation="layernorm")),
        (row(Rows(64, 128, 2), operation="layernorm"), row(Rows(64, 128, 2), operation="softmax")),
        (row(Pointwise(4096, 4096), operation="transpose"), row(Pointwise(4096, 4096), operation="concat")),
    ],
)
def test_slow_pytorch_kernels_are_set_aside_in_this_source_only(slow, sound):
    assert unfit(slow)
    assert unfit(sound) is None
    assert unfit(slow._replace(source="my-lab")) is None


def test_every_row_imports_and_is_physically_possible(tmp_path, cli_json):
    cli_json("import", FOLDER / "cdmpp", "--store", tmp_path / "own.db")
    with open_store(tmp_path / "own.db") as store:
        rows = list(store.measurements("vendor"))
        schedules = list(store.schedules())
    assert (len(schedules), {record.device.name for record in schedules}) == (2494, {"h200-sxm"})
    assert len(rows) == sum(json.loads((FOLDER / "cdmpp" / "run.json").read_text())["rows"].values())
    assert {source_named(row.source).licence for row in rows} == {"Apache-2.0"}
    assert not any(map(has_overhead, rows))
    assert all(row.latency_us > roofline(workload_of(row), row.device).floor for row in rows)
    assert {row.shape.kind for row in usable(rows)[0]} >= set(KINDS)


def test_the_cpu_trials_import_and_are_those_of_the_shipped_predictor(tmp_path, cli_json):
    assert cli_json("import", FOLDER / "cpu", "--store", tmp_path / "cpu.db")["records"] == 9372
    report = cli_json("evaluate", "--store", tmp_path / "cpu.db", "--rows", 150)
    assert set(report["breakdown"]["runtime"]) == {"onnxruntime", "tvm-cpu"}
    assert report["breakdown"]["exposure"]["held out"]["median_ape"] < 0.3
