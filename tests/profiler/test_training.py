"""Training's machinery, on invented timings. Its predictors are thrown away, and say nothing about accuracy."""

import itertools
import json

import numpy as np
import pytest

import cdmpp
from cdmpp.predictor.export import to_onnx
from cdmpp.predictor.fit import as_measured, fit
from cdmpp.predictor.inputs import INPUT_NAMES
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.workload import Attention, MatMul, Workload
from cdmpp.profiler.dataset import to_samples
from cdmpp.profiler.selection import select, split_of, usable
from cdmpp.profiler.store import Measurement, open_store
from cdmpp.profiler.training import train_predictor
from cdmpp.zoo.catalogue import find_device

SHAPES = [MatMul(1, m, n, k) for m, n, k in itertools.product([1, 16, 100, 512, 4096], repeat=3)]
SMALL = Settings(members=1, epochs=3, batch=64, width=16, hidden=16, layers=1)


def rows_of(source, device, overhead=0.0, shapes=SHAPES):
    """Each takes twice its base, plus the harness's overhead."""
    spec = find_device(device)
    times = (2 * roofline(Workload(shape, "fp16"), spec).base + overhead for shape in shapes)
    return [
        Measurement(hash((source, device, i)), source, spec, "vendor", "", shape, "fp16", "none", "", time)
        for i, (shape, time) in enumerate(zip(shapes, times, strict=True))
    ]


def quiet(stage, done, total):
    pass


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "store.db"
    with open_store(path, create=True) as opened:
        opened.add(rows_of("mine", "a100") + rows_of("mine", "t4"))
    return path


def test_the_command_makes_a_predictor_that_estimates(store, tmp_path, cli_json):
    report = cli_json("train", "--store", store, "--out", tmp_path, "--epochs", 2, "--members", 1)
    assert set(report["errors"]) == {"validation", "test", "validation, chip left out"}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["CARD.md", "card.json", "network.onnx"]
    card = json.loads((tmp_path / "card.json").read_text())
    assert str(tmp_path.parent) not in card["command"]
    assert card["sources"]["mine"]["rows"] == 2 * sum(split_of(shape) == "train" for shape in SHAPES)
    mine = cli_json("estimate", "zoo:bert_base", "--device", "t4", "--predictor", tmp_path)
    assert mine["estimator_id"] != cdmpp.estimate("zoo:bert_base", "t4").estimator_id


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
    samples = to_samples(rows_of("aiconfigurator", "a100") + rows_of("neusight", "a100", overhead=30), quiet)
    fitted = fit(samples, Settings(epochs=120, batch=64, width=16, hidden=32, layers=1, learning_rate=0.02), seed=0)
    assert np.median(abs(as_measured([fitted], samples) / samples.latency_us - 1)) < 0.05
    assert np.median(np.exp(fitted.log_ratio(samples.inputs))[len(SHAPES) :]) == pytest.approx(2, rel=0.1)


def test_the_exported_network_equals_the_trained_one_and_the_seed_matters():
    import onnxruntime

    samples = to_samples(rows_of("mine", "t4", shapes=[*SHAPES[:20], Attention(1, 2, 2, 8, 8, 64, 64)]), quiet)
    members = [fit(samples, SMALL, seed) for seed in (0, 1)]
    first, second = (member.log_ratio(samples.inputs) for member in members)
    session = onnxruntime.InferenceSession(to_onnx([member.network for member in members], samples.inputs))
    (exported,) = session.run(None, {name: getattr(samples.inputs, name) for name in INPUT_NAMES})
    np.testing.assert_allclose(exported, (first + second) / 2, atol=1e-5)
    assert not np.allclose(first, second)


def test_selection_keeps_a_rare_device_whole():
    chosen = select(rows_of("mine", "a100") + rows_of("mine", "t4", shapes=SHAPES[:10]), 50, seed=0)
    assert (len(chosen), sum(row.device.name == "t4" for row in chosen)) == (50, 10)


def test_a_shape_and_its_twin_with_a_residual_share_a_split():
    assert [split_of(s) for s in SHAPES] == [split_of(MatMul(1, s.m, s.n, s.k, residuals=1)) for s in SHAPES]
    assert {split_of(shape) for shape in SHAPES} == {"train", "validation", "test"}


def test_rows_that_no_engine_would_show_are_counted_out():
    good = rows_of("mine", "t4")[0]
    kept, dropped = usable([good, good._replace(dtype="bf16"), good._replace(latency_us=1e6)])
    assert (kept, sorted(dropped.values())) == ([good], [1, 1])


def test_a_missing_or_tiny_store_is_refused(store, tmp_path, refusal):
    assert "There is no store" in refusal("train", "--store", tmp_path / "none.db", "--out", tmp_path)
    assert "too few" in refusal("train", "--store", store, "--out", tmp_path, "--rows", 5)
