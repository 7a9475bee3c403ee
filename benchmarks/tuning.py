"""Tune four tasks each of ResNet-18 and BERT-base on this CPU: by `cdmpp tune`, and by MetaSchedule with XGBoost.

    python benchmarks/tuning.py FOLDER [--trials 128]

Each tuner takes a network's tasks together, and each finished search is kept in FOLDER, so a run goes on where it
stopped. Every schedule that was once a tuner's best is then timed again, both tuners' in one sitting, and only those
times count. A network's latency is the sum over its four tasks. The exit code is 1 if a target is missed.
"""

import argparse
import asyncio
import json
import math
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest import mock

from support.printing import quiet, verdict

from cdmpp.e2e.kernels import describe
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.programs.program import definition_of
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models
from cdmpp.profiler.measuring.profiler import Candidate, ProfileOptions, streamed
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask, runnable_task
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.store import open_store
from cdmpp.zoo.cpus import this_cpu, usable_cores

NETWORKS, SIDES, TASKS = ("resnet18", "bert_base"), ("stock", "ours"), 4
TIME_GAIN, LATENCY_GAIN = 1.53, 1.41  # Moses's
SETUP = Setup("tvm", "cpu", len(usable_cores()))

Result = tuple[float, int, float, str]  # its second, task, microseconds and trace


def runnables(network: str) -> list[RunnableTask]:
    """The shapes with the most arithmetic in the network."""
    (model,) = read_models([f"zoo:{network}"], Sizes(), None, SETUP)
    work, first = Counter[Any](), dict[Any, Any]()
    for task in find_runtime("tvm").fuse(model.graph):
        if task.kind in ("conv", "matmul"):
            work[nest := describe.shape_of(task).nest] += describe.macs(task)
            first.setdefault(nest, task)
    return [runnable_task(first[nest], model.known) for nest, _ in work.most_common(TASKS)]


def search(side: str, network: str, trials: int) -> dict[str, Any]:
    tasks = runnables(network)
    if side == "stock":
        import xgboost  # noqa: F401  # before the clock starts
        from support.stock_tuning import Stock

        from cdmpp.e2e.schedules.metaschedule.traces import load_workload

        modules = [load_workload(definition_of(runnable.task)) for runnable in tasks]
        target = TvmBackend(SETUP, TvmBackend.detect_host(SETUP, SETUP.threads)).target
        results = Stock(target, SETUP.threads, modules[-1], SETUP.threads).tune(modules, trials)
        return {"seconds": results[-1][0], "results": results}
    from cdmpp.e2e.schedules.metaschedule.sampling import trace_text
    from cdmpp.profiler.tuning.search import TaskSearch
    from cdmpp.profiler.tuning.session import Tuner

    results, learn_from = [], TaskSearch.learn_from

    def logged(self: TaskSearch, candidates: list[Any], times: list[float | None]) -> None:
        second, task = time.monotonic() - start, tasks.index(self.runnable)
        results.extend((second, task, us, trace_text(x.sch)) for x, us in zip(candidates, times, strict=True) if us)
        learn_from(self, candidates, times)

    # From the shipped predictor, whatever has been calibrated.
    tuner, start = (
        Tuner(SETUP, ProfileOptions(trials, None, 30), "moses", quiet, print, this_cpu()),
        time.monotonic(),
    )
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(TaskSearch, "learn_from", logged):
        asyncio.run(tuner.run(tasks, Path(folder)))
    return {"seconds": time.monotonic() - start, "results": sorted(results)}


def leaders(results: list[Result]) -> list[Result]:
    """The results that were their task's best when they came."""
    return [x for i, x in enumerate(results) if all(x[2] < earlier[2] for earlier in results[:i] if earlier[1] == x[1])]


async def timed_again(tasks: list[RunnableTask], results: list[Result]) -> dict[tuple[int, str], float]:
    """The quicker of two passes, as a disturbance only ever adds time."""
    times: dict[tuple[int, str], float] = {}
    candidates = [Candidate(tasks[task], definition_of(tasks[task].task), trace) for _, task, _, trace in results]
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "trials.db"), create=True) as store:
        async with Session(SETUP, ProfileOptions(1, 1, 60), store, quiet, print).profiler() as profiler:
            for _ in range(2):
                await profiler.doppler.measure(streamed(candidates), confirm=True)
                for task, runnable in enumerate(tasks):
                    for trial in profiler.trials(runnable):
                        key = task, trial.schedule
                        times[key] = min(times.get(key, math.inf), trial.latency_us or math.inf)
    return times


def bests(results: list[Result], times: dict[tuple[int, str], float], second: float) -> list[float]:
    latest = {task: times[task, trace] for moment, task, _, trace in results if moment <= second}
    return [latest.get(task, math.inf) for task in range(TASKS)]


def compare(network: str, runs: dict[str, dict[str, Any]]) -> tuple[float, float]:
    tasks, led = runnables(network), {side: leaders(runs[side]["results"]) for side in SIDES}
    times = asyncio.run(timed_again(tasks, sorted(led["stock"] + led["ours"], key=lambda result: result[1])))
    goal = sum(bests(led["stock"], times, math.inf))
    reached = {
        side: next((x[0] for x in led[side] if sum(bests(led[side], times, x[0])) <= goal), math.inf) for side in SIDES
    }
    # No earlier than stock MetaSchedule has a schedule for every task.
    complete = next(x[0] for x in led["stock"] if math.isfinite(sum(bests(led["stock"], times, x[0]))))
    equal = max(min(run["seconds"] for run in runs.values()), complete)
    at_equal, final = ({side: bests(led[side], times, at) for side in SIDES} for at in (equal, math.inf))
    for task, runnable in enumerate(tasks):
        print(f"  {runnable.description}: " + ", ".join(f"{side} {final[side][task]:,.0f} us" for side in SIDES))
    for side in SIDES:
        print(
            f"{network}, {side}: {runs[side]['seconds']:.0f} s in all, {reached[side]:.0f} s to stock's final latency,"
            f" {sum(at_equal[side]) / 1e3:.2f} ms at {equal:.0f} s, {sum(final[side]) / 1e3:.2f} ms at the end"
        )
    return reached["stock"] / reached["ours"], sum(at_equal["stock"]) / sum(at_equal["ours"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=128)
    parser.add_argument("--only", nargs=2, metavar=("SIDE", "NETWORK"), help="make one search, and compare nothing")
    args, gains = parser.parse_args(), []
    args.folder.mkdir(parents=True, exist_ok=True)
    if args.only:
        side, network = args.only
        (args.folder / f"{side}-{network}.json").write_text(json.dumps(search(side, network, args.trials)))
        return 0
    for network in NETWORKS:
        paths = {side: args.folder / f"{side}-{network}.json" for side in SIDES}
        for side in (side for side in SIDES if not paths[side].exists()):
            with paths[side].with_suffix(".log").open("w") as log:
                subprocess.run([sys.executable, *sys.argv, "--only", side, network], check=True, stdout=log, stderr=log)
        gains.append(compare(network, {side: json.loads(paths[side].read_text()) for side in SIDES}))
    in_time, in_latency = (geometric_mean(column) if all(column) else 0 for column in zip(*gains, strict=True))
    print(f"{in_time:.2f} times sooner at stock's final latency, and {in_latency:.2f} times quicker at equal time.")
    return verdict(
        {f"{TIME_GAIN} times sooner": in_time >= TIME_GAIN, f"{LATENCY_GAIN} times quicker": in_latency >= LATENCY_GAIN}
    )


if __name__ == "__main__":
    sys.exit(main())
