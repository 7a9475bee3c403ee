"""Train afresh on one side of a split, and predict the other."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cdmpp.predictor.fit import Fitted, as_measured, fit
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.dataset import Dataset
from cdmpp.profiler.evaluation import Outcomes, outcomes, scorable
from cdmpp.profiler.featurise import Progress
from cdmpp.profiler.splits import Split, by_device, by_record, by_sampled_tasks, by_workload


@dataclass(frozen=True)
class Protocol:
    split: str  # record, workload or device
    device: str | None = None  # the one to leave out, or else each in turn
    tasks: int = 0  # of the device that is left out, to fine-tune on
    sampling: str = "kmeans"


def score_protocol(
    datasets: Sequence[Dataset], protocol: Protocol, settings: Settings, progress: Progress, skipped: Counter[str]
) -> list[Outcomes]:
    parts = []
    for data in datasets:
        for name, (train, test) in _splits(data, protocol):
            measured = None
            if protocol.tasks:
                measured, test = by_sampled_tasks(test, protocol.tasks, protocol.sampling, settings.seed)
            if test := scorable(test, skipped):
                members = train_members(Split(train, test), settings, progress, f"Training for {name}")
                if measured:
                    members = fine_tune(members, Split(measured, test), settings)
                parts.append(predict(members, test))
    return parts


def _splits(data: Dataset, protocol: Protocol) -> Iterator[tuple[str, Split]]:
    if protocol.split != "device":
        yield data.runtime, by_record(data) if protocol.split == "record" else by_workload(data)
        return
    for name in np.unique(data.devices).tolist():
        if protocol.device in (None, name):
            yield f"{data.runtime} on {name}", by_device(data, name)


def train_members(split: Split, settings: Settings, progress: Progress, stage: str) -> list[Fitted]:
    """Of the test side only the programs are read, and only by CMD."""

    def member(number: int) -> Fitted:
        def on_epoch(done: int) -> None:
            progress(stage, number * settings.epochs + done, settings.members * settings.epochs)

        seed = settings.seed * 1000 + number
        return fit([split.train.samples], settings, seed, None, on_epoch, target=split.test.samples.inputs)

    return [member(number) for number in range(settings.members)]


def fine_tune(members: Sequence[Fitted], split: Split, settings: Settings) -> list[Fitted]:
    """The results serve the new device alone."""
    epochs = max(1, round(settings.tuning_steps * min(settings.batch / len(split.train), 1)))
    rates = {name: getattr(settings, name) * settings.tuning_rate for name in ("learning_rate", "matrix_rate")}
    recipe = replace(settings, epochs=epochs, **rates)
    samples, target = split.train.samples, split.test.samples.inputs
    seeds = (settings.seed * 1000 + number for number in range(len(members)))
    return [
        fit([samples], recipe, seed, start=member, target=target) for member, seed in zip(members, seeds, strict=True)
    ]


def predict(members: Sequence[Fitted], test: Dataset) -> Outcomes:
    return outcomes(test, as_measured(members, test.samples))
