"""The shipped factors, as the pricer applies them, on devices and shapes that no measured gradient has."""

import json
import shutil

import numpy as np
import pytest

from cdmpp.e2e.pricing.gpu_library import GpuLibraryPricer
from cdmpp.errors import DataError
from cdmpp.predictor.gradients import LEAST_FACTOR, MOST_FACTOR
from cdmpp.predictor.trained import SHIPPED, Predictor, shipped_predictor
from cdmpp.predictor.workload import ConvGradient, Workload, parse_shape
from cdmpp.zoo.lookup import find_device
from helpers import ROOT

# channels, size, kernel, stride, filters and groups
LAYERS = {
    "stem": (3, 224, 7, 2, 64, 1),
    "patches": (3, 224, 16, 16, 768, 1),
    "3x3": (128, 28, 3, 1, 128, 1),
    "strided 3x3": (128, 56, 3, 2, 128, 1),
    "1x1": (1024, 14, 1, 1, 256, 1),
    "narrow 1x1": (16, 112, 1, 1, 16, 1),
    "strided 1x1": (256, 56, 1, 2, 512, 1),
    "squeeze": (1152, 1, 1, 1, 48, 1),
    "grouped": (256, 28, 3, 1, 256, 32),
    "depthwise": (144, 56, 3, 1, 144, 144),
    "strided depthwise": (96, 112, 3, 2, 96, 96),
    "wide depthwise": (256, 28, 31, 1, 256, 256),
}
BATCHES = [2**power for power in range(12)]


def gradient(layer, batch, of):
    channels, size, kernel, stride, filters, groups = LAYERS[layer]
    windows = ((x, x) for x in (size, size // stride, kernel, stride))
    return ConvGradient(batch, channels, *windows, filters, groups, of=of)


def times_us(shapes, device="a100", dtype="fp16"):
    parts = [(None, Workload(shape, dtype)) for shape in shapes]
    return np.array([x.latency_us for (x,) in GpuLibraryPricer(shipped_predictor()).score(parts, find_device(device))])


@pytest.mark.parametrize(("device", "dtype"), [("a100", "tf32"), ("h100-sxm", "fp16"), ("mi300x", "bf16")])
@pytest.mark.parametrize("of", ConvGradient.directions)
def test_factors_are_bounded_and_a_larger_batch_is_never_much_quicker(device, dtype, of):
    for layer in LAYERS:
        shapes = [gradient(layer, batch, of) for batch in BATCHES]
        times = times_us(shapes, device, dtype)
        factors = times / times_us([shape.forward for shape in shapes], device, dtype)
        assert factors.min() >= LEAST_FACTOR and factors.max() <= MOST_FACTOR, layer
        assert (times / np.maximum.accumulate(times)).min() > 0.9, layer


def test_a_stride_slows_the_input_gradient():
    shapes = [gradient(layer, 64, "input") for layer in ("3x3", "strided 3x3")]
    plain, strided = times_us(shapes) / times_us([shape.forward for shape in shapes])
    assert 0.8 < plain < 1.3 and strided > 1.4 * plain


def test_a_forward_convolution_takes_as_long_beside_its_gradients():
    shape = gradient("3x3", 8, "weight")
    assert times_us([shape, shape.forward])[1] == pytest.approx(times_us([shape.forward])[0])


def test_a_stored_shape_of_no_known_direction_is_refused():
    with pytest.raises(ValueError, match="bias"):
        parse_shape('["ConvGradient",1,8,[9,9],[7,7],[3,3],[1,1],8,1,[1,1],0,"bias"]')


def test_a_predictor_without_factors_has_the_shipped_ones():
    stored = Predictor(ROOT / "tests/stored/0.1/my-predictor")
    assert "gradients" not in stored.card
    assert stored.gradient_fingerprint == shipped_predictor().gradient_fingerprint


@pytest.mark.parametrize("fit", [{"unknown": 1}, {"launch": -1}, {"launch": "1"}, None])
def test_damaged_weights_are_refused(tmp_path, fit):
    path = shutil.copytree(SHIPPED, tmp_path / "mine") / "card.json"
    card = json.loads(path.read_text())
    card["gradients"]["weights"]["amd"]["input"] = fit
    path.write_text(json.dumps(card))
    with pytest.raises(DataError, match="gradients' weights"):
        Predictor(path.parent)
