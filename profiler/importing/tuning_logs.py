"""Import the timed schedules of Ansor logs and MetaSchedule databases."""

import functools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from cdmpp.e2e.schedules.metaschedule.tuning_records import read_records
from cdmpp.errors import SkipError
from cdmpp.profiler.ansor_workloads import computation_keys
from cdmpp.profiler.importing.ansor_steps import scheduled_computation, steps_text
from cdmpp.profiler.importing.log_devices import LogDevice, Target
from cdmpp.profiler.importing.tally import Tally
from cdmpp.profiler.sources import SOURCES
from cdmpp.profiler.store import ScheduleRecord, Store, digest
from cdmpp.zoo.catalogue import Device

_ANSOR_ERRORS = {
    1: "invalid schedule",
    2: "host compile error",
    3: "device compile error",
    4: "run-time error",
    5: "wrong answer",
    6: "build timeout",
    7: "run timeout",
    8: "other error",
}
_FAILED_COST_S = 1e9  # a run that failed costs 1e10 seconds
_VECTOR_BYTES = 64  # Ansor's default for any CPU; MetaSchedule records none


class LoggedRun(NamedTuple):
    """One timed schedule, as a tuning log has it."""

    format: Literal["ansor", "metaschedule"]
    workload: str
    schedule: str
    costs: tuple[float, ...]  # seconds
    target: Target
    when: tuple[float, ...] = ()  # tells a second timing with the same result from a copy of the first


LoggedRuns = Iterator[tuple[int, LoggedRun | str]]  # a line's number, and its run or the reason to skip it


def ansor_runs(lines: Iterable[str]) -> LoggedRuns:
    for number, line in enumerate(lines, 1):
        try:
            if line:
                yield number, _ansor_run(line)
        except SkipError as reason:
            yield number, str(reason)


def metaschedule_runs(workload_lines: Iterable[str], record_lines: Iterable[str]) -> LoggedRuns:
    for number, record in read_records(workload_lines, record_lines):
        if isinstance(record, str):
            yield number, record
            continue
        options = record.target
        cores = str(options.get("num-cores", ""))
        architecture = str(options.get("arch") or options.get("mcpu") or "")
        count = int(cores) if re.fullmatch(r"\d{1,5}", cores) else 0
        target = Target(str(options.get("kind", "")), architecture, count, _VECTOR_BYTES)
        yield number, LoggedRun("metaschedule", record.definition, record.trace, record.costs, target)


def import_log(
    runs: LoggedRuns, store: Store, device: Device | None, folders: Sequence[str], names: Sequence[str]
) -> Tally:
    """`folders` enclose the file and tell its source; `names` may tell its device. Both list the outermost first."""
    known = [folder.lower() for folder in folders if folder.lower() in SOURCES]
    tally, chosen = Tally((known or folders)[-1]), LogDevice(device, names)
    workload_digest = functools.cache(digest)

    def record(run: LoggedRun) -> ScheduleRecord:
        spec, repeats = chosen.of(run.target), tuple(cost * 1e6 for cost in run.costs)
        key = digest(f"{spec.name} {workload_digest(run.workload)} {run.schedule} {run.costs} {run.when}")
        return ScheduleRecord(key, tally.source, spec, *run[:3], sum(repeats) / len(repeats), repeats)

    tally.added = store.add_schedules(tally.read(runs, record))
    tally.device = chosen.device.name if chosen.device else None
    return tally


def _ansor_run(line: str) -> LoggedRun:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        raise SkipError("cut off, or not JSON") from None
    match record:
        case {"i": [[str(key), str(target), *task], [_, list(steps)]], "r": [list(costs), int(error), *when]}:
            pass
        case {"input": _, "config": _} | {"i": [str(), str(), *_]}:
            raise SkipError("an AutoTVM record, which holds a template's settings and no schedule")
        case _:
            raise SkipError("not an Ansor record")
    if error:
        raise SkipError(f"failed run ({_ANSOR_ERRORS.get(error, 'unknown error code')})")
    if not costs or not all(type(cost) in (int, float) and 0 < cost < _FAILED_COST_S for cost in costs):
        raise SkipError("a cost is not a time above zero")
    if not all(type(value) in (int, float) and abs(value) < 2**63 for value in when):
        raise SkipError("not an Ansor record")
    keys, schedule = computation_keys(key), steps_text(steps)
    workload = scheduled_computation(keys, steps)
    return LoggedRun(
        "ansor", workload, schedule, tuple(map(float, costs)), _target(target, task), tuple(map(float, when))
    )


def _target(text: str, task: list[Any]) -> Target:
    architecture = re.search(r"\s-+(?:arch|mcpu)=(\S+)", text)
    match task:
        case [[int(cores), int(vector_bytes), *_], *_]:
            pass
        case _:
            cores = vector_bytes = 0
    return Target(text.strip().partition(" ")[0], architecture[1] if architecture else "", cores, vector_bytes)
