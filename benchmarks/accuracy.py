"""Score whole-model estimates against published latencies. No row is scored by constants that were fitted on it.

    python benchmarks/accuracy.py [FOLDER] [--predictor DIR] [--rows FILE.csv] [--plots DIR]

FOLDER holds the tables and their graphs. The exit code is 1 if a target is missed.
"""

import argparse
import csv
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from published import Case, add_folder, cases_of, read_rows
from scipy.stats import kendalltau
from support.printing import print_table, verdict

from cdmpp.e2e.pricing.engine import TERMS
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import SHIPPED, Predictor
from cdmpp.profiler.engine_fit import LEFT_OUT, TIERS, EngineFit, Mask, Vector
from cdmpp.profiler.training.selection import grouped

TARGET_MAPE, TARGET_TAU, TARGET_INSIDE = 0.2, 0.85, (0.75, 0.85)
TARGET_TF32, TARGET_RESNET, TARGET_FIRST = 0.22, 0.2, 0.195
# The eight sources of the first published figure, 834 rows in all
_FIRST_SOURCES = (
    *("AITemplate", "FasterTransformer", "PaddleClas", "TensorRT", "ai-matrix", "mmdeploy", "summer2021", "torch2trt"),
)
_FEWEST_RANKED = 5  # different networks


def mape(estimates: Vector, fit: EngineFit, rows: Mask | slice = slice(None)) -> float:
    return error_summary(estimates[rows], fit.measured[rows])["mape"]


def taus(cases: Sequence[Case], estimates: Vector) -> dict[tuple[str, ...], float]:
    """Kendall's, for each source, device, dtype and batch with enough networks."""
    keys = [tuple(case.row[name] for name in ("source", "device", "dtype", "batch")) for case in cases]
    return {
        key: kendalltau(estimates[rows], [cases[i].timed.measured_us for i in rows]).statistic
        for key, rows in grouped(range(len(cases)), keys.__getitem__).items()
        if len({cases[i].row["file"] for i in rows}) >= _FEWEST_RANKED
    }


def batch_range(batch: int) -> str:
    return "1" if batch == 1 else "2 to 8" if batch <= 8 else "9 to 32" if batch <= 32 else "over 32"


def headline(cases: Sequence[Case], fit: EngineFit) -> dict[str, bool]:
    a100 = np.array([case.timed.device.name.startswith("a100") for case in cases])
    methods = {f"One {by} left out": fit.left_out_us(by) for by in LEFT_OUT}
    others = {
        "All three left out": fit.left_out_us(*LEFT_OUT),
        "No fitted constants": fit.estimates_us(np.zeros(len(TERMS))),
        "Roofline": np.array([case.roofline_us for case in cases]),
    }
    rows, worst = [], []
    for name, estimates in (methods | others).items():
        ours, order = error_summary(estimates, fit.measured), np.array(list(taus(cases, estimates).values()))
        figures = ours["mape"], ours["median_ape"], mape(estimates, fit, a100)
        reached = f"{(order >= TARGET_TAU).sum()} of {len(order)}"
        rows.append([name, *(f"{x:.1%}" for x in figures), f"{order.mean():.3f}", f"{order.min():.2f}", reached])
        worst += [(ours["mape"], figures[2], -order.mean())] * (name in methods)
    header = ["Estimates", "MAPE", "Median error", "MAPE on A100", "Mean tau", "Least tau", f"Tau of {TARGET_TAU}"]
    print_table(header, rows)
    everywhere, on_a100, least_tau = np.max(worst, axis=0)
    return {
        f"a MAPE of at most {TARGET_MAPE:.0%}": everywhere <= TARGET_MAPE,
        f"a MAPE of at most {TARGET_MAPE:.0%} on A100": on_a100 <= TARGET_MAPE,
        f"a mean tau of at least {TARGET_TAU}": -least_tau >= TARGET_TAU,
    }


def subsets(cases: Sequence[Case], fit: EngineFit) -> dict[str, bool]:
    ours, sources = fit.left_out_us("source"), fit.groups["source"]
    tf32, first = np.array([case.row["dtype"] == "tf32" for case in cases]), np.isin(sources, _FIRST_SOURCES)
    resnet = tf32 & (sources == "DeepLearningExamples") & [int(case.row["batch"]) >= 8 for case in cases]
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


def breakdown(title: str, names: Sequence[str], cases: Sequence[Case], fit: EngineFit) -> None:
    ours, inside, table = fit.left_out_us("source"), fit.inside("whole-model"), []
    for name in sorted(set(names), key=str.lower):
        rows = np.array(names) == name
        own, roofline = error_summary(ours[rows], fit.measured[rows]), np.array([x.roofline_us for x in cases])
        figures = f"{own['mape']:.1%}", f"{own['bias']:+.0%}", f"{inside[rows].mean():.0%}"
        table.append([name, str(rows.sum()), *figures, f"{mape(roofline, fit, rows):.1%}"])
    print_table([title, "Rows", "MAPE", "Bias", "In interval", "Roofline MAPE"], table)


def intervals(fit: EngineFit) -> dict[str, bool]:
    factors, shares = fit.intervals(), {x: fit.inside(x).mean() for x in TIERS}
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
    cases = cases_of(read_rows(args.folder), Predictor(args.predictor))
    fit = EngineFit([case.timed for case in cases])
    targets = headline(cases, fit) | subsets(cases, fit)
    breakdown("Source", [case.row["source"] for case in cases], cases, fit)
    breakdown("Device", [case.timed.device.name for case in cases], cases, fit)
    breakdown("Batch", [batch_range(int(case.row["batch"])) for case in cases], cases, fit)
    breakdown("Dtype", [case.row["dtype"] for case in cases], cases, fit)
    targets |= intervals(fit)
    if args.rows:
        with args.rows.open("w", newline="") as file:
            writer, columns = csv.writer(file), ("source", "file", "batch", "seq", "dtype", "device", "latency_ms")
            writer.writerow([*columns, *(f"without_{by}_ms" for by in LEFT_OUT), "roofline_ms"])
            for case, *ours in zip(cases, *map(fit.left_out_us, LEFT_OUT), strict=True):
                times = (round(us / 1e3, 4) for us in (*ours, case.roofline_us))
                writer.writerow([*map(case.row.get, columns), *times])
    if args.plots:
        from accuracy_plots import draw

        draw(fit, args.plots)
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
