"""Score whole-model estimates against published latencies. No row is scored by constants that were fitted on it.

    python benchmarks/accuracy.py [FOLDER] [--predictor DIR] [--rows FILE.csv] [--plots DIR]

FOLDER holds the tables and their graphs. The exit code is 1 if a target is missed.
"""

import argparse
import csv
import functools
import sys
from collections.abc import Sequence
from itertools import repeat
from pathlib import Path

import numpy as np
from published import add_folder, vendor_fit
from support.printing import print_table, verdict

from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import SHIPPED, Predictor
from cdmpp.profiler.whole_models.fit import LEFT_OUT, TIERS, RuntimeFit
from cdmpp.profiler.whole_models.problem import Mask
from cdmpp.profiler.whole_models.scores import ScoredTime, taus

TARGET_MAPE, TARGET_TAU, TARGET_INSIDE = 0.16, 0.85, (0.75, 0.85)
TARGET_TF32, TARGET_RESNET, TARGET_FIRST = 0.22, 0.2, 0.195
# The eight sources of the first published figure, 834 rows in all
_FIRST_SOURCES = (
    *("AITemplate", "FasterTransformer", "PaddleClas", "TensorRT", "ai-matrix", "mmdeploy", "summer2021", "torch2trt"),
)
_ROOFLINE_LAUNCH_US = 2.5


def mape(estimates: Vector, fit: RuntimeFit, rows: Mask | slice = slice(None)) -> float:
    return error_summary(estimates[rows], fit.measured[rows])["mape"]


def rooflines_us(fit: RuntimeFit) -> Vector:
    return np.array([x.roofline_us + _ROOFLINE_LAUNCH_US * x.model.runs.sum() for x in fit.samples])


@functools.cache
def without(fit: RuntimeFit, source: str) -> RuntimeFit:
    return RuntimeFit(fit.runtime, [x for x in fit.samples if x.time.source != source])


def is_inside(fit: RuntimeFit, evidence: str) -> Mask:
    """Whether each row lies in the interval that the other sources give, from fits to those alone."""
    ratios, inside, sources = fit.ratios(evidence), np.zeros(len(fit.samples), bool), fit.groups["source"]
    for source in np.unique(sources):
        low, high = without(fit, source).intervals()[evidence]
        inside |= (sources == source) & (low <= ratios) & (ratios <= high)
    return inside


def batch_range(batch: int) -> str:
    return "1" if batch == 1 else "2 to 8" if batch <= 8 else "9 to 32" if batch <= 32 else "over 32"


def headline(fit: RuntimeFit) -> dict[str, bool]:
    a100 = np.array([x.time.device.name.startswith("a100") for x in fit.samples])
    methods = {f"One {by} left out": fit.left_out_us(by) for by in LEFT_OUT}
    others = {
        "All three left out": fit.left_out_us(*LEFT_OUT),
        "No fitted constants": fit.estimates_us({}),
        "Roofline": rooflines_us(fit),
    }
    rows, worst = [], []
    for name, estimates in (methods | others).items():
        ours, order = (
            error_summary(estimates, fit.measured),
            np.array(taus(map(ScoredTime, fit.samples, estimates, repeat(False)))),
        )
        figures = ours["mape"], ours["median_ape"], mape(estimates, fit, a100)
        reached = f"{(order >= TARGET_TAU).sum()} of {len(order)}"
        rows.append([name, *(f"{x:.1%}" for x in figures), f"{order.mean():.3f}", f"{order.min():.2f}", reached])
        if name in methods:
            worst.append((ours["mape"], figures[2], -order.mean()))
    header = ["Estimates", "MAPE", "Median error", "MAPE on A100", "Mean tau", "Least tau", f"Tau of {TARGET_TAU}"]
    print_table(header, rows)
    everywhere, on_a100, least_tau = np.max(worst, axis=0)
    return {
        f"a MAPE of at most {TARGET_MAPE:.0%}": everywhere <= TARGET_MAPE,
        f"a MAPE of at most {TARGET_MAPE:.0%} on A100": on_a100 <= TARGET_MAPE,
        f"a mean tau of at least {TARGET_TAU}": -least_tau >= TARGET_TAU,
    }


def subsets(fit: RuntimeFit) -> dict[str, bool]:
    ours, sources = fit.left_out_us("source"), fit.groups["source"]
    tf32, first = np.array([x.time.settings["dtype"] == "tf32" for x in fit.samples]), np.isin(sources, _FIRST_SOURCES)
    resnet = tf32 & (sources == "DeepLearningExamples") & [x.time.settings["batch"] >= 8 for x in fit.samples]
    parts = {
        "The first eight sources": first,
        "The other four": ~first,
        "tf32": tf32,
        "tf32 of FasterTransformer": tf32 & (sources == "FasterTransformer"),
        "tf32 of the others": tf32 & (sources != "FasterTransformer"),
        "ResNet-50 in tf32 on A100, from batch 8": resnet,
    }
    errors = np.abs(ours / fit.measured - 1)
    table = (
        [x, str(rows.sum()), f"{errors[rows].mean():.1%}", f"{errors[rows].max():.1%}"] for x, rows in parts.items()
    )
    print_table(["One source left out", "Rows", "MAPE", "Largest error"], table)
    return {
        f"a MAPE of at most {TARGET_FIRST:.1%} on the first sources": errors[first].mean() <= TARGET_FIRST,
        f"a MAPE of at most {TARGET_TF32:.0%} in tf32": errors[tf32].mean() <= TARGET_TF32,
        f"each ResNet-50 row within {TARGET_RESNET:.0%}": errors[resnet].max() <= TARGET_RESNET,
    }


def breakdown(title: str, names: Sequence[str], fit: RuntimeFit) -> None:
    ours, inside, table = fit.left_out_us("source"), is_inside(fit, "whole-model"), []
    for name in sorted(set(names), key=str.lower):
        rows = np.array(names) == name
        own, roofline = error_summary(ours[rows], fit.measured[rows]), rooflines_us(fit)
        figures = f"{own['mape']:.1%}", f"{own['bias']:+.0%}", f"{inside[rows].mean():.0%}"
        table.append([name, str(rows.sum()), *figures, f"{mape(roofline, fit, rows):.1%}"])
    print_table([title, "Rows", "MAPE", "Bias", "In interval", "Roofline MAPE"], table)


def intervals(fit: RuntimeFit) -> dict[str, bool]:
    factors, shares = fit.intervals(), {x: is_inside(fit, x).mean() for x in TIERS}
    rows = (
        [x, f"{np.abs(1 / fit.ratios(x) - 1).mean():.1%}", *(f"{end:.2f}" for end in factors[x]), f"{shares[x]:.1%}"]
        for x in TIERS
    )
    print_table(["Evidence", "MAPE", "Low", "High", "In interval"], rows)
    low, high = TARGET_INSIDE
    return {f"{low:.0%} to {high:.0%} in the {x} interval": low <= share <= high for x, share in shares.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    parser.add_argument("--predictor", type=Path, default=SHIPPED)
    parser.add_argument("--rows", type=Path, help="also write every row's estimates to this CSV file")
    parser.add_argument("--plots", type=Path, help="also draw the manual's plots in this folder")
    args = parser.parse_args()
    fit = vendor_fit(args.folder, Predictor(args.predictor), as_new_chip=True)
    times = [sample.time for sample in fit.samples]
    targets = headline(fit) | subsets(fit)
    breakdown("Source", [x.source for x in times], fit)
    breakdown("Device", [x.device.name for x in times], fit)
    breakdown("Batch", [batch_range(x.settings["batch"]) for x in times], fit)
    breakdown("Dtype", [x.settings["dtype"] for x in times], fit)
    targets |= intervals(fit)
    if args.rows:
        with args.rows.open("w", newline="") as file:
            writer, columns = csv.writer(file), ("source", "file", "batch", "seq", "dtype", "device", "latency_ms")
            writer.writerow([*columns, *(f"without_{by}_ms" for by in LEFT_OUT), "roofline_ms"])
            for x, *ours in zip(times, *map(fit.left_out_us, LEFT_OUT), rooflines_us(fit), strict=True):
                sizes = x.settings["batch"], x.settings.get("dims", {}).get("seq"), x.settings["dtype"]
                in_ms = (round(us / 1e3, 4) for us in (x.latency_us, *ours))
                writer.writerow([x.source, x.model, *sizes, x.device.name, *in_ms])
    if args.plots:
        from accuracy_plots import draw

        draw(fit, args.plots)
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
