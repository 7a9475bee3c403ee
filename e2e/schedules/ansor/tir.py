"""Replay Ansor's steps with TIR's schedule primitives.

Ansor transformed a stage's loops first and inferred their extents at the end. TIR's `compute_at` makes new loops, and
sizes them by the bindings that exist at that moment. So the steps are first sorted by stage. Then each stage, from the
output backwards, is moved into its finished consumer and gets its own loop steps.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple, TypeVar

from tvm import s_tir, tirx

from cdmpp.e2e.schedules import refusing
from cdmpp.e2e.schedules.ansor.steps import KINDS
from cdmpp.e2e.schedules.ansor.te_program import unscheduled
from cdmpp.e2e.schedules.computation import computation
from cdmpp.errors import DataError
from cdmpp.predictor.workload import ceil_div

_ANNOTATIONS = {1: "unroll", 2: "vectorize", 3: "parallel"}
_THREADS = {KINDS.index("vthread"): "vthread.x"} | {kind: name for kind, name in enumerate(KINDS) if "Idx" in name}
_UNROLL = "auto_unroll_max_step$"
_FIRST = -2  # for `compute_at`: ahead of the stages that are there already, which are later ones

T = TypeVar("T")


def replay_steps(key: str, steps: str) -> s_tir.Schedule:
    """The program that Ansor ran for a computation's key and a JSON list of steps. The schedule keeps no trace."""
    with refusing("The steps cannot be replayed"):
        module = unscheduled(key)
        schedule = s_tir.Schedule._create_non_traced(module, seed=1, error_render_level="fast", enable_check=False)
        replay = _Replay(schedule, key, json.loads(steps))
        replay.sort_steps()
        replay.finish()
    return schedule


class _Loop(NamedTuple):
    handle: s_tir.schedule.LoopRV
    reduces: bool


@dataclass(eq=False)
class _Stage:
    buffer: str
    block: s_tir.schedule.SBlockRV | None  # an input has none
    rank: int
    reductions: int = 0
    cache: bool = False
    inlined: bool = False
    host: "_Stage | None" = None  # the stage in whose loop number `depth` this one is computed
    depth: int = 0
    edits: list[Callable[["_Nest"], None]] = field(default_factory=list)


class _Nest:
    """The loops that belong to one stage, numbered as Ansor numbers them."""

    def __init__(self, schedule: s_tir.Schedule, stage: _Stage) -> None:
        self._schedule, self._attached = schedule, stage.host is not None
        handles = list(schedule.get_loops(stage.block))
        own = handles[len(handles) - stage.rank - stage.reductions :]
        self.loops = [_Loop(handle, i >= stage.rank) for i, handle in enumerate(own)]
        self._threaded = self._cross_thread = False

    def take_in(self, producer: _Stage) -> None:
        if self._threaded and not producer.cache:  # Ansor inferred this scope. A global tile would span the grid.
            self._schedule.set_scope(producer.block, 0, "local")
        loop = _item(self.loops, producer.depth, "loop")
        self._schedule.compute_at(producer.block, loop.handle, preserve_unit_loops=True, index=_FIRST)

    def split(self, index: int, lengths: Sequence[int], exact: bool) -> None:
        """An attached stage computes only a tile, but its lengths were drawn for the whole axis."""
        loop = _item(self.loops, index, "loop")
        if self._attached and not exact and isinstance(extent := self._schedule.get(loop.handle).extent, tirx.IntImm):
            lengths = _clamped(lengths, extent.value)
        parts = self._schedule.split(loop.handle, [None, *lengths])
        self.loops[index : index + 1] = [_Loop(part, loop.reduces) for part in parts]

    def fuse(self, first: int, last: int) -> None:
        loops = [_item(self.loops, i, "loop") for i in range(first, last + 1)]
        if len(loops) > 1:
            fused = self._schedule.fuse(*(loop.handle for loop in loops))
            self.loops[first : last + 1] = [_Loop(fused, any(loop.reduces for loop in loops))]

    def reorder(self, order: list[int]) -> None:
        if sorted(order) != list(range(len(self.loops))):
            raise DataError("a new order does not name each loop once")
        self.loops = [self.loops[i] for i in order]
        self._schedule.reorder(*(loop.handle for loop in self.loops))

    def annotate(self, index: int, kind: int) -> None:
        loop = _item(self.loops, index, "loop")
        if kind in _THREADS:
            self._schedule.bind(loop.handle, _THREADS[kind])
            self._threaded = True
            self._cross_thread |= loop.reduces
        else:
            getattr(self._schedule, _ANNOTATIONS[kind])(loop.handle)

    def limit_unrolling(self, index: int, steps: int) -> None:
        handle = _item(self.loops, index, "loop").handle
        self._schedule.annotate(handle, "pragma_auto_unroll_max_step", tirx.IntImm("int32", steps))

    def hoist_initialisation(self, block: s_tir.schedule.SBlockRV) -> None:
        """Ansor cleared its accumulators before the first reduction loop. TIR would test for that at every step."""
        reducing = [loop.handle for loop in self.loops if loop.reduces]
        if reducing and not self._cross_thread:
            self._schedule.decompose_reduction(block, reducing[0])


class _Replay:
    def __init__(self, schedule: s_tir.Schedule, key: str, steps: object) -> None:
        if not isinstance(steps, list):
            raise DataError("they are not a list")
        self._schedule, self._steps = schedule, steps
        self._stages = [
            _Stage(s.name, schedule.get_sblock(s.name) if s.reads else None, len(s.shape), len(s.reduction))
            for s in computation(key).stages
        ]

    def sort_steps(self) -> None:
        for step in self._steps:
            match step:
                case ["CHR", int(index), str(scope), [int(reader)]]:
                    self._cache_read(index, scope, self._computed(reader))
                case ["CHW", int(index), str(scope)]:
                    self._cache_write(index, scope)
                case ["CA", int(index), int(host), int(depth)] if host > index:
                    self._place(index, self._computed(host), depth)
                case ["CR", int(index)]:
                    self._place(index)
                case ["CI", int(index)]:
                    self._place(index, inlined=True)
                case [str(name), int(index), *arguments] if edit := self._edit(self._computed(index), name, arguments):
                    self._stages[index].edits.append(edit)
                case _:
                    raise DataError(f"the step {json.dumps(step)[:60]} is not supported")

    def finish(self) -> None:
        nests: dict[_Stage, _Nest] = {}
        for stage in self._stages:
            if stage.inlined:
                self._schedule.compute_inline(stage.block)
        for stage in reversed(self._stages):
            if stage.block is None or stage.inlined:
                continue
            if stage.host is not None:
                if stage.host.inlined:
                    raise DataError("a stage is computed inside an inlined one")
                nests[stage.host].take_in(stage)
            nests[stage] = _Nest(self._schedule, stage)
            for edit in stage.edits:
                edit(nests[stage])
        for stage, nest in nests.items():
            nest.hoist_initialisation(stage.block)

    def _edit(self, stage: _Stage, name: str, arguments: list[Any]) -> Callable[[_Nest], None] | None:
        match name, arguments:
            case "SP", [int(index), _, list(lengths), 1]:
                return self._split(stage, index, lengths)
            case "FSP", [int(index), int(step), int(count)] if count > 0:
                lengths = self._lengths(step)
                return self._split(stage, index, [*lengths[: count - 1], prod(lengths[count - 1 :])])
            case "FFSP", [int(index), list(steps), int(level), 1]:
                threads = prod(_item(self._lengths(step), level, "tile level") for step in steps)
                return self._split(stage, index, [threads], exact=True)
            case "FU", [[int(first), *_] as loops] if loops == list(range(first, first + len(loops))):
                self._renumber(stage, lambda depth: max(min(depth, first), depth - len(loops) + 1))
                return lambda nest: nest.fuse(first, loops[-1])
            case "RE", [list(order)]:
                return lambda nest: nest.reorder(order)
            case "AN", [int(index), int(kind)] if kind in _THREADS or kind in _ANNOTATIONS:
                return lambda nest: nest.annotate(index, kind)
            case "PR", [int(index), str(pragma)] if pragma.startswith(_UNROLL):
                return lambda nest: nest.limit_unrolling(index, int(pragma.removeprefix(_UNROLL)))
        return None

    def _split(self, stage: _Stage, index: int, lengths: list[int], exact: bool = False) -> Callable[[_Nest], None]:
        if not lengths or not all(type(length) is int and length > 0 for length in lengths):
            raise DataError("a split's lengths are not positive whole numbers")
        self._renumber(stage, lambda depth: depth + len(lengths) if depth >= index else depth)
        return lambda nest: nest.split(index, lengths, exact)

    def _lengths(self, step: int) -> list[int]:
        match _item(self._steps, step, "step"):
            case ["SP", _, _, _, list(lengths), _]:
                return lengths
        raise DataError(f"step {step} is followed as a split, but is none")

    def _renumber(self, host: _Stage, moved: Callable[[int], int]) -> None:
        for stage in self._stages:
            if stage.host is host:
                stage.depth = moved(stage.depth)

    def _place(self, index: int, host: _Stage | None = None, depth: int = 0, inlined: bool = False) -> None:
        stage = self._computed(index)
        stage.host, stage.depth, stage.inlined = host, depth, inlined

    def _cache_read(self, index: int, scope: str, reader: _Stage) -> None:
        source = _item(self._stages, index, "stage")
        block = self._schedule.cache_read(reader.block, source.buffer, scope)
        self._stages.insert(index + 1, _Stage(f"{source.buffer}_{scope}", block, source.rank, cache=True))

    def _cache_write(self, index: int, scope: str) -> None:
        stage = self._computed(index)
        copy = self._schedule.cache_write(stage.block, 0, scope)
        cache = _Stage(f"{stage.buffer}_{scope}", stage.block, stage.rank, stage.reductions, cache=True)
        self._stages.insert(index, cache)
        stage.block, stage.reductions = copy, 0

    def _computed(self, index: int) -> _Stage:
        if (stage := _item(self._stages, index, "stage")).block is None:
            raise DataError(f"stage {index} is an input, which has no loops")
        return stage


def _clamped(lengths: Sequence[int], extent: int) -> list[int]:
    inner_first = []
    for length in reversed(lengths):
        inner_first.append(min(length, extent))
        extent = ceil_div(extent, length)
    return inner_first[::-1]


def _item(items: Sequence[T], index: int, what: str) -> T:
    if not 0 <= index < len(items):
        raise DataError(f"there is no {what} {index}")
    return items[index]
