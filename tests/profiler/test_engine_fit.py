"""Fitting an engine's constants. The invented times exercise the machinery, and say nothing about accuracy."""

import importlib
import math

import numpy as np
import pytest

import cdmpp
from cdmpp.e2e.engine import FACTORS, TERMS, InEngine
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.profiler.engine_fit import EngineFit, Timed
from cdmpp.zoo.finding import find_device
from helpers import ROOT, SHARED, needs_shared, shared_rows


def rows(source, device, slowdown=1.0):
    """A pass over a concatenation takes twice its time alone."""
    for i in range(1, 21):
        times = {"all": 100.0 * i, "joined": 50.0 * (21 - i)}
        kernels = [
            InEngine(time, time, 0, tuple(x in ("all", trait) for x in FACTORS), (0,) * len(TERMS))
            for trait, time in times.items()
        ]
        measured = slowdown * (times["all"] + 2 * times["joined"] + 30)
        yield Timed(source, f"family{i % 2}", find_device(device), measured, kernels, kernels, 30, 0)


def test_the_constants_are_found_and_the_others_left_alone():
    constants = EngineFit([*rows("a", "t4"), *rows("b", "a100")]).card_entry()["constants"]
    assert constants == pytest.approx(dict.fromkeys(constants, 0) | {"joined": math.log(2)}, abs=0.01)


@pytest.mark.parametrize("by", ["source", "chip"])
def test_a_row_is_scored_by_a_fit_that_never_saw_its_group(by):
    fit = EngineFit([*rows("a", "t4"), *rows("b", "h100", 3), *rows("b", "h200", 3)])
    ratios = fit.left_out_us(by) / fit.measured
    assert ratios == pytest.approx([3] * 20 + [1 / 3] * 40, rel=0.05)


def test_a_source_is_not_inside_an_interval_of_its_own_making():
    fit = EngineFit([*rows("a", "t4"), *rows("b", "a100"), *rows("c", "v100"), *rows("odd", "l4", 4)])
    assert not fit.inside("whole-model")[fit.groups["source"] == "odd"].any()
    assert fit.intervals()["whole-model"][1] == pytest.approx(4, rel=0.05)


@needs_shared
def test_the_benchmarks_score_what_a_user_is_told(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    some, graphs = shared_rows("data/models/latencies.csv")[::45], SHARED / "data/models/graphs"
    some += [row for row in shared_rows("data/models/latencies.csv") if row["dtype"] == "tf32"][::7]
    columns = ("source", "file", "batch", "seq", "dtype", "device", "latency_ms")
    table = tmp_path / "latencies.csv"
    table.write_text("\n".join(map(",".join, [columns, *([row[x] for x in columns] for row in some)])))
    cases = importlib.import_module("published").read_cases(table, graphs, shipped_predictor())
    constants = shipped_predictor().card["engine"]["constants"]
    scored = EngineFit([case.timed for case in cases]).estimates_us(np.array([*constants.values(), 0]))
    for (row, _, _), time in zip(cases, scored, strict=True):
        sizes = {"batch": int(row["batch"]), "dims": {"seq": int(row["seq"])} if row["seq"] else {}}
        told = cdmpp.estimate(graphs / row["file"], row["device"], dtype=row["dtype"], **sizes)
        assert told.latency_ms == pytest.approx(time / 1e3, rel=1e-4)
