"""The scheduled programs that the predictor scores. Making one's TIR imports TVM; nothing else here does."""

import functools
import hashlib
from typing import Any, Literal, NamedTuple

from cdmpp.e2e.schedules import steps
from cdmpp.predictor.loops import Leaf
from cdmpp.predictor.workload import Shape, Tiling, shape_key


class Reference(NamedTuple):
    """It stands for a library's kernel."""

    shape: Shape
    tiling: Tiling

    @property
    def key(self) -> str:
        return f"{shape_key(self.shape)} {self.tiling.m}x{self.tiling.n}"

    def tir(self) -> Any:
        from cdmpp.e2e.reference import reference_program

        return reference_program(*self)

    def tree(self) -> list[Leaf]:
        return _read_tree(self)


class Scheduled(NamedTuple):
    """A computation's key with Ansor's steps, or a MetaSchedule workload with a trace."""

    format: Literal["ansor", "metaschedule"]
    workload: str
    schedule: str

    @property
    def key(self) -> str:
        return _digest(_workload_digest(self.workload) + self.schedule)

    def tir(self) -> Any:
        if self.format == "ansor":
            from cdmpp.e2e.schedules.ansor_tir import replay_steps

            return replay_steps(self.workload, self.schedule)
        from cdmpp.e2e.schedules.traces import replay_trace

        return replay_trace(self.workload, self.schedule)

    def tree(self) -> list[Leaf]:
        return steps.loop_tree(self.workload, self.schedule) if self.format == "ansor" else _read_tree(self)


Program = Reference | Scheduled


def _read_tree(program: Program) -> list[Leaf]:
    from cdmpp.predictor.extract import loop_tree

    return loop_tree(program.tir())


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


_workload_digest = functools.lru_cache(1024)(_digest)
