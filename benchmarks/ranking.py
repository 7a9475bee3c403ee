"""Score the order of devices, on the cases that one source timed on several.

    python benchmarks/ranking.py [FOLDER]

FOLDER holds latencies.csv and graphs/. The exit code is 1 if the target is missed, or if the margin within which
`cdmpp rank` calls devices too close is not the error that is measured here.
"""

import argparse
import csv
import sys
from collections import defaultdict
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np

import cdmpp
from cdmpp.commands.common import without_torch
from cdmpp.ranking.order import RATIO_ERROR
from cdmpp.zoo.finding import find_device

TARGET = 0.95
APART = 1.15  # Measured times that are closer do not say which device is faster.
SIMILAR = 2  # The error grows with the gap between two devices, and only that of similar ones decides a tie.


def time_ratios(folder: Path) -> list[tuple[float, float]]:
    """For each pair of devices, the measured and the estimated one."""
    cases: dict[tuple[str, ...], dict[str, float]] = defaultdict(dict)
    with (folder / "latencies.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            times = cases[row["source"], row["file"], row["batch"], row["seq"], row["dtype"]]
            times[find_device(row["device"]).name] = float(row["latency_ms"])
    ratios = []
    for (_, name, batch, seq, dtype), measured in cases.items():
        if len(measured) > 1:
            dims = {"seq": int(seq)} if seq else {}
            ranking = cdmpp.rank(folder / "graphs" / name, list(measured), batch=int(batch), dims=dims, dtype=dtype)
            ours = {row.device: row.latency_ms or np.nan for row in ranking}
            ratios += [(measured[a] / measured[b], ours[a] / ours[b]) for a, b in combinations(measured, 2)]
    return ratios


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared/data/models")
    folder = parser.parse_args().folder
    if not (folder / "latencies.csv").is_file():
        parser.error(f"{folder} has no latencies.csv")
    with without_torch():
        measured, ours = np.log(time_ratios(folder)).T
    right, error, gap = measured * ours > 0, np.expm1(np.abs(ours - measured)), np.exp(np.abs(ours))
    apart = np.abs(measured) > np.log(APART)
    parts = {f"Measured over {APART - 1:.0%} apart": apart}
    for low, high in pairwise((1, 1 + RATIO_ERROR, SIMILAR, np.inf)):
        span = f"{low:g} to {high:g}" if high < np.inf else f"over {low:g}"
        parts[f"Estimated {span} times apart"] = (low <= gap) & (gap < high)
    print("| Pairs of devices | Pairs | In the right order | Median error of the ratio | 80th percentile |")
    print("|---|--:|--:|--:|--:|")
    for name, rows in parts.items():
        median, most = np.quantile(error[rows], [0.5, 0.8])
        print(f"| {name} | {rows.sum()} | {right[rows].mean():.1%} | {median:.0%} | {most:.0%} |")
    met, margin = right[apart].mean() >= TARGET, float(np.quantile(error[gap < SIMILAR], 0.8))
    print(f"\nThe target, {TARGET:.0%} of the first row in the right order, is {'met' if met else 'missed'}.")
    print(f"80% of the ratios under {SIMILAR} are within {margin:.1%}. `cdmpp rank` uses {RATIO_ERROR:.0%}.")
    return int(not met or abs(margin - RATIO_ERROR) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
