"""`cdmpp calibrate --from`. The times here are made up: they test the fit and the reading, and say nothing of accuracy."""

import json
import shutil

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.pricing.in_model import CALL, COPY, KernelTable
from cdmpp.profiler.calibrating.from_timings import fit_to_times
from cdmpp.profiler.calibrating.timings import read_timings
from cdmpp.profiler.whole_models.problem import PricedModel
from cdmpp.zoo.lookup import find_device
from processes import Command, products

BASE = "jetson-agx-xavier"
CASES = [
    ("zoo:resnet18", 1),
    ("zoo:resnet18", 8),
    ("zoo:mobilenet_v2", 1),
    ("zoo:mobilenet_v2", 4),
    ("zoo:resnet18", 2),
]
CLEAN = "model,batch,dtype,latency_ms\nzoo:resnet18,1,fp16,2.5\nzoo:gpt2,8,fp32,1250.75\n"


def estimate(model, device, batch):
    return cdmpp.estimate(model, device, batch=batch, dtype="fp16")


def slower(path, factors):
    times = (
        factor * estimate(model, BASE, batch).latency_ms for (model, batch), factor in zip(CASES, factors, strict=False)
    )
    rows = (f"{model},{batch},fp16,{time:.4f}" for (model, batch), time in zip(CASES, times, strict=False))
    path.write_text("\n".join(["model,batch,dtype,latency_ms", *rows]))
    return path


def test_a_calibration_for_other_estimates_is_fitted_anew_to_its_times(tmp_path, cli_json):
    def rewritten(*models):
        """As a version would have left it whose estimates were e times too slow."""
        data = json.loads(written)
        entry = data["runtimes"]["vendor"]
        entry["about"]["basis"], entry["correction"]["all"] = "older", entry["correction"]["all"] - 1
        for row, model in zip(entry["about"]["timings"], models, strict=False):
            row["model"] = model
        path.write_text(json.dumps(data))
        result = estimate("zoo:resnet18", path.parent, 1)
        return result.latency_ms / fresh.latency_ms, [notice.code for notice in result.warnings]

    path = tmp_path / "board/device.json"
    cli_json(
        "calibrate", "board", "--base", BASE, "--from", slower(tmp_path / "t.csv", [1.6] * 2), "--out", path.parent
    )
    written, fresh = path.read_text(), estimate("zoo:resnet18", path.parent, 1)
    assert fresh.warnings == ()
    changed = products(tmp_path / "changed.onnx", 1)
    assert rewritten() == (pytest.approx(1, rel=1e-4), [])
    assert rewritten(str(changed)) == (pytest.approx(1, rel=0.1), ["stale-calibration"])
    assert rewritten(str(changed), "gone.onnx") == (pytest.approx(0.4, rel=0.15), ["stale-calibration"])


@pytest.mark.parametrize(("factors", "warned"), [([0.6, 1, 1.7], True), ([1.6] * 3, False), ([1] * 3, False)])
def test_a_calibration_that_is_worse_than_its_base_says_so(tmp_path, cli, factors, warned):
    result = cli("calibrate", "board", "--base", BASE, "--from", slower(tmp_path / "t.csv", factors))
    assert (result.exit_code, "predict each other worse" in result.stderr) == (0, warned)


def test_five_times_correct_the_estimate_of_another_model(tmp_path, cli_json):
    report = cli_json("calibrate", "My Board", "--base", BASE, "--from", slower(tmp_path / "t.csv", [1.6] * 5))
    assert report["error_before"]["mape"] == pytest.approx(1 - 1 / 1.6, abs=1e-3) and report["error"]["mape"] < 0.04
    before, after = (estimate("zoo:resnet50", device, 4) for device in (BASE, "my-board"))
    assert after.latency_ms == pytest.approx(1.6 * before.latency_ms, rel=0.05)
    assert (after.device, after.evidence) == ("my-board", "calibrated") and after.estimator_id != before.estimator_id
    assert sum(kernel.latency_us for kernel in after.kernels) < 1e3 * after.latency_ms
    assert "my-board" in [device["name"] for device in cli_json("devices")["devices"]]


def test_an_odd_time_moves_little_and_is_not_scored_by_a_fit_that_saw_it(tmp_path, cli, cli_json):
    command = "calibrate", "odd", "--base", BASE, "--from", slower(tmp_path / "t.csv", [1.2, 1.2, 1.2, 1.2, 12])
    odd = cli_json(*command)["timings"][-1]
    assert odd["left_out_ms"] == pytest.approx(odd["measured_ms"] / 10, rel=0.05)
    assert estimate("zoo:resnet50", "odd", 1).latency_ms == pytest.approx(
        1.2 * estimate("zoo:resnet50", BASE, 1).latency_ms, rel=0.1
    )
    assert "Line 6 is 12.0 times the estimate" in cli(*command).stderr


def test_the_folder_serves_wherever_it_is_copied(tmp_path, cli_json):
    cli_json("calibrate", "kept", "--base", BASE, "--from", slower(tmp_path / "t.csv", [2]), "--out", tmp_path / "a")
    before = estimate("zoo:resnet18", tmp_path / "a", 1)
    text = (tmp_path / "a/device.json").read_text()
    assert str(tmp_path) not in text
    shutil.move(tmp_path / "a", tmp_path / "b")
    (tmp_path / "b/device.json").write_text(text, "utf-8-sig", newline="\r\n")  # as git may check it out
    assert estimate("zoo:resnet18", tmp_path / "b", 1) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data | {"format_version": 2}, "it has format 2; this cdmpp reads 1"),
        (lambda data: data | {"runtimes": {"vendor": {}}}, "is damaged"),
        (
            lambda data: data | {"runtimes": {"vendor": data["runtimes"]["vendor"] | {"predictor": "../x"}}},
            "is damaged",
        ),
        (lambda data: [], "is not a calibrated device"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_and_kept(tmp_path, cli_json, refusal, damage, message):
    command = "calibrate", "kept", "--base", BASE, "--from", slower(tmp_path / "t.csv", [2]), "--out", tmp_path / "a"
    cli_json(*command)
    path = tmp_path / "a/device.json"
    path.write_text(text := json.dumps(damage(json.loads(path.read_text()))))
    assert message in refusal("estimate", "zoo:resnet18", "--device", tmp_path / "a")
    assert message in refusal(*command) and path.read_text() == text


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace(".", ",").encode(),
        CLEAN.upper().encode(),
        f"Times from trtexec\n\n{CLEAN},,,\n".replace("2.5", "2.5 ms").encode(),
        b"Latency us,Precision,Batch size,Model\n2500,half,1,zoo:resnet18\n1250750,float32,8,zoo:gpt2",
    ],
)
def test_a_table_as_people_save_it(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    rows = [timing[2:6] for timing in read_timings(tmp_path / "t.csv")]
    assert rows == [("zoo:resnet18", Sizes(1), "fp16", 2500), ("zoo:gpt2", Sizes(8), "fp32", 1250750)]


def test_paths_count_from_the_table_and_sizes_are_read(tmp_path):
    products(tmp_path / "m.onnx", 1)
    (tmp_path / "t.csv").write_text("model,latency_ms,dims,shapes\nm.onnx,1,seq = 8 past=4,x0:2x8")
    (timing,) = read_timings(tmp_path / "t.csv")
    assert (timing.model, timing.sizes) == (
        str(tmp_path / "m.onnx"),
        Sizes(None, {"seq": 8, "past": 4}, {"x0": [2, 8]}),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model,time\na,1", "needs a header with the columns model and latency_ms"),
        ("model,latency_ms\n", "has no times"),
        (CLEAN.replace("2.5", "0"), "line 2: latency_ms is '0'"),
        (CLEAN.replace("2.5", "nan"), "line 2: latency_ms is 'nan'"),
        (CLEAN.replace("2.5", '"2,500"'), "line 2: latency_ms is '2,500', which is not a clear number"),
        (CLEAN.replace(",8,", ",1.5,"), "line 3: batch is '1.5'"),
        (CLEAN.replace("fp32", "fp33"), "line 3: the dtype 'fp33'"),
        (CLEAN.replace("zoo:resnet18", "gone.onnx"), "line 2: "),
        (CLEAN.replace("2.5", "2,5"), "line 2: the number of cells"),
        ("model,latency_ms,device\nzoo:gpt2,1,t4\nzoo:gpt2,2,l4", "several devices: l4, t4"),
    ],
)
def test_a_bad_table_names_its_line_and_writes_nothing(tmp_path, refusal, text, message):
    (tmp_path / "t.csv").write_text(text)
    assert message in refusal(
        "calibrate", "bad", "--base", BASE, "--from", tmp_path / "t.csv", "--out", tmp_path / "out"
    )
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a100"], "is a built-in device"),
        (["../up"], "cannot name a device"),
        (["x", "--from", "t.csv"], "--base and --from go together"),
        (["x", "--from", "t.csv", "--base", "t4", "--minutes", 1], "--minutes applies to measuring"),
        (["x", "--runtime", "vendor"], "cannot run a vendor's engine"),
        (["x", "--batch", 2], "--batch applies to the models of --for"),
        (["x", "--dtype", "int8"], "quantised kernels are not measured"),
        (["x", "model.onnx"], "Models go after --for"),
        (["x", "--out", __file__], "is a file"),
    ],
)
def test_flags_that_cannot_apply(refusal, arguments, message):
    assert message in refusal("calibrate", *arguments)


def test_an_engine_that_copies_for_concatenations_is_learned():
    def network(kernels, each_us, copies):
        ones = np.ones(kernels)
        table = KernelTable(each_us * ones, 0 * ones, {}, {"all": ones}, {COPY: copies * ones})
        return PricedModel(table, ones, {CALL: 1}, kernels * (each_us + 1.5 + 10 * copies), ones)

    base, unseen = find_device(BASE), network(200, 20, 8)
    given = [network(20, 300, 0), network(50, 40, 0), network(100, 60, 0), network(30, 100, 0), network(120, 30, 4)]
    constants = fit_to_times(given, base, choose_estimator(base)).constants
    assert unseen.total_us(constants) == pytest.approx(unseen.measured_us, rel=0.1)


def test_a_padded_name_with_accents_is_found_in_an_ascii_locale(tmp_path, monkeypatch):
    products(tmp_path / "modèle.onnx", 2)
    (table := tmp_path / "t.csv").write_text("model,batch,latency_ms\nmodèle.onnx\0,8,0.1\nzoo:resnet18,1,5\n", "utf-8")
    for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
        monkeypatch.setenv(name, value)
    with Command("calibrate", "board", "--base", BASE, "--from", table, "--format", "json") as run:
        assert [row["model"] for row in run.json()["timings"]] == ["modèle.onnx", "zoo:resnet18"]


def test_a_forgotten_name_does_not_cost_a_table(project, refusal):
    for name in ("a.csv", "b.csv"):
        (project / name).write_text(CLEAN)
    assert "b.csv is a file" in refusal("calibrate", "--base", BASE, "--from", "a.csv", "b.csv")


PYTORCH_ROWS = {
    "train,sgd,fp16,autocast,nhwc,": {"train": True, "optimizer": "sgd", "dtype": "fp16", "autocast": True},
    "infer,,fp32,tf32-conv,nhwc,": {},
    "train,,fp16,whole,nhwc,plain": {"train": True, "dtype": "fp16", "attention": "plain"},
}


def test_a_rows_settings_are_honoured_and_stored_for_a_refit(tmp_path, cli_json):
    def estimates(device):
        options = {"batch": 32, "runtime": "torch-compile", "layout": "nhwc"}
        return np.array(
            [cdmpp.estimate("zoo:resnet18", device, **options, **x).latency_ms for x in PYTORCH_ROWS.values()]
        )

    before, folder = estimates("a10"), tmp_path / "mine"
    rows = (f"zoo:resnet18,32,compile,{cells},{1.5 * time}" for cells, time in zip(PYTORCH_ROWS, before, strict=True))
    header = "model,batch,runtime,mode,optimizer,dtype,precision,layout,attention,latency_ms"
    (tmp_path / "t.csv").write_text("\n".join([header, *rows]))
    result = cli_json("calibrate", "mine", "--base", "a10", "--from", tmp_path / "t.csv", "--out", folder)
    assert result["runtime"] == "torch-compile"
    np.testing.assert_allclose([row["before_ms"] for row in result["timings"]], before, rtol=0.01)
    np.testing.assert_allclose(fresh := estimates(folder), 1.5 * before, rtol=0.1)

    data = json.loads((folder / "device.json").read_text())
    data["runtimes"]["torch-compile"]["about"]["basis"] = "older"
    data["runtimes"]["torch-compile"]["correction"]["all"] -= 1
    (folder / "device.json").write_text(json.dumps(data))
    np.testing.assert_allclose(estimates(folder), fresh, rtol=0.02)


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (["eager,", "compile,"], (), "There are times under torch-compile"),
        (["eager,"], ("--runtime", "vendor"), "is a time under torch-eager, but --runtime is vendor"),
        ([",train"], ("--runtime", "vendor"), "line 2: --train applies to PyTorch"),
        (["jax,"], (), "line 2: runtime is 'jax'"),
    ],
)
def test_rows_of_another_runtime_are_refused(tmp_path, refusal, rows, flags, message):
    lines = ["model,latency_ms,runtime,mode", *(f"zoo:resnet18,5,{row}" for row in rows)]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert message in refusal("calibrate", "mine", "--base", "a10", "--from", tmp_path / "t.csv", *flags)
