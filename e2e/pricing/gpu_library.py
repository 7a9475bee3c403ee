"""Price the kernels of a GPU's libraries, whose schedules are unknown."""

import functools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter

from cdmpp.e2e.ir.records import Memo
from cdmpp.e2e.pricing.padding import engine_options
from cdmpp.e2e.pricing.pricer import Part, Pricer, Scored
from cdmpp.e2e.programs.program import Program, Reference
from cdmpp.predictor.ast.compact import CompactAst
from cdmpp.predictor.gradients import gradient_factors
from cdmpp.predictor.heads import GPU_LIBRARY
from cdmpp.predictor.inputs import NO_PROGRAM, Query, library_inputs
from cdmpp.predictor.roofline import rooflines
from cdmpp.predictor.workload import ConvGradient, Shape, Workload, canonical, reference_tiling
from cdmpp.zoo.catalogue import Device

# ONNX Runtime rounds a batch's leftover rows differently. With none, a time is the same in any company.
_ROWS_AT_ONCE = 4
_SCORED = Memo[tuple[object, Workload], Scored](8192)


class GpuLibraryPricer(Pricer):
    """Each kernel runs in the form that the model gives it."""

    head = GPU_LIBRARY
    by_structure = True

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        setting = self.setting(device)
        scored = {work: known for _, work in parts if (known := _SCORED.get((setting, work)))}
        if new := list(dict.fromkeys(work for _, work in parts if work not in scored)):
            scored |= {work: _SCORED.keep((setting, work), own) for work, own in self._scored(new, device).items()}
        return [[scored[work]] for _, work in parts]

    def _scored(self, workloads: Sequence[Workload], device: Device) -> dict[Workload, Scored]:
        featurise = None
        if self.predictor.reads_reference_programs:
            from cdmpp.e2e.programs.ast_cache import compact_asts

            featurise = compact_asts
        queries = reference_queries([(canonical(work), device) for work in workloads], featurise)
        quickest = dict(zip(workloads, self._quickest(queries), strict=True))
        times = {work: time for work, (time, _) in quickest.items()}
        if gradients := [work for work in workloads if isinstance(work.shape, ConvGradient)]:
            # The canonical form of a gradient is its forward convolution, so that is what has been priced so far.
            factors = gradient_factors(self.predictor.gradient_entry["weights"], gradients, device).tolist()
            roofs = rooflines(list(map(canonical, gradients)), device)
            for work, factor, roof in zip(gradients, factors, roofs, strict=True):
                times[work] = max(times[work] * factor, roof.floor)
        return {
            work: Scored(_reference(query.workload.shape), "reference", times[work], form=quickest[work][1].workload)
            for work, query in zip(workloads, queries, strict=True)
        }

    def _quickest(self, queries: Sequence[Query]) -> list[tuple[float, Query]]:
        """The time of each, and the form in which it runs."""
        return list(zip(self._times_us(queries), queries, strict=True))

    def _times_us(self, queries: Sequence[Query]) -> list[float]:
        if not queries:
            return []
        filled = [*queries, *[queries[-1]] * (-len(queries) % _ROWS_AT_ONCE)]
        return list(self.predictor.predict(library_inputs(filled)).latency_us[: len(queries)].tolist())


class PaddingPricer(GpuLibraryPricer):
    """Each kernel runs in its quickest form, such as with its channels padded."""

    def _quickest(self, queries: Sequence[Query]) -> list[tuple[float, Query]]:
        options = [engine_options(query.workload) for query in queries]
        # The reference program matters so little that all forms share the first's.
        asked = [query._replace(workload=x.workload) for query, own in zip(queries, options, strict=True) for x in own]
        forms = zip(self._times_us(asked), asked, strict=True)
        return [
            min(
                ((x.with_copy_us(time, form.device), form) for x, (time, form) in zip(own, forms, strict=False)),
                key=itemgetter(0),
            )
            for own in options
        ]


def reference_queries(
    cases: Sequence[tuple[Workload, Device]],
    featurise: Callable[[list[Program]], Mapping[Program, CompactAst]] | None,
) -> list[Query]:
    """What the predictor is asked about a library's kernel on a device: in an estimate and in training alike."""
    if featurise is None:
        return [Query(workload, NO_PROGRAM, device) for workload, device in cases]
    programs = {workload.shape: _reference(workload.shape) for workload, _ in cases}
    asts = featurise(list(programs.values()))
    return [Query(workload, asts[programs[workload.shape]], device) for workload, device in cases]


@functools.lru_cache(4096)
def _reference(shape: Shape) -> Reference:
    return Reference(shape, reference_tiling(shape))
