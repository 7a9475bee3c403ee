"""The baseline: XGBoost with the network's inputs, physical base and row weights."""

import numpy as np
import xgboost

from cdmpp.predictor.ast.compact import NAMES, Floats
from cdmpp.predictor.inputs import Inputs
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.evaluation import Outcomes, outcomes

_LEAVES = 4  # Ansor's GPU programs have no more. Of a larger program, the trees get those with the most stores.
_STORES = [NAMES.index(name) for name in ("blocks", "threads", "trips")]
# On the validation workloads, this beat squared and Huber errors, and shallower trees.
_PARAMETERS = {
    "objective": "reg:absoluteerror",
    "max_depth": 8,
    "learning_rate": 0.08,
    "colsample_bytree": 0.3,
    "max_bin": 64,
}
# MAPE forgives a low guess more than a high one. Trees that aim low, and have no AST to memorise, scored best there.
_AIMING_LOW = {"objective": "reg:quantileerror", "quantile_alpha": 0.22}
TREES = 400


def grow(
    train: Dataset, start: xgboost.Booster | None = None, trees: int = TREES, *, for_mape: bool = False
) -> xgboost.Booster:
    """With `start`, further trees learn what it gets wrong."""
    samples, ast = train.samples, not for_mape
    label, weight = np.log(samples.latency_us / samples.inputs.base_us), samples.weight / samples.weight.mean()
    table = xgboost.DMatrix(_flat(samples.inputs, ast), label, weight=weight)
    booster = xgboost.train(_PARAMETERS | (_AIMING_LOW if for_mape else {}), table, trees, xgb_model=start)
    booster.set_attr(ast=str(ast))
    return booster


def predict_with_trees(trees: xgboost.Booster, test: Dataset) -> Outcomes:
    inputs = test.samples.inputs
    log_ratio = trees.inplace_predict(_flat(inputs, trees.attr("ast") == "True"))
    return outcomes(test, inputs.prediction(np.column_stack([log_ratio, np.zeros(len(test))])))


def _flat(inputs: Inputs, ast: bool) -> Floats:
    busiest = np.sort(np.argsort(-inputs.leaves[..., _STORES].sum(-1), kind="stable")[:, :_LEAVES])
    chosen = np.arange(len(inputs))[:, None], busiest
    program = [inputs.leaves[chosen].reshape(len(inputs), -1), inputs.positions[chosen]] if ast else []
    return np.column_stack([*program, inputs.task, inputs.device, inputs.scales])
