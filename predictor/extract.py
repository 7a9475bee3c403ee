"""Read the compact AST off a scheduled TIR program."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule

from cdmpp.predictor.compact_ast import CompactAst

# Allocations are inner nodes of the tree, so their figures belong to no leaf.
_ALLOCATION_COLUMNS = slice(157, 161)


def compact_ast(schedule: s_tir.Schedule) -> CompactAst:
    extractor, context = _extractor()
    (features,) = extractor.extract_from(context, [meta_schedule.MeasureCandidate(schedule, [])])
    leaves = features.numpy().astype(np.float32)
    leaves[:, _ALLOCATION_COLUMNS] = 0
    positions = leaf_positions(schedule.mod["main"].body)
    if len(positions) != len(leaves):
        raise AssertionError(f"The loop tree has {len(positions)} leaves, but TVM gave {len(leaves)} feature rows.")
    return CompactAst(leaves, positions)


def leaf_positions(body: tirx.Stmt) -> tuple[int, ...]:
    """TVM gives one row for each written buffer, in order of first write, and the row describes the last store."""
    last_store = {buffer: position for position, buffer in enumerate(_listing(body), 1) if buffer is not None}
    return tuple(last_store.values())


def _listing(stmt: tirx.Stmt | None) -> Iterator[Any]:
    """The pre-order listing below the root: the buffer for a store's id, None for other ids and for end marks."""
    if isinstance(stmt, tirx.BufferStore):
        yield None if isinstance(stmt.value, tirx.IntImm | tirx.FloatImm) else stmt.buffer
        yield None
    elif isinstance(stmt, tirx.For | tirx.AttrStmt):
        yield None
        yield from _listing(stmt.body)
        yield None
    elif isinstance(stmt, tirx.SeqStmt):
        for child in stmt.seq:
            yield from _listing(child)
    elif isinstance(stmt, tirx.IfThenElse):
        yield from _listing(stmt.then_case)
        yield from _listing(stmt.else_case)
    elif isinstance(stmt, s_tir.SBlockRealize):
        yield from _listing(stmt.block.body)


@functools.cache
def _extractor() -> tuple[Any, Any]:
    # TuneContext's Python constructor registers every tensor intrinsic, which takes most of a minute.
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_80"})
    context = meta_schedule._ffi_api.TuneContext(None, target, None, None, "main", 1, 1, None)
    return meta_schedule.feature_extractor.PerStoreFeature(), context
