"""Write a reference program straight as its loop tree.

This needs no TVM. A test writes the same program as TIR, and checks that the compact ASTs are equal.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cdmpp.predictor.ast.loops import CALL_OPERATIONS, Access, Buffer, Digit, Index, Leaf, Loop, divided, scaled

_WIDTH = 2  # bytes of every element. A kernel's dtype reaches the network through the task's features.


@dataclass(slots=True)
class _Index:
    digits: Index

    def __add__(self, other: "_Index | int") -> "_Index":
        """An offset is dropped."""
        return _Index([*self.digits, *other.digits]) if isinstance(other, _Index) else self

    def __mul__(self, factor: int) -> "_Index":
        return _Index(scaled(self.digits, factor))

    def __floordiv__(self, divisor: int) -> "_Index":
        return _Index(divided(self.digits, divisor)[0])


class _Variable(_Index):
    def __init__(self, loop: Loop) -> None:
        super().__init__([Digit(1, loop.extent, loop)] if loop.extent > 1 else [])
        self.loop = loop


@dataclass(slots=True)
class _Value:
    reads: tuple[Access, ...]
    operations: int = 0
    reduction: tuple[Loop, ...] = ()

    def __add__(self, other: "_Value") -> "_Value":
        return _Value(self.reads + other.reads, self.operations + other.operations + 1)

    __sub__ = __mul__ = __truediv__ = __add__


@dataclass(slots=True)
class _Tensor:
    buffer: Buffer

    def __getitem__(self, indices: _Index | tuple[_Index, ...]) -> _Value:
        indices = indices if isinstance(indices, tuple) else (indices,)
        return _Value((Access(self.buffer, [index.digits for index in indices]),))


@dataclass(slots=True)
class _Stage(_Tensor):
    body: Callable[..., _Value]

    def leaf(self, outer: Sequence[Loop]) -> Leaf:
        """The outer loops run through its first axes."""
        loops = [*outer, *map(Loop, self.buffer.shape[len(outer) :])]
        axes = [_Variable(loop) for loop in loops]
        value = self.body(*axes)
        write = Access(self.buffer, [axis.digits for axis in axes])
        return Leaf([*loops, *value.reduction], write, value.reads, value.operations, selects=False, unroll=0)


class TreeWriter:
    """The part of TVM's tensor expressions that reference programs use."""

    def input(self, name: str, *extents: int) -> _Tensor:
        return _Tensor(Buffer(name, "global", extents, _WIDTH))

    def stage(self, name: str, extents: Sequence[int], body: Callable[..., _Value]) -> _Stage:
        return _Stage(Buffer(name, "global", extents, _WIDTH), body)

    def reduction(self, name: str, extent: int) -> _Variable:
        return _Variable(Loop(extent))

    def sum(self, value: _Value, *axes: _Variable) -> _Value:
        return _Value(value.reads, value.operations + 1, tuple(axis.loop for axis in axes))

    max = sum

    def exp(self, value: _Value) -> _Value:
        return replace(value, operations=value.operations + CALL_OPERATIONS)

    def kernel(self, inputs: list[_Tensor], stages: list[_Stage], out: _Stage, bindings: list[str]) -> list[Leaf]:
        """Bind the output's outer loops. Every stage runs inside the innermost of them and lives in registers."""
        outer = [Loop(extent, kind or "serial") for extent, kind in zip(out.buffer.shape, bindings, strict=False)]
        leaves = [out.leaf(outer)]
        for stage in reversed(stages):  # As TVM does, put each just before its first reader.
            stage.buffer.scope = "local"
            readers = (i for i, leaf in enumerate(leaves) if any(read.buffer is stage.buffer for read in leaf.reads))
            leaves.insert(next(readers), stage.leaf(outer))
        return leaves
