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
        found = [_SCORED.get((setting, work)) for _, work in parts]
        if new := list(dict.fromkeys(work for (_, work), known in zip(parts, found, strict=True) if not known)):
            scored = {
                work: _SCORED.keep((setting, work), own)
                for work, own in zip(new, self._scored(new, device), strict=True)
            }
            found = [known or scored[work] for (_, work), known in zip(parts, found, strict=True)]
        return [[own] for own in found if own]

    def _scored(self, workloads: Sequence[Workload], device: Device) -> list[Scored]:
        featurise = None
        if self.predictor.reads_reference_programs:
            from cdmpp.e2e.programs.ast_cache import compact_asts

            featurise = compact_asts
        queries = reference_queries([(canonical(work), device) for work in workloads], featurise)
        quickest = self._quickest(queries)
        times = [time for time, _ in quickest]
        if gradients := {i: work for i, work in enumerate(workloads) if isinstance(work.shape, ConvGradient)}:
            # The canonical form of a gradient is its forward convolution, so that is what has been priced so far.
            factors = gradient_factors(self.predictor.gradient_entry["weights"], [*gradients.values()], device).tolist()
            roofs = rooflines(list(map(canonical, gradients.values())), device)
            for i, factor, roof in zip(gradients, factors, roofs, strict=True):
                times[i] = max(times[i] * factor, roof.floor)
        return [
            Scored(_reference(query.workload.shape), "reference", time, form=form.workload)
            for query, time, (_, form) in zip(queries, times, quickest, strict=True)
        ]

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
        asked = [Query(x.workload, *query[1:]) for query, own in zip(queries, options, strict=True) for x in own]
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
