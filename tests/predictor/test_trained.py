"""The shipped predictor."""

import random
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from cdmpp.errors import DataError
from cdmpp.predictor.heads.library import TILING
from cdmpp.predictor.inputs import NO_PROGRAM, Query, library_inputs
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.trained import SHIPPED, Predictor, shipped_predictor
from cdmpp.predictor.workload import Attention, Conv, MatMul, Pointwise, Pool, Rows, Workload
from cdmpp.profiler.training.card import card_text
from cdmpp.zoo.catalogue import catalogue
from cdmpp.zoo.lookup import find_device

PRODUCT = MatMul(1, 2048, 1024, 1024)


def query(shape, device="a100", dtype="fp16"):
    return Query(Workload(shape, dtype), NO_PROGRAM, find_device(device))


def predict_all(queries):
    return shipped_predictor().predict(library_inputs(queries)).latency_us


def predict(query):
    return predict_all([query])[0]


@pytest.mark.parametrize("change", [{"device": "t4"}, {"dtype": "fp32"}, {"dtype": "int8"}])
def test_device_and_dtype_each_change_the_prediction(change):
    assert predict(query(PRODUCT, **change)) != pytest.approx(predict(query(PRODUCT)), rel=0.01)


def test_a_kernel_is_slower_if_only_one_tiling_suits_it():
    inputs = library_inputs([query(PRODUCT)])
    tilings = np.char.startswith(inputs.names.task, TILING)
    lone = replace(inputs, task=np.where(tilings, 5 * inputs.task, inputs.task))
    assert shipped_predictor().predict(lone).latency_us > 1.02 * shipped_predictor().predict(inputs).latency_us


def test_misalignment_only_slows_a_kernel_down():
    for device in ("a100", "t4", "mi250"):
        times = predict_all([query(MatMul(1, 2048, 1024, k), device) for k in (1024, 1028, 1030, 1031)])
        assert times[-1] > times[0] and all(times[1:] > 0.99 * times[:-1])


def test_the_device_reaches_the_network_and_not_only_the_base():
    known = query(PRODUCT, "t4")
    unnamed = known._replace(device=replace(known.device, target=""))
    assert predict(known) != pytest.approx(predict(unnamed), rel=0.01)


def test_a_target_that_was_never_measured_gets_what_holds_on_all():
    known = query(PRODUCT)
    times = predict_all([known._replace(device=replace(known.device, target=x)) for x in ("", "sm_87", "sm_999")])
    assert times == pytest.approx(times[0], rel=1e-5)


@pytest.mark.parametrize("device", ["a100", "t4", "mi300x"])
def test_odd_channels_cost_at_most_three_times_as_much(device):
    convs = (Conv(16, channels, (28, 28), (28, 28), (3, 3), (1, 1), channels) for channels in (69, 96))
    odd, padded = predict_all([query(conv, device, "int8") for conv in convs])
    assert odd < 3.1 * padded


@pytest.mark.parametrize("device", ["a100", "h100", "t4", "mi210", "mi300x"])
def test_no_harness_floor_reaches_a_tiny_kernel(device):
    assert predict(query(MatMul(1, 64, 64, 64), device)) < 8


def test_a_prediction_does_not_depend_on_its_companions():
    together = predict_all([query(PRODUCT), query(Attention(1, 8, 8, 64, 64, 64, 64))])
    assert together[0] == pytest.approx(predict(query(PRODUCT)), rel=1e-5)


def random_shapes(count):
    draw = random.Random(0)

    def size(bits):
        return round(2 ** draw.uniform(0, bits))

    for _ in range(count):
        side, kernel, channels = size(9), draw.choice([1, 3, 7]), size(11)
        window = (size(8), channels, (side, side), (side, side), (kernel, kernel), (1, 1))
        yield from (Conv(*window, size(11)), Conv(*window, channels, channels), Pool(*window))
        yield MatMul(size(8), size(16), size(16), size(16))
        yield Attention(size(8), 8, draw.choice([1, 8]), size(13), size(13), 64, 64)
        yield from (Rows(size(20), size(14), 2, 1, draw.random() < 0.5), Pointwise(n := size(33), n))


def test_no_kernel_goes_under_the_hard_floor():
    bases = [query(shape) for shape in random_shapes(12)]
    for device in catalogue():
        queries = [
            q._replace(workload=Workload(q.workload.shape, t), device=device) for q in bases for t in device.dtypes
        ]
        for q, predicted in zip(queries, predict_all(queries), strict=True):
            roof = roofline(q.workload, device)
            assert 0 < roof.floor <= predicted < 60 * roof.base, q.workload


def test_the_floor_of_a_large_product_is_the_peak():
    # 2 * 8192**3 operations at 312 TFLOPS.
    roof = roofline(Workload(MatMul(1, 8192, 8192, 8192), "fp16"), find_device("a100"))
    assert (roof.floor, roof.bound(roof.base)) == (pytest.approx(3524.1, rel=1e-4), "compute")


def test_the_floor_of_a_large_copy_is_the_bandwidth_less_one_l2():
    roof = roofline(Workload(Pointwise(2**30, 2**30), "fp16"), find_device("a100"))
    assert (roof.floor, roof.bound(roof.base)) == (pytest.approx((2**32 - 40 * 2**20) / 2039e3), "memory")


def test_the_card_credits_its_sources_and_matches_the_catalogue():
    predictor = shipped_predictor()
    assert (SHIPPED / "CARD.md").read_text() == card_text(predictor.card)
    assert predictor.runtimes == ("vendor", "tvm")
    for runtime, entry in predictor.card["runtimes"].items():
        assert all(source["licence"] != "not stated" for source in entry["sources"].values())
        gpus = [device for device in catalogue() if device.name in entry["devices"]]
        assert len(entry["devices"]) == len(gpus)
        assert all(predictor.measured(device, runtime) for device in gpus)
    assert sum(path.stat().st_size for path in SHIPPED.iterdir()) < 10e6
    assert not any(node.metadata_props or node.doc_string for node in onnx.load(SHIPPED / "network.onnx").graph.node)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("network.onnx", b"", "damaged"),
        ("card.json", b"[", "not a predictor's card"),
        ("card.json", b'{"format_version": 2, "program_version": 1}', "another version"),
    ],
)
def test_a_damaged_predictor_is_refused(tmp_path, name, content, message):
    shutil.copytree(SHIPPED, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        Predictor(tmp_path)
