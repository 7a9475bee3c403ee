"""Estimate a model again with one change, and compare that with how it is."""

import functools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from math import exp, hypot, isclose, log

from cdmpp.comparing.changes import ROUNDING
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.loading.load import Loaded
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.passes.narrow_types import NarrowTypes
from cdmpp.e2e.request import Graphs
from cdmpp.estimating.model import Run, Study
from cdmpp.output.repeats import wildcard, without_numbers
from cdmpp.ranking.order import too_close_margin
from cdmpp.result import Estimate
from cdmpp.zoo.networks.network import Network
from cdmpp.zoo.networks.repeats import Repeats


class _EditedGraphs(Graphs):
    def __init__(self, unedited: Graphs, edit: Callable[[Graph], Graph]) -> None:
        super().__init__()
        self._unedited, self._edit = unedited, edit

    def at(self, network: Network, sizes: Sizes, types: NarrowTypes, *, train: bool) -> tuple[Loaded, Cutter]:
        loaded, _ = self._unedited.at(network, sizes, types, train=train)
        graph = self._edit(loaded.graph)
        return replace(loaded, graph=graph), Cutter(graph, Repeats(network.repeats))


def edited(run: Run, edit: Callable[[Graph], Graph]) -> Run:
    request = replace(run.request, graphs=_EditedGraphs(run.request.graphs, edit))
    return replace(run, request=request, outcome=request.run())


@dataclass(frozen=True)
class Trial:
    """Its times are for one item of the batch, so that batches compare."""

    before: Study
    after: Study
    with_copies: bool = False

    def item_ms(self, estimate: Estimate) -> float:
        return (estimate.latency_ms + (estimate.transfer_ms if self.with_copies else 0)) / estimate.batch

    @property
    def gain(self) -> float:
        """The share of the time that is saved."""
        return 1 - self.item_ms(self.after.estimate) / self.item_ms(self.before.estimate)

    @property
    def gain_interval(self) -> tuple[float, float]:
        """Kernels that stay as they are add no doubt. For the rest it is the error on a ratio of two estimates."""
        old, new = self.before.estimate, self.after.estimate
        if old.runtime == new.runtime:
            factor = 1 + too_close_margin(old.interval_ms, new.interval_ms)
        else:  # Two runtimes do not err alike.
            factor = exp(hypot(*(log(high / low) / 2 for low, high in (old.interval_ms, new.interval_ms))))
        before_us, after_us = self._layers_us
        kept_ms = sum(us for name, us in after_us.items() if isclose(us, before_us[name], rel_tol=ROUNDING)) / 1e3
        kept_ms *= new.latency_ms / new.batch / (after_us.total() / 1e3)  # with their share of the gaps
        changed_ms = self.item_ms(new) - kept_ms
        low, high = (1 - (kept_ms + changed_ms * x) / self.item_ms(old) for x in (factor, 1 / factor))
        return low, high

    def layers(self, most: int) -> tuple[str, ...]:
        """Those that gain most. Layers whose names differ only in numbers count as one."""
        before_us, after_us = self._layers_us
        gains = (before_us - after_us).most_common(most)
        names = [cost.layer for cost in self.before.costs]
        return tuple(wildcard([x for x in names if without_numbers([x]) == key]) for key, _ in gains)

    @functools.cached_property
    def _layers_us(self) -> list[Counter[tuple[str, ...]]]:
        sides = []
        for study in (self.before, self.after):
            sides.append(times := Counter[tuple[str, ...]]())
            for cost in study.costs:
                times[without_numbers([cost.layer])] += cost.total_us / study.estimate.batch  # type: ignore[assignment]
        return sides
