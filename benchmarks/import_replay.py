"""Check that every valid record of the public tuning logs imports, and that a sample of each workload replays into TIR.

    python benchmarks/import_replay.py STORE [--logs FOLDER] [--sample N]

The logs are imported into STORE, which the other schedule benchmarks read. The valid records are also counted straight
from the archives, without the importer. The exit code is 1 if a target is missed.
"""

import argparse
import json
import random
import sys
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from support.printing import print_table, verdict

from cdmpp.commands.common import progress_bars, without_torch
from cdmpp.errors import DataError
from cdmpp.predictor.ast.gpu_leaves import compact_ast
from cdmpp.profiler.importing.inputs import find_inputs, import_inputs
from cdmpp.profiler.store import ScheduleRecord, open_store
from cdmpp.profiler.training.selection import grouped
from cdmpp.profiler.training.trial_data import program_of

LEAST_REPLAYED = 0.95
_FAILED = 1e10  # the cost that TVM logs for a run that failed


def valid_records(folder: Path) -> Iterator[str]:
    """Each as its archive's name and its line."""
    for path in sorted(folder.rglob("*.tar.xz")):
        with tarfile.open(path) as archive:
            for file in filter(None, map(archive.extractfile, archive)):
                yield from (f"{path} {line.strip()!r}" for line in file if _is_valid(line))


def _is_valid(line: bytes) -> bool:
    try:
        record = json.loads(line)
    except ValueError:
        return False
    match record:
        case {"r": [costs, 0, *_]} | [int(), [_, [_, *_] as costs, *_]]:
            return bool(max(costs) < _FAILED)
    return False


def replays(record: ScheduleRecord) -> bool:
    from cdmpp.predictor.ast.from_tir import loop_tree

    try:
        compact_ast(loop_tree(program_of(record).tir()))
    except DataError as error:
        print(f"A record of {record.workload[:80]} does not replay: {error}", file=sys.stderr)
        return False
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("--logs", type=Path, default=Path(__file__).parents[2] / "shared/data/schedules")
    parser.add_argument("--sample", type=int, default=10, help="records of each workload (default: 10)")
    args = parser.parse_args()
    if not (valid := len(set(valid_records(args.logs)))):
        parser.error(f"{args.logs} has no .tar.xz archive of tuning logs")
    with open_store(args.store, create=True) as store:
        import_inputs(find_inputs([args.logs]), store, None, lambda done, total: None)
        records = list(store.schedules())
    print(f"The archives hold {valid:,} distinct valid records, and the store {len(records):,}.\n")

    workloads = grouped(records, lambda record: (record.format, record.workload))
    tried, replayed, draw = Counter[tuple[str, str]](), Counter[tuple[str, str]](), random.Random(0)
    with progress_bars() as progress, without_torch():
        for key, members in workloads.items():
            sample = draw.sample(members, min(args.sample, len(members)))
            tried[key], replayed[key] = len(sample), sum(map(replays, sample))
            progress("Replaying", len(tried), len(workloads))
    shares = {key: replayed[key] / tried[key] for key in workloads}
    rows = []
    for form, keys in sorted(grouped(workloads, lambda key: key[0]).items()):
        counts = len(keys), sum(tried[key] for key in keys), sum(replayed[key] for key in keys)
        rows.append([form, *(f"{count:,}" for count in counts), f"{min(shares[key] for key in keys):.0%}"])
    print_table(["Format", "Workloads", "Sampled", "Replayed", "Worst workload"], rows)
    return verdict(
        {
            "every valid record imports": len(records) == valid,
            f"{LEAST_REPLAYED:.0%} of each workload's sample replays": min(shares.values()) >= LEAST_REPLAYED,
        }
    )


if __name__ == "__main__":
    sys.exit(main())
