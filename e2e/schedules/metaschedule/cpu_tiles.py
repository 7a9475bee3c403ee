"""Seeded schedules for a CPU: MetaSchedule's sketches, with the decisions that a practised hand would try.

Most random draws are many times slower than the best. These vectorise the last axis, keep a tile of running totals in
registers, and compute nothing twice.
"""

import functools
import json
from math import prod
from random import Random
from typing import Any

from tvm import s_tir

from cdmpp.e2e.schedules.metaschedule.sampling import applied, design_space, trace_text
from cdmpp.errors import DataError
from cdmpp.predictor.workload import ceil_div

_SPATIAL_LEVELS = 4  # A reduction has two.
_LEVEL_WEIGHTS = (5, 3, 2)  # of the outer three, for each prime factor that the innermost tile leaves
_LANES, _MOST_TOTALS, _MOST_ROWS = 16, 24, 16  # Running totals are counted in vectors.
_UNROLL_STEPS = (16, 64)
_LARGEST_TILES = 3  # how many of the tile sizes that fit are drawn among
_WHOLE_REDUCTION = 7  # An axis up to this long, such as a window's, takes the largest tile.
_AT_ROOT = -1
_TRIES = 50


def seeded_schedule(definition: str, cores: int, seed: int) -> Any:
    target = json.dumps({"kind": "llvm", "num-cores": cores})
    sketches, postprocs = design_space(definition, target)
    # Splitting a reduction pays only where there is little else to share out, so such sketches come last.
    plain = [sketch for sketch in sketches if all(inst.kind.name != "RFactor" for inst in sketch.insts)]
    for attempt in range(_TRIES):
        random = Random(f"{seed} {attempt}")
        sketch = random.choice(plain if plain and not attempt and seed % 4 != 3 else sketches)
        if attempt < _TRIES // 2:
            sketch = s_tir.Trace(sketch.insts, _decisions(definition, sketch, random))
        if (schedule := applied(definition, sketch, postprocs, seed * _TRIES + attempt)) is not None:
            return schedule
    raise DataError("MetaSchedule finds no valid schedule")


def seeded_trace(definition: str, cores: int, seed: int) -> str:
    """For benchmarks/cpu_measurements.py. Its worker processes can call only what they can import."""
    return trace_text(seeded_schedule(definition, cores, seed))


def _decisions(definition: str, sketch: Any, random: Random) -> dict[Any, Any]:
    decisions: dict[Any, Any] = {}
    tiles = [inst for inst in sketch.insts if inst.kind.name == "SamplePerfectTile"]
    extents = dict(zip(tiles, _extents(definition, sketch), strict=False))
    spatial = [inst for inst in extents if int(inst.attrs[0]) == _SPATIAL_LEVELS]
    decisions |= zip(spatial, _spatial_tiles([extents[inst] for inst in spatial], random), strict=True)
    for inst in sketch.insts:
        if inst in extents and inst not in decisions and int(inst.attrs[0]) == 2:
            choices = _LARGEST_TILES if extents[inst] > _WHOLE_REDUCTION else 1
            inner = random.choice(_divisors(extents[inst], int(inst.attrs[1]))[-choices:])
            decisions[inst] = [extents[inst] // inner, inner]
        elif inst.kind.name == "SampleComputeLocation":
            decisions[inst] = _AT_ROOT
        elif inst.kind.name == "SampleCategorical":
            steps = [int(value) for value in inst.attrs[0]]
            decisions[inst] = steps.index(random.choice([step for step in steps if step in _UNROLL_STEPS] or steps))
    return decisions


def _spatial_tiles(extents: list[int], random: Random) -> list[list[int]]:
    if not extents:
        return []
    inner = [1] * len(extents)
    last = max((axis for axis, extent in enumerate(extents) if extent > 1), default=0)
    widths = _divisors(extents[last], 4 * _LANES)
    whole = [width for width in widths if width % _LANES == 0]
    inner[last] = random.choice(whole or [width for width in widths if 2 * width >= widths[-1]])
    if others := sorted(range(last), key=lambda axis: -extents[axis])[:2]:
        axis = random.choices(others, [extents[axis] for axis in others])[0]
        most = min(_MOST_ROWS, _MOST_TOTALS // ceil_div(inner[last], _LANES))
        inner[axis] = random.choice(_divisors(extents[axis], most)[-_LARGEST_TILES:])
    return [[*_spread(extent // tile, random), tile] for extent, tile in zip(extents, inner, strict=True)]


def _spread(extent: int, random: Random) -> list[int]:
    levels, prime = [1] * len(_LEVEL_WEIGHTS), 2
    while extent > 1:
        if extent % prime:
            prime = prime + 1 if prime * prime < extent else extent
        else:
            extent //= prime
            levels[random.choices(range(len(levels)), _LEVEL_WEIGHTS)[0]] *= prime
    return levels


def _divisors(extent: int, most: int) -> list[int]:
    return [divisor for divisor in range(1, min(extent, most) + 1) if extent % divisor == 0] or [1]


@functools.lru_cache(16)
def _extents(definition: str, sketch: Any) -> list[int]:
    """The extents of the loops that the sketch tiles, in order. Any one draw tells them."""
    drawn = next(filter(None, (applied(definition, sketch, (), seed) for seed in range(_TRIES))), None)
    if drawn is None:
        return []
    trace = drawn.trace
    tiles = (trace.get_decision(inst) for inst in trace.insts if inst.kind.name == "SamplePerfectTile")
    return [prod(map(int, factors)) for factors in tiles]
