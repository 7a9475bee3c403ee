"""Learn from kernels and whole models together, under every runtime at once.

Each runtime's constants and each source's habits are fitted to the network as it is. Then the network learns from the
kernels, and from what those constants leave unexplained in the whole models. Last, the constants are fitted again.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.predictor.inputs import Query, library_inputs
from cdmpp.predictor.learning.fit import Fitted, fit, predicted
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.whole_models import ModelSamples
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.whole_models.fit import RuntimeFit, Sample
from cdmpp.profiler.whole_models.problem import FACTOR, Mask
from cdmpp.profiler.whole_models.samples import fits_of

_LEAST_SHARE = 0.002  # of a model's time. A kernel with less is not worth its place in a batch.


class JointProblem:
    def __init__(self, samples: Sequence[Sample], priced_by: Predictor, kernels: Samples, settings: Settings) -> None:
        """Every sample has its `dependence`."""
        self.samples, self.kernels, self.settings, self._priced_by = samples, kernels, settings, priced_by
        queries: dict[object, tuple[int, Query]] = {}
        self._columns = [
            np.array(
                [queries.setdefault((q.workload, q.device), (len(queries), q))[0] for q in x.dependence.queries], int
            )
            for x in samples
        ]
        self._inputs = library_inputs([query for _, query in queries.values()])
        self._priced_us = priced_by.predict(self._inputs).latency_us
        self.measured = np.array([sample.time.latency_us for sample in samples])
        self.digest = hashlib.sha256(repr([sample.time for sample in samples]).encode()).hexdigest()[:12]
        names = np.array([sample.fit_name for sample in samples])
        self.rows: Mapping[str, Mask] = {name: names == name for name in np.unique(names).tolist()}

    def fits(self, members: Sequence[Fitted]) -> dict[str, RuntimeFit]:
        """Each runtime's problem, with the samples as these networks price them."""
        return self._fits(self._ratios(members))

    def learn(self, members: Sequence[Fitted], used: Mask) -> list[Fitted]:
        settings, models = self.settings, self._model_samples(self._ratios(members), used)
        rates = {name: getattr(settings, name) * settings.model_rate for name in ("learning_rate", "matrix_rate")}
        recipe = replace(settings, epochs=1, **rates)
        return [
            fit([self.kernels], recipe, settings.seed_of(number), start=x, models=models, steps=settings.model_steps)
            for number, x in enumerate(members)
        ]

    def _ratios(self, members: Sequence[Fitted]) -> Vector:
        return np.asarray(predicted([x.network for x in members], self._inputs).latency_us / self._priced_us)

    def _fits(self, ratios: Vector) -> dict[str, RuntimeFit]:
        samples = [
            x._replace(model=x.dependence.repriced(x.model, ratios[columns]))
            for x, columns in zip(self.samples, self._columns, strict=True)
        ]
        return fits_of(samples, self._priced_by)

    def _model_samples(self, ratios: Vector, used: Mask) -> ModelSamples:
        columns, shares, errors, weights = zip(*self._linearised(ratios, used), strict=True)
        starts = np.cumsum([0, *map(len, columns)])
        table = csr_array((np.concatenate(shares), np.concatenate(columns), starts), (len(errors), len(ratios)))
        return ModelSamples(self._inputs, self._priced_us * ratios, table, np.array(errors), np.array(weights))

    def _linearised(self, ratios: Vector, used: Mask) -> Iterator[tuple[Vector, Vector, float, float]]:
        """For each model in use: its kernels' places and shares, its error, and its weight."""
        for name, own in self._fits(ratios).items():
            rows, in_use = np.flatnonzero(self.rows[name]), used[self.rows[name]]
            weights = own.weights(in_use)
            for place, constants in zip(np.flatnonzero(in_use).tolist(), own.with_habits(in_use), strict=True):
                sample, columns = own.samples[place], self._columns[rows[place]]
                total_us = sample.model.total_us(constants)
                shares = sample.dependence.slopes_us(sample.model, constants) * ratios[columns] / total_us
                error = np.log(total_us / sample.time.latency_us) + constants.get(FACTOR, 0)
                yield columns[shares > _LEAST_SHARE], shares[shares > _LEAST_SHARE], error, weights[place]
