"""What gives a kernel its time alone. A runtime names one pricer for GPUs and one for CPUs."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from cdmpp.e2e.ir.records import token
from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.programs.program import Program
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.predictor.trained import Predictor
from cdmpp.predictor.workload import Workload
from cdmpp.zoo.catalogue import Device

Origin = Literal["reference", "candidate", "database", "library"]
Part = tuple[Task, Workload]  # a task's workload, or one of those of a routine


class Scored(NamedTuple):
    program: Program | None  # None for a library's kernel on a CPU, which is known by its shapes alone
    origin: Origin
    latency_us: float
    refusal: str = ""  # why the database's record for the kernel could not be scored
    form: Workload | None = (
        None  # in which a GPU's library runs it. Its time is in proportion to that one's prediction.
    )


@dataclass(frozen=True)
class Pricer(ABC):
    predictor: Predictor
    database: Database | None = None

    head: ClassVar[str]  # of the predictor's network
    splits_routines: ClassVar[bool] = True  # into a library's kernels. Otherwise a routine is one program.
    by_structure: ClassVar[bool] = (
        False  # A task's structure decides its programs, so other models can share its price.
    )

    def setting(self, device: Device) -> object:
        """A key for all that a price rests on beside its task. Equal devices can differ in their optional figures."""
        return token(type(self), weakref.ref(self.predictor), device, *device.values("optional").values())

    @abstractmethod
    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        """For each part, the programs that run in turn. There are none if the predictor cannot price it."""
