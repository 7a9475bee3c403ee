"""How long an estimate takes and how much memory it needs, beside `onnx-tool`, which only reads a model and counts.

    python benchmarks/speed.py [GRAPHS] [--repeats N] [--cpu-time]

GRAPHS holds resnet50.onnx and bert_base.onnx without weights. If it is absent, the zoo's networks stand in. The script
writes 540 MB to the temporary folder, and prints the tables of docs/speed.md. The exit code is 1 if a target is missed.
"""

import argparse
import itertools
import multiprocessing
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np
import onnx
from tvm_speed import ColdTvm, cold_tvm

import cdmpp
from cdmpp.zoo.catalogue import CURRENT, catalogue
from cdmpp.zoo.networks import cnns
from cdmpp.zoo.networks.network import find_network

MODELS = {"resnet50": "ResNet-50", "bert_base": "BERT-base"}
DIMS = {"batch": 1, "seq": 128}
DEVICE = "a100"
RESNET_50 = (3, 4, 6, 3)
VARIANTS, LONG_SEARCH = 120, 1200
TOOL, SEEN, EMPTY = "`onnx-tool`", "`estimate`", "`estimate`, empty cache"
RANK, RANK_ALL = f"`rank`, the {len(CURRENT)} current devices", f"`rank --device all`, {len(catalogue())} devices"
# Each takes at most this many times as long as another.
LIMITS = {SEEN: (1, TOOL), EMPTY: (1, TOOL), RANK: (2, SEEN), RANK_ALL: (2, SEEN)}
# The widths of each search, and the variants a second that it should reach.
SEARCHES: dict[str, tuple[Sequence[int], int | None]] = {
    "other depths": ([64], 200),
    "other depths, and 8 widths": ([32, 40, 48, 56, 64, 72, 80, 96], 200),
    "each with its own width, so new tasks": (range(65, 65 + VARIANTS), None),
}
MOST_MEGABYTES, MOST_GROWTH = 150, 1.1
MOST_UNDER_TVM = 2.85  # times as long as `onnx-tool`

T = TypeVar("T")


class Usage(NamedTuple):
    seconds: float
    megabytes: float


class Verdict(NamedTuple):
    what: str
    target: str
    figures: Sequence[str]
    met: bool | None  # None without a target


def write_model(name: str, graphs: Path, path: Path) -> None:
    """Save it with random weights inside, and at fixed sizes so that both tools do the same work."""
    source, rng = graphs / f"{name}.onnx", np.random.default_rng(0)
    model = onnx.load(source, load_external_data=False) if source.is_file() else find_network(name).model
    for tensor in model.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
            values = rng.random(tuple(tensor.dims), np.float32).astype(dtype)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    for info in model.graph.input:
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = dim.dim_value or DIMS[dim.dim_param]
    for node in model.graph.node:
        # onnx-tool fails on the zoo's BERT unless this slice states its end and its axis.
        if (node.op_type, node.name) == ("Slice", "embeddings.positions"):
            stated = {"positions.end": DIMS["seq"], "positions.axis": 0}
            model.graph.initializer.extend(onnx.numpy_helper.from_array(np.array([x]), k) for k, x in stated.items())
            node.input[2:] = stated
    onnx.save(model, path)


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def run(arguments: Sequence[str], home: Path, *, cpu_time: bool) -> Usage:
    """Both tools run from bytecode, as they do when pip has installed them."""
    env = {**os.environ, "CDMPP_HOME": str(home), "PYTHONPYCACHEPREFIX": str(home.with_name("bytecode"))}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    start, quiet = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen([sys.executable, "-m", *arguments], stdout=quiet, stderr=quiet, env=env, cwd=home.parent)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = usage.ru_utime + usage.ru_stime if cpu_time else time.perf_counter() - start
    if status:
        raise SystemExit(f"This failed: python -m {' '.join(arguments)}")
    return Usage(seconds, megabytes(usage))


def whole_processes(path: Path, repeats: int, *, cpu_time: bool) -> dict[str, Usage]:
    """The commands take turns, so that a slow spell hits all alike. The first round only warms the caches."""
    estimate = ["cdmpp", "estimate", str(path), "--device", DEVICE]
    commands = {
        TOOL: ["onnx_tool", "-i", str(path)],
        SEEN: estimate,
        EMPTY: estimate,
        RANK: ["cdmpp", "rank", str(path)],
        RANK_ALL: ["cdmpp", "rank", str(path), "--device", "all"],
    }
    usages: dict[str, list[Usage]] = {name: [] for name in commands}
    for turn in range(1 + repeats):
        for name, arguments in commands.items():
            home = path.with_suffix(f".empty{turn}" if name == EMPTY else ".home")
            usages[name].append(run(arguments, home, cpu_time=cpu_time))
    return {name: Usage(*map(median, zip(*found[1:], strict=True))) for name, found in usages.items()}


def variants(widths: Sequence[int]) -> list[onnx.ModelProto]:
    """ResNets with the 16 blocks of ResNet-50, each shared out among the stages in its own way. Widths take turns."""
    firsts = (first for first in itertools.product(range(2, 8), repeat=3) if sum(first) <= 14)
    depths = [stages for first in firsts if (stages := (*first, 16 - sum(first))) != RESNET_50]
    chosen = random.Random(0).sample(depths, VARIANTS)
    return [cnns.resnet(stages, True, width) for stages, width in zip(chosen, itertools.cycle(widths))]


def search_rate(widths: Sequence[int], ranks: bool, cpu_time: bool) -> float:
    """Variants a second, in a process that has estimated only ResNet-50 itself. Each is seen once."""
    clock, models = time.process_time if cpu_time else time.perf_counter, variants(widths)
    cdmpp.rank(cnns.resnet(RESNET_50, bottleneck=True), DEVICE)
    estimate, start = cdmpp.estimate, clock()
    if ranks:
        if any(row.reason for row in cdmpp.rank(models, DEVICE).rows):
            raise SystemExit("A variant was not estimated.")
    else:
        for model in models:
            estimate(model, DEVICE)
    return len(models) / (clock() - start)


def search_peaks() -> list[float]:
    """The peak megabytes halfway and at the end. Every task is new, so the first half fills the caches."""
    peaks = []
    for half in range(2):
        for width in range(half * LONG_SEARCH // 2, (half + 1) * LONG_SEARCH // 2):
            cdmpp.estimate(cnns.resnet((2, 2, 2, 2), True, 8 + width), DEVICE)
        peaks.append(megabytes(resource.getrusage(resource.RUSAGE_SELF)))
    return peaks


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def process_verdicts(usages: Sequence[Mapping[str, Usage]]) -> Iterator[Verdict]:
    for name, (limit, other) in LIMITS.items():
        ratios = [usage[name].seconds / usage[other].seconds for usage in usages]
        target = f"At most {limit:g} times {'one estimate' if other == SEEN else other}"
        yield Verdict(name, target, [f"{ratio:.2f}" for ratio in ratios], max(ratios) <= limit)
    peaks = [max(usage[SEEN].megabytes, usage[EMPTY].megabytes) for usage in usages]
    figures = [f"{peak:.0f}" for peak in peaks]
    yield Verdict("Peak memory of `estimate`", f"Under {MOST_MEGABYTES} MB", figures, max(peaks) < MOST_MEGABYTES)


def tvm_verdicts(runs: Sequence[ColdTvm]) -> Iterator[Verdict]:
    ratios, peaks = [x.over_tool for x in runs], [x.megabytes for x in runs]
    target = f"At most {MOST_UNDER_TVM:g} times {TOOL}"
    yield Verdict("`--runtime tvm`, empty cache", target, [f"{x:.2f}" for x in ratios], max(ratios) <= MOST_UNDER_TVM)
    yield Verdict(
        "Its peak memory", f"Under {MOST_MEGABYTES} MB", [f"{x:.0f}" for x in peaks], max(peaks) < MOST_MEGABYTES
    )


def search_verdicts(repeats: int, *, cpu_time: bool) -> Iterator[Verdict]:
    for name, (widths, least) in SEARCHES.items():
        turns = [[in_new_process(search_rate, widths, x, cpu_time) for x in (False, True)] for _ in range(repeats)]
        rates = list(map(median, zip(*turns, strict=True)))
        figures, target = [f"{rate:.0f}" for rate in rates], f"At least {least}" if least else "None"
        yield Verdict(f"Variants a second: {name}", target, figures, min(rates) >= least if least else None)
    halfway, end = in_new_process(search_peaks)
    yield Verdict(
        f"Peak memory after {LONG_SEARCH:,} variants with new tasks",
        f"At most {MOST_GROWTH:g} times that halfway",
        [f"{end / halfway:.2f} ({end:.0f} MB)", ""],
        end <= MOST_GROWTH * halfway,
    )


def print_verdicts(titles: Iterable[str], verdicts: Iterable[Verdict]) -> None:
    print(f"| Measure | Target | {' | '.join(titles)} | Met |\n|---|---|--:|--:|---|")
    for what, target, figures, met in verdicts:
        print(f"| {what} | {target} | {' | '.join(figures)} | {'' if met is None else 'yes' if met else 'no'} |")
    print()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared/data/models/graphs")
    parser.add_argument("--repeats", type=int, default=9, help="runs of a command, and three times those of a search")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    options = parser.parse_args()
    usages, under_tvm = [], []
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            path = Path(folder, f"{name}.onnx")
            # A child's peak starts at its parent's size, so this process never holds the weights.
            in_new_process(write_model, name, options.graphs, path)
            usages.append(whole_processes(path, max(options.repeats, 1), cpu_time=options.cpu_time))
            under_tvm.append(cold_tvm(path, partial(run, cpu_time=options.cpu_time), max(options.repeats // 3, 1)))
        os.environ |= {"CDMPP_HOME": str(Path(folder, "home")), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        searches = list(search_verdicts(max(options.repeats // 3, 1), cpu_time=options.cpu_time))

    print_verdicts(MODELS.values(), processes := [*process_verdicts(usages), *tvm_verdicts(under_tvm)])
    print_verdicts(["`estimate` in a loop", "One `rank`"], searches)
    columns = (f"{title}, {unit}" for title in MODELS.values() for unit in ("s", "MB"))
    print(f"| Command | {' | '.join(columns)} |\n|---|--:|--:|--:|--:|")
    for name in usages[0]:
        print(f"| {name} | {' | '.join(f'{x[name].seconds:.2f} | {x[name].megabytes:.0f}' for x in usages)} |")
    real = all((options.graphs / f"{name}.onnx").is_file() for name in MODELS)
    clock = "CPU time" if options.cpu_time else "wall-clock time"
    print(f"\nThese are medians of {clock}, on {'exports from PyTorch' if real else 'the networks of the zoo'}.")
    return int(any(verdict.met is False for verdict in (*processes, *searches)))


if __name__ == "__main__":
    sys.exit(main())
