"""Take each idea of the paper out of the recipe, or put it in, over three seeds.

    python benchmarks/ablations.py STORE

The first table shows what the AST and the transformer are worth. Without the AST, the transformer reads one blank leaf.
The physical base and the decoder's own features still come from the program, or all of a task's schedules would tie.

Each run trains one network. All are scored on the validation workloads, since these tables choose the defaults. A cell
is the mean over the seeds and its standard deviation. With a device left out, a seed's figure is the mean of the GPUs.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, stdev
from typing import Any

import numpy as np
from support.printing import print_table, quiet
from support.schedule_data import CMD_WEIGHT, GPUS, arguments, in_validation, validation_split

from cdmpp.predictor.heads import HEADS
from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset, schedule_dataset
from cdmpp.profiler.training.holdout import fine_tune, predict, train_members
from cdmpp.profiler.training.splits import Split, by_device, by_sampled_tasks
from cdmpp.zoo.lookup import find_device

Scores = Mapping[str, Any]

_NOMINAL = "p100"  # it has no records
_HEADER = ("MAPE", "Median", "Top-1")
_VARIANTS: dict[str, dict[str, Any]] = {
    "The default": {},
    "With positional encoding": {"positional_encoding": True},
    "No device encoder": {"device_encoder": False},
    "With CMD": {"cmd_weight": CMD_WEIGHT},
    "Loss: error of the logarithm": {"by_head": {name: x._replace(percentage_loss=False) for name, x in HEADS.items()}},
    "Label: ratio to the base": {"label": "base"},
    "Label: ratio to the roofline": {"label": "roofline"},
    "Label: Box-Cox": {"label": "box-cox"},
}
# The variants that are tried on a new device, and how the tasks to fine-tune each on are sampled.
_SAMPLINGS = {
    "The default": ("kmeans", "random"),
    "With CMD": ("kmeans",),
    "No device encoder": (),
    "Label: ratio to the base": ("kmeans",),
}


def without_device_features(data: Dataset) -> Dataset:
    """Every device gets the same figures, so neither the encoder nor the physical base can tell them apart."""
    nominal = find_device(_NOMINAL)
    blanks = {d: replace(nominal, name=d.name, target=d.target) for d in {row.device for row in data.rows}}
    blind = schedule_dataset([row._replace(device=blanks[row.device]) for row in data.rows], quiet, Counter())
    assert blind
    return blind


def without_leaves(data: Dataset) -> Dataset:
    """Every program has the same single leaf, in training and in scoring."""
    inputs = data.samples.inputs
    blank = replace(inputs, leaves=np.zeros_like(inputs.leaves[:, :1]), positions=np.ones_like(inputs.positions[:, :1]))
    return replace(data, samples=replace(data.samples, inputs=blank))


def new_workloads(name: str, data: Dataset, seeds: Sequence[Settings], **changes: Any) -> list[str]:
    split = validation_split(data)
    trained = (train_members(split, replace(settings, **changes), quiet, name) for settings in seeds)
    return [name, *_cells([[predict(members, split.test).scores()] for members in trained])]


def network_parts(data: Dataset, seeds: Sequence[Settings]) -> Iterator[list[str]]:
    yield new_workloads("As shipped", data, seeds)
    yield new_workloads("Without the AST", without_leaves(data), seeds)
    yield new_workloads("Without the transformer", data, seeds, layers=0)


def new_device(data: Dataset, blind: Dataset, gpu: str, settings: Settings, tasks: int) -> Iterator[tuple[str, Scores]]:
    def sides(records: Dataset) -> tuple[Split, Dataset]:
        """The split, and the device's other records."""
        sources, target = by_device(records, gpu)
        return Split(sources, target.take(in_validation(target))), target.take(~in_validation(target))

    split, _ = sides(blind)
    yield "No device features", predict(train_members(split, settings, quiet, gpu), split.test).scores()
    split, measurable = sides(data)
    for name, samplings in _SAMPLINGS.items():
        recipe = replace(settings, **_VARIANTS[name])
        members = train_members(split, recipe, quiet, gpu)
        yield name, predict(members, split.test).scores()
        for sampling in samplings:
            measured, _ = by_sampled_tasks(measurable, tasks, sampling, settings.seed)
            tuned = fine_tune(members, Split(measured, split.test), recipe)
            yield f"{name}, tuned on {tasks} tasks ({sampling})", predict(tuned, split.test).scores()


def _cells(by_seed: Sequence[Sequence[Scores]]) -> Iterator[str]:
    for name, form in (("mape", ".1%"), ("median_ape", ".1%"), ("top1", ".3f")):
        figures = [fmean(scores[name] for scores in runs) for runs in by_seed]
        yield f"{fmean(figures):{form}} ± {stdev(figures):{form}}"


def main() -> None:
    args = arguments(__doc__, brief="print only the first table", epochs=6, tasks=20)
    seeds = [Settings(seed=seed, epochs=args.epochs, members=1) for seed in range(3)]
    print_table(("The network's parts", *_HEADER), network_parts(args.data, seeds))
    if args.brief:
        return
    rows = (new_workloads(name, args.data, seeds, **changes) for name, changes in _VARIANTS.items())
    print_table(("New workloads", *_HEADER), rows)

    blind = without_device_features(args.data)
    results: dict[str, list[list[Scores]]] = defaultdict(lambda: [[] for _ in seeds])
    for settings in seeds:
        for gpu in GPUS:
            for name, scores in new_device(args.data, blind, gpu, settings, args.tasks):
                results[name][settings.seed].append(scores)
    print_table(("New device", *_HEADER), ([name, *_cells(by_seed)] for name, by_seed in results.items()))


if __name__ == "__main__":
    main()
