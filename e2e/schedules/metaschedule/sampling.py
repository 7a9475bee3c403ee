"""Draw random schedules from MetaSchedule's design space for a task."""

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from cdmpp.e2e.schedules.metaschedule.traces import load_workload

# MetaSchedule's rules fail on some tasks, such as an embedding fused with its layer norm. Each step drops more of them.
_DROPPED_RULES = (
    (),
    ("MultiLevelTiling",),
    ("MultiLevelTiling", "AddRFactor", "CrossThreadReduction", "RandomComputeLocation"),
)
_TRIES = 200  # before a design space counts as having no valid schedule
# TVM's CUDA code has no 16-bit vector of three lanes, and no vector of indices with more than four.
_NARROW_LOAD_LANES = [1, 2, 4]
_NARROW_DTYPE = re.compile(r"\b(b?float16|u?int8|u?int16|bool|float8\w+)\b")


def define(function: Any) -> str:
    """A TIR function as a MetaSchedule database stores it."""
    module = tvm.IRModule({"main": function.with_attr("global_symbol", "main").with_attr("tirx.noalias", True)})
    return str(ms.database.Workload(module).as_json()[1])


def draw(definition: str, target: str, seed: int) -> str | None:
    """A trace with its post-processing, or None if that rejects it, as for too much shared memory."""
    sketches, postprocs = design_space(definition, target)
    schedule = applied(definition, sketches[seed % len(sketches)], postprocs, seed)
    return None if schedule is None else trace_text(schedule)


def trace_text(schedule: Any) -> str:
    return json.dumps(schedule.trace.as_json(), separators=(",", ":"), default=lambda number: number.value)


def applied(definition: str, sketch: Any, postprocs: Sequence[Any], seed: int) -> Any:
    """The schedule, or None. The decisions that the sketch leaves open are drawn."""
    schedule = _unscheduled(definition).copy()
    schedule.seed(seed + 1)
    try:
        sketch.apply_to_schedule(schedule, remove_postproc=True)
        schedule.enter_postproc()
        return schedule if all(postproc.apply(schedule) for postproc in postprocs) else None
    except RuntimeError:
        return None


@functools.lru_cache(16)
def _unscheduled(definition: str) -> Any:
    """Making a schedule analyses every block, and copying one does not."""
    return s_tir.Schedule(load_workload(definition), seed=1, error_render_level="none")


def tune_context(module: Any, target: str, generator: Any, strategy: Any = None, threads: int = 1) -> Any:
    """TuneContext's own constructor registers every intrinsic of every target, which takes most of a minute."""
    context, parts = ms.TuneContext.__new__(ms.TuneContext), (module, tvm.target.Target(target), generator, strategy)
    context.__init_handle_by_constructor__(ms._ffi_api.TuneContext, *parts, "main", threads, 1, _silent)
    ms._ffi_api.TuneContextInitialize(context)
    return context


def _silent(*_: object) -> None:
    """Without a logger, a search writes its every step to stderr."""


def space_generator(target: str, dropped: Collection[str] = (), *, narrow: bool = False) -> Any:
    """`narrow` is for a workload with elements of fewer than 32 bits."""
    kind = tvm.target.Target(target).kind.name  # The rules of a plain `llvm` or `cuda` use no tensor intrinsics.
    dropped = {*dropped, "ApplyCustomRule"}  # No task has a rule of its own, and looking for one prints a warning.
    rules = [rule for rule in ms.ScheduleRule.create(kind) if type(rule).__name__ not in dropped]
    if narrow and kind == "cuda":
        rules = [_cuda_tiling(_NARROW_LOAD_LANES) if type(x).__name__ == "MultiLevelTiling" else x for x in rules]
    return ms.space_generator.PostOrderApply(sch_rules=rules, postprocs=kind, mutator_probs=kind)


def _cuda_tiling(load_lanes: list[int]) -> Any:
    """MetaSchedule's own rule, but for the widths of its loads into shared memory."""
    return ms.schedule_rule.MultiLevelTiling(
        structure="SSSRRSRS",
        tile_binds=["blockIdx.x", "vthread.x", "threadIdx.x"],
        max_innermost_factor=64,
        vector_load_lens=load_lanes,
        reuse_read=ms.schedule_rule.ReuseType("must", [4], "shared"),
        reuse_write=ms.schedule_rule.ReuseType("must", [3], "local"),
    )


@functools.lru_cache(16)
def design_space(definition: str, target: str) -> tuple[list[Any], list[Any]]:
    """The sketches, as traces without decisions, and the post-processing that follows each."""
    module = load_workload(definition)
    narrow = bool(_NARROW_DTYPE.search(module.script()))
    for dropped in _DROPPED_RULES:
        tune_context(module, target, generator := space_generator(target, dropped, narrow=narrow))
        try:
            sketches = [s_tir.Trace(sketch.trace.insts, {}) for sketch in generator.generate_design_space(module)]
        except RuntimeError:
            continue
        postprocs = list(generator.postprocs)
        if any(applied(definition, sketches[n % len(sketches)], postprocs, n) is not None for n in range(_TRIES)):
            return sketches, postprocs
    if tvm.target.Target(target).kind.name != "llvm":
        raise RuntimeError("MetaSchedule finds no valid schedule")
    return [s_tir.Trace([], {})], []
