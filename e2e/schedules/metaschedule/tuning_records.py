"""Read the two files of a MetaSchedule JSON database, as any version of TVM writes them. This needs no TVM."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

WORKLOAD_FILE = "database_workload.json"
RECORD_FILE = "database_tuning_record.json"

_FAILED = 1e9  # MetaSchedule has no error field: a run that failed costs 1e10 seconds.


class TuningRecord(NamedTuple):
    definition: str  # the workload's TIR in base64, as stored
    trace: str  # JSON of [instructions, decisions]
    costs: tuple[float, ...]  # seconds
    target: dict[str, Any]  # empty if the record names none


def read_records(
    workload_lines: Iterable[str], record_lines: Iterable[str]
) -> Iterator[tuple[int, TuningRecord | str]]:
    """The number of each line that is not blank, from 1, with its record or the reason to skip it."""
    definitions = read_definitions(workload_lines)
    for number, line in numbered_lines(record_lines):
        yield number, read_record(definitions, line)


def numbered_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            yield number, text


def read_definitions(lines: Iterable[str]) -> list[str | None]:
    """Records name a workload by its position, so a damaged line keeps its place, as None."""
    definitions: list[str | None] = []
    for _, line in numbered_lines(lines):
        match _parse(line):
            case [_, str(definition)] if definition:
                definitions.append(definition)
            case _:
                definitions.append(None)
    return definitions


def read_record(definitions: Sequence[str | None], line: str) -> TuningRecord | str:
    match _parse(line):
        case None:
            return "cut off, or not JSON"
        case [int(index), [[list(), list()] as trace, costs, target, *_]] if isinstance(costs, list | None):
            pass
        case _:
            return "not a tuning record"
    if not 0 <= index < len(definitions):
        return "unknown workload"
    if (definition := definitions[index]) is None:
        return "damaged workload"
    if not costs:
        return "never measured"
    if not all(type(cost) in (int, float) and cost > 0 for cost in costs):
        return "a cost is not a positive number"
    if max(costs) >= _FAILED:
        return "failed run"
    compact = json.dumps(trace, separators=(",", ":"), check_circular=False)
    return TuningRecord(definition, compact, tuple(map(float, costs)), _target(target))


def without_trace(line: str) -> str:
    """A record's line with its trace emptied, which parses many times faster. One laid out otherwise stays whole."""
    costs_end = line.rfind("],{")  # The target follows the costs.
    costs = line.rfind("]],[", 0, max(costs_end, 0))
    return line[: line.find(",")] + ",[[[],[" + line[costs:] if costs > 0 else line


def _parse(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _target(target: object) -> dict[str, Any]:
    """TVM exports a target as a dictionary. Scripts that write records themselves give `cuda -arch=sm_80`."""
    if isinstance(target, str) and target.strip():
        kind, *options = target.split()
        return {"kind": kind} | dict(option.lstrip("-").split("=", 1) for option in options if "=" in option)
    return target if isinstance(target, dict) else {}
