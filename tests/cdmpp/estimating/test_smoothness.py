"""More work is never much quicker, and a better device never slower. benchmarks/cliffs.py sweeps far more."""

from dataclasses import replace
from itertools import accumulate

import pytest

import cdmpp
from cdmpp.zoo.lookup import find_device
from cdmpp.zoo.networks import cnns, transformers
from networks import mlp

DEVICES = ["a100", "t4", "rtx-4090", "mi250", "jetson-agx-orin"]
CNN, ENCODER = cnns.resnet((1, 1, 1, 1), True), transformers.bert(transformers.Size(1, 256, 4))


def largest_fall(times):
    return max(1 - time / most for time, most in zip(times, accumulate(times, max), strict=True))


def curves(cases):
    """For each device and dtype, the latency of each case."""
    found = {}
    for model, keywords in cases:
        for row in cdmpp.rank(model, DEVICES, dtype=["fp32", "fp16"], **keywords):
            found.setdefault((row.device, row.dtype), []).append(row.latency_ms)
    assert len(found) == 2 * len(DEVICES)
    return found.values()


@pytest.mark.parametrize(
    "cases",
    [
        [(CNN, {"batch": n}) for n in (*range(1, 10), 15, 16, 17, 31, 32, 33)],
        [(ENCODER, {"batch": 4, "dims": {"seq": n}}) for n in (1, 2, 7, 8, 15, 16, 17, 63, 64, 65, 127, 128, 129)],
        [(mlp((n,) * 3), {}) for n in range(32, 1100, 32)],
        [("zoo:resnet18", {"shapes": {"image": (n, 3, 32, 32)}}) for n in (1, 2, 4, 8, 16, 32)],
        [("zoo:resnet18", {"shapes": {"image": (1, 3, n, n)}}) for n in (32, 64, 96, 128)],
        [(mlp((4096,) * 3, rows=()), {"batch": n}) for n in (1, 2, 3, 4, 8, 16, 32)],
    ],
    ids=["batch", "sequence length", "width", "batch of small images", "image size", "batch of vectors"],
)
def test_latency_does_not_fall_as_the_work_grows(cases):
    assert max(map(largest_fall, curves(cases))) <= 0.03


def improved(device, figure, gain):
    if figure == "bandwidth":
        return replace(device, bandwidth_gbs=device.bandwidth_gbs * gain)
    peaks = {x: peak * (gain if figure in (x, "every peak") else 1) for x, peak in device.peak_tflops.items()}
    return replace(device, peak_tflops=peaks)


@pytest.mark.parametrize("figure", ["bandwidth", "every peak", "fp32", "fp16", "int8"])
@pytest.mark.parametrize("name", ["a100", "v100", "mi250"])
def test_a_better_spec_is_never_slower(name, figure):
    specs = [improved(find_device(name), figure, gain) for gain in (4, 2.1, 1.05, 1, 0.5)]
    for model, dims in ((CNN, {}), (ENCODER, {"seq": 128})):
        for dtype in ("fp32", "fp16", "int8"):
            times = [cdmpp.estimate(model, spec, batch=8, dims=dims, dtype=dtype).latency_ms for spec in specs]
            assert largest_fall(times) <= 0.01, dtype


def test_int8_with_a_low_peak_is_priced_as_asked_with_a_hint():
    result = cdmpp.estimate(CNN, improved(find_device("a100"), "int8", 0.1), dtype="int8")
    assert result.dtype == "int8" and any("--dtype fp16 may be quicker" in line for line in result.assumptions)
