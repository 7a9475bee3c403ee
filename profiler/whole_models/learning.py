"""The part of `cdmpp train` in which whole-model times teach the network."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.files.writing import replacing
from cdmpp.predictor.learning.fit import Fitted
from cdmpp.profiler.training.featurise import Progress
from cdmpp.profiler.training.run import KernelsOnly
from cdmpp.profiler.whole_models.fit import LEFT_OUT, groups_of
from cdmpp.profiler.whole_models.folds import grouped_folds
from cdmpp.profiler.whole_models.joint import JointProblem
from cdmpp.profiler.whole_models.refit import card_entries, priced_times

_LEAST_GAIN = 0.002  # in MAPE on left-out times, for which the network that also learned from whole models is kept


@dataclass
class ModelLearning:
    store: Path
    runtime: str | None
    progress: Progress
    skipped: Counter[str] = field(default_factory=Counter)

    def __call__(self, start: KernelsOnly) -> tuple[list[Fitted], dict[str, Any]]:
        """The networks to keep, and what the card says of whole models.

        A network can learn a source's habits as well as a runtime's costs. So it is kept only if it is better on
        sources that it did not see, or on unseen families where all the times are of one source.
        """
        samples = priced_times(self.store, start.predictor, self.runtime, self.progress, self.skipped, to_learn=True)
        if not any(sample.dependence.queries for sample in samples):
            return start.members, {}
        problem = JointProblem(samples, start.predictor, start.kernels, start.settings)
        entries = card_entries(problem.fits(start.members), start.predictor)
        judged_by = "source" if len({sample.time.source for sample in samples}) > 1 else "family"
        if len(set(groups_of(samples)[judged_by])) == 1:
            return start.members, {"whole_models": entries}
        left_out = {judged_by: self._left_out_us(problem, start, judged_by)}
        before, after = (
            round(float(np.abs(estimates / problem.measured - 1).mean()), 4)
            for estimates in (left_out_us(problem, start.members, judged_by, learn=False), left_out[judged_by])
        )
        is_kept = after <= before - _LEAST_GAIN
        trial = {"left_out": judged_by, "mape_before": before, "mape_after": after, "kept": is_kept}
        members = start.members
        if is_kept:
            left_out |= {by: self._left_out_us(problem, start, by) for by in LEFT_OUT if by != judged_by}
            members = problem.learn(members, problem.measured > 0)
            for name, fit in problem.fits(members).items():
                own = {by: estimates[problem.rows[name]] for by, estimates in left_out.items()}
                entries[name] = fit.after_learning(entries[name], own)
        return members, {"whole_models": entries, "learning_from_models": trial}

    def _left_out_us(self, problem: JointProblem, start: KernelsOnly, by: str) -> Vector:
        """An interrupted run finds the splits that it has finished."""
        path, stage = start.checkpoints / f"{by}-{problem.digest}.npy", f"Leaving each {by} out"
        if not path.exists():
            self.progress(stage, 0, 1)
            estimates = left_out_us(problem, start.members, by, learn=True)
            with replacing(path) as file:
                np.save(file, estimates)
            self.progress(stage, 1, 1)
        return np.asarray(np.load(path))


def folds_of(problem: JointProblem, by: str) -> NDArray[np.intp]:
    samples = problem.samples
    return grouped_folds(groups_of(samples)[by].tolist(), [sample.fit_name for sample in samples])


def left_out_us(problem: JointProblem, members: Sequence[Fitted], by: str, *, learn: bool) -> Vector:
    """Each estimate is from constants that did not see its fold, and if they `learn`, from such networks too."""
    folds, estimates, plain = folds_of(problem, by), np.zeros(len(problem.samples)), problem.fits(members)
    for fold in np.unique(folds):
        held = folds == fold
        fits = problem.fits(problem.learn(members, ~held)) if learn and not held.all() else plain
        for name, fit in fits.items():
            own = held[problem.rows[name]]
            estimates[held & problem.rows[name]] = fit.estimates_us(fit.constants(~own), own)
    return estimates
