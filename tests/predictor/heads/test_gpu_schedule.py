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


def costs_of(device, **columns):
    """Of a kernel of one leaf."""
    figures = {"starts_kernel": 1, "blocks": 1, "threads": 32, "trips": 1, **columns}
    return schedule_costs(np.log2(1 + np.array([[[figures.get(name, 0) for name in NAMES]]])), device)


def times(device, **columns):
    """In cycles."""
    costs = costs_of(device, **columns)
    return {part: (costs.features[f"sm.share.{part}"] * costs.base).item() * device.boost_mhz for part in PARTS}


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


def test_a_small_block_has_only_64_registers_a_thread_on_amd():
    kernel = {"threads": 64, "operations": 2, "kernel_local_bytes": 96 * 4}
    assert times(find_device("mi50"), **kernel)["spills"] > 0
    assert times(find_device("v100"), **kernel)["spills"] == 0


def test_loads_issue_beside_the_arithmetic_on_v100_but_not_on_mi50():
    def slowdown(name):
        kernel = {"threads": 256, "trips": 1e5, "operations": 2}
        return (
            times(find_device(name), **kernel, shared_requests=5e4)["issue"]
            / times(find_device(name), **kernel)["issue"]
        )

    assert [slowdown("v100"), slowdown("mi50")] == pytest.approx([1, 1.5], abs=0.01)


def test_half_a_wavefront_takes_the_memory_turns_of_a_whole_one():
    def turns(name, threads):
        return times(find_device(name), threads=threads, shared_turns=100)["shared"]

    assert [turns("mi50", 32), turns("mi50", 64), turns("v100", 32)] == pytest.approx([200, 200, 100])


def test_the_features_that_stored_predictors_read_stay_those_of_a_generic_sm():
    costs = costs_of(find_device("mi50"), threads=64, operations=2, kernel_local_bytes=96 * 4)
    assert costs.features["share.spills"] == 0
    assert np.exp(costs.features["log_needed_registers"]) == pytest.approx((10 + 96) / 255)


def test_a_schedule_at_the_edge_of_its_registers_is_picked_with_caution():
    def caution(name, totals):
        return costs_of(find_device(name), threads=498, kernel_local_bytes=totals * 4, live_bytes=18 * 4).caution.item()

    assert caution("mi50", 48) > 1
    assert [caution("mi50", 14), caution("v100", 48)] == [1, 1]
