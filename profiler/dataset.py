"""Turn measurements into training arrays, featurising each shape once."""

import multiprocessing
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from cdmpp.e2e.ast_cache import Program, compact_asts, read_cached
from cdmpp.e2e.price import reference_queries
from cdmpp.predictor.compact_ast import CompactAst
from cdmpp.predictor.inputs import to_inputs
from cdmpp.predictor.roofline import LAUNCH_CYCLES
from cdmpp.predictor.samples import Samples, make_twins
from cdmpp.profiler.selection import grouped, workload_of
from cdmpp.profiler.sources import has_overhead
from cdmpp.profiler.store import Measurement

Progress = Callable[[str, int, int], None]  # stage, done, total

_CHUNK = 250


def to_samples(rows: Sequence[Measurement], progress: Progress) -> Samples:
    cases = [(workload_of(row), row.device, row.runtime) for row in rows]
    queries = reference_queries(cases, lambda programs: _featurise(programs, progress))
    harnesses = grouped(rows, _harness)
    numbers = {key: number for number, key in enumerate(harnesses)}
    limits = {key: _overhead_limit(members) for key, members in harnesses.items()}
    sizes = Counter((_harness(row), row.dtype) for row in rows)
    twins, speedup = make_twins(queries)
    return Samples(
        to_inputs(queries),
        latency_us=np.array([row.latency_us for row in rows]),
        # A case with a hundredth of the rows gets a tenth of the attention.
        weight=np.array([sizes[_harness(row), row.dtype] ** -0.5 for row in rows]),
        harness=np.array([numbers[_harness(row)] for row in rows]),
        overhead_limit_us=np.array([limits[_harness(row)] for row in rows]),
        twins=twins,
        speedup=speedup,
        harnesses=len(harnesses),
    )


def _harness(row: Measurement) -> tuple[str, str, str, bool]:
    return row.source, row.device.name, row.shape.kind, has_overhead(row)


def _overhead_limit(rows: Sequence[Measurement]) -> float:
    """A harness can have added no more than its quickest rows took, less the shortest possible kernel."""
    if not has_overhead(rows[0]):
        return 0.0
    quickest = float(np.quantile([row.latency_us for row in rows], 0.005))
    return max(0.0, quickest - LAUNCH_CYCLES / rows[0].device.boost_mhz)


def _featurise(programs: list[Program], progress: Progress) -> dict[Program, CompactAst]:
    """Each finished chunk is in the cache, so an interrupted run loses little."""
    asts = read_cached(programs)
    missing = [program for program in programs if program not in asts]
    if len(missing) <= 2 * _CHUNK:
        return asts | compact_asts(missing)
    chunks = [missing[i : i + _CHUNK] for i in range(0, len(missing), _CHUNK)]
    progress("Featurising", len(asts), len(programs))
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn"), _start_worker)
    try:
        for done in pool.map(compact_asts, chunks):
            asts |= done
            progress("Featurising", len(asts), len(programs))
    finally:
        pool.shutdown(cancel_futures=True)
    return asts


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it
