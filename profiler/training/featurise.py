"""The compact ASTs of many programs, on all cores. Each finished chunk is in the cache, so a stop loses little."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor

from cdmpp.e2e.programs.ast_cache import read_cached, write_cached
from cdmpp.e2e.programs.program import Program, ast_of
from cdmpp.errors import DataError
from cdmpp.predictor.ast.compact import CompactAst

Progress = Callable[[str, int, int], None]  # stage, done, total

_CHUNK = 250


def featurise(programs: Iterable[Program], progress: Progress) -> tuple[dict[Program, CompactAst], dict[Program, str]]:
    """The ASTs, and the reason for each program that has none."""
    wanted = list(dict.fromkeys(programs))
    asts, failures = read_cached(wanted), dict[Program, str]()
    missing = [program for program in wanted if program not in asts]
    chunks = [missing[i : i + _CHUNK] for i in range(0, len(missing), _CHUNK)]
    if missing:
        progress("Featurising", len(asts), len(wanted))
    for chunk, results in zip(chunks, _map(chunks), strict=True):
        done = dict(zip(chunk, results, strict=True))
        fresh = {program: ast for program, ast in done.items() if isinstance(ast, CompactAst)}
        write_cached(fresh)
        asts |= fresh
        failures |= {program: reason for program, reason in done.items() if isinstance(reason, str)}
        progress("Featurising", len(asts) + len(failures), len(wanted))
    return asts, failures


def _map(chunks: Sequence[Sequence[Program]]) -> Iterator[list[CompactAst | str]]:
    if len(chunks) <= 4:
        yield from map(_featurise_chunk, chunks)
        return
    pool = ProcessPoolExecutor(min(os.cpu_count() or 1, 16), multiprocessing.get_context("spawn"), _start_worker)
    try:
        yield from pool.map(_featurise_chunk, chunks)
    finally:
        pool.shutdown(cancel_futures=True)


def _featurise_chunk(programs: Sequence[Program]) -> list[CompactAst | str]:
    results: list[CompactAst | str] = []
    for program in programs:
        try:
            results.append(ast_of(program))
        except DataError as error:
            results.append(str(error))
    return results


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # TVM would import it
