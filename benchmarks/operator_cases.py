"""Estimate each of ONNX's own operator test cases, as it stands, and count the outcomes.

    python benchmarks/operator_cases.py

Any fault of ours ends in its traceback. The exit code is 1 if the target is missed.
"""

import argparse
import sys
import warnings
from collections import Counter

import onnx
from onnx.backend.test.loader import load_model_tests

import cdmpp
from cdmpp.commands.common import without_torch

TARGET_SHARE = 0.9
OUTCOMES = ("Estimated", "Estimated with a fallback", "Refused")


def outcome(model: onnx.ModelProto) -> str:
    try:
        return "Estimated with a fallback" if cdmpp.estimate(model, "h100").fallback_share else "Estimated"
    except cdmpp.Error:
        return "Refused"


def main() -> int:
    with warnings.catch_warnings(action="ignore"):
        models = [case.model for case in load_model_tests(kind="node") if case.model]
    plain, other = Counter[str](), Counter[str]()
    with without_torch():
        for model in models:
            tensors = all(info.type.HasField("tensor_type") for info in (*model.graph.input, *model.graph.output))
            (plain if tensors else other)[outcome(model)] += 1
    print(f"| Inputs and outputs | Cases | {' | '.join(OUTCOMES)} |\n|---|--:|--:|--:|--:|")
    for name, counts in (("Plain tensors", plain), ("Sequences or optional values", other)):
        print(f"| {name} | {counts.total():,} | {' | '.join(f'{counts[kind]:,}' for kind in OUTCOMES)} |")
    share = 1 - plain["Refused"] / plain.total()
    print(f"\nWith onnx {onnx.__version__}, {share:.1%} of the cases on plain tensors estimate.", end=" ")
    print(f"The target of {TARGET_SHARE:.0%} is {'met' if share >= TARGET_SHARE else 'missed'}.")
    return int(share < TARGET_SHARE)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    sys.exit(main())
