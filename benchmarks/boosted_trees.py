"""The baseline: XGBoost with the network's inputs, label, physical base and row weights."""

import numpy as np
import xgboost

from cdmpp.predictor.compact_ast import Floats
from cdmpp.predictor.inputs import Inputs
from cdmpp.profiler.dataset import Dataset
from cdmpp.profiler.evaluation import Outcomes, outcomes

_LEAVES = 4  # Ansor's GPU programs have no more
# On the validation workloads, this beat squared and Huber errors, and shallower trees.
_PARAMETERS = {
    "objective": "reg:absoluteerror",
    "max_depth": 8,
    "learning_rate": 0.08,
    "colsample_bytree": 0.3,
    "max_bin": 64,
}
TREES = 400


def grow(train: Dataset, start: xgboost.Booster | None = None, trees: int = TREES) -> xgboost.Booster:
    """With `start`, further trees learn what it gets wrong."""
    samples = train.samples
    label, weight = np.log(samples.latency_us / samples.inputs.base_us), samples.weight / samples.weight.mean()
    table = xgboost.DMatrix(_flat(samples.inputs), label, weight=weight)
    return xgboost.train(_PARAMETERS, table, trees, xgb_model=start)


def predict_with_trees(trees: xgboost.Booster, test: Dataset) -> Outcomes:
    inputs = test.samples.inputs
    log_ratio = trees.inplace_predict(_flat(inputs))
    return outcomes(test, inputs.prediction(np.column_stack([log_ratio, np.zeros(len(test))])))


def _flat(inputs: Inputs) -> Floats:
    leaves = inputs.leaves[:, :_LEAVES].reshape(len(inputs), -1)
    return np.column_stack([leaves, inputs.positions[:, :_LEAVES], inputs.task, inputs.device, inputs.scales])
