"""ONNX's own operator test cases, and the page that lists the operators."""

import runpy

import onnx
import pytest

from cdmpp.e2e.operators.listing import page
from helpers import ROOT


def test_no_case_ends_in_a_traceback_and_nine_in_ten_estimate():
    assert runpy.run_path(str(ROOT / "benchmarks/operator_cases.py"))["main"]() == 0


@pytest.mark.skipif(not onnx.__version__.startswith("1.24."), reason="the page lists the operators of onnx 1.24")
def test_the_page_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text() == page()
