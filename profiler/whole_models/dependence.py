"""How a whole model's estimate follows the network's predictions, so that it can be had for another network."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.in_model import Kernel, KernelTable, Term, Vector, table_of
from cdmpp.predictor.inputs import NO_PROGRAM, Query
from cdmpp.predictor.workload import Workload
from cdmpp.profiler.whole_models.problem import PricedModel

_STEP = 0.25  # by which the predictions are raised, to find the slopes. Nearly every term is linear in them.


class Dependence(NamedTuple):
    queries: list[Query]  # the distinct ones that the network answered
    places: NDArray[np.intp]  # of each kernel's query. That of a kernel which has none is one past the last.
    alone_us: Vector  # by which each kernel's time alone grows if its prediction doubles
    terms: Mapping[str, Vector]  # the same for those terms that grow

    @classmethod
    def of(cls, kernels: Sequence[Kernel], table: KernelTable, terms: Mapping[str, Term]) -> "Dependence":
        """`table` has a row for each of the kernels."""
        distinct = list({id(kernel): kernel for kernel in kernels}.values())  # A repeated layer's are listed again.
        row_of = {id(kernel): row for row, kernel in enumerate(distinct)}
        rows = np.array([row_of[id(kernel)] for kernel in kernels])
        queries = {x.workload: x for x in map(_query, distinct) if x}
        numbers: dict[Workload | None, int] = {workload: number for number, workload in enumerate(queries)}
        places = np.array([numbers[x.workload] if x else len(queries) for x in map(_query, distinct)])
        raised = table_of(list(map(_raised, distinct)), terms, with_traits=False)
        slopes = {name: (values[rows] - table.terms[name]) / _STEP for name, values in raised.terms.items()}
        alone = (raised.alone_us[rows] - table.alone_us) / _STEP
        return cls(list(queries.values()), places[rows], alone, {name: x for name, x in slopes.items() if x.any()})

    def repriced(self, model: PricedModel, ratios: Vector) -> PricedModel:
        """`ratios` has each query's new prediction over the one that the model was priced with."""
        growth, table = np.append(ratios - 1, 0)[self.places], model.table
        terms = {name: np.maximum(table.terms[name] + slope * growth, 0) for name, slope in self.terms.items()}
        alone = table.alone_us + self.alone_us * growth
        return model._replace(table=table._replace(alone_us=alone, terms={**table.terms, **terms}))

    def slopes_us(self, model: PricedModel, constants: Mapping[str, float]) -> Vector:
        """For each query, what the estimate gains if the prediction that it was priced with doubles."""
        slopes = self.alone_us + sum(constants.get(name, 0) * slope for name, slope in self.terms.items())
        counted = slopes * model.runs * model.device_path(constants)
        return np.asarray(np.bincount(self.places, counted, len(self.queries) + 1)[:-1], float)


NO_DEPENDENCE = Dependence([], np.zeros(1, np.intp), np.zeros(1), {})


def _query(kernel: Kernel) -> Query | None:
    """A series of launches, such as a recurrent layer, stays as it was priced."""
    programs = kernel.price.programs
    if len(programs) != 1 or kernel.price.by_formula or not (form := programs[0][0].form):
        return None
    return Query(form, NO_PROGRAM, kernel.device)


def _raised(kernel: Kernel) -> Kernel:
    if not _query(kernel):
        return kernel
    ((scored, count),) = kernel.price.programs
    more_us = _STEP * scored.latency_us * count
    price = replace(kernel.price, latency_us=kernel.price.latency_us + more_us)
    return replace(kernel, price=price, unfused_us=max(0, kernel.unfused_us - more_us))
