"""TVM, with schedules from a tuning database or from the predictor's pick."""

from collections.abc import Iterator

from cdmpp.e2e.case import Case
from cdmpp.e2e.fusion import rules
from cdmpp.e2e.kernels.precision import Precision
from cdmpp.e2e.pricing.pricer import Scored
from cdmpp.e2e.pricing.tvm_schedules import CANDIDATES, CpuSchedulePricer, GpuSchedulePricer
from cdmpp.e2e.programs.program import CPU_CANDIDATES
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.e2e.runtimes.runtime import Estimated, Runtime
from cdmpp.errors import Error
from cdmpp.predictor.workload import MATRIX_KINDS
from cdmpp.zoo.catalogue import Device

_MATRIX_UNITS = 4  # a peak of more than this many times that of fp32 takes tensor cores


class Tvm(Runtime):
    name = "tvm"
    takes_gpus = False
    title = "TVM's own schedules"
    rules = (
        rules.fuse_epilogues,
        rules.fuse_row_reductions,
        rules.fuse_pools,
        rules.append_to_caches,
        rules.fuse_pointwise,
        rules.leave_routines_alone,
    )
    gpu_pricer = GpuSchedulePricer
    cpu_pricer = CpuSchedulePricer
    uses_tf32 = False
    takes_database = True
    can_be_measured = True

    def precision(self, case: Case, device: Device, preferred: str | None = None) -> Precision:
        precision = super().precision(case, device, preferred)
        if precision.products == "tf32":
            raise Error("tf32 needs tensor cores, and no schedule of the tvm runtime uses them. Use --dtype fp32.")
        return precision

    def assumptions(self, estimated: Estimated) -> Iterator[str]:
        database, device = estimated.database, estimated.precision.device
        programs = _main_programs(estimated.timeline)
        tuned = sum(scored.origin == "database" for scored in programs)
        if database:
            yield f"{tuned} of {len(estimated.timeline.kernels)} kernels take their schedule from {database.folder}."
            if tuned and database.targets and not device.is_cpu and device.target not in database.targets:
                targets = ", ".join(database.targets)
                yield f"Those were tuned for {targets}. Tuning on {device.name} may find quicker ones."
        if tuned < len(programs):
            most = max(CPU_CANDIDATES.values()) if device.is_cpu else CANDIDATES
            yield f"A kernel with no tuning record takes the predictor's pick of up to {most} seeded schedules."

    def warnings(self, estimated: Estimated) -> Iterator[tuple[str, str]]:
        device, programs = estimated.precision.device, _main_programs(estimated.timeline)
        if refusals := [scored.refusal for scored in programs if scored.refusal]:
            count, reason = f"{len(refusals)} of the kernels", refusals[0].rstrip(".")
            yield "record-not-used", f"The database's best record could not be scored for {count}: {reason}."
        elif estimated.database and not any(scored.origin == "database" for scored in programs):
            yield "record-not-used", "No record of the database has the shape and dtype of a kernel of this model."
        workloads = (kernel.price.workload for kernel in estimated.timeline.kernels)
        products = [work for work in workloads if work.shape.kind in MATRIX_KINDS]
        if any(device.matrix_tflops(work.dtype) > _MATRIX_UNITS * device.peak_tflops["fp32"] for work in products):
            yield (
                "no-tensor-cores",
                "These schedules leave the device's tensor cores unused, as all measured ones do."
                " A search with tensor intrinsics can be several times quicker.",
            )
        if any(work.packing < 1 for work in products):
            yield "weights-unpacked", "These schedules read quantised weights as if they were stored unpacked."

    def unvalidated(self, estimated: Estimated, general: list[str]) -> list[str]:
        from_whole_models = estimated.calibration and not estimated.calibration.setup
        return general if estimated.precision.device.is_cpu or from_whole_models else ["the tvm runtime"]


def _main_programs(timeline: Timeline) -> list[Scored]:
    return [kernel.price.programs[0][0] for kernel in timeline.kernels if kernel.price.programs]


RUNTIME = Tvm()
