"""Draw random schedules from MetaSchedule's design space for a task."""

import functools
import json
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from cdmpp.e2e.schedules.traces import load_workload

# MetaSchedule's rules fail on some tasks, such as an embedding fused with its layer norm. Each step drops more of them.
_DROPPED_RULES = (
    (),
    ("MultiLevelTiling",),
    ("MultiLevelTiling", "AddRFactor", "CrossThreadReduction", "RandomComputeLocation"),
)
_TRIES = 200  # before a design space counts as having no valid schedule


def define(function: Any) -> str:
    """A TIR function as a MetaSchedule database stores it."""
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main").with_attr("tirx.noalias", True)})
    return str(ms.database.Workload(module).as_json()[1])


def draw(definition: str, target: str, seed: int) -> str | None:
    """A trace with its post-processing, or None if that rejects it, as for too much shared memory."""
    return _draw(definition, *_design_space(definition, target), seed)


def _draw(definition: str, sketches: list[Any], postprocs: list[Any], seed: int) -> str | None:
    schedule = s_tir.Schedule(load_workload(definition), seed=seed + 1, error_render_level="none")
    try:
        sketches[seed % len(sketches)].apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        if not all(postproc.apply(schedule) for postproc in postprocs):
            return None
    except RuntimeError:
        return None
    return json.dumps(schedule.trace.as_json(), separators=(",", ":"), default=lambda number: number.value)


@functools.lru_cache(4)
def _design_space(definition: str, target: str) -> tuple[list[Any], list[Any]]:
    module, parsed = load_workload(definition), tvm.target.Target(target)
    kind = parsed.kind.name  # The rules of a plain `llvm` or `cuda` use no tensor intrinsics.
    for dropped in _DROPPED_RULES:
        rules = [rule for rule in ms.ScheduleRule.create(kind) if type(rule).__name__ not in dropped]
        generator = ms.space_generator.PostOrderApply(sch_rules=rules, postprocs=kind, mutator_probs=kind)
        # TuneContext's own constructor registers every intrinsic of every target, which takes most of a minute.
        context = ms.TuneContext.__new__(ms.TuneContext)
        context.__init_handle_by_constructor__(ms._ffi_api.TuneContext, module, parsed, generator, None, "", 1, 1, None)
        ms._ffi_api.TuneContextInitialize(context)
        try:
            sketches = [s_tir.Trace(sketch.trace.insts, {}) for sketch in generator.generate_design_space(module)]
        except RuntimeError:
            continue
        if any(_draw(definition, sketches, list(generator.postprocs), seed) for seed in range(_TRIES)):
            return sketches, list(generator.postprocs)
    if kind != "llvm":
        raise RuntimeError("MetaSchedule finds no valid schedule")
    return [s_tir.Trace([], {})], []
