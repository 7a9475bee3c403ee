"""Open a MetaSchedule database to add to."""

import json
from pathlib import Path
from typing import Any

from tvm.s_tir import meta_schedule as ms

from cdmpp.e2e.schedules.metaschedule.tuning_records import RECORD_FILE, WORKLOAD_FILE, read_records
from cdmpp.errors import DataError
from cdmpp.files.text import decode_lines

_DECISIVE = ("kind", "arch", "mcpu", "num-cores")


def open_database(folder: Path, target: str) -> Any:
    """The database is made if need be. One of another target is refused, as its times would mislead the search."""
    paths = [folder / WORKLOAD_FILE, folder / RECORD_FILE]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            _end_last_line(path)
        with paths[0].open("rb") as workloads, paths[1].open("rb") as records:
            found = read_records(decode_lines(workloads), decode_lines(records))
            targets = [record.target for _, record in found if not isinstance(record, str)]
    except OSError as error:
        raise DataError(f"Cannot write the database {folder}: {error.strerror}.") from None
    ours = _described(json.loads(target))
    if others := sorted({_described(theirs) for theirs in targets} - {ours}):
        raise DataError(f"The database in {folder} was tuned for {others[0]}, and this is {ours}. Use another folder.")
    try:
        return ms.database.JSONDatabase(work_dir=str(folder))
    except Exception as error:  # A damaged file reaches us as any kind of error that TVM has.
        cause = str(error).strip().partition("\n")[0][:200]
        raise DataError(f"MetaSchedule cannot open the database in {folder}: {cause}") from None


def _described(target: dict[str, Any]) -> str:
    return " ".join(f"{key}={target[key]}" for key in _DECISIVE if target.get(key))


def _end_last_line(path: Path) -> None:
    """A run that was killed may have written half of a record, and TVM would refuse the whole file for it."""
    with path.open("a+b") as file:
        file.seek(0)
        whole, end, last = file.read().rpartition(b"\n")
        try:
            json.loads(last or b"0")
        except ValueError:
            if last.startswith(b"["):
                file.truncate(len(whole + end))
        else:
            if last:
                file.write(b"\n")
