"""Price the kernels of a GPU's libraries, whose schedules are unknown."""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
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

_ALIGNED_ROWS = 4
_SCORED = Memo[object, tuple[Scored, int]](4096)  # each with the number of its rows


class GpuLibraryPricer(Pricer):
    """Each kernel runs in the form that the model gives it."""

    head = GPU_LIBRARY
    by_structure = True

    def score(self, parts: Sequence[Part], device: Device) -> list[list[Scored]]:
        numbers: dict[Workload, int] = {}
        places = [numbers.setdefault(work, len(numbers)) for _, work in parts]
        workloads, setting = list(numbers), self.setting(device)
        if (scored := _kept(setting, workloads)) is None:
            scored = self._scored(workloads, device)
            if not self.predictor.reads_reference_programs:  # Those are padded to the longest in their batch.
                _keep(setting, workloads, scored, [self._rows(canonical(work)) for work in workloads])
        return [[scored[place]] for place in places]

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

    def _rows(self, workload: Workload) -> int:
        """How many forms of it `_quickest` asks about."""
        return 1

    def _times_us(self, queries: Sequence[Query]) -> list[float]:
        return list(self.predictor.predict(library_inputs(queries)).latency_us.tolist()) if queries else []


class PaddingPricer(GpuLibraryPricer):
    """Each kernel runs in its quickest form, such as with its channels padded."""

    def _rows(self, workload: Workload) -> int:
        return len(engine_options(workload))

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


def _key(setting: object, workload: Workload, row: int, is_last: bool) -> object:
    """The last bit of ONNX Runtime's answer depends on a row's alignment, and on whether it ends its batch."""
    return setting, workload, row and 1 + row % _ALIGNED_ROWS, is_last


def _kept(setting: object, workloads: Sequence[Workload]) -> list[Scored] | None:
    """None unless all are known."""
    scored, row = [], 0
    for work in workloads:
        if (found := _SCORED.get(_key(setting, work, row, work is workloads[-1]))) is None:
            return None
        scored.append(found[0])
        row += found[1]
    return scored


def _keep(setting: object, workloads: Sequence[Workload], scored: Sequence[Scored], rows: Sequence[int]) -> None:
    for work, own, count, row in zip(workloads, scored, rows, accumulate(rows, initial=0), strict=False):
        _SCORED.keep(_key(setting, work, row, work is workloads[-1]), (own, count))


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


@functools.lru_cache(2048)
def _reference(shape: Shape) -> Reference:
    return Reference(shape, reference_tiling(shape))
