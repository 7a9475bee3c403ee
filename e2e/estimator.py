"""What prices a kernel: the runtime's program for it, and the predictor's time for that program."""

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from cdmpp.e2e.ast_cache import compact_asts
from cdmpp.e2e.programs import Program, Reference, Scheduled
from cdmpp.e2e.schedule import reference_tiling
from cdmpp.e2e.schedules.database import Database
from cdmpp.e2e.schedules.sketches import candidates, workload_key
from cdmpp.errors import DataError, Error
from cdmpp.predictor.compact_ast import CompactAst
from cdmpp.predictor.inputs import Query, library_inputs, schedule_inputs
from cdmpp.predictor.trained import Predictor, shipped_predictor, spec_digest
from cdmpp.predictor.workload import Pointwise, Rows, Workload, canonical
from cdmpp.zoo.catalogue import Device

# Raise this with any change to fusion, pricing or replay that moves an estimate. It is part of `estimator_id`.
RULES_VERSION = 3
CANDIDATES = 128  # schedules that are scored for each kernel that has no tuning record

Origin = Literal["reference", "candidate", "database"]


class Scored(NamedTuple):
    program: Program
    origin: Origin
    latency_us: float
    refusal: str = ""  # why the database's record for the kernel could not be scored


@dataclass(frozen=True)
class Estimator:
    runtime: str
    predictor: Predictor
    database: Database | None = None

    def fingerprint(self, device: Device) -> str:
        records = f" {self.database.fingerprint}" if self.database else ""
        parts = f"{self.predictor.fingerprint} {self.runtime} {RULES_VERSION} {spec_digest(device)}{records}"
        return hashlib.sha256(parts.encode()).hexdigest()[:16]

    def score(self, workloads: Sequence[Workload], device: Device) -> dict[Workload, list[Scored]]:
        """The programs that run in turn for each workload."""
        if self.runtime == "tvm":
            return {work: self._tuned(work, device) for work in workloads}
        if not workloads:
            return {}
        queries = reference_queries([(canonical(work), device) for work in workloads])
        times = self.predictor.predict(library_inputs(queries)).latency_us.tolist()
        programs = (Reference(query.workload.shape, query.tiling) for query in queries)
        return {work: [Scored(p, "reference", time)] for work, p, time in zip(workloads, programs, times, strict=True)}

    def _tuned(self, workload: Workload, device: Device) -> list[Scored]:
        if not self.database or not (record := self.database.best(workload)):
            return self._picked(workload, device)
        try:
            return [self._quickest([Scheduled("metaschedule", record.definition, record.trace)], "database", device)]
        except DataError as error:
            return [pick._replace(refusal=str(error)) for pick in self._picked(workload, device)]

    def _picked(self, workload: Workload, device: Device) -> list[Scored]:
        keys = map(workload_key, _passes(workload))
        options = ([Scheduled("ansor", key, steps) for steps in candidates(key, CANDIDATES)] for key in keys)
        return [self._quickest(programs, "candidate", device) for programs in options]

    def _quickest(self, programs: Sequence[Program], origin: Origin, device: Device) -> Scored:
        asts = compact_asts(programs)
        times = self.predictor.predict(schedule_inputs([asts[p] for p in programs], [device] * len(programs)))
        best = int(times.cautious_us.argmin())
        return Scored(programs[best], origin, float(times.latency_us[best]))


def _passes(workload: Workload) -> list[Workload]:
    """Left to itself, TVM ends a kernel at each reduction. So a normalisation reads its input once for each."""
    shape = workload.shape
    if not isinstance(shape, Rows):
        return [workload]
    size = shape.rows * shape.cols
    last = [] if shape.reduced else [replace(workload, shape=Pointwise(size, size * shape.inputs))]
    return [workload] * shape.passes + last


def choose_estimator(
    runtime: str | None, predictor: str | os.PathLike[str] | None, database: str | os.PathLike[str] | None
) -> Estimator:
    trained = shipped_predictor() if predictor is None else Predictor(Path(predictor))
    if runtime is None:
        runtime = trained.runtimes[0] if database is None else "tvm"
    trained.require(runtime)
    if database is not None and runtime != "tvm":
        raise Error(f"--database holds TVM's schedules, which the {runtime} runtime does not run. Use --runtime tvm.")
    return Estimator(runtime, trained, None if database is None else Database(Path(database)))


def reference_queries(
    cases: Sequence[tuple[Workload, Device]],
    featurise: Callable[[list[Program]], Mapping[Program, CompactAst]] = compact_asts,
) -> list[Query]:
    """What the predictor is asked about a library's kernel on a device: in an estimate and in training alike."""
    programs = {workload.shape: Reference(workload.shape, reference_tiling(workload.shape)) for workload, _ in cases}
    asts = featurise(list(programs.values()))
    scheduled = {shape: (program.tiling, asts[program]) for shape, program in programs.items()}
    return [Query(workload, *scheduled[workload.shape], device) for workload, device in cases]
