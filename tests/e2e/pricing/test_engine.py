"""Which kernels each term of an engine applies to, and what the shipped constants do outside their rows."""

import json
import shutil

import pytest

import cdmpp
from cdmpp.e2e.case import Case
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.pricing.engine_terms import TERMS
from cdmpp.e2e.pricing.in_model import kernels_of, table_of
from cdmpp.e2e.pricing.price import price
from cdmpp.e2e.runtimes import find_runtime, runtime_names
from cdmpp.predictor.trained import SHIPPED, shipped_predictor
from cdmpp.predictor.workload import KINDS
from cdmpp.zoo.catalogue import catalogue
from cdmpp.zoo.dtypes import DTYPES
from cdmpp.zoo.lookup import find_device
from helpers import graph_of, model
from networks import mlp


def conv(groups=1, activation="Relu"):
    body = f"c = Conv<group = {groups}>(x, w)  y = {activation}(c)"
    return model(f"g (float[1,64,32,32] x) => (float[] y) {{ {body} }}", w=(64, 64 // groups, 3, 3))


MULTIPLIED = model("g (float[1,16,32,32] x) => (float[] y) { y = Conv<group = 16>(x, w) }", w=(96, 1, 3, 3))
NORM = model("g (float[1,16,8,8] x) => (float[] y) { y = BatchNormalization(x, w, w, w, w) }", w=(16,))
JOINED = model("g (float[8,64] a, float[8,64] b) => (float[] y) { c = Concat<axis = 1>(a, b)  y = Sigmoid(c) }")
ROTARY = model("g (float[8,64] a, float[8,64] b) => (float[] y) { n = Neg(a)  c = Concat<axis = 1>(n, b)  y = Sigmoid(c) }")  # fmt: skip
WINDOWS = model("g (float[8,7,8,7,96] x) => (float[] y) { t = Transpose<perm = [0,2,1,3,4]>(x)  y = Softmax(t) }")
ATTENTION = model("g (float[8,12,512,64] q) => (float[] y) { y = Attention(q, q, q) }", opset=23)


def kernels_in(proto, name, dtype):
    estimator = choose_estimator(device := find_device(name))
    precision, pricer = estimator.runtime.precision(Case(dtype=dtype), device), estimator.pricer(device)
    flow = Cutter(graph_of(proto)).cut(precision.storage, estimator.runtime, 0).flow
    return kernels_of(flow, price(flow, precision, pricer), precision, pricer)


@pytest.mark.parametrize(
    ("proto", "device", "dtype", "expected"),
    [
        (conv(), "a100", "fp16", "convolution"),
        (conv(), "a100", "tf32", "convolution"),
        (conv(), "a100", "int8", "convolution"),
        (conv(activation="HardSwish"), "a100", "fp16", "convolution activation"),
        (conv(64), "a100", "fp16", "convolution"),
        (conv(64), "t4", "fp16", "convolution old-depthwise"),
        (conv(64), "jetson-nano", "fp16", "convolution old-depthwise jetson-depthwise jetson-launch"),
        (conv(4), "t4", "fp32", "convolution grouped group-launches"),
        (conv(4), "a100", "fp16", "convolution grouped"),
        (MULTIPLIED, "a100", "fp16", "convolution group-launches"),
        (mlp((64, 64)), "a100", "int8", "int8-product"),
        (NORM, "t4", "fp16", "old-norm"),
        (NORM, "a100", "fp16", ""),
        (conv(4), "mi50", "fp32", "convolution grouped"),
        (conv(), "v100", "fp16", "convolution old-tensor"),
        (conv(), "jetson-agx-orin", "fp16", "convolution"),
        (ATTENTION, "a100", "fp16", "head"),
        (ATTENTION, "t4", "fp16", "head old-tensor old-attention"),
        (WINDOWS, "a100", "fp16", "rearranging"),
        (JOINED, "a100", "fp16", ""),
        (JOINED, "t4", "fp16", "old-concatenation"),
        (ROTARY, "t4", "fp16", ""),
    ],
)
def test_each_term_names_its_kernels(proto, device, dtype, expected):
    (kernel,) = kernels_in(proto, device, dtype)
    assert {name for name, term in TERMS.items() if term.of(kernel)} == set(expected.split())


@pytest.fixture
def time_of():
    def run(case, **constants):
        return table_of(case, TERMS, with_traits=False).times_us(constants).item()

    return run


def test_terms_add_and_the_floor_holds(time_of):
    case = kernels_in(JOINED, "jetson-nano", "fp16")
    alone = case[0].price
    assert time_of(case) == alone.latency_us
    constants = {"old-concatenation": 0.5, "jetson-launch": 5, "head": 9}
    assert time_of(case, **constants) == pytest.approx(1.5 * alone.latency_us + 2 * 5)
    assert time_of(case, **{"old-concatenation": -9}) == alone.roof.floor


@pytest.mark.parametrize("device", ["t4", "a100", "h100", "rtx-4090", "mi300x"])
def test_a_large_depthwise_window_is_bound_by_its_loads(device):
    def estimate(side):
        body = f"y = Conv<group = 192, pads = {[side // 2] * 4}>(x, w)"
        layer = model(f"g (float[32,192,28,28] x) => (float[] y) {{ {body} }}", w=(192, 1, side, side))
        return cdmpp.estimate(layer, device, dtype="fp16")

    times = [estimate(side).latency_ms for side in (3, 7, 13, 31)]
    at_peak_ms = 2 * estimate(31).macs / find_device(device).peak_tflops["fp32"] / 1e9
    assert times == sorted(times) and times[-1] > 1.5 * at_peak_ms


@pytest.mark.parametrize("batch", [1, 32])
def test_an_mi300x_runs_mobilenet_quicker_than_a_t4(batch):
    amd, t4 = (cdmpp.estimate("zoo:mobilenet_v2", x, batch=batch, dtype="fp16").latency_ms for x in ("mi300x", "t4"))
    assert amd < t4


def test_attention_in_32_bits_moves_its_scores_through_memory(time_of):
    wide, half = (kernels_in(ATTENTION, "a100", dtype) for dtype in ("tf32", "fp16"))
    scores_bytes = 8 * 12 * 512 * 512 * 4
    assert time_of(wide) > 4 * scores_bytes / (find_device("a100").bandwidth_gbs * 1e3)
    assert time_of(half) == half[0].price.latency_us


def test_every_shipped_constant_has_two_sources_and_keeps_its_limits():
    fitted = shipped_predictor().card["whole_models"]["vendor"]
    assert list(fitted["constants"]) == list(TERMS)
    for name, term in TERMS.items():
        assert len(fitted["support"][name]) >= 2, name
        assert term.limits[0] <= fitted["constants"][name] <= term.limits[1], name


@pytest.mark.parametrize("constants", [None, {"all": 0, "joined": 1.5, "tf32": 0.7}], ids=["none", "other ones"])
def test_a_predictor_without_these_constants_gets_the_shipped_ones(tmp_path, constants):
    card = json.loads((shutil.copytree(SHIPPED, tmp_path / "mine") / "card.json").read_text())
    card["engine"] = card.pop("whole_models")["vendor"] | {"constants": constants} if constants else {}
    card.pop("whole_models", None)
    (tmp_path / "mine/card.json").write_text(json.dumps(card))
    assert cdmpp.estimate(conv(64), "t4", predictor=tmp_path / "mine").latency_ms == cdmpp.estimate(conv(64), "t4").latency_ms  # fmt: skip


@pytest.mark.parametrize(("batch", "published_ms"), [(1, 1.03), (8, 1.76), (32, 4.40), (256, 29.69)])
def test_resnet50_in_tf32_on_an_a100(batch, published_ms):
    """The times are from NVIDIA's DeepLearningExamples."""
    result = cdmpp.estimate("zoo:resnet50", "a100", batch=batch)
    assert (result.dtype, result.latency_ms) == ("tf32", pytest.approx(published_ms, rel=0.2))


@pytest.mark.parametrize("name", ["zoo:resnet50", "zoo:bert_base"])
def test_an_a10_beats_an_a10g_in_tf32(name):
    assert cdmpp.estimate(name, "a10", batch=32).latency_ms < cdmpp.estimate(name, "a10g", batch=32).latency_ms


def test_a_product_that_waits_for_memory_is_no_slower_in_tf32():
    tf32, fp32 = (cdmpp.estimate(mlp((8192, 8192), rows=()), "a100", dtype=x) for x in ("tf32", "fp32"))
    assert tf32.latency_ms < 1.5 * tf32.kernels[0].bytes / (find_device("a100").bandwidth_gbs * 1e6)
    assert tf32.latency_ms < 1.1 * fp32.latency_ms


def test_a_concatenation_costs_one_copy_at_most():
    joined = model(
        "g (float[64,65536] a, float[64,65536] b) => (float[] y) { c = Concat<axis = 1>(a, b)  y = Relu(c) }"
    )
    plain = model("g (float[64,131072] c) => (float[] y) { y = Relu(c) }")
    for device in catalogue():
        ratio = cdmpp.estimate(joined, device).latency_ms / cdmpp.estimate(plain, device).latency_ms
        assert ratio <= (1.01 if device.is_modern else 2.1), device.name


def test_a_convolution_with_few_weights_starts_about_as_quickly_as_a_product():
    image = model("g (float[1,16,7,7] x) => (float[] y) { y = Conv(x, w) }", w=(16, 16, 1, 1))
    rows = model("g (float[49,16] x) => (float[] y) { y = MatMul(x, w) }", w=(16, 16))
    assert cdmpp.estimate(image, "h100").latency_ms < 1.2 * cdmpp.estimate(rows, "h100").latency_ms


def test_two_groups_cost_little_more_than_alone(time_of):
    case = kernels_in(conv(2), "t4", "fp16")
    assert time_of(case, grouped=3) < 1.2 * time_of(case)


@pytest.mark.parametrize("runtime", runtime_names())
def test_no_term_has_the_name_of_a_calibrations_trait(runtime):
    assert {*KINDS, *DTYPES, "all", "light", "short", "memory-bound", "residual"} - {"rows", "attention"} & find_runtime(runtime).terms.keys() == set()  # fmt: skip
