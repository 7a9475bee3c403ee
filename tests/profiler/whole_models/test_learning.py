"""Whole models that teach the network. The invented times exercise the machinery, and say nothing about accuracy."""

from collections import Counter

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.ir.records import Memo
from cdmpp.e2e.pricing.gpu_library import GpuLibraryPricer
from cdmpp.e2e.pricing.interval import TIME_CLASSES
from cdmpp.predictor.inputs import library_inputs
from cdmpp.predictor.learning.fit import Fitted
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_members
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.profiler.store import open_store
from cdmpp.profiler.training.run import KernelsOnly
from cdmpp.profiler.whole_models.folds import grouped_folds
from cdmpp.profiler.whole_models.intervals import class_intervals
from cdmpp.profiler.whole_models.learning import ModelLearning
from cdmpp.profiler.whole_models.samples import samples_of

CASES = [(model, batch) for model in ("zoo:vit_b_16", "zoo:bert_base") for batch in (16, 32)]


def quiet(*_):
    pass


@pytest.fixture
def store_of(tmp_path, cli_json):
    def write(slowdowns, runtime="vendor", cases=CASES):
        """By source."""
        lines = [
            f"{model},{batch},fp16,a100,{runtime},{source},"
            f"{slowdown * cdmpp.estimate(model, 'a100', batch=batch, dtype='fp16', runtime=runtime).latency_ms}"
            for source, slowdown in slowdowns.items()
            for model, batch in cases
        ]
        (tmp_path / "t.csv").write_text("\n".join(["model,batch,dtype,device,runtime,source,latency_ms", *lines]))
        cli_json("import", tmp_path / "t.csv", "--store", tmp_path / "s.db")
        return tmp_path / "s.db"

    return write


def samples_in(path):
    with open_store(path) as store:
        return samples_of(store, store.model_times(), None, quiet, Counter(), to_learn=True)


@pytest.mark.parametrize("runtime", ["vendor", "torch-eager"])
def test_a_model_is_repriced_as_another_network_would_price_it(store_of, runtime, monkeypatch):
    path = store_of({"a": 1}, runtime, [("zoo:mobilenet_v2", 512)])
    (sample,) = samples_in(path)
    constants, ratios = sample.given | shipped_predictor().card["whole_models"][runtime]["constants"], 1.3
    times_us = GpuLibraryPricer._times_us
    monkeypatch.setattr(GpuLibraryPricer, "_times_us", lambda *args: [ratios * x for x in times_us(*args)])
    monkeypatch.setattr("cdmpp.e2e.pricing.gpu_library._SCORED", Memo(1000))
    expected = samples_in(path)[0].model.total_us(constants)
    repriced = sample.dependence.repriced(sample.model, np.full(len(sample.dependence.queries), ratios))
    gain = (ratios - 1) * sample.dependence.slopes_us(sample.model, constants).sum()
    assert [repriced.total_us(constants), sample.model.total_us(constants) + gain] == pytest.approx(
        [expected] * 2, 0.02
    )


def learned(path, tmp_path):
    predictor = shipped_predictor()
    inputs = library_inputs([x for x in samples_in(path)[0].dependence.queries if x.workload.shape.kind == "rows"])
    kernels = Samples.of(inputs, predictor.predict(inputs).latency_us)
    members = [Fitted(read_members(predictor, kernels)[0], {"vendor": np.array([0.5])})]
    settings = Settings(model_steps=20, model_rate=0.3, growth_weight=0)
    final, entries = ModelLearning(path, None, quiet)(KernelsOnly(predictor, members, kernels, settings, tmp_path))
    return final is not members, entries


def test_the_network_learns_what_every_source_shows(store_of, tmp_path):
    changed, entries = learned(store_of(dict.fromkeys("abcdefghij", 1.6)), tmp_path)
    trial = entries["learning_from_models"]
    assert changed and trial["kept"] and trial["mape_after"] < 0.95 * trial["mape_before"]
    assert entries["whole_models"]["vendor"]["errors"]["source"]["mape"] == pytest.approx(trial["mape_after"], abs=1e-3)


def test_what_does_not_carry_over_to_another_source_is_undone(store_of, tmp_path):
    changed, entries = learned(store_of({"a": 1.6, "b": 0.7}), tmp_path)
    assert not changed and not entries["learning_from_models"]["kept"]


def test_a_group_stays_in_one_fold_across_runtimes():
    groups = [f"s{i % 8}" for i in range(64)]
    folds = grouped_folds(groups, ["vendor"] * 32 + ["torch-eager"] * 32)
    assert len(set(zip(groups, folds, strict=True))) == 8 and set(folds) == set(range(5))


def test_a_class_of_time_that_errs_more_gets_a_wider_range():
    random = np.random.default_rng(0)
    shares = np.eye(len(TIME_CLASSES))[np.arange(2000) % 2]
    ratios = np.exp(random.normal(0, shares[:, 0] * 0.1 + shares[:, 1] * 0.4))
    narrow, wide = (class_intervals(shares, ratios)[name] for name in TIME_CLASSES[:2])
    assert narrow == pytest.approx((0.88, 1.14), abs=0.03) and wide[0] < 0.68 and wide[1] > 1.5
