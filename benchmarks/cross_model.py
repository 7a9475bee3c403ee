"""Score the predictor's recipe on unseen records and on unseen workloads, beside XGBoost.

    python benchmarks/cross_model.py STORE

The exit code is 1 if a target is missed.
"""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from support.boosted_trees import grow, predict_with_trees
from support.printing import percent, print_table, quiet, verdict
from support.schedule_data import GPUS, arguments

from cdmpp.predictor.settings import Settings
from cdmpp.profiler.training.holdout import predict, train_members
from cdmpp.profiler.training.splits import Split, by_record, by_workload
from cdmpp.zoo.device import CPU_VENDOR

Scores = Mapping[str, Mapping[str, Any]]  # by device

_MODELS = ("cdmpp", "XGBoost", "XGBoost for MAPE")
_ERRORS = ("mape", "median_ape", "within_10", "within_20")
_RANKINGS = ("pairwise", "top1", "top5", "top1_by_latency")
_HEADER = ("Device", "Model", "Records", "MAPE", "Median", "In 10%", "In 20%", "Pairs", "Top-1", "Top-5", "By time")


def compare(title: str, split: Split, settings: Settings) -> list[Scores]:
    """The scores of each of _MODELS."""
    results = [predict(train_members(split, settings, quiet, title), split.test)]
    results += [predict_with_trees(grow(split.train, for_mape=tuned), split.test) for tuned in (False, True)]
    on_gpu = np.array([row.device.vendor != CPU_VENDOR for row in split.test.rows])
    models: list[Scores] = [
        {"all": result.scores(), "all GPUs": result.take(on_gpu).scores(), **result.scores_by("device")}
        for result in results
    ]

    def rows() -> Iterator[list[str]]:
        for device in models[0]:
            for model, scores in zip(_MODELS, (side[device] for side in models), strict=True):
                rankings = (f"{scores[name] or 0:.3f}" for name in _RANKINGS)
                yield [device, model, f"{scores['records']:,}", *percent(scores, *_ERRORS), *rankings]

    print(f"{title}: {len(split.train):,} records to train on, {models[0]['all']['ranked_tasks']} tasks to rank.\n")
    print_table(_HEADER, rows(), labels=2)
    return models


def main() -> int:
    args = arguments(__doc__, brief="skip the split by record", epochs=Settings.epochs, members=Settings.members)
    settings = Settings(epochs=args.epochs, members=args.members)
    targets = {}
    if not args.brief:
        records, *_ = compare("Split by record", by_record(args.data), settings)
        targets = {f"by record, a MAPE under 10% on {gpu}": records[gpu]["mape"] < 0.1 for gpu in GPUS}
    ours, *trees = compare("Split by workload", by_workload(args.data), settings)
    return verdict(
        {
            **targets,
            "by workload, a median error of at most 20%": ours["all"]["median_ape"] <= 0.2,
            **{
                f"by workload on {part}, a MAPE at least a quarter below that of {model}": (
                    ours[part]["mape"] <= 0.75 * scores[part]["mape"]
                )
                for model, scores in zip(_MODELS[1:], trees, strict=True)
                for part in ("all", "all GPUs")
            },
            "by workload, a top-1 score of at least 0.85": ours["all"]["top1"] >= 0.85,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
