"""`calibrate --from` on trtexec's logs, and on times that their dtype cannot reach. The times are made up."""

import json

import onnx
import pytest

import cdmpp
from cdmpp.profiler.calibrating.timings import read_entries, read_timings
from helpers import model

STAMP = "[03/04/2025-10:00:00] [I] "
SUMMARY = [
    "Latency: min = 8 ms, max = 9.9 ms, mean = 9 ms, median = 9 ms, percentile(99%) = 9.5 ms",
    "GPU Compute Time: min = 0.01 ms, max = 7 ms, mean = 6 ms, median = {} ms, percentile(99%) = 6.5 ms",
    "Total GPU Compute Time: 2.9 s",
]
SUMMARY_OF_7 = ["Host Latency", "min: 8 ms", "median: 9 ms (end to end 10 ms)", "GPU Compute", "min: 0.01 ms", "max: 7 ms", "mean: 6 ms", "median: {} ms"]  # fmt: skip
NETWORKS = [("zoo:resnet18", 1), ("zoo:resnet18", 32), ("zoo:mobilenet_v2", 1), ("zoo:resnet50", 16)]


def log(flags, ms=0.05, version=" [TensorRT v100300] [b26]", lines=(), end="PASSED", model="--onnx=/far/my net.onnx"):
    banner = f"TensorRT.trtexec{version} # /usr/bin/trtexec {model} {flags}"
    summary = [line.format(ms) for line in (SUMMARY if version else SUMMARY_OF_7) if ms]
    return "\n".join([f"&&&& RUNNING {banner}", *(STAMP + x for x in [*lines, *summary]), f"&&&& {end} {banner}\n"])


@pytest.fixture
def write(tmp_path):
    def write(text, name="a.log", kind="float", encoding="utf-8"):
        graph = f"g ({kind}[n,64] x, {kind}[64,64] w) => ({kind}[n,64] y) {{ y = MatMul(x, w) }}"
        onnx.save(model(graph), tmp_path / "my net.onnx")
        (tmp_path / name).write_text(text, encoding)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("text", "base", "kind", "dtype"),
    [
        (log(""), "a100", "float", "tf32"),
        (log(""), "a100", "float16", "tf32"),
        (log(""), "t4", "float", "fp32"),
        (log("", lines=["Compute Capability: 7.5"]), "a100", "float", "fp32"),
        (log("--noTF32"), "a100", "float", "fp32"),
        (log("--fp16 --noTF32", version=""), "a100", "float", "fp16"),
        (log("--bf16"), "a100", "float", "bf16"),
        (log("--fp16 --int8"), "a100", "float", "int8"),
        (log("--best"), "jetson-nano", "float", "fp16"),
        (log("--fp8 --fp16"), "l4", "float", "fp16"),
        (log("--stronglyTyped"), "a100", "float", "tf32"),
        (log("--stronglyTyped --noTF32"), "a100", "float", "fp32"),
        (log("--stronglyTyped --noTF32"), "a100", "float16", None),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_the_flags_give_the_dtype(write, cli_json, text, base, kind, dtype):
    (row,) = cli_json("calibrate", "x", "--base", base, "--from", write(text, kind=kind))["timings"]
    assert (row["dtype"], row["measured_ms"]) == (dtype, 0.05)


def test_runs_as_people_save_them(write):
    chosen = (
        "Dynamic dimensions required for input: x, but no shapes were provided. Automatically overriding shape to: 1x64"
    )
    runs = [
        log("--optShapes=x:4x64 --shapes='x':2x64,'a:0':1x8 -v", 1),
        log("", None, end="FAILED"),
        log("--optShapes=x:4x64", 2).rpartition("&&&&")[0],
        log("", 3, lines=[chosen]),
        log("--shapes=x:5x64", "4e-1").partition("\n")[2],
        log("--fp16 --optShapes=x:6x64 --saveEngine=out/e.plan --skipInference", None),
    ]
    first, warnings = write("".join(runs).replace("\n", "\r\n"), encoding="utf-16"), []
    entries = read_entries([write(log("--int8", 5, model="--loadEngine=e.plan"), "b.log"), first], warnings.append)
    assert [(x.latency_us, x.sizes.shapes, x.dtype) for _, x, _ in entries] == [
        (5000, {"x": [6, 64]}, "fp16"),
        (1000, {"x": [2, 64], "a:0": [1, 8]}, "tf32"),
        (2000, {"x": [4, 64]}, "tf32"),
        (3000, {"x": [1, 64]}, "tf32"),
        (400, {"x": [5, 64]}, "tf32"),
    ]
    assert len(warnings) == 1 and "a.log, line 6: the run failed" in warnings[0]


def test_several_files_follow_one_flag(write, cli_json):
    files = write(log("")), write("model,latency_ms\nmy net.onnx,0.06", "t.csv")
    rows = cli_json("calibrate", "x", "--base", "t4", "--from", *files)["timings"]
    assert [row["file"] for row in rows] == list(map(str, files))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (log("", end="FAILED"), "line 1: the run failed"),
        (log("--buildOnly", None), "only builds"),
        (log("--fp16", model="--loadEngine=e.plan"), "Add the log of its build"),
        (log("", model="--deploy=a.prototxt"), "no --onnx"),
        (log("", model="--onnx=gone.onnx"), "Copy it beside the log"),
        (log("--useDLACore=0"), "only the GPU"),
        (log("--infStreams=4"), "one stream"),
        (log("--shapes=x:1xN"), "not a whole number"),
        (log("", "nan"), "above zero"),
        (log("", lines=["Selected Device: Orin"]) + log("", lines=["Selected Device: Xavier"]), "Orin, Xavier"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_run_that_cannot_serve_is_refused(write, refusal, text, message):
    assert message in refusal("calibrate", "x", "--base", "t4", "--from", write(text))


@pytest.mark.parametrize("cell", ['"a:1x3x8x8,b:0:1x8"', "\"a:1x3x8x8, 'b:0':1x8\"", "a:1x3x8x8 b:0:1x8"])
def test_a_table_takes_the_form_of_shapes(write, cell):
    (timing,) = read_timings(write(f"model,latency_ms,shapes\nm.onnx,1,{cell}"))
    assert timing.sizes.shapes == {"a": [1, 3, 8, 8], "b:0": [1, 8]}


@pytest.fixture
def calibrated(write, cli):
    """From (true dtype, label, factor) for each network: the warnings, and a dtype's new estimate over the base's."""

    def ms(device, dtype, network="zoo:resnet18", batch=16):
        return cdmpp.estimate(network, device, batch=batch, dtype=dtype).latency_ms

    def calibrated(rows, base="a100"):
        lines = [
            f"{network},{batch},{label},{factor * ms(base, true, network, batch):.5f}"
            for (network, batch), (true, label, factor) in zip(NETWORKS[::-1], rows, strict=False)
        ]
        table = write("\n".join(["model,batch,dtype,latency_ms", *lines]), "t.csv")
        result = cli("calibrate", "x", "--base", base, "--from", table, "--format", "json")
        assert json.loads(result.stdout)["timings"]
        return " ".join(result.stderr.split()), lambda dtype: ms("x", dtype) / ms(base, dtype)

    return calibrated


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("tf32", "fp32", 1)] * 4, "taken as tf32"),
        ([("tf32", "fp32", 1)] + [("fp32", "fp32", 1)] * 3, "taken as tf32"),
        ([("tf32", "fp32", 1)] + [("fp16", "fp16", 1)] * 3, "taken as tf32"),
        ([("fp16", "fp16", 0.1)] + [("fp16", "fp16", 1)] * 3, "line 2 is left out"),
    ],
)
def test_a_time_out_of_reach_moves_no_estimate(calibrated, rows, message):
    warnings, change = calibrated(rows)
    assert message in warnings
    assert [change("fp16"), change("fp32")] == pytest.approx([1, 1], abs=0.03)


def test_a_time_in_doubt_moves_only_fp32(calibrated):
    warnings, change = calibrated([("fp32", "fp32", 0.3)])
    assert "correct only fp32" in warnings
    assert [change("fp16"), change("fp32")] == pytest.approx([1, 0.3], abs=0.05)


def test_scattered_times_with_one_far_ahead_are_in_doubt(calibrated):
    warnings, change = calibrated([("fp32", "fp32", factor) for factor in (1.05, 0.8, 1, 0.45)])
    assert "correct only fp32" in warnings and change("fp16") == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("base", ["a100", "t4"])
def test_a_quicker_device_is_believed(calibrated, base):
    warnings, change = calibrated([("fp32", "fp32", 0.35)] * 4, base)
    assert "tf32" not in warnings and "left out" not in warnings
    assert [change("fp16"), change("fp32")] == pytest.approx([0.35, 0.35], abs=0.07)
