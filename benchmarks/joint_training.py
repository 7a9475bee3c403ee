"""Does the network gain from whole models? Score five folds of each split, beside boosted trees, and check the ranges.

    python benchmarks/joint_training.py STORE [FOLDER]

STORE has the kernels, on which one network is trained first. Every fold starts from that. FOLDER has the whole models.
A third of the models are for validation: terms, priors and settings were chosen on those.
"""

import argparse
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import xgboost
from language_models import write_table
from published import TABLES, add_folder, family, imported
from support.printing import print_table, quiet
from support.schedule_data import datasets_of

from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.predictor.learning.fit import Fitted, fit
from cdmpp.predictor.roofline import rooflines
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.predictor.workload import KINDS
from cdmpp.profiler.store import open_store
from cdmpp.profiler.training.splits import by_workload
from cdmpp.profiler.whole_models.fit import LEFT_OUT, Sample
from cdmpp.profiler.whole_models.intervals import class_intervals
from cdmpp.profiler.whole_models.joint import JointProblem
from cdmpp.profiler.whole_models.learning import folds_of, left_out_us
from cdmpp.profiler.whole_models.samples import samples_of

_TREES = {"objective": "reg:absoluteerror", "max_depth": 5, "learning_rate": 0.05, "subsample": 0.8, "nthread": 1}
_TREE_COUNT = 300
_LAUNCH_US = 2.5
_LARGE_BATCH = 16
_RUNTIMES = ("vendor", "torch-eager", "torch-compile", "vllm", "llama-cpp")


def priced(folder: Path) -> list[Sample]:
    with tempfile.TemporaryDirectory() as scratch:
        write_table(folder / "llms", Path(scratch))
        tables = (*TABLES, "pytorch/latencies.csv", f"{scratch}/times.csv")
        with imported(folder, tables) as path, open_store(path) as store:
            return samples_of(store, store.model_times(), None, quiet, Counter(), to_learn=True)


def with_families(samples: Sequence[Sample]) -> list[Sample]:
    """As in accuracy.py."""
    return [
        x._replace(time=x.time._replace(family=family(x.time.model))) if x.fit_name == "vendor" else x for x in samples
    ]


def tree_inputs(sample: Sample) -> list[float]:
    """First a roofline, and then its parts, the device's figures and the settings. Nothing is from the network."""
    model, queries, device, settings = sample.model, sample.dependence.queries, sample.time.device, sample.time.settings
    runs = np.bincount(sample.dependence.places, model.runs, len(queries) + 1)[:-1]
    roofs = rooflines([x.workload for x in queries], queries[0].device) if queries else []
    kinds = np.array([x.workload.shape.kind for x in queries])
    compute, memory = (runs * [getattr(x, name) for x in roofs] for name in ("compute", "memory"))
    others = model.runs @ (model.table.floor_us * (sample.dependence.places == len(queries)))
    launches = _LAUNCH_US * model.runs.sum()
    base = np.maximum(compute, memory).sum() + others + launches
    parts = [*(x[kinds == kind].sum() for kind in KINDS for x in (compute, memory)), others, launches]
    figures = (
        device.sm_count,
        device.boost_mhz,
        device.bandwidth_gbs,
        device.tdp_w,
        *map(device.peak_tflops.get, ("fp32", "fp16")),
    )
    flags = [settings.get("dtype") == x for x in ("fp32", "tf32", "int8", "fp8")] + [device.vendor == "amd"]
    flags += [bool(settings.get(x)) for x in ("train", "autocast", "layout", "weight_dtype")]
    sizes = settings.get("batch", 1), settings.get("gpus", 1), _RUNTIMES.index(sample.time.runtime)
    return [base, *(x / base for x in parts), *(x or 0 for x in figures), *flags, *sizes]


def trees_us(problem: JointProblem, by: str) -> Vector:
    table, folds = np.array(list(map(tree_inputs, problem.samples)), float), folds_of(problem, by)
    labels, estimates = np.log(problem.measured / table[:, 0]), table[:, 0].copy()
    for held in (folds == fold for fold in np.unique(folds)):
        trees = xgboost.train(_TREES, xgboost.DMatrix(table[~held], labels[~held]), _TREE_COUNT)
        estimates[held] *= np.exp(trees.inplace_predict(table[held]))
    return estimates


def errors(problem: JointProblem, members: Sequence[Fitted]) -> Iterator[list[str]]:
    validation = np.array([zlib.crc32(x.time.model.encode()) % 3 == 0 for x in problem.samples])
    for by in LEFT_OUT:
        estimates = *(left_out_us(problem, members, by, learn=x) for x in (False, True)), trees_us(problem, by)
        own = [np.abs(x / problem.measured - 1) for x in estimates]
        for name, rows in problem.rows.items():
            cells = (f"{x[rows].mean():.1%} ({x[rows & ~validation].mean():.1%})" for x in own)
            yield [name, by, *cells]


def ranges(problem: JointProblem, members: Sequence[Fitted]) -> Iterator[list[str]]:
    """Each row's range is fitted to all left-out errors, as the shipped one is, and then to the other folds' alone."""
    ratios = problem.measured / left_out_us(problem, members, "source", learn=False)
    shares, folds = np.array([x.interval.shares for x in problem.samples]), folds_of(problem, "source")
    ends = np.zeros((2, len(ratios), 2))
    for rows in problem.rows.values():
        for held in (rows & (folds == fold) for fold in np.unique(folds[rows])):
            for own, used in zip(ends, (rows, rows & ~held), strict=True):
                by_class = tuple(class_intervals(shares[used], ratios[used]).values())
                usual = tuple(np.quantile(ratios[used], [0.1, 0.9]))
                own[held] = [
                    x.interval._replace(usual=usual, by_class=by_class if x.interval.by_class else ()).factors
                    for x in compress(problem.samples, held)
                ]
    inside = (ends[..., 0] <= ratios) & (ratios <= ends[..., 1])
    runtimes, batches = zip(*((x.time.runtime, x.time.settings.get("batch", 1)) for x in problem.samples), strict=True)
    parts = {name: np.array(runtimes) == name for name in _RUNTIMES}
    parts |= {"Batch 1": np.array(batches) == 1, f"From batch {_LARGE_BATCH}": np.array(batches) >= _LARGE_BATCH}
    for name, rows in (parts | {"All": ratios > 0}).items():
        width = ends[0, rows, 1] / ends[0, rows, 0]
        spread = f"{width.mean():.2f} ({width.min():.2f} to {width.max():.2f})"
        yield [name, str(rows.sum()), *(f"{x[rows].mean():.0%}" for x in inside), spread]


def report(problem: JointProblem, members: Sequence[Fitted]) -> None:
    print_table(["Times", "Rows", "Inside", "Inside the other folds' range", "High over low"], ranges(problem, members))
    print("MAPE, and in brackets without the validation models:")
    print_table(
        ["Fit", "Left out", "Constants", "The network too", "Boosted trees"], errors(problem, members), labels=2
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    add_folder(parser)
    args, settings = parser.parse_args(), Settings(members=1)
    (data,) = datasets_of(parser, args.store, settings.rows, "vendor")
    kernels = by_workload(data).train.samples
    members = [fit([kernels], settings, settings.seed)]
    report(JointProblem(with_families(priced(args.folder)), shipped_predictor(), kernels, settings), members)


if __name__ == "__main__":
    main()
