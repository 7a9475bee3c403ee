"""Which kernels each constant of an engine applies to."""

import functools
import math

import pytest

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.engine import FACTORS, TERMS, engine_view, in_engine
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.price import price
from cdmpp.zoo.finding import find_device
from helpers import graph_of, model
from networks import mlp


def conv(channels, groups=1):
    text = f"g (float[1,{channels},32,32] x) => (float[] y) {{ y = Conv<group = {groups}>(x, w) }}"
    return model(text, w=(64, channels // groups, 3, 3))


JOINED = model("g (float[8,64] a, float[8,64] b) => (float[] y) { c = Concat<axis = 1>(a, b)  y = Sigmoid(c) }")
ROTARY = model("g (float[8,64] a, float[8,64] b) => (float[] y) { n = Neg(a)  c = Concat<axis = 1>(n, b)  y = Sigmoid(c) }")  # fmt: skip
ATTENTION = model("g (float[1,4,128,64] q) => (float[] y) { y = Attention(q, q, q) }", opset=23)


def prices_of(proto, name, dtype):
    precision = choose_precision(dtype, device := find_device(name), "vendor")
    flow = Cutter(graph_of(proto)).cut(precision.storage, "vendor", 0).flow
    return price(flow, precision, estimator := choose_estimator(device)), precision, estimator


@pytest.mark.parametrize(
    ("proto", "device", "dtype", "expected"),
    [
        (conv(64), "a100", "fp16", set()),
        (conv(64, 64), "a100", "fp16", set()),
        (conv(64, 64), "t4", "fp16", {"old-depthwise"}),
        (conv(64, 4), "t4", "fp32", {"old-grouped"}),
        (conv(64, 4), "mi50", "fp32", set()),
        (conv(64), "v100", "fp16", {"old-tensor"}),
        (conv(64), "v100", "fp32", set()),
        (conv(64), "a100", "tf32", {"tf32"}),
        (conv(64), "jetson-agx-orin", "fp16", {"jetson"}),
        (ATTENTION, "a100", "fp16", {"head"}),
        (JOINED, "a100", "fp16", {"joined"}),
        (ROTARY, "a100", "fp16", set()),
    ],
)
def test_each_constant_names_its_kernels(proto, device, dtype, expected):
    (kernel,) = engine_view(*prices_of(proto, device, dtype)).values()
    applied = {name for name, x in zip((*FACTORS, *TERMS), kernel.traits + kernel.terms_us, strict=True) if x}
    assert applied == expected | {"all"}


def time_of(case, **constants):
    (cost,) = in_engine(*case, dict.fromkeys((*FACTORS, *TERMS), 0) | constants).values()
    return cost.latency_us


def test_tf32_takes_its_factor_until_fp32_is_quicker():
    tf32, fp32 = (prices_of(mlp((4096, 4096)), "a100", dtype) for dtype in ("tf32", "fp32"))
    assert time_of(tf32, tf32=math.log(2)) == pytest.approx(2 * time_of(tf32))
    assert time_of(tf32, tf32=9, all=1) == pytest.approx(time_of(fp32, tf32=9, all=1))


def test_factors_multiply_terms_add_and_the_floor_holds():
    case = prices_of(JOINED, "jetson-nano", "fp16")
    (alone,), time = case[0].values(), functools.partial(time_of, case)
    assert time() == alone.latency_us
    assert time(all=math.log(2), joined=math.log(3), tf32=9, jetson=5) == pytest.approx(6 * alone.latency_us + 5)
    assert time(all=-9) == alone.roof.floor
