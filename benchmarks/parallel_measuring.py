"""The profiler against MetaSchedule's LocalBuilder and LocalRunner, on the same candidates of this machine's CPU.

    python benchmarks/parallel_measuring.py [--back-to-back]

Run nothing else meanwhile. docs/speed.md has the figures.
"""

import argparse
import asyncio
import contextlib
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.backends.backend import RunOutcome, TimingJob
from cdmpp.profiler.measuring.backends.tvm import TvmBackend
from cdmpp.profiler.measuring.bench import LocalBench
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models, runnable_tasks
from cdmpp.profiler.measuring.profiler import Candidate, ProfileOptions, streamed
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.measuring.timing import QUICK, RunTiming
from cdmpp.profiler.measuring.workers.builders import Builders
from cdmpp.profiler.store import open_store
from cdmpp.zoo.cpus import usable_cores

NETWORKS = ("zoo:resnet50", "zoo:mobilenet_v2", "zoo:bert_base")
SETUP = Setup("tvm", "cpu", threads=1)
JUDGINGS = 7  # serial timings of each winner


class Run(NamedTuple):
    seconds: float
    latency_us: NDArray[np.float64]  # of each candidate
    note: str


def draw_candidates(backend: TvmBackend, tasks: int, trials: int, seed: int) -> list[Candidate]:
    """The networks take turns to give a task at random, of those that have enough schedules."""
    pools = [runnable_tasks([model], "tvm") for model in read_models(NETWORKS, Sizes(), None, SETUP)]
    random, candidates = Random(seed), list[Candidate]()
    while (count := len(candidates) // trials) < tasks:
        pool = pools[count % len(pools)]
        runnable = pool.pop(random.randrange(len(pool)))
        definition, schedules = backend.define(runnable.task, runnable.inputs), dict[str, None]()
        for draw in range(4 * trials):
            if len(schedules) < trials and (schedule := backend.draw(definition, draw)):
                schedules[schedule] = None
        if len(schedules) == trials:
            print(f"  {runnable.description}")
            candidates += [Candidate(runnable, definition, schedule) for schedule in schedules]
    return candidates


async def run_ours(candidates: Sequence[Candidate], trials: int, parallel: int | None) -> Run:
    """The time includes the references, the checks, the writes to the store, and confirming the best."""
    runnables = list(dict.fromkeys(candidate.runnable for candidate in candidates))
    with tempfile.TemporaryDirectory() as folder, open_store(Path(folder, "store.db"), create=True) as store:
        session = Session(SETUP, ProfileOptions(trials, parallel, 30), store, lambda *_: None, print)
        async with session.profiler(runnables) as profiler:
            start = time.perf_counter()
            await profiler.doppler.measure(streamed(candidates))
            await profiler.confirm(runnables)
            seconds = time.perf_counter() - start
        stored = {(runnable, trial.schedule): trial for runnable in runnables for trial in profiler.trials(runnable)}
    rows = [stored[candidate.runnable, candidate.schedule] for candidate in candidates]
    note = f"{np.mean([row.contention is not None for row in rows]):.0%} ran in company"
    return Run(seconds, np.array([row.latency_us or np.nan for row in rows]), note)


async def back_to_back(
    backend: TvmBackend, candidates: Sequence[Candidate], serially: Callable[[slice], list[float]]
) -> None:
    """Each full wave runs between two serial timings of its candidates, which leaves the machine less time to drift."""
    cores, definitions = usable_cores(), {candidate.runnable: candidate.definition for candidate in candidates}
    checks = {runnable: backend.check(runnable.task, text, runnable.inputs) for runnable, text in definitions.items()}
    with contextlib.closing(Builders(cores, backend.prepare)) as builders:
        binaries = await asyncio.gather(*(builders.call(backend.build, *x[1:], timeout_s=300) for x in candidates))
    jobs = [
        TimingJob(binary, checks[candidate.runnable]) for binary, candidate in zip(binaries, candidates, strict=True)
    ]
    before, ours, after = np.full((3, len(jobs)), np.nan)
    with contextlib.closing(LocalBench(backend, cores, timeout_s=30)) as bench:
        for first in range(0, len(jobs), bench.capacity):
            wave, outcomes = slice(first, first + bench.capacity), dict[int, RunOutcome]()
            before[wave] = serially(wave)
            await bench.time(jobs[wave], QUICK, outcomes.__setitem__)
            after[wave] = serially(wave)
            ours[wave] = [x.latency_us if isinstance(x, RunTiming) else np.nan for _, x in sorted(outcomes.items())]
    print("\n| Back to back | Median difference | Median ratio | Within 5% |\n|---|--:|--:|--:|")
    print(f"| In waves against serial | {agreement(np.concatenate([ours / before, ours / after]))} |")
    print(f"| Serial against serial | {agreement(after / before)} |")


def agreement(ratios: NDArray[np.float64]) -> str:
    ratios = ratios[np.isfinite(ratios)]
    return f"{np.median(abs(ratios - 1)):.1%} | {np.median(ratios):.3f} | {np.mean(abs(ratios - 1) <= 0.05):.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=9, help="default: %(default)s")
    parser.add_argument("--trials", type=int, default=36, help="for each task (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="which tasks (default: %(default)s)")
    parser.add_argument("--back-to-back", action="store_true", help="compare only the times, wave by wave")
    options = parser.parse_args()
    sys.modules["torch"] = None  # type: ignore[assignment]
    from support.stock_tuning import BATCH, Stock

    from cdmpp.e2e.schedules.metaschedule.traces import replay_trace

    cores = len(usable_cores())
    backend = TvmBackend(SETUP, TvmBackend.detect_host(SETUP, cores))
    print(f"{backend.host.cpu} ({backend.host.llvm_cpu}), {cores} cores. The tasks:")
    candidates = draw_candidates(backend, options.tasks, options.trials, options.seed)
    modules = [replay_trace(definition, schedule).mod for _, definition, schedule in candidates]
    stock, built = Stock(backend.target, cores, modules[0]), list[object]()
    if options.back_to_back:
        built = stock.build(modules)
        asyncio.run(back_to_back(backend, candidates, lambda wave: stock.run(built[wave])))
        return

    def run_stock() -> Run:
        start, building, times = time.perf_counter(), 0.0, []
        built.clear()
        for first in range(0, len(modules), BATCH):
            before = time.perf_counter()
            built.extend(stock.build(modules[first : first + BATCH]))
            building += time.perf_counter() - before
            times += stock.run(built[first:])
        return Run(time.perf_counter() - start, np.array(times), f"{building:.0f} s of it building")

    # The sides take turns, so that a drift of the machine's speed favours neither.
    runs = {}
    for turn in (1, 2, 3):
        runs[f"stock, {turn}"] = run_stock()
        runs[f"auto, {turn}"] = asyncio.run(run_ours(candidates, options.trials, None))
        if turn == 2:
            runs["--parallel 1"] = asyncio.run(run_ours(candidates, options.trials, 1))
        print(f"Turn {turn} of 3 is done.", file=sys.stderr)

    def winners(run: Run) -> list[int]:
        fastest = np.nanargmin(run.latency_us.reshape(options.tasks, -1), axis=1)
        return [int(task * options.trials + trial) for task, trial in enumerate(fastest)]

    finalists = sorted({index for run in runs.values() for index in winners(run)})
    judgings = [stock.run([built[index] for index in finalists]) for _ in range(JUDGINGS)]
    judged = dict(zip(finalists, np.median(judgings, axis=0), strict=True))
    best = np.min([[judged[index] for index in winners(run)] for run in runs.values()], axis=0)
    serial = [run for name, run in runs.items() if name.startswith("stock")]
    baseline = np.mean([run.seconds for run in serial])
    print(f"\n{len(candidates)} candidates. Each run's times are set against those of every other stock run.\n")
    print("| Run | Wall s | Saved | Failed | Median difference | Median ratio | Within 5% | Winners | Worst | |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|---|")
    for name, run in sorted(runs.items(), key=lambda entry: entry[0].strip("-")):
        ratios = np.concatenate([run.latency_us / other.latency_us for other in serial if other is not run])
        lost = np.array([judged[index] for index in winners(run)]) / best
        print(
            f"| {name} | {run.seconds:.1f} | {1 - run.seconds / baseline:.1%} | {np.isnan(run.latency_us).sum()}"
            f" | {agreement(ratios)} | {np.exp(np.log(lost).mean()):.3f} | {lost.max():.3f} | {run.note} |"
        )


if __name__ == "__main__":
    main()
