"""Fitting and scoring gradients, on invented timings that say nothing about accuracy."""

import itertools
import shutil

import pytest
from timings import kernel_rows, quiet, write_store

from cdmpp.predictor.gradients import gradient_factors
from cdmpp.predictor.trained import Predictor, shipped_predictor
from cdmpp.predictor.workload import Conv, ConvGradient, Workload
from cdmpp.profiler.training.dataset import load_datasets
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

FACTORS = {"input": 1.5, "weight": 3.0}
CONVOLUTIONS = [
    Conv(batch, channels, (size, size), (size, size), (3, 3), (1, 1), filters)
    for batch, channels, size, filters in itertools.product([1, 8, 64], [16, 64, 256], [7, 14, 28, 56], [32, 128, 512])
]
FORWARD = kernel_rows("mine", "a100", shapes=CONVOLUTIONS) + kernel_rows("mine", "t4", shapes=CONVOLUTIONS)
BACKWARD = [
    row._replace(id=row.id ^ number, shape=ConvGradient(**vars(row.shape), of=of), latency_us=row.latency_us * factor)
    for number, (of, factor) in enumerate(FACTORS.items(), 1)
    for row in FORWARD
]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("gradients") / "store.db", FORWARD + BACKWARD, [])


def learned_factors(folder):
    workloads = [Workload(ConvGradient(**vars(CONVOLUTIONS[50]), of=of), "fp16") for of in FACTORS]
    weights = Predictor(folder).gradient_entry["weights"]
    return dict(zip(FACTORS, gradient_factors(weights, workloads, find_device("mi100")), strict=True))


def test_gradients_are_fitted_alone_on_the_shipped_network(store, tmp_path, cli_json):
    errors = cli_json("train", "--store", store, "--out", tmp_path, "--gradients")["errors"]["gradients"]
    left_out = errors["nvidia, validation and test, chip left out"]
    assert left_out["mape"] < 0.03 < 0.3 < left_out["mape_as_forward"]
    assert learned_factors(tmp_path) == pytest.approx(FACTORS, rel=0.03)
    mine, shipped = Predictor(tmp_path), shipped_predictor()
    assert mine.fingerprint == shipped.fingerprint and mine.gradient_fingerprint != shipped.gradient_fingerprint
    assert mine.card | {"gradients": None} == shipped.card | {"gradients": None}


def test_a_stored_predictor_keeps_its_network(store, tmp_path, cli_json):
    folder = shutil.copytree(ROOT / "tests/stored/0.1/my-predictor", tmp_path / "mine")
    before = Predictor(folder).fingerprint
    cli_json("train", "--store", store, "--out", folder, "--gradients")
    assert Predictor(folder).fingerprint == before
    assert learned_factors(folder) == pytest.approx(FACTORS, rel=0.03)


def test_plain_training_fits_them_too_but_hides_them_from_the_network(store, tmp_path, cli_json):
    (data,), _ = load_datasets(store, 10_000, 0, quiet)
    assert {row.id for row in data.rows} == {row.id for row in FORWARD}
    cli_json("train", "--store", store, "--out", tmp_path, "--epochs", 1, "--members", 1)
    assert learned_factors(tmp_path) == pytest.approx(FACTORS, rel=0.03)


@pytest.mark.parametrize("rows", [FORWARD, BACKWARD])
def test_gradients_need_their_forward_times(rows, tmp_path, refusal):
    path = write_store(tmp_path / "store.db", rows, [])
    assert "too few" in refusal("train", "--store", path, "--out", tmp_path / "out", "--gradients")
    assert not (tmp_path / "out").exists()


def test_another_runtime_has_no_gradients(store, tmp_path, refusal):
    assert "--runtime tvm" in refusal("train", "--store", store, "--out", tmp_path, "--gradients", "--runtime", "tvm")


@pytest.mark.parametrize("split", [(), ("--split", "record"), ("--split", "workload"), ("--split", "device")])
def test_evaluate_scores_each_direction(store, cli_json, split):
    report = cli_json("evaluate", "--store", store, "--gradients", *split)
    assert list(report["breakdown"]["kind"]) == ["conv, input gradient", "conv, weight gradient"]
    assert (report["records"] == len(BACKWARD)) == (split in ((), ("--split", "device")))
