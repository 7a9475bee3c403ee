"""Fitting an engine's constants. The invented times exercise the machinery, and say nothing about accuracy."""

import importlib

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.pricing.engine import TERMS
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.profiler.engine_fit import EngineFit, Kernels, Timed
from cdmpp.zoo.lookup import find_device
from helpers import ROOT, SHARED, needs_shared


def rows(source, device, slowdown=1.0, depthwise=1.0, copies=0, stated=False):
    """A depthwise convolution takes `depthwise` times its time alone on top, and a time holds `copies` transfers."""
    for i in range(1, 21):
        alone, transfer = np.array([1000.0 * i, 500.0 * (21 - i)]), 4000.0 * (i % 3)
        terms = np.outer([0, alone[1]], [name == "old-depthwise" for name in TERMS])
        kernels = Kernels(alone, np.zeros(2), terms, np.zeros(1))
        measured = slowdown * (alone.sum() + depthwise * alone[1] + 30) + copies * transfer
        yield Timed(source, f"family{i % 2}", find_device(device), measured, kernels, kernels, 30, transfer, stated)


def constants_of(*sources):
    return EngineFit([row for source in sources for row in source]).constants(np.ones(20 * len(sources), bool))


def test_the_constants_are_found_and_the_others_left_alone():
    constants = constants_of(rows("a", "t4"), rows("b", "v100"))
    assert constants == pytest.approx(dict.fromkeys(TERMS, 0) | {"old-depthwise": 1}, abs=0.05)


def test_one_source_alone_moves_no_constant():
    assert set(constants_of(rows("a", "t4", depthwise=3)).values()) == {0}


@pytest.mark.parametrize("habit", [{"slowdown": 1.5}, {"depthwise": 4}, {"copies": 1}], ids=str)
def test_a_habit_stays_with_its_source_even_if_that_has_most_rows(habit):
    odd = list(rows("odd", "t4", **habit)) * 4
    fit = EngineFit([*rows("a", "t4"), *rows("b", "v100"), *rows("c", "p100"), *odd])
    assert fit.constants(fit.measured > 0)["old-depthwise"] == pytest.approx(1, abs=0.3)


def test_only_a_stated_copy_counts_in_an_estimate():
    fit = EngineFit([*rows("a", "t4"), *rows("b", "v100"), *rows("c", "p100", copies=1, stated=True)])
    own = fit.groups["source"] == "c"
    assert fit.left_out_us("source")[own] == pytest.approx(fit.measured[own], rel=0.03)


@pytest.mark.parametrize("by", ["source", "chip"])
def test_a_row_is_scored_by_a_fit_that_never_saw_its_group(by):
    fit = EngineFit([*rows("a", "t4"), *rows("b", "v100"), *rows("c", "h100", depthwise=5), *rows("c", "h200", 3)])
    assert fit.left_out_us(by)[40:] == pytest.approx([*fit.measured[:20]] * 2, rel=0.03)


def test_a_source_is_not_inside_an_interval_of_its_own_making():
    fit = EngineFit([*rows("a", "t4"), *rows("b", "a100"), *rows("c", "v100"), *rows("odd", "l4", 4)])
    assert not fit.inside("whole-model")[fit.groups["source"] == "odd"].any()
    assert fit.intervals()["whole-model"][1] == pytest.approx(4, rel=0.05)


@needs_shared
def test_the_benchmarks_score_what_a_user_is_told(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    published = importlib.import_module("published")
    every = published.read_rows(SHARED / "data")
    some = every[::50] + [row for row in every if row["dtype"] == "tf32"][::14] + every[-1:]
    cases = published.cases_of(some, shipped_predictor())
    constants = np.array(list(shipped_predictor().card["engine"]["constants"].values()))
    for (row, _, _), time in zip(cases, EngineFit([case.timed for case in cases]).estimates_us(constants), strict=True):
        sizes = published.sizes_of(row)
        told = cdmpp.estimate(row["file"], row["device"], dtype=row["dtype"], batch=sizes.batch, dims=sizes.dims)
        copies = told.transfer_ms if row["includes_transfer"] == "yes" else 0
        assert told.latency_ms + copies == pytest.approx(time / 1e3, rel=1e-4)
