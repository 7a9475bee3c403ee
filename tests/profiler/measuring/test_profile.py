"""`cdmpp profile`, on this machine's CPU."""

import json
import platform

import numpy as np
import onnx
import pytest

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.schedules.metaschedule.traces import replay_trace
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.checking import Check, sketch
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.operands import arrays, operands_of
from helpers import graph_of, model
from processes import products, trials

CNN = model(
    "g (float[N,4,12,12] x) => (float[N,8,12,12] y) { c = Conv<pads=[1,1,1,1]>(x, w, b) r = Relu(c) y = Softmax(r) }",
    w=(8, 4, 3, 3),
    b=(8,),
)


@pytest.fixture
def saved(tmp_path):
    def save(proto, name="m.onnx"):
        onnx.save(proto, tmp_path / name)
        return tmp_path / name

    return save


def test_tvm_trials_are_stored_whole_can_be_added_to_and_teach_the_predictor(saved, tmp_path, cli_json):
    command = "profile", saved(CNN), "--store", (store := tmp_path / "store.db")
    report = cli_json(*command, "--trials", 4, "--parallel", 2)
    assert [(task["trials"], task["failed"]) for task in report["tasks"]] == [(4, 0), (4, 0)]
    first = trials(store)
    for trial in first.values():
        assert trial.latency_us == np.median(trial.repeats_us) and 1 <= trial.degree <= 2
        assert json.loads(trial.host)["name"] == platform.node() and trial.device.name == report["device"]
        assert trial.degree == 1 or trial.contention is not None
        assert replay_trace(trial.workload, trial.schedule).mod["main"]
    for task in report["tasks"]:
        best = min((trial for trial in first.values() if trial.task == task["task"]), key=lambda t: t.latency_us)
        assert (best.confirmed, best.degree, best.latency_us) == (True, 1, task["best_us"])

    assert cli_json(*command, "--trials", 4)["measured"] == 0 and trials(store) == first
    assert cli_json(*command, "--trials", 5)["measured"] == 2
    assert cli_json("evaluate", "--store", store)["records"] == 10


def test_onnxruntime_times_each_distinct_task_of_several_models_once(saved, tmp_path, cli_json):
    text = saved(
        model(
            "g (float[2,seq] x) => (float[2,seq] y) { s = Softmax<axis=0>(x) t = Softmax(s) y = Softmax<axis=0>(t) }"
        ),
        "text.onnx",
    )
    store = tmp_path / "store.db"
    report = cli_json("profile", saved(CNN), text, "--dim", "seq=9", "--store", store, "--runtime", "onnxruntime")
    described = [task["description"] for task in report["tasks"]]
    # Whether images are kept in blocks of channels depends on the CPU.
    assert [text.removesuffix(", blocked") for text in described if not text.endswith("-blocks")] == [
        "Conv+Relu 1x4x12x12, 8x4x3x3 to 1x8x12x12 float32",
        "Softmax 1x8x12x12 to 1x8x12x12 float32",
        *["Softmax 2x9 to 2x9 float32"] * 2,
    ]
    assert {(trial.runtime, trial.provider, trial.status) for trial in trials(store).values()} == {
        ("onnxruntime", "cpu", "ok")
    }


def test_a_task_that_cannot_be_lowered_is_named_and_left_out(saved, tmp_path, cli_json, refusal):
    proto = model("g (float[4,8] x) => (float[4,8] y) { r = Softmax(x) y = custom.Mystery(r) }")
    command = "profile", saved(proto), "--store", tmp_path / "store.db", "--runtime", "onnxruntime"
    report = cli_json(*command)
    assert (report["measured"], [entry["description"].split()[0] for entry in report["skipped"]]) == (1, ["Mystery"])
    assert "cannot lower Mystery" in refusal(*command, "--strict")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parallel", "0"], "neither auto nor"),
        (["--timeout", "9" * 400], "not in the range"),
        (["--dim", "seq=3"], "matches no dimension"),
        (["--dtype", "int8"], "needs the scales"),
        (["--runtime", "onnxruntime", "--threads", "9999"], "each thread needs a core"),
        (["--runtime", "onnxruntime", "--provider", "cpuu"], "Did you mean cpu?"),
        (["--runtime", "onnxruntime", "--device", "a100"], "cannot apply"),
    ],
)
def test_flags_that_cannot_apply(tmp_path, refusal, flags, message):
    path = products(tmp_path / "m.onnx", 1)
    assert message in refusal("profile", path, path, "--store", tmp_path / "store.db", *flags)


def test_a_long_sum_in_fp16_is_not_wrong_for_its_order(saved):
    setup, path = Setup("tvm", "cpu", 1), saved(model("g (float[2,9000] x) => (float[2,9000] y) { y = Softmax(x) }"))
    (softmax,) = runnable_tasks(read_models([str(path)], Sizes(), "fp16", setup), "tvm")
    backend = TvmBackend(setup, TvmBackend.detect_host(setup, 1))
    definition = backend.define(softmax.task, softmax.inputs)
    (exact,), (stalled,) = backend.references(softmax.task, definition, arrays(softmax.inputs))
    check = backend.check(softmax.task, definition, softmax.inputs)
    assert stalled.sum(dtype=float) > 1.2 * exact.sum()
    assert check.fault([exact]) is check.fault([stalled]) is None
    assert "never written" in check.fault([exact * np.nan]) and "off the" in check.fault([exact * 20])


def test_bf16_under_onnxruntime_is_refused_by_name_and_stores_no_failure(tmp_path, refusal):
    flags = products(tmp_path / "m.onnx", 1), "--runtime", "onnxruntime", "--dtype", "bf16"
    assert "no bf16 inputs" in refusal("profile", *flags, "--store", tmp_path / "store.db")
    assert "no bf16 inputs" in refusal("measure", *flags)
    assert not trials(tmp_path / "store.db")


def test_a_task_that_metaschedules_tiling_fails_on_still_gets_schedules():
    setup = Setup("tvm", "cpu", 1)
    runnables = runnable_tasks(read_models(["zoo:bert_base"], Sizes(), None, setup), "tvm")
    (embedding,) = (runnable for runnable in runnables if "Gather" in runnable.task.ops)
    backend = TvmBackend(setup, TvmBackend.detect_host(setup, 1))
    definition = backend.define(embedding.task, embedding.inputs)
    drawn = [backend.draw(definition, seed) for seed in (0, 1, 2, 3, 0)]
    assert drawn[0] == drawn[-1] and len(set(drawn) - {None}) > 1


def test_a_program_calls_the_same_exp_as_one_that_tvm_links(saved):
    """The C library keeps a slower one for programs that name no version."""
    setup = Setup("tvm", "cpu", 1)
    softmax = runnable_tasks(read_models([str(saved(CNN))], Sizes(), None, setup), "tvm")[-1]
    backend = TvmBackend(setup, TvmBackend.detect_host(setup, 1))
    definition = backend.define(softmax.task, softmax.inputs)
    assert b"libm.so" in backend.build(definition, backend.first_schedule(definition))


def test_random_operands_are_valid_indices_and_known_constants_keep_their_values():
    graph = graph_of(
        model("g (int64[500] i, float[1] p) => (float[500,4] y) { g = Gather(w, i) y = Pow(g, p) }", w=(7, 4))
    )
    indices, power = (operand.array(0) for operand in operands_of(graph, ["i", "p"], {"p": np.array([2.0])}))
    assert (set(indices.tolist()), power.tolist(), power.dtype) == (set(range(7)), [2], np.float32)


def test_the_check_passes_rounding_and_catches_a_wrong_edge_or_order():
    right = np.random.default_rng(0).random((600, 502), np.float32)
    check, edge = Check((), (), (sketch(right),), 0.003), right.copy()
    edge[-1, -30:] = 0
    assert check.fault([right * np.float32(1.0005)]) is None
    assert all("off the reference" in check.fault([wrong]) for wrong in (edge, right[::-1], right.T))
