"""What a run and a farm's worker send each other. It travels as JSON, so reading it runs no code."""

import base64
from collections.abc import Sequence
from typing import Any

from cdmpp.profiler.measuring.backends.backend import Failure, RunOutcome, TimingJob
from cdmpp.profiler.measuring.checking import Check
from cdmpp.profiler.measuring.operands import Operand
from cdmpp.profiler.measuring.timing import Budget, RunTiming

PROTOCOL = 2


def write_wave(jobs: Sequence[TimingJob], budget: Budget) -> list[Any]:
    return [[(base64.b64encode(job.binary).decode(), job.check) for job in jobs], budget]


def read_wave(message: list[Any]) -> tuple[list[TimingJob], Budget]:
    def operands(entries: list[Any]) -> tuple[Operand, ...]:
        return tuple(Operand._make((tuple(shape), *rest, tuple(values))) for shape, *rest, values in entries)

    entries, budget = message
    jobs = [
        TimingJob(base64.b64decode(binary), Check(operands(inputs), operands(outputs), *rest))
        for binary, (inputs, outputs, *rest) in entries
    ]
    return jobs, Budget(*budget)


def read_outcome(entry: list[Any]) -> RunOutcome:
    return Failure(*entry) if isinstance(entry[0], str) else RunTiming(tuple(entry[0]), entry[1])
