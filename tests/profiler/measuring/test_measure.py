"""`cdmpp measure`, on this machine's CPU."""

import time

import numpy as np
import onnx
import pytest

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.backends import find_backend
from cdmpp.profiler.measuring.backends.backend import Executable, TimingJob
from cdmpp.profiler.measuring.backends.onnxruntime import OnnxRuntimeBackend
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models
from cdmpp.profiler.measuring.operands import arrays, operands_of
from cdmpp.profiler.measuring.timing import QUICK
from cdmpp.zoo.networks import cnns
from helpers import model, run_onnxruntime, with_random_weights
from processes import products

BRIEF = ("--seconds", 0.05, "--threads", 1)
STATIC = """g (float[1,6,8] x) => (float[1,48] y, float[1,3,8] z) {
    t = Transpose(w) m = MatMul(x, t) r = Relu(m) y = Flatten(r) z, rest = Split<axis=1, num_outputs=2>(r) }"""


def ready(path, runtime, **sizes):
    setup = Setup(runtime, "cpu", 1)
    (read,) = read_models([str(path)], Sizes(**sizes), None, setup)
    backend_type = find_backend(runtime)
    prepared = backend_type(setup, backend_type.detect_host(setup, 1)).load_model(read, {})
    prepared.executable.run(1)
    return prepared, dict(zip(read.graph.inputs, arrays(operands_of(read.graph, read.graph.inputs, {})), strict=True))


@pytest.mark.parametrize("runtime", ["onnxruntime", "tvm"])
@pytest.mark.parametrize("external", [False, True])
def test_what_is_timed_is_the_model_with_its_own_weights(tmp_path, runtime, external):
    proto = model(STATIC, w=(8, 8)) if external else with_random_weights(cnns.resnet((1,), False, width=32, size=16))
    saved = onnx.ModelProto.FromString(proto.SerializeToString())
    onnx.save(saved, tmp_path / "m.onnx", save_as_external_data=external, size_threshold=0)
    prepared, feeds = ready(tmp_path / "m.onnx", runtime)
    assert prepared.weights == "stored"
    expected = run_onnxruntime(proto, feeds, [info.name for info in proto.graph.output])
    for actual, wanted in zip(prepared.executable.outputs(), expected.values(), strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def test_a_static_export_is_rebatched(tmp_path):
    onnx.save(proto := model(STATIC, w=(8, 8)), tmp_path / "m.onnx")
    prepared, feeds = ready(tmp_path / "m.onnx", "onnxruntime", batch=3)
    last = run_onnxruntime(proto, {"x": feeds["x"][2:]}, ["y"])["y"]
    assert prepared.rewritten
    np.testing.assert_allclose(prepared.executable.outputs()[0][2:], last, rtol=1e-4, atol=1e-5)


def test_missing_weights_are_random_and_keep_the_outputs_finite():
    prepared, _ = ready("zoo:mobilenet_v2", "onnxruntime")
    (scores,) = prepared.executable.outputs()
    assert prepared.weights == "random" and np.isfinite(scores).all() and scores.std() > 1e-3


def test_the_answer_and_the_estimate_beside_it(tmp_path, cli, cli_json):
    path = products(tmp_path / "m.onnx", 2)
    report = cli_json("measure", path, *BRIEF, "--device", "t4")
    assert 0 < report["p10_ms"] <= report["measured_ms"] <= report["p90_ms"] and report["repeats"] >= 10
    assert report["estimated_ms"] == cli_json("estimate", path, "--device", "t4")["latency_ms"]
    assert (report["estimate_error"], report["rewritten"], report["weights"]) == (None, False, "stored")
    table = cli("measure", path, *BRIEF, "--dtype", "fp16").stdout
    assert "Measured" in table and "Estimated" not in table and "rewriting" in table


def test_relay_text_runs(tmp_path, cli_json):
    text = "def @main(%x: Tensor[(2, 8), float32], %w: Tensor[(4, 8), float32]) { %0 = nn.dense(%x, %w); nn.relu(%0) }"
    (tmp_path / "m.relay").write_text(f'#[version = "0.0.5"]\n{text}')
    report = cli_json("measure", tmp_path / "m.relay", *BRIEF)
    assert (report["rewritten"], report["weights"], report["inputs"]) == (True, "random", {"x": [2, 8]})


def test_tvm_takes_its_schedules_from_a_store_or_warns(tmp_path, cli_json, refusal):
    path, store = products(tmp_path / "m.onnx", 1), tmp_path / "store.db"
    cli_json("profile", path, "--store", store, "--trials", 2)
    command = "measure", path, "--seconds", 0.05, "--runtime", "tvm", "--store", store
    assert cli_json(*command, "--strict")["warnings"] == []
    assert "1 of 1 tasks run the predictor's pick" in refusal(*command, "--batch", 2, "--strict")
    assert "Use --runtime tvm" in refusal("measure", path, "--store", store)


def test_a_model_that_the_runtime_cannot_run(tmp_path, refusal):
    onnx.save(model("g (float[4,8] x) => (float[4,8] y) { y = custom.Mystery(x) }"), tmp_path / "m.onnx")
    for runtime in ("onnxruntime", "tvm"):
        assert "Mystery" in refusal("measure", tmp_path / "m.onnx", "--runtime", runtime)


def test_the_profiler_leaves_out_the_slow_first_runs_of_a_whole_model(monkeypatch):
    reported, setup = [0.5, 0.5, 0.5], Setup("onnxruntime", "cpu", 1)

    def run(calls):
        time.sleep(0.02)
        return calls * (reported.pop() if reported else 0.02)

    monkeypatch.setattr(OnnxRuntimeBackend, "load", lambda *_: Executable(run, list, is_model=True))
    timing = OnnxRuntimeBackend(setup, OnnxRuntimeBackend.detect_host(setup, 1)).time(
        TimingJob(b"", Check((), (), (), 0)), QUICK
    )
    assert timing.latency_us == pytest.approx(20_000)
