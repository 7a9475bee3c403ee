"""What a run and a farm's worker send each other through TVM's RPC. It is JSON, so reading it runs no code."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from cdmpp.profiler.measuring.backend import Failure, Job, Outcome
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.operands import Operand
from cdmpp.profiler.measuring.timing import Budget, Timing

PROTOCOL = 1
OPEN, TIME = "cdmpp.farm.open", "cdmpp.farm.time"  # the functions that a worker registers


def write_wave(jobs: Sequence[Job], budget: Budget) -> str:
    return json.dumps([[(base64.b64encode(job.binary).decode(), job.check) for job in jobs], budget])


def read_wave(text: str) -> tuple[list[Job], Budget]:
    def operands(entries: list[Any]) -> tuple[Operand, ...]:
        return tuple(Operand._make((tuple(shape), *rest, tuple(values))) for shape, *rest, values in entries)

    entries, budget = json.loads(text)
    jobs = [
        Job(base64.b64decode(binary), Check(operands(inputs), operands(outputs), *rest))
        for binary, (inputs, outputs, *rest) in entries
    ]
    return jobs, Budget(*budget)


def read_outcome(entry: list[Any]) -> Outcome:
    return Failure(*entry) if isinstance(entry[0], str) else Timing(tuple(entry[0]), entry[1])
