"""Read the loop tree off a scheduled TIR program."""

from collections.abc import Iterable, Iterator
from typing import Any

from tvm import ir, s_tir, tirx

from cdmpp.errors import DataError
from cdmpp.predictor.ast.loops import CALL_OPERATIONS, Access, Buffer, Digit, Index, Leaf, Loop, divided, scaled

Expr = Any

_KINDS = {
    int(tirx.ForKind.UNROLLED): "unrolled",
    int(tirx.ForKind.VECTORIZED): "vector",
    int(tirx.ForKind.PARALLEL): "parallel",
}
_INSTRUCTIONS = ("if_then_else", "sqrt", "rsqrt", "fabs", "floor", "ceil", "round", "nearbyint", "isnan")
_UNROLL = "pragma_auto_unroll_max_step"


def loop_tree(schedule: s_tir.Schedule) -> list[Leaf]:
    (function,) = schedule.mod.functions.values()
    leaves = list(_Reader().leaves(function.body, (), 0))
    if not leaves:
        raise DataError("the program computes nothing")
    return leaves


class _Reader:
    def __init__(self) -> None:
        self._loops: dict[Expr, Loop] = {}
        self._useful: dict[Loop, float] = {}  # the trips that pass the block's predicate, on average
        self._axes: dict[Expr, Index] = {}
        self._buffers: dict[Expr, Buffer] = {}

    def leaves(self, stmt: tirx.Stmt | None, loops: tuple[Loop, ...], unroll: int) -> Iterator[Leaf]:
        if isinstance(stmt, tirx.For):
            loop = self._loop(stmt)
            self._loops[stmt.loop_var] = loop
            yield from self.leaves(stmt.body, (*loops, loop), int(stmt.annotations.get(_UNROLL, unroll)))
        elif isinstance(stmt, s_tir.SBlockRealize):
            self._useful = {}
            self._bound(stmt.predicate)
            for axis, value in zip(stmt.block.iter_vars, stmt.iter_values, strict=True):
                self._axes[axis.var] = self._index(value)
            yield from self.leaves(stmt.block.body, loops, unroll)
        elif isinstance(stmt, tirx.SeqStmt):
            for child in stmt.seq:
                yield from self.leaves(child, loops, unroll)
        elif isinstance(stmt, tirx.IfThenElse):
            yield from self.leaves(stmt.then_case, loops, unroll)
            yield from self.leaves(stmt.else_case, loops, unroll)
        elif isinstance(stmt, tirx.AttrStmt):
            yield from self.leaves(stmt.body, loops, unroll)
        elif isinstance(stmt, tirx.BufferStore) and not isinstance(stmt.value, tirx.IntImm | tirx.FloatImm):
            yield self._store(stmt, loops, unroll)
        elif isinstance(stmt, tirx.Evaluate) and isinstance(stmt.value, ir.Call):
            raise DataError("the schedule calls a tensor intrinsic, and no such schedule was measured")

    def _loop(self, stmt: tirx.For) -> Loop:
        if not isinstance(stmt.extent, tirx.IntImm):
            raise DataError("a loop's extent is not constant")
        kind = _KINDS.get(int(stmt.kind), "serial") if stmt.thread_binding is None else stmt.thread_binding.thread_tag
        return Loop(int(stmt.extent), "vthread" if kind.startswith("vthread") else str(kind))

    def _bound(self, predicate: Expr) -> None:
        """A split that does not divide its loop overshoots, and a predicate skips the excess."""
        if isinstance(predicate, tirx.And):
            self._bound(predicate.a)
            self._bound(predicate.b)
        elif isinstance(predicate, tirx.LT) and isinstance(predicate.b, tirx.IntImm):
            for stride, extent, loop, _ in self._index(predicate.a):
                if extent == self._useful.get(loop, loop.extent) and stride * extent > predicate.b.value:
                    self._useful[loop] = predicate.b.value / stride

    def _store(self, stmt: tirx.BufferStore, loops: tuple[Loop, ...], unroll: int) -> Leaf:
        write, reads, operations, selects = self._access(stmt.buffer, stmt.indices), dict[Buffer, Access](), 0, False
        pending, calls, divisions = [stmt.value], 0, 0
        while pending:
            value = pending.pop()
            if isinstance(value, ir.TensorLoad):
                access = self._access(value.source, value.indices)
                reads.setdefault(access.buffer, access)
            elif isinstance(value, tirx.Select):
                pending += [value.false_value, value.true_value]
                selects = True
            elif isinstance(value, ir.Call):
                choice = value.op.name.endswith(".if_then_else")
                pending += reversed(list(value.args)[choice:])
                selects, operations = selects or choice, operations + (0 if choice else CALL_OPERATIONS)
                calls += value.op.name.rpartition(".")[2] not in _INSTRUCTIONS
            elif isinstance(value, tirx.Cast):
                pending.append(value.value)
            elif hasattr(value, "b"):
                pending += [value.b, value.a]
                operations, divisions = operations + 1, divisions + isinstance(value, tirx.Div)
        reads.pop(write.buffer, None)
        return Leaf(loops, write, list(reads.values()), operations, selects, unroll, calls, divisions)

    def _access(self, source: Expr, indices: Iterable[Expr]) -> Access:
        if source not in self._buffers:
            scope = source.scope().partition(".")[0]
            width = -(-source.dtype.bits // 8)
            self._buffers[source] = Buffer(str(source.name), scope, [int(extent) for extent in source.shape], width)
        return Access(self._buffers[source], [self._index(index) for index in indices])

    def _index(self, value: Expr) -> Index:
        """Offsets are dropped, and so is the direction in which an index moves."""
        if isinstance(value, ir.Var):
            if (loop := self._loops.get(value)) is None:
                return self._axes.get(value, ())
            extent = self._useful.get(loop, loop.extent)
            return [Digit(1, extent, loop)] if extent > 1 else []
        if isinstance(value, tirx.Cast):
            return self._index(value.value)
        if not hasattr(value, "b"):
            return ()
        if isinstance(value, tirx.Mul):
            for factor, other in ((value.b, value.a), (value.a, value.b)):
                if isinstance(factor, tirx.IntImm):
                    return scaled(self._index(other), abs(factor.value)) if factor.value else ()
        if isinstance(value, tirx.FloorDiv | tirx.FloorMod) and isinstance(value.b, tirx.IntImm):
            return divided(self._index(value.a), abs(value.b.value))[isinstance(value, tirx.FloorMod)]
        return [*self._index(value.a), *self._index(value.b)]
