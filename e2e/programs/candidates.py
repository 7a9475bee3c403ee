"""The schedules that an estimate picks among for one GPU kernel, with their compact ASTs."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cdmpp.e2e.programs.ast_cache import compact_asts
from cdmpp.e2e.programs.program import Program, Scheduled
from cdmpp.e2e.schedules.ansor import sketches
from cdmpp.e2e.schedules.ansor.tiled_trees import can_batch, tiled_trees
from cdmpp.predictor.ast.batch_leaves import batch_asts
from cdmpp.predictor.ast.compact import CompactAst


class Candidates(NamedTuple):
    asts: Sequence[CompactAst]
    program: Callable[[int], Program]  # by its place among them


def listed(programs: Sequence[Program]) -> Candidates:
    asts = compact_asts(programs)
    return Candidates([asts[program] for program in programs], programs.__getitem__)


def gpu_candidates(key: str, count: int) -> Candidates:
    if can_batch(key):
        return _tiled(key, count)
    return listed([Scheduled("ansor", key, steps) for steps in sketches.candidates(key, count)])


@functools.lru_cache(128)
def _tiled(key: str, count: int) -> Candidates:
    """Made together, these ASTs cost little more than reading them would, so they stay out of the cache on disk."""
    draws = sketches.tiled_draws(key, count)
    asts = batch_asts(tiled_trees(key, draws))
    return Candidates(asts, lambda place: Scheduled("ansor", key, sketches.tiled_steps(key, draws[place])))
