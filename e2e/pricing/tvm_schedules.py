"""Price TVM's kernels by their schedules: that of a tuning record, or else the predictor's pick of a few."""

from collections.abc import Sequence
from dataclasses import replace

from cdmpp.e2e.ir.task import Task
from cdmpp.e2e.pricing.pricer import Origin, Part, Pricer, Scored
from cdmpp.e2e.programs.candidates import Candidates, gpu_candidates, listed
from cdmpp.e2e.programs.program import Scheduled, definition_of, seeded_programs
from cdmpp.e2e.schedules.ansor.sketches import workload_key
from cdmpp.errors import DataError
from cdmpp.predictor.heads import CPU_SCHEDULE, GPU_SCHEDULE
from cdmpp.predictor.inputs import schedule_inputs
from cdmpp.predictor.trained import Predictor
from cdmpp.predictor.workload import Pointwise, Rows, Workload
from cdmpp.zoo.catalogue import Device

CANDIDATES = 128  # schedules that are scored for each GPU kernel that has no tuning record


class GpuSchedulePricer(Pricer):
    head = GPU_SCHEDULE

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        scored = {work: self._tuned(work, device) for work in dict.fromkeys(work for _, work in parts)}
        return [scored[work] for _, work in parts]

    def _tuned(self, workload: Workload, device: Device) -> list[Scored]:
        if not self.database or not (record := self.database.best(workload)):
            return self._picked(workload, device)
        try:
            program = Scheduled("metaschedule", record.definition, record.trace)
            return [_quickest(self.predictor, listed([program]), "database", device)]
        except DataError as error:
            return [pick._replace(refusal=str(error)) for pick in self._picked(workload, device)]

    def _picked(self, workload: Workload, device: Device) -> list[Scored]:
        keys = map(workload_key, _kernels(workload))
        return [_quickest(self.predictor, gpu_candidates(key, CANDIDATES), "candidate", device) for key in keys]


class CpuSchedulePricer(Pricer):
    head = CPU_SCHEDULE
    splits_routines = False

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        distinct = {task.key: (task, work) for task, work in parts}
        scored = {key: self._tuned(task, work, device) for key, (task, work) in distinct.items()}
        return [scored[task.key] for task, _ in parts]

    def _tuned(self, task: Task, workload: Workload, device: Device) -> list[Scored]:
        refusal = ""
        try:
            if self.database and (record := self.database.exact(definition_of(task)) or self.database.best(workload)):
                program = Scheduled("metaschedule", record.definition, record.trace, on_cpu=True)
                return [_quickest(self.predictor, listed([program]), "database", device)]
        except DataError as error:
            refusal = str(error)
        try:
            pick = _quickest(self.predictor, listed(seeded_programs(task, device.sm_count)), "candidate", device)
        except DataError:  # Its loops have no fixed extents, as in a sort.
            return []
        return [pick._replace(refusal=refusal)]


def _quickest(predictor: Predictor, candidates: Candidates, origin: Origin, device: Device) -> Scored:
    times = predictor.predict(schedule_inputs(candidates.asts, [device] * len(candidates.asts)))
    best = int(times.cautious_us.argmin())
    return Scored(candidates.program(best), origin, float(times.latency_us[best]))


def _kernels(workload: Workload) -> list[Workload]:
    """Left to itself, TVM ends a kernel at each reduction. So a normalisation reads its input once for each."""
    shape = workload.shape
    if not isinstance(shape, Rows):
        return [workload]
    size = shape.rows * shape.cols
    last = [] if shape.reduced else [replace(workload, shape=Pointwise(size, size * shape.inputs))]
    return [workload] * shape.passes + last
