"""For people who use TVM directly: pass these to `tvm.s_tir.meta_schedule.tune_tir` and its kin.

The cost model needs the `train` extra. docs/tuning.md has an example.
"""

from cdmpp.profiler.tuning.cost_model import CostModel
from cdmpp.profiler.tuning.runner import Runner

__all__ = ["CostModel", "Runner"]
