"""Fitting an engine's constants. The invented times exercise the machinery, and say nothing about accuracy."""

import numpy as np
import pytest

from cdmpp.e2e.pricing.engine_terms import TERMS
from cdmpp.e2e.pricing.in_model import CALL, KernelTable
from cdmpp.e2e.runtimes.vendor import RUNTIME as VENDOR
from cdmpp.profiler.store import ModelTime
from cdmpp.profiler.whole_models.fit import RuntimeFit, Sample
from cdmpp.profiler.whole_models.problem import TRANSFER, PricedModel
from cdmpp.zoo.lookup import find_device


def rows(source, device, slowdown=1.0, depthwise=1.0, copies=0, stated=False):
    """A depthwise convolution takes `depthwise` times its time alone on top, and a time holds `copies` transfers."""
    for i in range(1, 21):
        alone, transfer = np.array([1000.0 * i, 500.0 * (21 - i)]), 4000.0 * (i % 3)
        terms = dict.fromkeys((*VENDOR.terms, *VENDOR.habits), 0 * alone) | {"old-depthwise": alone * [0, 1]}
        measured = slowdown * (alone.sum() + depthwise * alone[1] + 30) + copies * transfer
        counts = {CALL: 1, TRANSFER: transfer}
        model = PricedModel(
            KernelTable(alone, 0 * alone, terms, {}, {}), np.ones(2), counts, measured, np.array([20.0, 0])
        )
        time = ModelTime(find_device(device), "vendor", "", "", {}, measured, source, f"family{i % 2}", "", stated)
        yield Sample(time, model)


def constants_of(*sources):
    return RuntimeFit(VENDOR, [row for source in sources for row in source]).constants(np.ones(20 * len(sources), bool))


def test_the_constants_are_found_and_the_others_left_alone():
    constants = constants_of(rows("a", "t4"), rows("b", "v100"))
    assert constants == pytest.approx(dict.fromkeys(TERMS, 0) | {"old-depthwise": 1}, abs=0.05)


def test_one_source_among_others_moves_no_constant():
    fit = RuntimeFit(VENDOR, [*rows("a", "t4", depthwise=3), *rows("b", "v100")])
    assert set(fit.constants(fit.groups["source"] == "a").values()) == {0}


def test_the_times_of_a_single_source_are_taken_as_they_are():
    assert constants_of(rows("mine", "t4", depthwise=3))["old-depthwise"] == pytest.approx(3, abs=0.1)


def test_an_interval_comes_from_sources_that_were_left_out():
    fit = RuntimeFit(VENDOR, [*rows("a", "t4"), *rows("b", "a100"), *rows("c", "v100"), *rows("odd", "l4", 4)])
    assert fit.intervals()["whole-model"][1] == pytest.approx(4, rel=0.05)


@pytest.mark.parametrize("habit", [{"slowdown": 1.5}, {"depthwise": 4}, {"copies": 1}], ids=str)
def test_a_habit_stays_with_its_source_even_if_that_has_most_rows(habit):
    odd = list(rows("odd", "t4", **habit)) * 4
    fit = RuntimeFit(VENDOR, [*rows("a", "t4"), *rows("b", "v100"), *rows("c", "p100"), *odd])
    assert fit.constants(fit.measured > 0)["old-depthwise"] == pytest.approx(1, abs=0.3)


def test_only_a_stated_copy_counts_in_an_estimate():
    fit = RuntimeFit(VENDOR, [*rows("a", "t4"), *rows("b", "v100"), *rows("c", "p100", copies=1, stated=True)])
    own = fit.groups["source"] == "c"
    assert fit.left_out_us("source")[own] == pytest.approx(fit.measured[own], rel=0.03)


@pytest.mark.parametrize("by", ["source", "chip"])
def test_a_row_is_scored_by_a_fit_that_never_saw_its_group(by):
    fit = RuntimeFit(
        VENDOR, [*rows("a", "t4"), *rows("b", "v100"), *rows("c", "h100", depthwise=5), *rows("c", "h200", 3)]
    )
    assert fit.left_out_us(by)[40:] == pytest.approx([*fit.measured[:20]] * 2, rel=0.03)
