"""What prices a kernel: the runtime's program for it, and the predictor's time for that program."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.cpu_calls import call_of
from cdmpp.e2e.pricing.interval import Interval, widest
from cdmpp.e2e.pricing.padding import engine_options
from cdmpp.e2e.programs.ast_cache import compact_asts
from cdmpp.e2e.programs.program import Program, Reference, Scheduled, Seeded, definition_of, seeded_programs
from cdmpp.e2e.programs.reference.tiling import reference_tiling
from cdmpp.e2e.schedules.ansor.sketches import candidates, workload_key
from cdmpp.e2e.schedules.metaschedule.database import Database
from cdmpp.errors import DataError, DeviceError, Error
from cdmpp.predictor.ast.compact import CompactAst
from cdmpp.predictor.inputs import Query, call_inputs, head_of, library_inputs, schedule_inputs
from cdmpp.predictor.trained import RUNTIMES, Predictor, is_part, shipped_for, shipped_predictor, spec_digest
from cdmpp.predictor.workload import Pointwise, Rows, Shape, Workload, canonical
from cdmpp.zoo.calibrated import Calibration, read_calibrated
from cdmpp.zoo.catalogue import OTHER_VENDOR, Device
from cdmpp.zoo.cpus import lanes_of

# Raise this with any change to fusion, pricing or replay that moves an estimate. It is part of `estimator_id`.
RULES_VERSION = 5
CANDIDATES = 128  # schedules that are scored for each GPU kernel that has no tuning record
# The shipped predictor knows one CPU, so no measurement says how far off another is. This range is assumed.
UNCALIBRATED_CPU = (0.5, 2.0)

Origin = Literal["reference", "candidate", "database", "library"]
Part = tuple[Task, Workload]  # a task's workload, or one of those of a routine


class Scored(NamedTuple):
    program: Program | None  # None for a library's kernel on a CPU, which is known by its shapes alone
    origin: Origin
    latency_us: float
    refusal: str = ""  # why the database's record for the kernel could not be scored


@dataclass(frozen=True)
class Estimator:
    runtime: str
    predictor: Predictor
    database: Database | None = None
    calibration: Calibration | None = None

    @property
    def correction(self) -> Mapping[str, float]:
        return self.calibration.correction if self.calibration else {}

    @property
    def has_stale_correction(self) -> bool:
        """Whether it was fitted, on whole-model times alone, to the estimates of another version."""
        return bool((made := self.calibration) and not made.setup and made.about.get("basis") != self.basis)

    def uncorrected(self) -> "Estimator":
        return replace(self, calibration=self.calibration and replace(self.calibration, correction={}))

    def block(self, device: Device) -> int:
        """How many channels the runtime keeps together, or 0."""
        if self.calibration:
            return self.calibration.block
        return lanes_of(device) * (self.runtime == "onnxruntime" and device.is_cpu and lanes_of(device) >= 8)

    @property
    def engine(self) -> Mapping[str, Any]:
        """What was fitted on whole models, if anything."""
        return self.predictor.card.get("engine", {}) if self.runtime == "vendor" else {}

    def evidence(self, device: Device) -> str:
        if self.calibration:
            return "calibrated"
        if self.engine and is_part(device, self.engine["devices"].get(device.name.lower())):
            return "whole-model"
        return "kernels" if self.measured(device) else "spec-sheet"

    def measured(self, device: Device) -> dict[str, dict[str, int]]:
        return self.predictor.measured(device, head_of(self.runtime, device))

    def trained_on(self, device: Device) -> Mapping[str, Any]:
        """For each kind of library kernel, the dtypes and the largest sizes. Nothing is known of the other heads'."""
        return self.predictor.card["runtimes"][head_of(self.runtime, device)].get("reach", {})  # type: ignore[no-any-return]

    def interval(self, device: Device) -> Interval:
        evidence, engine = self.evidence(device), self.engine
        if device.is_cpu and not self.calibration and not self.measured(device):
            return Interval(UNCALIBRATED_CPU, UNCALIBRATED_CPU)
        kernels = self.predictor.interval(device, head_of(self.runtime, device))
        if self.calibration:
            return Interval(self.calibration.interval, kernels if engine else self.calibration.interval)
        if not engine:
            return Interval(kernels, kernels)
        if evidence != "whole-model" and device.vendor not in engine["vendors"]:
            return Interval(widest(kernels, engine["interval"][evidence]), kernels, evidence)
        return Interval(tuple(engine["interval"][evidence]), kernels, None if evidence == "whole-model" else evidence)

    @property
    def basis(self) -> str:
        """What gives the times that a calibration corrects."""
        shipped = shipped_predictor().card["engine"] if self.runtime == "vendor" else {}
        constants = json.dumps((self.engine or shipped).get("constants"), sort_keys=True)
        return _digest([self.predictor.fingerprint, self.runtime, RULES_VERSION, constants])

    def fingerprint(self, device: Device) -> str:
        parts: list[object] = [self.basis, spec_digest(device), device.target]
        if device.fp16_fp32acc_tflops != device.peak_tflops.get("fp16"):
            parts.append(device.fp16_fp32acc_tflops)
        parts += [self.database.fingerprint] if self.database else []
        parts += [self.block(device), json.dumps(self.correction, sort_keys=True)] if self.calibration else []
        return _digest(parts)

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        """The programs that run in turn for each part. None where the predictor cannot price it."""
        if not parts:
            return []
        if device.is_cpu and self.runtime == "tvm":
            distinct = {task.key: (task, work) for task, work in parts}
            by_key = {key: self.scheduled_on_cpu(task, work, device) for key, (task, work) in distinct.items()}
            return [by_key[task.key] for task, _ in parts]
        if device.is_cpu:
            inputs = call_inputs([call_of(*part) for part in parts], [device] * len(parts))
            return [[Scored(None, "library", time)] for time in self.predictor.predict(inputs).latency_us.tolist()]
        by_workload = self._on_gpu(list(dict.fromkeys(work for _, work in parts)), device)
        return [by_workload[work] for _, work in parts]

    def scheduled_on_cpu(self, task: Task, workload: Workload, device: Device) -> list[Scored]:
        refusal = ""
        try:
            if self.database and (record := self.database.exact(definition_of(task)) or self.database.best(workload)):
                program = Scheduled("metaschedule", record.definition, record.trace, on_cpu=True)
                return [self._quickest([program], "database", device)]
        except DataError as error:
            refusal = str(error)
        try:
            return [
                self._quickest(seeded_programs(task, device.sm_count), "candidate", device)._replace(refusal=refusal)
            ]
        except DataError:  # Its loops have no fixed extents, as in a sort.
            return []

    def _on_gpu(self, workloads: Sequence[Workload], device: Device) -> dict[Workload, list[Scored]]:
        if self.runtime == "tvm":
            return {work: self._tuned(work, device) for work in workloads}
        queries = reference_queries([(canonical(work), device) for work in workloads])
        if self.runtime == "vendor":
            times = self._quickest_form_us(queries, device)
        else:
            times = self.predictor.predict(library_inputs(queries)).latency_us.tolist()
        programs = (_reference(query.workload.shape) for query in queries)
        return {work: [Scored(p, "reference", time)] for work, p, time in zip(workloads, programs, times, strict=True)}

    def _quickest_form_us(self, queries: Sequence[Query], device: Device) -> list[float]:
        """Each kernel in its quickest form. The reference program matters so little that all share the first's."""
        options = [engine_options(query.workload) for query in queries]
        asked = [query._replace(workload=x.workload) for query, own in zip(queries, options, strict=True) for x in own]
        times = iter(self.predictor.predict(library_inputs(asked)).latency_us.tolist())
        return [min(option.with_copy_us(next(times), device) for option in own) for own in options]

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

    def _quickest(self, programs: Sequence[Scheduled | Seeded], origin: Origin, device: Device) -> Scored:
        asts = compact_asts(programs)
        times = self.predictor.predict(schedule_inputs([asts[p] for p in programs], [device] * len(programs)))
        best = int(times.cautious_us.argmin())
        return Scored(programs[best], origin, float(times.latency_us[best]))


def _digest(parts: Sequence[object]) -> str:
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()[:16]


def _passes(workload: Workload) -> list[Workload]:
    """Left to itself, TVM ends a kernel at each reduction. So a normalisation reads its input once for each."""
    shape = workload.shape
    if not isinstance(shape, Rows):
        return [workload]
    size = shape.rows * shape.cols
    last = [] if shape.reduced else [replace(workload, shape=Pointwise(size, size * shape.inputs))]
    return [workload] * shape.passes + last


def choose_estimator(
    device: Device,
    runtime: str | None = None,
    predictor: str | os.PathLike[str] | None = None,
    database: str | os.PathLike[str] | None = None,
) -> Estimator:
    """With no runtime given, it is one that the device was calibrated under, or else the first with a basis."""
    calibrations = read_calibrated(device.folder).runtimes if device.folder else {}
    trained = shipped_for(device) if predictor is None else Predictor(Path(predictor))
    usual = ("onnxruntime", "tvm") if device.is_cpu else ("vendor", "tvm")
    based = [name for name in usual if head_of(name, device) in trained.runtimes]
    based = [name for name in based if name == "vendor" or device.vendor != OTHER_VENDOR]
    known = list(dict.fromkeys([*calibrations, *based]))
    runtime = runtime or ("tvm" if database is not None else next(iter(known), usual[0]))
    if runtime not in RUNTIMES:
        raise Error(f"Unknown runtime '{runtime}'. Choose from {', '.join(known or usual)}.")
    if runtime not in known:
        raise DeviceError(_no_basis(device, runtime, known))
    if database is not None and runtime != "tvm":
        raise Error(f"--database holds TVM's schedules, which the {runtime} runtime does not run. Use --runtime tvm.")
    if (calibration := calibrations.get(runtime)) and predictor is not None:
        raise Error(f"--predictor cannot apply: {device.name} is calibrated, which fixes its predictor.")
    if device.folder and calibration and calibration.predictor:
        trained = Predictor(device.folder / calibration.predictor)
    records = None if database is None else Database(Path(database), for_cpu=device.is_cpu)
    return Estimator(runtime, trained, records, calibration)


def _no_basis(device: Device, runtime: str, known: Sequence[str]) -> str:
    advice = [f"Use {' or '.join(f'--runtime {name}' for name in known)}."] * bool(known)
    if runtime != "vendor" and device.vendor != OTHER_VENDOR:
        provider = "" if device.is_cpu else f" --provider {'cuda' if device.vendor == 'nvidia' else 'migraphx'}"
        advice += [f"To calibrate it, run on that device: cdmpp calibrate NAME --runtime {runtime}{provider}"]
    return " ".join([f"The predictor has no basis for the {runtime} runtime on {device.name}.", *advice])


def reference_queries(
    cases: Sequence[tuple[Workload, Device]],
    featurise: Callable[[list[Program]], Mapping[Program, CompactAst]] = compact_asts,
) -> list[Query]:
    """What the predictor is asked about a library's kernel on a device: in an estimate and in training alike."""
    programs = {workload.shape: _reference(workload.shape) for workload, _ in cases}
    asts = featurise(list(programs.values()))
    return [Query(workload, asts[programs[workload.shape]], device) for workload, device in cases]


@functools.lru_cache(4096)
def _reference(shape: Shape) -> Reference:
    return Reference(shape, reference_tiling(shape))
