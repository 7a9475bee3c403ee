"""Fusion on graphs as PyTorch's exporter really writes them."""

import pytest
import torch

import cdmpp
from helpers import assert_tasks_match_onnxruntime


@pytest.mark.filterwarnings("ignore")
def test_an_encoder_layer_is_at_most_eight_kernels_and_can_be_re_batched():
    layer = torch.nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True).eval()
    one, three = (torch.onnx.export(layer, (torch.zeros(n, 10, 32),), verbose=False).model_proto for n in (1, 3))
    exported, rebatched = cdmpp.estimate(three, "a100", strict=True), cdmpp.estimate(one, "a100", batch=3)
    assert len(exported.kernels) <= 8
    assert exported.macs == rebatched.macs == 3 * 10 * (8 * 32**2 + 2 * 10 * 32)
    assert_tasks_match_onnxruntime(three)
