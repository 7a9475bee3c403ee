"""A predictor of schedules that adapts while a search measures them. It needs no TVM."""

from collections.abc import Sequence

import numpy as np

from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.ast.compact import CompactAst
from cdmpp.predictor.inputs import schedule_inputs
from cdmpp.predictor.learning.adapt import Recipe, adapt
from cdmpp.predictor.learning.fit import predicted
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_members
from cdmpp.predictor.metrics import Times
from cdmpp.predictor.trained import Predictor, shipped_for
from cdmpp.profiler.training.trial_data import source_devices
from cdmpp.zoo.catalogue import Device

_MEMBERS = 2  # A search waits for each update.
_RECENT = 64  # measurements that together count as much as all before them


def online_recipe(method: str) -> Recipe:
    """Each update is one short phase."""
    return Recipe(method, least_steps=20, most_steps=20, batch=96, rate=0.1, phases=1)


class OnlinePredictor:
    def __init__(self, predictor: Predictor, device: Device, method: str) -> None:
        self._predictor, self.device = predictor, device
        self._recipe = online_recipe(method)
        self.sources = source_devices(shipped_for(device), find_runtime("tvm").pricer(device).head)
        self.members: list[Network] = []
        self.asts: list[CompactAst] = []
        self.latencies_us: list[float] = []

    def predict(self, asts: Sequence[CompactAst]) -> Times:
        inputs = schedule_inputs(asts, [self.device] * len(asts))
        return (predicted(self.members, inputs) if self.members else self._predictor.predict(inputs)).latency_us

    def learn(self, asts: Sequence[CompactAst], latencies_us: Sequence[float]) -> None:
        """One phase of Moses, from the weights as they are."""
        self.asts += asts
        self.latencies_us += latencies_us
        if not asts:
            return
        count = len(self.asts)
        samples = Samples.of(schedule_inputs(self.asts, [self.device] * count), np.array(self.latencies_us))
        samples.weight[-_RECENT:] = max(1, count / _RECENT - 1)
        recent = self.asts[-_RECENT:]
        source = schedule_inputs(recent, [self.sources[i % len(self.sources)] for i in range(len(recent))])
        members = self.members or read_members(self._predictor, samples)[:_MEMBERS]
        self.members = [adapt(member, samples, source, self._recipe, count + n) for n, member in enumerate(members)]
