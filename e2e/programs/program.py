"""The scheduled programs that the predictor scores. Making one's TIR imports TVM; nothing else here does."""

import functools
import hashlib
from typing import Any, Literal, NamedTuple

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.programs.reference.program import reference_program
from cdmpp.e2e.programs.reference.tree import TreeWriter
from cdmpp.e2e.schedules.ansor import steps
from cdmpp.predictor.ast.compact import CompactAst
from cdmpp.predictor.ast.cpu_leaves import cpu_ast
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.predictor.ast.loops import Leaf
from cdmpp.predictor.workload import Shape, Tiling, shape_key

# Schedules that are scored for each kind of task on a CPU. The other kinds leave next to nothing to choose.
CPU_CANDIDATES = {"conv": 12, "matmul": 12, "rows": 4}


class Reference(NamedTuple):
    """The program that stands for a library's kernel, whose own schedule is unknown."""

    shape: Shape
    tiling: Tiling

    @property
    def on_cpu(self) -> bool:
        return False

    @property
    def key(self) -> str:
        return f"{shape_key(self.shape)} {self.tiling.m}x{self.tiling.n}"

    def tree(self) -> list[Leaf]:
        return reference_program(TreeWriter(), *self)


class Scheduled(NamedTuple):
    """A computation's key with Ansor's steps, or a MetaSchedule workload with a trace."""

    format: Literal["ansor", "metaschedule"]
    workload: str
    schedule: str
    on_cpu: bool = False

    @property
    def key(self) -> str:
        return _digest(_workload_digest(self.workload) + self.schedule + (" cpu" if self.on_cpu else ""))

    def tir(self) -> Any:
        if self.format == "ansor":
            from cdmpp.e2e.schedules.ansor.tir import replay_steps

            return replay_steps(self.workload, self.schedule)
        from cdmpp.e2e.schedules.metaschedule.traces import replay_trace

        return replay_trace(self.workload, self.schedule)

    def tree(self) -> list[Leaf]:
        return steps.loop_tree(self.workload, self.schedule) if self.format == "ansor" else _read_tree(self)


class Seeded(NamedTuple):
    """One of the schedules that a task may take on a CPU."""

    task: Task
    cores: int
    seed: int

    @property
    def on_cpu(self) -> bool:
        return True

    @property
    def key(self) -> str:
        return f"{self.task.key} {self.cores} {self.seed}"

    def tir(self) -> Any:
        from cdmpp.e2e.schedules.metaschedule.cpu_tiles import seeded_schedule

        return seeded_schedule(definition_of(self.task), self.cores, self.seed)

    def tree(self) -> list[Leaf]:
        return _read_tree(self)


Program = Reference | Scheduled | Seeded


def seeded_programs(task: Task, cores: int) -> list[Seeded]:
    return [Seeded(task, cores, seed) for seed in range(CPU_CANDIDATES.get(task.kind, 1))]


@functools.lru_cache(4)
def definition_of(task: Task) -> str:
    from cdmpp.e2e.lowering.tir import lower
    from cdmpp.e2e.schedules.metaschedule.sampling import define

    return define(lower(task))


def ast_of(program: Program) -> CompactAst:
    return (cpu_ast if program.on_cpu else compact_ast)(program.tree())


def _read_tree(program: Scheduled | Seeded) -> list[Leaf]:
    from cdmpp.predictor.ast.from_tir import loop_tree

    return loop_tree(program.tir())


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


_workload_digest = functools.lru_cache(1024)(_digest)
