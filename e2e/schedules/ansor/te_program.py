"""Turn a computation into a TIR function with no schedule: one block for each stage, named after it."""

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import tvm
from tvm import te, tirx

from cdmpp.e2e.schedules.computation import Read, Stage, computation

Expr = Any


@functools.lru_cache(maxsize=256)
def unscheduled(key: str) -> tvm.IRModule:
    """The function takes the inputs in the order of their stages, then the output. Callers share the module."""
    dtype, stages = computation(key)
    if any(size < 1 for stage in stages for size in (*stage.shape, *stage.reduction)):
        raise ValueError("the computation has an empty tensor")
    takes_max = any(stage.operation == "max" for stage in stages)
    neutral = tirx.min_value(dtype) if takes_max else tirx.const(0, dtype)
    tensors: dict[str, te.Tensor] = {}
    for stage in stages:
        if stage.operation == "input":
            tensors[stage.name] = te.placeholder([_extent(size) for size in stage.shape], dtype, stage.name)
        else:
            tensors[stage.name] = _computed(stage, [tensors[read.stage] for read in stage.reads], neutral)
    arguments = [tensors[stage.name] for stage in stages if stage.operation == "input" or stage is stages[-1]]
    return tvm.IRModule({"main": te.create_prim_func(arguments)})


def _computed(stage: Stage, sources: list[te.Tensor], neutral: Expr) -> te.Tensor:
    def value(*point: Expr) -> Expr:
        if stage.operation == "pad":
            return _padded(stage, sources[0], point, neutral)
        reduced = [te.reduce_axis((_extent(0), _extent(size)), f"r{i}") for i, size in enumerate(stage.reduction)]
        loads = [_load(source, read, [*point, *reduced]) for source, read in zip(sources, stage.reads, strict=True)]
        match stage.operation:
            case "product":
                return te.sum(loads[0] * loads[1], reduced)
            case "sum":
                return te.sum(loads[0], reduced)
            case "max":
                return te.max(loads[0], reduced)
            case "add":
                return loads[0] + loads[1]
            case "relu":
                return tirx.max(loads[0], tirx.const(0, sources[0].dtype))
            case _:
                window = prod(int(axis.dom.extent) for axis in sources[0].op.reduce_axis)
                return tirx.div(loads[0], tirx.const(window, sources[0].dtype))

    return te.compute([_extent(size) for size in stage.shape], value, stage.name)


def _load(source: te.Tensor, read: Read, axes: Sequence[Expr]) -> Expr:
    return source(*(sum(axes[axis] // divisor * scale for axis, scale, divisor in terms) for terms in read.indices))


def _padded(stage: Stage, source: te.Tensor, point: Sequence[Expr], neutral: Expr) -> Expr:
    index = [axis - before for axis, before in zip(point, stage.before, strict=True)]
    sizes = zip(index, source.shape, stage.shape, strict=True)
    inside = [tirx.all(i >= 0, i < size) for i, size, padded in sizes if int(size) != padded]
    return tirx.if_then_else(tirx.all(*inside), source(*index), neutral) if inside else source(*index)


def _extent(size: int) -> Expr:
    """Tensors may have more than 2**31 elements. TVM narrows the indices where they do not."""
    return tirx.IntImm("int64", size)
