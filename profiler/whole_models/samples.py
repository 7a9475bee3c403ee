"""Estimate a store's whole-model times, just as a user would, and keep what a fit needs of each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from cdmpp.e2e.case import Case
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.replay.timeline import Timeline
from cdmpp.e2e.request import Graphs, Request
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.e2e.transfer import transfer_us
from cdmpp.errors import Error
from cdmpp.predictor.trained import Predictor, shipped_for
from cdmpp.profiler.store import ModelTime, Store
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.training.selection import grouped
from cdmpp.profiler.whole_models.dependence import Dependence
from cdmpp.profiler.whole_models.fit import RuntimeFit, Sample
from cdmpp.profiler.whole_models.problem import TRANSFER, PricedModel, phases_of
from cdmpp.zoo.networks.network import Network


def samples_of(
    store: Store,
    times: Iterable[ModelTime],
    predictor: Predictor | None,
    progress: Progress,
    skipped: Counter[str],
    *,
    as_new_chip: bool = False,
    to_learn: bool = False,
) -> list[Sample]:
    """`as_new_chip` also prices each as on a spec sheet, which an interval needs. None is the shipped predictor.

    `to_learn` gives each its `dependence`.
    """
    by_graph, samples = grouped(times, lambda time: time.graph), []
    for done, (graph, own) in enumerate(by_graph.items(), 1):
        network, graphs = store.network(graph), Graphs()
        for time in sorted(own, key=lambda time: repr(sorted(time.settings.items()))):
            estimator = Estimator(find_runtime(time.runtime), predictor or shipped_for(time.device))
            try:
                samples.append(_sample(time, network, estimator, graphs, as_new_chip=as_new_chip, to_learn=to_learn))
            except Error as error:
                skipped[f"{time.model}: {str(error).rstrip('.')}"] += 1
        progress("Estimating", done, len(by_graph))
    return samples


def _sample(
    time: ModelTime, network: Network, estimator: Estimator, graphs: Graphs, *, as_new_chip: bool, to_learn: bool
) -> Sample:
    runtime, device = estimator.runtime, time.device
    if not runtime.has_basis(device) or runtime.pricer(device).head not in estimator.predictor.runtimes:
        raise Error(f"the predictor has no basis for the {runtime.name} runtime on {device.name}")
    settings = dict(time.settings)
    metric = settings.pop("metric", None)
    request = Request(network, Case(**settings), device, estimator, graphs)
    outcome, runtime = request.run(), request.estimator.runtime
    if metric and not outcome.generation:
        raise Error(f"only a language model's request has {metric}")
    copies_us = transfer_us(request.written.model, outcome, device)

    terms = {**runtime.terms_on(device), **runtime.habits}

    def priced(timeline: Timeline) -> PricedModel:
        model = PricedModel.of(_timed_part(timeline, metric), terms, time.latency_us, with_traits=False)
        return model._replace(counts={**model.counts, TRANSFER: copies_us})

    roofline_us = sum(
        max(x.price.roof.compute, x.price.roof.memory) * x.runs * x.layers for x in outcome.timeline.kernels
    )
    fits = outcome.timeline.peak_memory_bytes <= runtime.usable_bytes(device)
    sample = Sample(
        time, priced(outcome.timeline), outcome.interval(metric), roofline_us, fits, request.estimator.fit_name
    )
    if to_learn:
        phases = phases_of(_timed_part(outcome.timeline, metric), terms).values()
        alone = [kernel.alone for phase in phases for kernel in phase]
        sample = sample._replace(dependence=Dependence.of(alone, sample.model.table, terms))
    if not as_new_chip:
        return sample
    # The predictor knows a chip by its target. A spec sheet still names that, so the runtime's terms go on reading it.
    unknown = replace(request, device=replace(device, target="")).run().timeline
    kernels = (
        replace(x, alone=replace(x.alone, device=replace(x.alone.device, target=device.target)))
        for x in unknown.kernels
    )
    return sample._replace(as_new_chip=priced(replace(unknown, kernels=tuple(kernels))))


def _timed_part(timeline: Timeline, metric: str | None) -> Timeline:
    if metric == "ttft_ms":
        return replace(timeline, kernels=tuple(x for x in timeline.kernels if x.phase == "prefill"))
    if metric != "tpot_ms":
        return timeline
    if not (steps := tuple(replace(x, runs=1) for x in timeline.kernels if x.phase == "decode")):
        raise Error("tpot_ms needs at least 2 output tokens")
    return replace(timeline, kernels=steps)


def fits_of(samples: Iterable[Sample], predictor: Predictor) -> dict[str, RuntimeFit]:
    """By `fit_name`. Each starts from the predictor's constants, unless those have seen one of these sources."""
    fits = {}
    for name, own in sorted(grouped(samples, lambda sample: sample.fit_name).items()):
        estimator = Estimator(find_runtime(name), predictor)
        is_seen = any(sample.time.source in fitted_sources(estimator) for sample in own)
        fits[name] = RuntimeFit(estimator.runtime, own, None if is_seen else estimator.term_constants)
    return fits


def fitted_sources(estimator: Estimator) -> Mapping[str, int]:
    """Those whose times gave the estimator its constants."""
    return dict(estimator.constants_fit.get("sources", {}))
