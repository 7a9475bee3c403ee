"""Measure the tasks of random networks on this CPU, for the shipped CPU predictor to learn from.

    python benchmarks/cpu_measurements.py STORE RUNTIME THREADS MINUTES FIRST_SEED

Calibrations count their seeds from 0, so start far above that. zoo/measurements/README.md has the runs.
"""

import argparse
import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from random import Random

from support.printing import quiet

from cdmpp.e2e.schedules.metaschedule.cpu_tiles import seeded_trace
from cdmpp.profiler.calibrating.pool import pool_tasks
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.profiler import Candidate, ProfileOptions, Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.measuring.session import Session
from cdmpp.profiler.store import open_store

_KEPT_HEAVY, _KEPT_LIGHT = 0.5, 0.35  # the shares of tasks that are measured, so as to reach more networks
_UNGUIDED = 0.06  # the share of schedules with random decisions, such as a search starts from


async def candidates(profiler: Profiler, runnables: Iterator[RunnableTask], random: Random) -> AsyncIterator[Candidate]:
    backend = profiler.backend
    for runnable in runnables:
        heavy = runnable.task.kind in ("conv", "matmul")
        if random.random() > (_KEPT_HEAVY if heavy else _KEPT_LIGHT):
            continue
        definition = await profiler.prepare(backend.define, runnable.task, runnable.inputs)
        if backend.setup.runtime == "onnxruntime":
            yield Candidate(runnable, definition, "")
            continue
        for seed in random.sample(range(1000), 2 if heavy else 1):
            guided = random.random() > _UNGUIDED
            draw = (seeded_trace, definition, backend.setup.threads) if guided else (backend.draw, definition)
            if schedule := await profiler.prepare(*draw, seed):
                yield Candidate(runnable, definition, schedule)


async def main(store: Path, setup: Setup, minutes: float, first_seed: int) -> None:
    with open_store(store, create=True) as opened:
        async with Session(setup, ProfileOptions(1, 1, 10), opened, quiet, print).profiler() as profiler:
            end, block = time.monotonic() + 60 * minutes, profiler.backend.channel_block
            runnables = pool_tasks(itertools.count(first_seed), setup, None, block)
            in_time = itertools.takewhile(lambda _: time.monotonic() < end, runnables)
            await profiler.doppler.measure(candidates(profiler, in_time, Random(first_seed)))
    print(f"{len(profiler.measured):,} trials under {setup.runtime} on {profiler.device.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in {"store": Path, "runtime": str, "threads": int, "minutes": float, "first_seed": int}.items():
        parser.add_argument(name, type=kind)
    args = parser.parse_args()
    asyncio.run(main(args.store, Setup(args.runtime, "cpu", args.threads), args.minutes, args.first_seed))
