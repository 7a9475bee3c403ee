"""Check Ansor's steps: their form, and which computation they schedule."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from cdmpp.e2e.schedules.computation import Stage, computation
from cdmpp.errors import SkipError

# The arguments of each step, as patterns over compact JSON: `i` an index, `n` a number, `f` a flag, `t` text, and a
# capital for a list.
_ARGUMENTS = {
    "SP": "iiiNf",
    "FSP": "iiin",
    "FFSP": "iiIif",
    "RE": "iI",
    "FU": "iI",
    "AN": "iii",
    "PR": "iit",
    "CA": "iii",
    "CI": "i",
    "CR": "i",
    "CHW": "it",
    "CHR": "itI",
    "RF": "iii",
    "SA": "iiii",
}
_PATTERNS = {"i": r"\d+", "n": r"[1-9]\d*", "f": "[01]", "t": r'"[^"\\]*"'}
_PATTERNS |= {code.upper(): rf"\[{_PATTERNS[code]}(?:,{_PATTERNS[code]})*\]" for code in "in"}
_STEP = "|".join(rf'\["{name}",{",".join(map(_PATTERNS.__getitem__, codes))}\]' for name, codes in _ARGUMENTS.items())
_STEPS = re.compile(rf"\[(?:(?:{_STEP}),?)*\]")
_compact = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

_Loops = list[int | None]  # the extents that are known


def steps_text(steps: list[Any]) -> str:
    """Compact JSON of steps that are well formed."""
    text = _compact(steps)
    if _STEPS.fullmatch(text):
        return text
    match next(step for step in steps if not re.fullmatch(_STEP, _compact(step))):
        case [str(name), *_] if name in _ARGUMENTS:
            raise SkipError(f"malformed {name} step")
    raise SkipError("unknown kind of step")


def scheduled_computation(keys: Sequence[str], steps: list[Any]) -> str:
    """The first computation that the steps fit. Another script's function may share a name and compute otherwise."""
    for key in keys:
        try:
            if _fit(computation(key).stages, steps):
                return key
        except IndexError:  # a stage or a loop that this computation lacks
            continue
    raise SkipError("the steps do not fit the workload's stages and sizes")


def _fit(stages: Sequence[Stage], steps: list[Any]) -> bool:
    """Follow each stage's loops until they are reordered or moved, and compare them with what the splits record."""
    loops: list[_Loops | None] = [[*stage.shape, *stage.reduction] for stage in stages]
    is_input = [stage.operation == "input" for stage in stages]
    for step in steps:
        name, at = step[0], step[1]
        own = loops[at]
        if is_input[at] and name != "CHR":
            return False
        if name == "SP" and own:
            if own[step[2]] not in (None, step[3]):
                return False
            own[step[2] : step[2] + 1] = [None] * (len(step[4]) + 1)
        elif name == "FU" and own:
            extents = [own[loop] or 0 for loop in step[2]]
            own[step[2][0] : step[2][-1] + 1] = [math.prod(extents) or None]
        elif name == "CHR":
            loops.insert(at + 1, None)
            is_input.insert(at + 1, False)
        elif name in ("CHW", "RF"):
            loops[at : at + 1] = [own if name == "CHW" else None, None]
            is_input.insert(at, False)
        elif name not in ("AN", "PR", "SA"):
            loops[at] = None
    return True
