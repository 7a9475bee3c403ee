"""Training's machinery, on invented timings. Its predictors are thrown away, and say nothing about accuracy."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from timings import SHAPES, SMALL, kernel_rows, quiet, schedule_records, schedules_of, write_store

import cdmpp
from cdmpp.errors import DataError
from cdmpp.predictor.heads import HEADS
from cdmpp.predictor.heads.library import MISALIGNMENTS, TARGETS, Resources
from cdmpp.predictor.learning.export import to_onnx
from cdmpp.predictor.learning.fit import as_measured, fit, predicted
from cdmpp.predictor.learning.growth import growing_pairs
from cdmpp.predictor.settings import LABELS, Settings
from cdmpp.predictor.trained import run_network
from cdmpp.predictor.workload import Attention, MatMul
from cdmpp.profiler.training.dataset import kernel_dataset
from cdmpp.profiler.training.identity import kernel_identity
from cdmpp.profiler.training.run import train_predictor
from cdmpp.profiler.training.selection import select_kernels, select_schedules, usable
from networks import mlp


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    kernels = kernel_rows("mine", "a100") + kernel_rows("mine", "t4")
    return write_store(tmp_path_factory.mktemp("training") / "store.db", kernels, schedule_records("t4"))


def test_the_command_makes_a_predictor_that_estimates(store, tmp_path, cli_json):
    report = cli_json("train", "--store", store, "--out", tmp_path, "--epochs", 2, "--members", 1)
    assert set(report["errors"]["vendor"]) == {"validation", "test", "validation, chip left out"}
    assert set(report["errors"]["tvm"]) == {"validation", "test"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["CARD.md", "card.json", "network.onnx"]
    card = json.loads((tmp_path / "card.json").read_text())
    assert str(tmp_path.parent) not in card["command"]
    trained = sum(kernel_identity(shape, "fp16").draw < 0.8 for shape in SHAPES)
    assert card["runtimes"]["vendor"]["sources"]["mine"]["rows"] == 2 * trained
    for runtime in ("vendor", "tvm"):
        mine = cli_json("estimate", "zoo:bert_base", "--device", "t4", "--runtime", runtime, "--predictor", tmp_path)
        assert mine["evidence"] == "kernels"
        assert mine["estimator_id"] != cdmpp.estimate("zoo:bert_base", "t4", runtime=runtime).estimator_id


def test_keeping_tvm_trains_the_vendor_head_alone(store, tmp_path, cli_json, refusal):
    def estimates():
        return [cdmpp.estimate(mlp(), "t4", runtime=x, predictor=tmp_path).latency_ms for x in ("vendor", "tvm")]

    command = "train", "--store", store, "--out", tmp_path, "--members", 1
    cli_json(*command, "--epochs", 1)
    before, keep = estimates(), ("--keep-tvm", tmp_path)
    assert "Add --runtime vendor" in refusal(*command, *keep)
    assert "--members 1" in refusal(*command, *keep, "--runtime", "vendor", "--members", 2)
    cli_json(*command, *keep, "--runtime", "vendor", "--epochs", 2)
    vendor, tvm = estimates()
    assert vendor != before[0] and tvm == pytest.approx(before[1], rel=1e-5)
    assert "--epochs 1" in (text := (tmp_path / "CARD.md").read_text()) and "--epochs 2" in text


def test_a_log_of_one_workload_trains_a_predictor_for_tvm_alone(tmp_path, cli, refusal):
    store = write_store(tmp_path / "store.db", [], schedule_records("t4", SHAPES[-1:], 80))
    result = cli("train", "--store", store, "--out", tmp_path, "--epochs", 1, "--members", 1)
    assert (result.exit_code, "too few workloads" in result.stderr) == (0, True)
    assert cdmpp.estimate("zoo:bert_base", "t4", predictor=tmp_path).runtime == "tvm"
    flags = "--device", "t4", "--predictor", tmp_path, "--runtime", "vendor"
    assert "no basis for the vendor runtime" in refusal("estimate", "zoo:bert_base", *flags)


def test_an_interrupted_run_resumes_to_the_same_predictor(store, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("Training", 2):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_predictor(store, tmp_path / "resumed", SMALL, interrupt)
    seen = []
    resumed = train_predictor(store, tmp_path / "resumed", SMALL, lambda stage, done, total: seen.append((stage, done)))
    assert next(done for stage, done in seen if stage == "Training") == 2
    assert resumed["network_sha256"] == train_predictor(store, tmp_path / "whole", SMALL, quiet)["network_sha256"]


def test_a_harness_overhead_is_learned_and_kept_out_of_the_prediction():
    rows = kernel_rows("aiconfigurator", "a100") + kernel_rows("neusight", "a100", overhead=30)
    samples = kernel_dataset(rows, quiet).samples
    fitted = fit([samples], Settings(epochs=120, batch=64, width=16, hidden=32, learning_rate=0.02), seed=0)
    assert np.median(abs(as_measured([fitted], samples).latency_us / samples.latency_us - 1)) < 0.05
    bare, with_overhead = np.split(samples.latency_us, 2)
    short, ours = with_overhead > 2 * bare, predicted([fitted.network], samples.inputs).latency_us[len(SHAPES) :]
    assert np.median((ours / bare)[short]) == pytest.approx(1, rel=0.1)


def test_each_growing_pair_is_one_kernel_with_more_work_and_the_same_alignment():
    smaller, larger = growing_pairs(2000)
    flags = slice(len(Resources._fields), len(Resources._fields) + MISALIGNMENTS)
    assert (larger.base_us >= smaller.base_us).all() and (larger.base_us > 1.1 * smaller.base_us).mean() > 0.3
    assert (larger.device == smaller.device).all() and (larger.task[:, flags] == smaller.task[:, flags]).all()


def test_only_a_measured_target_gets_weights():
    fitted = fit([kernel_dataset(kernel_rows("mine", "t4"), quiet).samples], SMALL, seed=0)
    learned = fitted.network.head("vendor").device_encoder.weight.any(dim=0).tolist()
    assert [target for target, own in zip(TARGETS, learned, strict=True) if own] == ["sm_75"]


def test_a_floor_that_a_source_has_on_one_chip_alone_counts_as_overhead():
    rows = [kernel_rows("miopen", device, overhead=12, shapes=SHAPES[:1])[0] for device in ("mi300x", "mi210")]
    high, usual = kernel_dataset(rows, quiet).samples.overhead_limit_us
    assert high > 12 and usual == 0


@pytest.mark.parametrize("label", LABELS)
def test_every_label_transform_learns_the_latencies(label):
    samples = schedules_of("t4").samples
    fitted = fit([samples], replace(SMALL, epochs=25, hidden=32, label=label), seed=0)
    assert np.median(abs(as_measured([fitted], samples).latency_us / samples.latency_us - 1)) < 0.2


def test_box_cox_refuses_a_constant_latency():
    with pytest.raises(DataError, match="two different latencies"):
        fit([schedules_of("t4").samples.take(slice(1))], replace(SMALL, label="box-cox"), seed=0)


def test_a_device_far_slower_than_its_base_is_learned():
    samples = schedules_of("t4").samples
    slow = replace(samples, latency_us=500 * samples.latency_us)
    fitted = fit([slow], replace(SMALL, epochs=40, hidden=32), seed=0)
    assert np.median(abs(as_measured([fitted], slow).latency_us / slow.latency_us - 1)) < 0.2


@pytest.mark.parametrize(("percentage", "factor"), [(True, 1), (False, 2)])
def test_the_percentage_loss_guesses_low_where_one_program_has_two_times(percentage, factor):
    """Of 4 times of 1 and 6 of 2, the median is 2, and 1 has the lowest MAPE."""
    samples = schedules_of("t4").samples.take(np.zeros(200, np.intp))
    torn = replace(samples, latency_us=samples.latency_us * np.where(np.arange(200) < 80, 1, 2))
    by_head = {"tvm": HEADS["tvm"]._replace(percentage_loss=percentage)}
    fitted = fit([torn], replace(SMALL, epochs=60, by_head=by_head), seed=0)
    assert as_measured([fitted], samples).latency_us[0] / samples.latency_us[0] == pytest.approx(factor, rel=0.15)


@pytest.mark.parametrize("label", ["resources", "box-cox"])
def test_the_exported_network_equals_the_trained_one_and_the_seed_matters(label):
    rows = kernel_rows("mine", "t4", shapes=[*SHAPES[:20], Attention(1, 2, 2, 8, 8, 64, 64)])
    training = [kernel_dataset(rows, quiet).samples, schedules_of("t4").samples]
    members = [fit(training, replace(SMALL, label=label), seed) for seed in (0, 1)]
    session = onnxruntime.InferenceSession(to_onnx([member.network for member in members]))
    for inputs in (samples.inputs for samples in training):
        first, second = (member.outputs(inputs) for member in members)
        ratio, margin = run_network(session, inputs).T
        np.testing.assert_allclose(ratio, (first + second)[:, 0] / 2, atol=1e-4)
        # Of two values, the mean plus the standard deviation is the larger.
        cautious = np.maximum(*(outputs[:, 0] + outputs[:, 1].clip(min=0) for outputs in (first, second)))
        np.testing.assert_allclose(ratio + margin, cautious, atol=1e-4)
        assert not np.allclose(first, second)


def test_selection_keeps_a_rare_device_whole():
    chosen = select_kernels(kernel_rows("mine", "a100") + kernel_rows("mine", "t4", shapes=SHAPES[:10]), 50, seed=0)
    assert (len(chosen), sum(row.device.name == "t4" for row in chosen)) == (50, 10)


def test_selection_thins_the_tasks_with_many_schedules():
    records = schedule_records("t4", SHAPES[-1:], 80) + schedule_records("t4", SHAPES[-2:-1], 5)
    assert sorted(Counter(record.workload for record in select_schedules(records, 25, seed=0)).values()) == [5, 20]


def test_a_shape_and_its_twin_with_a_residual_share_a_split():
    draws = [kernel_identity(shape, "fp16").draw for shape in SHAPES]
    assert draws == [kernel_identity(MatMul(1, s.m, s.n, s.k, residuals=1), "fp32").draw for s in SHAPES]
    assert len(set(draws)) == len(SHAPES)


def test_rows_that_no_engine_would_show_are_counted_out():
    good = kernel_rows("mine", "t4")[0]
    kept, dropped = usable([good, good._replace(dtype="bf16"), good._replace(latency_us=1e6)])
    assert (kept, sorted(dropped.values())) == ([good], [1, 1])


def test_a_missing_or_tiny_store_is_refused(store, tmp_path, refusal):
    assert "There is no store" in refusal("train", "--store", tmp_path / "none.db", "--out", tmp_path)
    assert "too few" in refusal("train", "--store", store, "--out", tmp_path, "--rows", 5)
