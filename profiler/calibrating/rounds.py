"""Measure in rounds, and adapt after each, until the time is spent or the predictions hold still."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeVar

from cdmpp.errors import DataError
from cdmpp.predictor.inputs import Inputs
from cdmpp.predictor.learning.adapt import Steadiness
from cdmpp.profiler.calibrating import probes
from cdmpp.profiler.calibrating.choosing import chosen_from, representatives
from cdmpp.profiler.calibrating.learner import Learner
from cdmpp.profiler.calibrating.picks import picks
from cdmpp.profiler.calibrating.pool import pool_tasks
from cdmpp.profiler.measuring.profiler import Profiler
from cdmpp.profiler.measuring.runnable_tasks import RunnableTask
from cdmpp.profiler.store import Store

T = TypeVar("T")
Ending = Literal["time", "steady"]

STEADY = 0.02  # the coefficient of variation of the predictions over three rounds, below which measuring stops
_ROUNDS, _SHORTEST_ROUND_S = 8, 6
_PROBING = 0.2  # the share of a round that goes to whole networks
_LEAST_TASKS = 16  # in the first round, however short the time
_SAVING_S, _MARGIN = 2, 1.25  # The time kept for the end is this, and the expected learning with this margin.
_LAST_ROUND = 1.5  # With less than this many rounds left, the next takes it all.
_OWN_PER_OTHER = 3  # of the user's tasks, for each from the pool, so that some are always there to hold back
_ENDING = 0.03  # the share of the budget that pricing the whole networks and writing the trials take


class Rounds:
    def __init__(
        self, profiler: Profiler, store: Store, learner: Learner, wanted: Sequence[RunnableTask], dtype: str | None
    ) -> None:
        """The store may hold the trials of a run that was interrupted. They count, and new tasks follow them."""
        self._profiler, self._store, self._learner = profiler, store, learner
        setup, self.count = profiler.backend.setup, 0
        pool = pool_tasks(itertools.count(len(store)), setup, dtype, profiler.backend.channel_block)
        lacking = [runnable for runnable in wanted if not profiler.trials(runnable)]
        self._runnables = _mixed(iter(representatives(lacking, len(lacking), 0)), chosen_from(pool, 2 * _LEAST_TASKS))
        self._networks = probes.network_probes(setup.runtime, dtype) if profiler.backend.probes_networks else None
        self.variations: list[float] = []
        self.probes: list[probes.Probe] = []
        self.chains = {length: probes.chain(length) for length in probes.CHAINS} if self._networks else {}

    async def run(self, deadline: float, progress: Callable[[], None]) -> Ending:
        """`deadline` is on the monotonic clock. Enough is left of it to adapt the whole ensemble."""
        learner, steadiness, fixed = self._learner, Steadiness(STEADY), list[Inputs]()
        length, reserve, lag = max((deadline - time.monotonic()) / _ROUNDS, _SHORTEST_ROUND_S), 0.0, 0.0
        deadline -= _ENDING * (deadline - time.monotonic())
        await self._confirm(list(self.chains.values()))
        while (left := deadline - time.monotonic() - reserve - lag) > _SHORTEST_ROUND_S / 3 or not learner.can_learn:
            is_last = self.count > 0 and left < _LAST_ROUND * length
            start, seconds = time.monotonic(), left if is_last else min(length, left / 2)
            await self._measure(start, seconds, progress)
            self.count, lag = self.count + 1, max(0, time.monotonic() - start - seconds)
            start = time.monotonic()
            learner.study(trials := list(self._store.trials()))
            if not learner.can_learn and self.count >= _ROUNDS:
                reasons = [*(trial.error for trial in trials if trial.error), *self._profiler.skipped.values(), ""]
                raise DataError(f"Too few tasks could be measured to learn from. {reasons[0]}".strip())
            if not learner.can_learn or is_last:
                continue
            studied = time.monotonic()
            learner.learn(members=1)
            # The data will have grown by the end, and with it the time that learning takes.
            growth = learner.recipe.steps(len(learner.trials) * (self.count + 1) // self.count)
            learning = (time.monotonic() - studied) * growth / learner.recipe.steps(len(learner.trials))
            reserve = _SAVING_S + _MARGIN * (studied - start + learning * learner.ensemble_size)
            fixed = fixed or [learner.held_back.inputs]
            steadiness.add(learner.predict(fixed[0]).latency_us)
            if math.isfinite(steadiness.variation):
                self.variations.append(round(steadiness.variation, 4))
            if steadiness.is_steady:
                return "steady"
        return "time"

    async def _measure(self, start: float, seconds: float, progress: Callable[[], None]) -> None:
        profiler, probing = self._profiler, _PROBING if self._networks else 0
        least = 0 if self._learner.can_learn else _LEAST_TASKS
        runnables = _until(self._runnables, start + seconds * (1 - probing), least, progress)
        picking = profiler.device.is_cpu and profiler.backend.has_schedules
        candidates = picks(profiler, runnables, self._learner.predict) if picking else profiler.candidates(runnables)
        await profiler.doppler.measure(candidates)
        # One at a time, as each is large. In every round, so that a machine that drifts moves both alike.
        for probe in _until(self._networks or iter(()), start + seconds, 0, progress):
            self.probes.append(probe)
            await self._confirm([probe.runnable])

    async def _confirm(self, runnables: Sequence[RunnableTask]) -> None:
        await self._profiler.doppler.measure(self._profiler.candidates(runnables), confirm=True)


def _until(items: Iterator[T], end: float, least: int, progress: Callable[[], None]) -> Iterator[T]:
    for count in itertools.count():
        progress()
        if (count >= least and time.monotonic() >= end) or (item := next(items, None)) is None:
            return
        yield item


def _mixed(own: Iterator[RunnableTask], others: Iterator[RunnableTask]) -> Iterator[RunnableTask]:
    for other in others:
        yield from itertools.islice(own, _OWN_PER_OTHER)
        yield other
