"""Score the order of devices, on the cases that one source timed on several. That source is left out of the fit.

    python benchmarks/ranking.py [FOLDER]

FOLDER holds the tables and their graphs. The exit code is 1 if the target is missed, or if the margin within which
`cdmpp rank` calls devices too close is not the error that is measured here.
"""

import argparse
import sys
from collections import defaultdict
from itertools import combinations
from pathlib import Path

import numpy as np
from published import add_folder, vendor_fit
from support.printing import print_table

from cdmpp.predictor.trained import shipped_predictor
from cdmpp.ranking.order import RATIO_SHARE

TARGET = 0.95
APART = 1.15  # Measured times that are closer do not say which device is faster.
SIMILAR = 2  # The error grows with the gap between two devices, and only that of similar ones decides a tie.


def time_ratios(folder: Path) -> list[tuple[float, float, float]]:
    """For each pair of devices, the measured and the estimated one, and the mean ratio of their ranges' ends."""
    fit = vendor_fit(folder, shipped_predictor())
    times: dict[tuple[str, ...], dict[str, tuple[float, float, float]]] = defaultdict(dict)
    for sample, ours in zip(fit.samples, fit.left_out_us("source"), strict=True):
        time, (low, high) = sample.time, sample.interval.factors
        times[time.source, time.graph, repr(time.settings)][time.device.name] = (
            time.latency_us,
            ours,
            np.log(high / low),
        )
    pairs = (pair for devices in times.values() for pair in combinations(devices.values(), 2))
    return [(a[0] / b[0], a[1] / b[1], np.exp(np.hypot(a[2], b[2]) / np.sqrt(2))) for a, b in pairs]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    measured, ours, width = np.log(time_ratios(parser.parse_args().folder)).T
    right, error, gap = measured * ours > 0, np.expm1(np.abs(ours - measured)), np.exp(np.abs(ours))
    apart = np.abs(measured) > np.log(APART)
    parts = {f"Measured over {APART - 1:.0%} apart": apart}
    close = parts["Too close to call"] = np.abs(ours) <= RATIO_SHARE * width
    parts[f"Others estimated under {SIMILAR} times apart"] = ~close & (gap < SIMILAR)
    table = (
        [
            name,
            str(rows.sum()),
            f"{right[rows].mean():.1%}",
            *(f"{x:.0%}" for x in np.quantile(error[rows], [0.5, 0.8])),
        ]
        for name, rows in parts.items()
    )
    print_table(
        ["Pairs of devices", "Pairs", "In the right order", "Median error of the ratio", "80th percentile"], table
    )
    met, share = (
        right[apart].mean() >= TARGET,
        float(np.quantile((np.abs(ours - measured) / width)[gap < SIMILAR], 0.8)),
    )
    print(f"The target, {TARGET:.0%} of the first row in the right order, is {'met' if met else 'missed'}.")
    print(f"80% of the ratios under {SIMILAR} are within {share:.3f} of the width. `cdmpp rank` uses {RATIO_SHARE}.")
    return int(not met or abs(share - RATIO_SHARE) > 0.02)


if __name__ == "__main__":
    sys.exit(main())
