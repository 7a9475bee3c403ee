"""The base of a schedule, and the label that corrects it resource by resource."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from cdmpp.predictor.ast.compact import NAMES
from cdmpp.predictor.heads.gpu_schedule import Limits, schedule_costs
from cdmpp.predictor.learning.labels import ByResource
from cdmpp.zoo.lookup import find_device

PARTS = (*Limits._fields, "launch")


def times(device, **columns):
    """Of a kernel of one leaf, in cycles."""
    figures = {"starts_kernel": 1, "blocks": 1, "threads": 32, "trips": 1, **columns}
    costs = schedule_costs(np.log2(1 + np.array([[[figures.get(name, 0) for name in NAMES]]])), device)
    return {part: (costs.features[f"share.{part}"] * costs.base).item() * device.boost_mhz for part in PARTS}


def test_more_sms_hardly_speed_up_the_dispatch_of_empty_blocks():
    v100 = find_device("v100")
    cycles = [times(replace(v100, sm_count=count), blocks=1e6)["dispatch"] for count in (80, 160)]
    assert cycles == pytest.approx([2e6, 2e6], rel=0.04)


def test_totals_that_spill_on_nvidia_fit_on_amd():
    kernel = {"threads": 1024, "operations": 2, "kernel_local_bytes": 48 * 4}
    assert times(find_device("v100"), **kernel)["spills"] > 0
    assert times(find_device("mi50"), **kernel)["spills"] == 0


def test_a_factor_matters_only_on_a_resource_that_the_kernel_waits_for():
    shares = torch.tensor([{"dram": 0.9, "issue": 0.1, "launch": 0.1}.get(part, 0.0) for part in PARTS])

    def ratio(doubled):
        outputs = torch.tensor([np.log(2) * (part == doubled) for part in PARTS])
        return float(ByResource()(outputs, shares, torch.zeros(2)).exp())

    assert [ratio(part) for part in (None, "issue", "dram", "launch")] == pytest.approx([1, 1, 1.9, 1.1], abs=0.001)
