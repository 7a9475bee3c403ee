"""An unscheduled TIR function as plain data: what each block writes, what it reads, and along which axes."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import tvm_ffi
from tvm import ir, s_tir, tirx

Expr = Any


class Buffer(NamedTuple):
    number: int  # The function's parameters come first, in their order.
    shape: tuple[int, ...]
    dtype: str
    width: int  # bytes

    @property
    def size(self) -> int:
        return prod(self.shape)


class Axis(NamedTuple):
    position: int  # in its block
    extent: int
    reduces: bool


class Index(NamedTuple):
    steps: dict[Axis, int]  # how far a step along each axis moves it, before any division
    divisor: int = 1  # of the whole index
    wraps: bool = False  # it is a remainder


class Access(NamedTuple):
    buffer: Buffer
    indices: tuple[Index, ...]

    @property
    def axes(self) -> set[Axis]:
        return {axis for index in self.indices for axis in index.steps}


@dataclass(frozen=True, eq=False)
class Stage:
    axes: tuple[Axis, ...]
    writes: tuple[Access, ...]
    reads: tuple[Access, ...]  # without repeats, and without a reduction's own result
    value: Expr  # of the last store
    calls: tuple[str, ...]  # such as `exp`

    @property
    def reduces(self) -> bool:
        return any(axis.reduces for axis in self.axes)

    def points(self, reduces: bool) -> int:
        return prod(axis.extent for axis in self.axes if axis.reduces == reduces)


class Dataflow(NamedTuple):
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    stages: tuple[Stage, ...]


class _Irregular(Exception):
    """The function is more than nests of loops with fixed extents."""


def read_dataflow(function: tirx.PrimFunc) -> Dataflow | None:
    """None for what tensor expressions do not make, such as a sort or a library call, and for open shapes."""
    buffers: dict[tirx.Buffer, Buffer] = {}
    try:
        params = [_buffer(param, buffers) for param in function.params]
        stages = tuple(_stage(block, buffers) for block in _blocks(function.body))
    except _Irregular:
        return None
    written = {access.buffer for stage in stages for access in stage.writes}
    outputs = tuple(buffer for buffer in params if buffer in written)
    return Dataflow(tuple(buffer for buffer in params if buffer not in written), outputs, stages) if outputs else None


def _blocks(statement: tirx.Stmt) -> list[s_tir.SBlock]:
    if isinstance(statement, tirx.SeqStmt):
        return [block for part in statement.seq for block in _blocks(part)]
    if isinstance(statement, tirx.For):
        return _blocks(statement.body)
    if not isinstance(statement, s_tir.SBlockRealize):
        raise _Irregular
    block = statement.block
    return [block] if block.iter_vars else _blocks(block.body)


def _stage(block: s_tir.SBlock, buffers: dict[tirx.Buffer, Buffer]) -> Stage:
    stores = _find(block.body, tirx.BufferStore)
    if not stores or _find(block.body, (tirx.For, tirx.While, s_tir.SBlock)):
        raise _Irregular
    axes = {
        axis.var: Axis(position, _fixed(axis.dom.extent), axis.iter_type == tirx.IterVar.CommReduce)
        for position, axis in enumerate(block.iter_vars)
    }

    def access(buffer: tirx.Buffer, indices: list[Expr]) -> Access:
        return Access(_buffer(buffer, buffers), tuple(_index(index, axes) for index in indices))

    writes = tuple(access(store.buffer, store.indices) for store in stores)
    reads: list[Access] = []
    for load in _find(block.body, ir.TensorLoad):
        if (read := access(load.source, load.indices)) not in (*reads, *writes):
            reads.append(read)
    calls = tuple(call.op.name.rpartition(".")[2] for call in _find(block.body, ir.Call) if isinstance(call.op, ir.Op))
    return Stage(tuple(axes.values()), writes, tuple(reads), stores[-1].value, calls)


def _buffer(buffer: tirx.Buffer, known: dict[tirx.Buffer, Buffer]) -> Buffer:
    if not tirx.is_buffer_var(buffer):
        raise _Irregular
    if buffer not in known:
        shape = tuple(map(_fixed, buffer.shape))
        known[buffer] = Buffer(len(known), shape, str(buffer.dtype), buffer.dtype.itemsize)
    return known[buffer]


def _fixed(extent: Expr) -> int:
    if not isinstance(extent, tirx.IntImm) or extent.value < 1:
        raise _Irregular
    return int(extent.value)


def _index(index: Expr, axes: dict[tirx.Var, Axis]) -> Index:
    if isinstance(index, tirx.FloorDiv) and isinstance(index.b, tirx.IntImm):
        return Index(_steps(index.a, axes), index.b.value)
    return Index(_steps(index, axes), wraps=isinstance(index, tirx.FloorMod))


def _steps(index: Expr, axes: dict[tirx.Var, Axis]) -> dict[Axis, int]:
    """An axis that moves the index in no straight line has a step of 0."""
    if isinstance(index, tirx.Var):
        return {axes[index]: 1} if index in axes else {}
    if isinstance(index, tirx.Cast):
        return _steps(index.value, axes)
    if isinstance(index, tirx.Add | tirx.Sub):
        a, b, sign = _steps(index.a, axes), _steps(index.b, axes), 1 if isinstance(index, tirx.Add) else -1
        return {axis: a.get(axis, 0) + sign * b.get(axis, 0) for axis in a | b}
    if isinstance(index, tirx.Mul):
        for factor, rest in ((index.a, index.b), (index.b, index.a)):
            if isinstance(factor, tirx.IntImm):
                return {axis: step * factor.value for axis, step in _steps(rest, axes).items()}
    return {axes[var]: 0 for var in _find(index, tirx.Var) if var in axes}


def _find(root: Any, kinds: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kinds, found.append))
    return found
