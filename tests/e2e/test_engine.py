"""Which kernels each constant of an engine applies to."""

import math

import pytest

from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.engine import FACTORS, TERMS, engine_view, in_engine
from cdmpp.e2e.estimator import choose_estimator
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.price import price
from cdmpp.zoo.finding import find_device
from helpers import graph_of, model


def conv(channels, groups=1):
    text = f"g (float[1,{channels},32,32] x) => (float[] y) {{ y = Conv<group = {groups}>(x, w) }}"
    return model(text, w=(64, channels // groups, 3, 3))


JOINED = model("g (float[8,64] a, float[8,64] b) => (float[] y) { c = Concat<axis = 1>(a, b)  y = Sigmoid(c) }")
ROTARY = model("g (float[8,64] a, float[8,64] b) => (float[] y) { n = Neg(a)  c = Concat<axis = 1>(n, b)  y = Sigmoid(c) }")  # fmt: skip
ATTENTION = model("g (float[1,4,128,64] q) => (float[] y) { y = Attention(q, q, q) }", opset=23)


def prices_of(proto, name, dtype):
    precision = choose_precision(dtype, device := find_device(name), "vendor")
    flow = Cutter(graph_of(proto)).cut(precision.storage, "vendor", 0).flow
    return price(flow, precision, choose_estimator(device)), device


@pytest.mark.parametrize(
    ("proto", "device", "dtype", "expected"),
    [
        (conv(64), "a100", "fp16", set()),
        (conv(3), "a100", "fp16", {"image"}),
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


def test_factors_multiply_terms_add_and_the_floor_holds():
    prices, device = prices_of(conv(3), "jetson-nano", "fp16")
    (alone,), nothing = prices.values(), dict.fromkeys((*FACTORS, *TERMS), 0)

    def time(**constants):
        return next(iter(in_engine(prices, device, nothing | constants).values())).latency_us

    assert time() == alone.latency_us
    assert time(all=math.log(2), image=math.log(3), joined=9, jetson=5) == pytest.approx(6 * alone.latency_us + 5)
    assert time(all=-9) == alone.roof.floor
