"""A stored predictor is fed by the names of its features, so it outlasts new ones."""

import hashlib
import json
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
from timings import SMALL, kernel_rows, quiet, schedule_records

import cdmpp
from cdmpp.e2e.programs.program import Reference
from cdmpp.errors import DataError
from cdmpp.predictor import inputs as inputs_module
from cdmpp.predictor.ast.compact import COLUMNS, NAMES, CompactAst
from cdmpp.predictor.ast.cpu_leaves import cpu_ast
from cdmpp.predictor.heads import HEADS
from cdmpp.predictor.heads.cpu_library import LibraryCall
from cdmpp.predictor.inputs import FeatureNames, call_inputs, schedule_inputs
from cdmpp.predictor.learning.adapt import Recipe, adapt
from cdmpp.predictor.learning.export import to_onnx
from cdmpp.predictor.learning.fit import fit, predicted
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_frames, read_members, with_members
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import (
    SHIPPED,
    SHIPPED_FOR_CPUS,
    Predictor,
    format_1_features,
    run_network,
    shipped_predictor,
)
from cdmpp.predictor.workload import MatMul, Workload, reference_tiling
from cdmpp.profiler.training.dataset import kernel_dataset, schedule_dataset
from cdmpp.zoo.cpus import nominal_cpu
from helpers import ROOT

STORED = ROOT / "tests/stored/0.1"
STORED_CPU = STORED / "my-cpu/onnxruntime-61d12ed2b5"
FOLDERS = [SHIPPED, SHIPPED_FOR_CPUS, STORED / "my-predictor", STORED_CPU]


@pytest.fixture(scope="module")
def inputs():
    """For each head."""
    shapes = [MatMul(1, 64 * i, 96, 128) for i in range(1, 9)]
    cpus = [nominal_cpu(4, 32)] * len(shapes)
    calls = [LibraryCall("matmul", False, Workload(x, "fp32"), 4 * x.m * x.k, 0, 4 * x.m * x.n, x.n) for x in shapes]
    found = (
        kernel_dataset(kernel_rows("mine", "t4"), quiet, with_programs=True).samples.inputs,
        schedule_dataset(schedule_records("t4")[:40], quiet, Counter()).samples.inputs,
        call_inputs(calls, cpus),
        schedule_inputs([cpu_ast(Reference(x, reference_tiling(x)).tree()) for x in shapes], cpus),
    )
    return {x.head: x for x in found}


def with_new_features(inputs, place=1):
    """As a later version would make them: with a further leaf column, task feature and device feature."""
    names = FeatureNames(*((*own[:place], "new", *own[place:]) for own in inputs.names))
    tables = {
        field: np.insert(getattr(inputs, field), own.index("new"), 7, axis=-1) for field, own in names._asdict().items()
    }
    return replace(inputs, names=names, **tables)


@pytest.mark.parametrize("place", [0, 3, 1000])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_new_feature_changes_no_time_of_a_stored_predictor(inputs, folder, place):
    predictor = Predictor(folder)
    for own in map(inputs.get, predictor.runtimes):
        np.testing.assert_array_equal(predictor.predict(with_new_features(own, place)), predictor.predict(own))


def test_a_new_feature_changes_no_estimate(monkeypatch):
    def estimates():
        cases = [("t4", None), ("t4", STORED / "my-predictor"), ("cpu", None), (STORED / "my-cpu", None)]
        return [cdmpp.estimate(STORED / "model.onnxtxt", device, predictor=own).to_dict() for device, own in cases]

    before = estimates()
    for name in ("target_features", "device_features", "call_features"):
        make = getattr(inputs_module, name)
        monkeypatch.setattr(inputs_module, name, lambda *args, make=make: {"new": 7.0} | make(*args))
    assert estimates() == before


@pytest.mark.parametrize("head", HEADS)
def test_a_new_feature_changes_no_adaptation(inputs, head):
    predictor = shipped_predictor(SHIPPED_FOR_CPUS if HEADS[head].on_cpu else SHIPPED)

    def adapted(own):
        samples = Samples.of(own, 3 * own.base_us)
        starts = read_members(predictor, samples)
        members = [adapt(starts[0], samples, own, Recipe(most_steps=2), 0), *starts[1:]]
        return with_members(predictor, members), predicted(members, own).latency_us.tolist()

    assert adapted(with_new_features(inputs[head])) == adapted(inputs[head])


def test_a_new_head_on_a_kept_transformer_reads_new_features_but_no_new_leaf_column(inputs):
    later = with_new_features(inputs["vendor"], 1000)
    frame = read_frames(shipped_predictor(), without="vendor")[0]
    settings = replace(frame.settings, epochs=1, growth_weight=0)
    network = fit([Samples.of(later, later.base_us)], settings, 0, frame=frame).network
    names = network.head("vendor").names
    assert names == later.names._replace(leaves=shipped_predictor().features["tvm"].leaves)
    outputs = run_network(onnxruntime.InferenceSession(to_onnx([network])), later.select(names))
    np.testing.assert_allclose(later.prediction(outputs), predicted([network], later), rtol=1e-3)


def test_caution_moves_the_pick_and_not_the_latency(inputs):
    own = inputs["tvm"]
    safe, risky = (shipped_predictor().predict(replace(own, caution=np.full(len(own), x))) for x in (1.0, 2.0))
    np.testing.assert_array_equal(risky.latency_us, safe.latency_us)
    np.testing.assert_allclose(risky.cautious_us, 2 * safe.cautious_us)


def test_each_column_has_a_name_of_its_own(inputs):
    for own in inputs.values():
        assert [len(set(own.names.task)), len(set(own.names.device))] == [own.task.shape[1], own.device.shape[1]]
        assert len(set(own.names.leaves)) == len(own.names.leaves) <= COLUMNS


def test_the_features_of_format_1_never_change():
    assert hashlib.sha256(json.dumps(format_1_features()).encode()).hexdigest()[:12] == "681175f9fead"


@pytest.mark.parametrize(("runtime", "device"), [("vendor", "t4"), ("tvm", "t4"), ("tvm", "cpu")])
def test_a_feature_that_this_version_lacks_is_named(tmp_path, runtime, device):
    shutil.copytree(SHIPPED_FOR_CPUS if device == "cpu" else SHIPPED, tmp_path, dirs_exist_ok=True)
    card = json.loads((tmp_path / "card.json").read_text())
    for names in card["features"].values():
        names["task"][-1] = "from_the_future"
    (tmp_path / "card.json").write_text(json.dumps(card))
    with pytest.raises(cdmpp.Error, match="'from_the_future', which this version of cdmpp lacks"):
        cdmpp.estimate(STORED / "model.onnxtxt", device, runtime=runtime, predictor=tmp_path)
    (tmp_path / "card.json").write_text(json.dumps(card | {"features": {}}))
    with pytest.raises(DataError, match="does not name the features"):
        Predictor(tmp_path)


def test_a_stored_ast_keeps_its_figures_under_their_names():
    stored = NAMES[:0:-1]
    ast = CompactAst(np.arange(len(stored), 0, -1, dtype=np.float32)[None], (1,))
    read = CompactAst.from_bytes(ast.to_bytes(), len(stored)).rearranged(stored, NAMES)
    assert read.leaves[0, : len(NAMES)].tolist() == list(range(len(NAMES)))


def test_settings_keep_the_keys_of_a_released_card():
    stored = Predictor(STORED / "my-predictor").card["settings"]
    assert Settings.from_card(stored).to_card().items() >= stored.items()
    own = replace(SMALL, by_head=HEADS | {"tvm": HEADS["tvm"]._replace(beta=1, percentage_loss=False, task_noise=2)})
    assert Settings.from_card(own.to_card()) == own
