"""Error against the number of measurements on a new device, for each way of adapting, over three seeds.

    python benchmarks/adaptation.py STORE [--validate] [--cases NAME...]

STORE holds the GPU schedule logs, or zoo/measurements/cpu, or both. One network is trained on the source alone. The
target's workloads are split: measurements come from one side, and the other is scored. On the CPU, the source is one
thread and the target two. `--validate` scores other workloads than the test's, and tries other recipes too.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from support.printing import print_table
from support.schedule_data import datasets_of, validation_split

from cdmpp.predictor.learning.adapt import Recipe, adapt
from cdmpp.predictor.learning.fit import fit, predicted
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.settings import METHODS, Settings
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.splits import by_sampled_tasks, by_workload

# The head, and the ends of the names of the source and of the target.
CASES = {
    "cpu-onnxruntime": ("onnxruntime", "-1x256", "-2x256"),
    "cpu-tvm": ("tvm-cpu", "-1x256", "-2x256"),
    "k80-v100": ("tvm", "k80", "v100-sxm2-16gb"),
    "v100-mi50": ("tvm", "v100-sxm2-16gb", "mi50"),
}
COUNTS, SEEDS, ROWS = (32, 128, 512, 2048), 3, Settings.rows
_SOURCE_STEPS, _TASKS = 1200, 64


def source_network(source: Dataset) -> Network:
    epochs = max(1, _SOURCE_STEPS * Settings.batch // len(source))
    return fit([source.samples], Settings(epochs=min(epochs, 150)), 0).network


def measured(pool: Dataset, count: int, seed: int) -> Dataset:
    """Of a log, KMeans chooses the tasks. The CPU's tasks are nearly all different, and are drawn at random."""
    if pool.head == "tvm":
        pool = by_sampled_tasks(pool, min(count // 4, _TASKS), "kmeans", seed).train
    return pool.take(np.random.default_rng(seed).permutation(len(pool))[:count])


def curves(data: Dataset, ends: tuple[str, ...], validating: bool) -> Iterator[list[str]]:
    source, target = (data.take(np.char.endswith(data.devices, end)) for end in ends)
    pool, scored = validation_split(target) if validating else by_workload(target)
    source = source.take(~np.isin(source.workload_draw, scored.workload_draw))
    start, recipes = source_network(source), {method: Recipe(method) for method in METHODS}
    if validating:
        recipes |= {f"{name}, rate {rate}": Recipe(name, rate=rate) for name in METHODS for rate in (0.1, 0.6)}
        recipes |= {f"moses, adversary {weight}": Recipe("moses", adversary=weight) for weight in (0, 0.1)}

    def error(network: Network) -> float:
        return error_summary(predicted([network], scored.samples.inputs).latency_us, scored.samples.latency_us)["mape"]

    def trained(name: str, few: Dataset, seed: int) -> Network:
        if name in recipes:
            return adapt(start, few.samples, source.samples.inputs, recipes[name], seed)
        epochs = 2 * Recipe().steps(len(few)) // -(-len(few) // Recipe.batch)
        return fit([few.samples], Settings(epochs=max(epochs, 100), batch=Recipe.batch), seed).network

    counts = COUNTS[1:3] if validating else COUNTS
    draws = [[measured(pool, count, seed) for seed in range(1 if validating else SEEDS)] for count in counts]
    for name in recipes if validating else [*recipes, "from scratch"]:
        errors = [[error(trained(name, few, seed)) for seed, few in enumerate(row)] for row in draws]
        unadapted = f"{error(start):.1%}" if name in recipes else ""
        yield [name, unadapted, *(f"{np.mean(x):.1%} ± {100 * np.std(x):.1f}" for x in errors)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--validate", action="store_true")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    torch.set_num_threads(1)
    datasets = {data.head: data for data in datasets_of(parser, args.store, ROWS)}
    rows = (
        [case, *row]
        for case in args.cases
        if CASES[case][0] in datasets
        for row in curves(datasets[CASES[case][0]], CASES[case][1:], args.validate)
    )
    print_table(["Case", "Method", "0", *map(str, COUNTS[1:3] if args.validate else COUNTS)], rows, labels=2)


if __name__ == "__main__":
    main()
