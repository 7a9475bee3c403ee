"""The bound that a counter puts on a loop, in a condition such as `i < 500 and not done`."""

from collections.abc import Sequence
from math import ceil

import onnx

from cdmpp.e2e.operators.draft import Draft
from cdmpp.e2e.operators.site import Site

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MOST_TERMS = 16  # of one condition


def keeps_going(body: onnx.GraphProto) -> bool:
    """Whether a loop's body hands its condition on unchanged, as that of a `for` loop does."""
    given, returned = body.input[1].name, body.output[0].name
    copies = (x for node in body.node if node.op_type == "Identity" and given in node.input for x in node.output)
    return returned in (given, *copies)


def note_margin(site: Site, result: str) -> None:
    """Record a folded integer comparison's margin: how far an operand has to move to change the answer."""
    draft = site.draft
    if site.op_type in ("Cast", "Not", "Squeeze", "Unsqueeze") and site.inputs[0] in draft.margins:
        draft.margins[result] = draft.margins[site.inputs[0]]
    elif site.op_type in _COMPARISONS and site.size(result) == 1 and "int" in site.dtype():
        left, right, answer = (draft.values[name].item() for name in (*site.inputs, result))
        holds_at_a_tie = answer == ("Equal" in site.op_type)
        draft.margins[result] = abs(left - right) + (1 if holds_at_a_tie else 0)


def margins(draft: Draft, condition: str) -> list[int]:
    """For each known comparison that the condition needs, its margin. That is 0 for one that already fails."""
    found, pending = [], [(condition, True)]
    for _ in range(_MOST_TERMS):
        if not pending:
            break
        name, wanted = pending.pop()
        if name in draft.margins:
            found.append(draft.margins[name] if bool(draft.values[name].item()) == wanted else 0)
        elif node := draft.producer.get(name):
            if node.op in ("Cast", "Reshape", "And" if wanted else "Or"):
                pending += [(operand, wanted) for operand in node.inputs]
            elif node.op == "Not":
                pending.append((node.inputs[0], not wanted))
    return found


def trips_left(before: Sequence[int], now: Sequence[int]) -> int | None:
    """From the margins after two trips in a row. None if no counter is running out."""
    if 0 in now:
        return 0
    pairs = zip(before, now, strict=True) if len(before) == len(now) else ()
    return min((ceil(new / (old - new)) for old, new in pairs if new < old), default=None)
