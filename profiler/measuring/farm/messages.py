"""What a run and a farm's worker send each other. It travels as JSON, so reading it runs no code."""

import base64
from collections.abc import Sequence
from typing import Any

from cdmpp.profiler.measuring.backends.backend import Failure, Job, Outcome
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.operands import Operand
from cdmpp.profiler.measuring.timing import Budget, Timing

PROTOCOL = 2


def write_wave(jobs: Sequence[Job], budget: Budget) -> list[Any]:
    return [[(base64.b64encode(job.binary).decode(), job.check) for job in jobs], budget]


def read_wave(message: list[Any]) -> tuple[list[Job], Budget]:
    def operands(entries: list[Any]) -> tuple[Operand, ...]:
        return tuple(Operand._make((tuple(shape), *rest, tuple(values))) for shape, *rest, values in entries)

    entries, budget = message
    jobs = [
        Job(base64.b64decode(binary), Check(operands(inputs), operands(outputs), *rest))
        for binary, (inputs, outputs, *rest) in entries
    ]
    return jobs, Budget(*budget)


def read_outcome(entry: list[Any]) -> Outcome:
    return Failure(*entry) if isinstance(entry[0], str) else Timing(tuple(entry[0]), entry[1])
