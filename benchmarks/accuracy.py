"""Score whole-model estimates against published latencies, beside a plain roofline.

    python benchmarks/accuracy.py [FOLDER] [--predictor DIR] [--rows FILE.csv]

FOLDER holds latencies.csv and graphs/. Nothing here is fitted. The exit code is 1 if the target is missed.
"""

import argparse
import csv
import hashlib
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cdmpp.commands.common import progress_bars, without_torch
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.load import load
from cdmpp.e2e.pipeline import timeline
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.sizes import Sizes
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.roofline import roofline
from cdmpp.predictor.trained import SHIPPED, Predictor
from cdmpp.zoo.finding import find_device

TARGET_MAPE = 0.25
ROOFLINE_LAUNCH_US = 2.5


@dataclass(frozen=True)
class Case:
    row: dict[str, str]
    device: str
    measured_ms: float
    estimate_ms: float
    roofline_ms: float
    inside_interval: bool


def score(folder: Path, predictor: Predictor) -> list[Case]:
    with (folder / "latencies.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    by_graph = defaultdict(list)
    for row in rows:
        by_graph[row["file"], int(row["batch"]), row["seq"]].append(row)
    cases: list[Case] = []
    with progress_bars() as progress:
        for (name, batch, seq), members in by_graph.items():
            sizes = Sizes(batch, {"seq": int(seq)} if seq else {})
            cutter = Cutter(load(read_model(folder / "graphs" / name).model, sizes).graph)
            for row in members:
                device, measured = find_device(row["device"]), float(row["latency_ms"])
                run = timeline(cutter, choose_precision(row["dtype"], device, "vendor"), Estimator("vendor", predictor))
                roofs = [roofline(step.price.workload, device) for step in run.steps]
                plain = sum(max(roof.compute, roof.memory) + ROOFLINE_LAUNCH_US for roof in roofs)
                inside = run.interval_us[0] <= measured * 1e3 <= run.interval_us[1]
                cases.append(Case(row, device.name, measured, run.latency_us / 1e3, plain / 1e3, inside))
            progress("Estimating", len(cases), len(rows))
    return cases


def batch_range(case: Case) -> str:
    batch = int(case.row["batch"])
    return "1" if batch == 1 else "2 to 8" if batch <= 8 else "9 to 32" if batch <= 32 else "over 32"


def half(case: Case) -> str:
    """Study errors on the development half only. The other shows whether what was learned there carries over."""
    return "held out" if hashlib.sha256(case.row["file"].encode()).digest()[0] % 2 else "development"


def summary(cases: list[Case], field: str = "estimate_ms") -> dict[str, float]:
    return error_summary([getattr(case, field) for case in cases], [case.measured_ms for case in cases])


def print_table(title: str, cases: list[Case], key: Callable[[Case], str]) -> None:
    print(f"| {title} | Rows | MAPE | Median error | Bias | In interval | Roofline MAPE |\n|---|{'--:|' * 6}")
    for name in sorted({key(case) for case in cases}, key=str.lower):
        part = [case for case in cases if key(case) == name]
        ours, inside = summary(part), sum(case.inside_interval for case in part) / len(part)
        print(
            f"| {name} | {len(part)} | {ours['mape']:.1%} | {ours['median_ape']:.1%} | {ours['bias']:+.0%}"
            f" | {inside:.0%} | {summary(part, 'roofline_ms')['mape']:.1%} |"
        )
    print()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared/data/models")
    parser.add_argument("--predictor", type=Path, default=SHIPPED)
    parser.add_argument("--rows", type=Path, help="also write every row's estimate to this CSV file")
    args = parser.parse_args()
    if not (args.folder / "latencies.csv").is_file():
        parser.error(f"{args.folder} has no latencies.csv")
    with without_torch():
        cases = score(args.folder, Predictor(args.predictor))
    print_table("Set", cases, lambda case: "all")
    print_table("Networks", cases, half)
    print_table("Source", cases, lambda case: case.row["source"])
    print_table("Device", cases, lambda case: case.device)
    print_table("Batch", cases, batch_range)
    print_table("Dtype", cases, lambda case: case.row["dtype"])
    if args.rows:
        with args.rows.open("w", newline="") as file:
            writer = csv.writer(file)
            writer.writerow([*cases[0].row, "estimate_ms", "roofline_ms"])
            writer.writerows([*case.row.values(), case.estimate_ms, case.roofline_ms] for case in cases)
    met = summary(cases)["mape"] <= TARGET_MAPE
    print(f"The target, a MAPE of at most {TARGET_MAPE:.0%}, is {'met' if met else 'missed'}.")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
