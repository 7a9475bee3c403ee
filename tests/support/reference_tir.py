"""Write a reference program as scheduled TIR."""

from collections.abc import Callable, Sequence

from tvm import s_tir, te, tirx

from cdmpp.e2e.programs.reference.program import Expr, Tensor, reference_program

DTYPE = "float16"


def reference_tir(program):
    return reference_program(TirWriter(), *program)


class TirWriter:
    def input(self, name: str, *extents: int) -> Tensor:
        return te.placeholder([_extent(extent) for extent in extents], DTYPE, name)

    def stage(self, name: str, extents: Sequence[int], body: Callable[..., Expr]) -> Tensor:
        return te.compute([_extent(extent) for extent in extents], body, name)

    def reduction(self, name: str, extent: int) -> Expr:
        return te.reduce_axis((_extent(0), _extent(extent)), name)

    def sum(self, value: Expr, *axes: Expr) -> Expr:
        return te.sum(value, list(axes))

    def max(self, value: Expr, *axes: Expr) -> Expr:
        return te.max(value, list(axes))

    def exp(self, value: Expr) -> Expr:
        return te.exp(value)

    def kernel(self, inputs: list[Tensor], stages: list[Tensor], out: Tensor, bindings: list[str]) -> s_tir.Schedule:
        schedule = s_tir.Schedule(te.create_prim_func([*inputs, out]), enable_check=False)
        loops = schedule.get_loops(schedule.get_sblock(out.op.name))
        for stage in reversed(stages):
            block = schedule.get_sblock(stage.op.name)
            schedule.compute_at(block, loops[len(bindings) - 1], preserve_unit_loops=True)
            schedule.set_scope(block, 0, "local")
        for loop, binding in zip(loops, bindings, strict=False):
            if binding:
                schedule.bind(loop, binding)
        return schedule


def _extent(value: int) -> Expr:
    """With 32-bit extents, TVM gives no feature rows at all for a tensor of 2**32 elements."""
    return tirx.IntImm("int64", value)
