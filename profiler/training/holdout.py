"""Train afresh on one side of a split, and predict the other."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cdmpp.errors import DataError
from cdmpp.predictor.learning.fit import Fitted, as_measured, fit
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.evaluation import Outcomes, outcomes, scorable
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.training.splits import Split, by_device, by_record, by_sampled_tasks, by_workload


@dataclass(frozen=True)
class Protocol:
    split: str  # record, workload or device
    device: str | None = None  # the only one to score
    tasks: int = 0  # of the device that is left out, to fine-tune on
    sampling: str = "kmeans"


def score_protocol(
    datasets: Sequence[Dataset], protocol: Protocol, settings: Settings, progress: Progress, skipped: Counter[str]
) -> list[Outcomes]:
    """A part that cannot be split is counted in `skipped`, and does not cost the others their result."""
    parts = []
    for data in datasets:
        wanted = [name for name in np.unique(data.devices).tolist() if protocol.device in (None, name)]
        for names in [[name] for name in wanted] if protocol.split == "device" else filter(None, [wanted]):
            try:
                train, measured, test = _sides(data, names, protocol, settings.seed)
            except DataError as error:
                skipped[str(error)] += int(np.isin(data.devices, names).sum())
                continue
            if test := scorable(test, skipped):
                stage = f"Training for {data.head}" + (f" on {names[0]}" if len(names) == 1 else "")
                members = train_members(Split(train, test), settings, progress, stage)
                if measured:
                    members = fine_tune(members, Split(measured, test), settings)
                parts.append(predict(members, test))
    return parts


def _sides(data: Dataset, scored: list[str], protocol: Protocol, seed: int) -> tuple[Dataset, Dataset | None, Dataset]:
    """What to train on, what to fine-tune on, and the records of the `scored` devices to test on."""
    if protocol.split != "device":
        train, test = by_record(data) if protocol.split == "record" else by_workload(data)
        return train, None, test.take(np.isin(test.devices, scored))
    train, test = by_device(data, *scored)
    if not protocol.tasks:
        return train, None, test
    return train, *by_sampled_tasks(test, protocol.tasks, protocol.sampling, seed)


def train_members(split: Split, settings: Settings, progress: Progress, stage: str) -> list[Fitted]:
    """Training reads only the programs of the test side, and only for CMD."""
    target = split.test.samples.inputs

    def member(number: int) -> Fitted:
        def on_epoch(done: int) -> None:
            progress(stage, number * settings.epochs + done, settings.members * settings.epochs)

        return fit([split.train.samples], settings, settings.seed_of(number), None, on_epoch, target=target)

    return [member(number) for number in range(settings.members)]


def fine_tune(members: Sequence[Fitted], split: Split, settings: Settings) -> list[Fitted]:
    """The results serve the new device alone."""
    epochs = max(1, round(settings.tuning_steps / math.ceil(len(split.train) / settings.batch)))
    rates = {name: getattr(settings, name) * settings.tuning_rate for name in ("learning_rate", "matrix_rate")}
    recipe = replace(settings, epochs=epochs, **rates)
    samples, target = split.train.samples, split.test.samples.inputs
    return [fit([samples], recipe, settings.seed_of(n), start=old, target=target) for n, old in enumerate(members)]


def predict(members: Sequence[Fitted], test: Dataset) -> Outcomes:
    return outcomes(test, as_measured(members, test.samples))
