"""How long an estimate takes and how much memory it needs, beside `onnx-tool`, which only reads a model and counts.

    python benchmarks/speed.py [GRAPHS] [--repeats N] [--cpu-time]

GRAPHS holds resnet50.onnx and bert_base.onnx without weights. If it is absent, the zoo's networks stand in. The script
writes 540 MB to the temporary folder, and prints the tables of docs/speed.md. The exit code is 1 if a target is missed.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx

import cdmpp
from cdmpp.e2e.programs import ast_cache
from cdmpp.e2e.programs.program import ast_of
from cdmpp.zoo.catalogue import CURRENT, catalogue
from cdmpp.zoo.networks import cnns
from cdmpp.zoo.networks.network import find_network

MODELS = {"resnet50": "ResNet-50", "bert_base": "BERT-base"}
DIMS = {"batch": 1, "seq": 128}
DEVICE = "a100"
VARIANTS = 60
TOOL, SEEN, EMPTY = "`onnx-tool`", "`estimate`, tasks seen before", "`estimate`, empty cache"
RANK, RANK_ALL = f"`rank`, the {len(CURRENT)} current devices", f"`rank --device all`, {len(catalogue())} devices"
# Each takes at most this many times as long as another.
LIMITS = {SEEN: (1.5, TOOL), EMPTY: (5, TOOL), RANK: (2, SEEN), RANK_ALL: (2, SEEN)}
LEAST_VARIANTS, LEAST_TASKS = 20, 100  # a second


class Usage(NamedTuple):
    seconds: float
    megabytes: float


class Verdict(NamedTuple):
    what: str
    target: str
    figures: Sequence[str]
    met: bool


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
    return Usage(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6)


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


def variants() -> list[onnx.ModelProto]:
    """ResNets with the 16 blocks of ResNet-50, shared out among the stages in different ways."""
    rng, depths = random.Random(0), dict[tuple[int, ...], None]()
    while len(depths) < VARIANTS:
        first = rng.choices(range(2, 8), k=3)
        if sum(first) <= 14:
            depths[*first, 16 - sum(first)] = None
    return [cnns.resnet(stages, bottleneck=True) for stages in depths]


def in_one_process(home: Path, *, cpu_time: bool) -> tuple[float, float]:
    """Variants a second whose tasks are cached, and new tasks a second. Both count all that `estimate` does."""
    os.environ["CDMPP_HOME"] = str(home)
    clock, models = time.process_time if cpu_time else time.perf_counter, variants()
    cdmpp.estimate(cnns.resnet((3, 4, 6, 3), bottleneck=True), DEVICE)
    with mock.patch.object(ast_cache, "ast_of", wraps=ast_of) as featurised:
        start = clock()
        for model in models:
            cdmpp.estimate(model, DEVICE)
        middle = clock()
        if featurised.called:
            raise SystemExit("A variant has a task that ResNet-50 lacks.")
        for batch, model in enumerate(models, 2):
            cdmpp.estimate(model, DEVICE, batch=batch)
        return len(models) / (middle - start), featurised.call_count / (clock() - middle)


def verdicts(usages: Sequence[Mapping[str, Usage]], rates: tuple[float, float]) -> Iterator[Verdict]:
    for name, (limit, other) in LIMITS.items():
        ratios = [usage[name].seconds / usage[other].seconds for usage in usages]
        target = f"At most {limit:g} times {'one estimate' if other == SEEN else other}"
        yield Verdict(name, target, [f"{ratio:.2f}" for ratio in ratios], max(ratios) <= limit)
    bert = usages[-1]
    ratio = max(bert[SEEN].megabytes, bert[EMPTY].megabytes) / bert[TOOL].megabytes
    yield Verdict("Peak memory of `estimate`", f"Under 1 times {TOOL}", ["", f"{ratio:.2f}"], ratio < 1)
    names = "Variants a second, tasks seen before", "New tasks a second, on one core"
    for name, least, rate in zip(names, (LEAST_VARIANTS, LEAST_TASKS), rates, strict=True):
        yield Verdict(name, f"At least {least}", [f"{rate:.0f}", ""], rate >= least)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared/data/models/graphs")
    parser.add_argument("--repeats", type=int, default=9, help="runs of each command, of which the median counts")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    options = parser.parse_args()
    usages = []
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            path = Path(folder, f"{name}.onnx")
            # A child's peak starts at its parent's size, so this process never holds the weights.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_model, name, options.graphs, path).result()
            usages.append(whole_processes(path, max(options.repeats, 1), cpu_time=options.cpu_time))
        results = list(verdicts(usages, in_one_process(Path(folder, "home"), cpu_time=options.cpu_time)))

    print(f"| Measure | Target | {' | '.join(MODELS.values())} | Met |\n|---|---|--:|--:|---|")
    for what, target, figures, met in results:
        print(f"| {what} | {target} | {' | '.join(figures)} | {'yes' if met else 'no'} |")
    columns = (f"{title}, {unit}" for title in MODELS.values() for unit in ("s", "MB"))
    print(f"\n| Command | {' | '.join(columns)} |\n|---|--:|--:|--:|--:|")
    for name in usages[0]:
        print(f"| {name} | {' | '.join(f'{x[name].seconds:.2f} | {x[name].megabytes:.0f}' for x in usages)} |")
    real = all((options.graphs / f"{name}.onnx").is_file() for name in MODELS)
    clock = "CPU time" if options.cpu_time else "wall-clock time"
    print(f"\nThese are medians of {clock}, on {'exports from PyTorch' if real else 'the networks of the zoo'}.")
    return int(not all(verdict.met for verdict in results))


if __name__ == "__main__":
    sys.exit(main())
