"""Leave each GPU out in turn, and score it with none of its records and after fine-tuning, beside XGBoost.

    python benchmarks/cross_device.py STORE

The GPU's tasks are split by workload. KMeans samples those to fine-tune on from one side, and the other side, which
chose no setting, is scored. By the paper's easier protocol, fine-tuning sees eight tenths of the records of every
task. XGBoost adapts by growing further trees on the same records. The exit code is 1 if a target is missed.
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from support.boosted_trees import grow, predict_with_trees
from support.printing import percent, print_table, quiet, verdict
from support.schedule_data import CMD_WEIGHT, GPUS, arguments

from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.evaluation import Outcomes
from cdmpp.profiler.training.holdout import fine_tune, predict, train_members
from cdmpp.profiler.training.splits import Split, by_device, by_record, by_sampled_tasks, by_workload

PAPER_MAPE = 0.1085
_UNADAPTED_MEDIAN = 0.25  # the target with none of the GPU's records
_UNADAPTED_GPUS = ("v100-sxm2-16gb", "mi50")
_COUNTS = (10, 20, 40)
_PAPER = "all, by record (the paper's)"
_PAPER_STEPS = 30  # times those for sampled tasks, as there are many more records
_FURTHER_TREES = 150


class Result(NamedTuple):
    tasks: str
    ours: Outcomes
    trees: Outcomes


def left_out(data: Dataset, gpu: str, settings: Settings) -> Iterator[Result]:
    sources, target = by_device(data, gpu)
    members, trees = train_members(Split(sources, target), settings, quiet, gpu), grow(sources, for_mape=True)

    def adapted(tasks: str, split: Split, recipe: Settings) -> Result:
        ours = predict(fine_tune(members, split, recipe), split.test)
        further = grow(split.train, trees, _FURTHER_TREES, for_mape=True)
        return Result(tasks, ours, predict_with_trees(further, split.test))

    measurable, fresh = by_workload(target)
    unadapted = predict_with_trees(trees, fresh)
    yield Result("0", predict(members, fresh), unadapted)
    aligned = train_members(Split(sources, fresh), replace(settings, cmd_weight=CMD_WEIGHT), quiet, gpu)
    yield Result("0, with CMD", predict(aligned, fresh), unadapted)
    for count in _COUNTS:
        measured, _ = by_sampled_tasks(measurable, count, "kmeans", settings.seed)
        yield adapted(str(count), Split(measured, fresh), settings)
    yield adapted(_PAPER, by_record(target), replace(settings, tuning_steps=_PAPER_STEPS * settings.tuning_steps))


def main() -> int:
    args = arguments(__doc__, brief="score each GPU only with none of its records", epochs=15, members=2)
    settings, results = Settings(epochs=args.epochs, members=args.members), {}

    def rows() -> Iterator[list[str]]:
        for gpu in GPUS:
            for tasks, ours, trees in islice(left_out(args.data, gpu, settings), 1 if args.brief else None):
                scores = results[gpu, tasks] = ours.scores()
                both = (percent(side, "mape", "median_ape") for side in (scores, trees.scores()))
                yield [gpu, tasks, str(len(set(ours.task))), *(cell for cells in both for cell in cells)]

    header = ("Left out", "Tasks tuned on", "Tasks scored", "MAPE", "Median", "XGBoost MAPE", "XGBoost median")
    print_table(header, rows(), labels=2)
    targets = {
        f"a median error of at most {_UNADAPTED_MEDIAN:.0%} on {gpu}, with none of its records": (
            results[gpu, "0"]["median_ape"] <= _UNADAPTED_MEDIAN
        )
        for gpu in _UNADAPTED_GPUS
    }
    if not args.brief:
        most = str(max(_COUNTS))
        targets |= {f"a MAPE under {PAPER_MAPE:.2%} on {gpu}": results[gpu, most]["mape"] < PAPER_MAPE for gpu in GPUS}
    return verdict(targets)


if __name__ == "__main__":
    sys.exit(main())
