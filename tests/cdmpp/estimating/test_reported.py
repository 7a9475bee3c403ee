"""Small models of the kinds that people have reported, each with a figure that follows from its shapes."""

import shlex

import pytest

from helpers import SHARED, needs_shared, shared_rows

FOLDER = SHARED / "models/reported"
CASES = shared_rows("models/reported/cases.csv")


@needs_shared
@pytest.mark.parametrize("case", CASES, ids=[row["name"] for row in CASES])
def test_a_reported_model_gets_its_figure(case, cli_json):
    def figure(file):
        return cli_json("estimate", FOLDER / file, "--device", "a100", *shlex.split(case["args"]))[case["field"]]

    expected = figure(case["twin"]) if case["twin"] else float(case["expected"])
    assert figure(case["file"]) == pytest.approx(expected, rel=float(case["tolerance"]), abs=0)
