"""The predictor while it adapts: it starts from the shipped one, and learns from the trials that are not held back."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.inputs import Inputs, Prediction
from cdmpp.predictor.learning.adapt import Recipe, adapt
from cdmpp.predictor.learning.fit import predicted
from cdmpp.predictor.learning.network import Network
from cdmpp.predictor.learning.samples import Samples
from cdmpp.predictor.learning.weights import read_members, with_members
from cdmpp.predictor.metrics import error_summary
from cdmpp.predictor.trained import CARD_FILE, NETWORK_FILE, shipped_for, spec_digest
from cdmpp.profiler.calibrating.correction import interval_of
from cdmpp.profiler.sources import source_named
from cdmpp.profiler.store import PROFILED, Trial
from cdmpp.profiler.training.identity import draw
from cdmpp.profiler.training.trial_data import featurised, identity_of, source_devices
from cdmpp.zoo.catalogue import Device

HELD_BACK = 0.15  # of the tasks

_WANTED_WEIGHT = 3.0  # of a trial of the user's own tasks


class Learner:
    def __init__(self, device: Device, runtime: str, recipe: Recipe, wanted: Collection[str] = ()) -> None:
        """`wanted` has the keys of the user's own tasks. They count more, and none is held back."""
        self.device, self.recipe, self._wanted = device, recipe, wanted
        self._shipped, self._head = shipped_for(device), find_runtime(runtime).pricer(device).head
        self.members: list[Network] = []
        self.trials: list[Trial] = []

    def study(self, trials: Sequence[Trial]) -> None:
        """Take these in place of the earlier trials."""
        data = featurised([trial for trial in trials if trial.latency_us], lambda *_: None, Counter())
        self.trials = data.trials
        if not self.trials:
            return
        wanted = np.array([trial.task in self._wanted for trial in self.trials])
        self._held = np.array([draw(f"held {trial.task}") < HELD_BACK for trial in self.trials]) & ~wanted
        self._samples = replace(data.samples(self.device), weight=np.where(wanted, _WANTED_WEIGHT, 1))
        # The source domain is the same programs, on those devices of the shipped predictor that have their dtypes.
        dtypes = {dtype for _, dtype in map(identity_of, self.trials) if dtype in self.device.dtypes}
        sources = [x for x in source_devices(self._shipped, self._head) if x.is_cpu or dtypes <= set(x.dtypes)]
        self._source = data.inputs_on([sources[i % len(sources)] for i in range(len(self.trials))])

    @property
    def held_back(self) -> Samples:
        return self._samples.take(self._held)

    @property
    def can_learn(self) -> bool:
        return bool(self.trials) and 0 < self._held.sum() < len(self.trials)

    @property
    def ensemble_size(self) -> int:
        return int(self._shipped.card["settings"]["members"])

    def learn(self, members: int) -> None:
        """Adapt so many members, always from the shipped weights, so that early noise does not stay."""
        training, source = self._samples.take(~self._held), self._source.take(~self._held)
        starts = read_members(self._shipped, training)[:members]
        self.members = [adapt(start, training, source, self.recipe, seed) for seed, start in enumerate(starts)]

    def predict(self, inputs: Inputs) -> Prediction:
        return predicted(self.members, inputs) if self.members else self._shipped.predict(inputs)

    def error(self, *, adapted: bool = True) -> dict[str, float]:
        """The error on the tasks that were held back."""
        held = self.held_back
        return error_summary((self if adapted else self._shipped).predict(held.inputs).latency_us, held.latency_us)

    def interval(self) -> tuple[float, float]:
        return interval_of(self.predict(self.held_back.inputs).latency_us, self.held_back.latency_us)

    def files(self) -> dict[str, bytes]:
        """The files of the adapted predictor's folder."""
        network, rows = with_members(self._shipped, self.members), dict[str, dict[str, int]]()
        learned = [trial for trial, held in zip(self.trials, self._held, strict=True) if not held]
        for (kind, dtype), count in sorted(Counter(map(identity_of, learned)).items()):
            rows.setdefault(kind, {})[dtype] = count
        entry = {
            "split": "record",  # Any workload may have been measured.
            "errors": {"held back": self.error()},
            "interval": {self.device.vendor: self.interval()},
            "sources": {PROFILED: asdict(source_named(PROFILED)) | {"rows": len(learned)}},
            "devices": {self.device.name: {"spec": spec_digest(self.device), "rows": rows}},
        }
        card: dict[str, Any] = {
            key: self._shipped.card[key] for key in ("format_version", "program_version", "settings", "features")
        }
        card |= {"network_sha256": hashlib.sha256(network).hexdigest(), "adapted_from": self._shipped.fingerprint}
        card |= {"recipe": asdict(self.recipe), "runtimes": {self._head: entry}}
        return {NETWORK_FILE: network, CARD_FILE: f"{json.dumps(card, indent=1)}\n".encode()}
