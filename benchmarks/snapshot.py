"""Record the estimates of many models, or compare two records. It shows which estimates a change moves.

    python benchmarks/snapshot.py record before.jsonl FOLDER [--groups vendor,tvm] [--every N]
    python benchmarks/snapshot.py compare before.jsonl after.jsonl [--tolerance 0.005]

It uses the public API alone, so it runs under any version. A record that was stopped goes on where it ended.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cdmpp

STORED = Path(__file__).parents[1] / "tests/stored/0.1"
GPUS = ["a100", "t4", "rtx-4090", "jetson-nano", "mi300x", STORED / "my-gpu.toml", STORED / "my-jetson"]
# The arguments of `cdmpp.rank` for each group of estimates.
GROUPS: dict[str, dict[str, Any]] = {
    "vendor": {"devices": GPUS},
    "vendor-narrow": {"devices": ["h100", "t4", STORED / "my-jetson"], "dtype": ["fp16", "int8"], "streams": 2},
    "onnxruntime": {"devices": ["cpu", STORED / "my-cpu"], "runtime": "onnxruntime"},
    "tvm": {"devices": ["t4", "a100", "mi50"], "runtime": "tvm"},
    "tvm-cpu": {"devices": ["cpu"], "runtime": "tvm"},
}
FIGURES = ("latency_ms", "interval_ms", "peak_memory_bytes", "evidence", "dtype", "fits")


def models_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix in (".onnx", ".onnxtxt", ".relay", ".json"))


def estimates(model: Path, group: str) -> Iterator[dict[str, Any]]:
    try:
        rows = cdmpp.rank(model, **GROUPS[group]).to_dict()["rows"]
    except cdmpp.Error:
        yield {"evidence": "refused"}
        return
    for row in sorted(rows, key=lambda row: (row["device"], str(row["dtype"]))):
        warnings = sorted(warning["code"] for warning in row.get("warnings", ()))
        yield {"device": row["device"], "warnings": warnings} | {name: row.get(name) for name in FIGURES}


def read(path: Path) -> dict[tuple[str, str], list[dict[str, Any]]]:
    lines = map(json.loads, path.read_text().splitlines())
    return {(line["model"], line["group"]): line["estimates"] for line in lines}


def record(args: argparse.Namespace) -> None:
    done = read(args.out) if args.out.exists() else {}
    with args.out.open("a") as file:
        for group in args.groups.split(","):
            for model in models_in(args.folder)[:: args.every]:
                name = model.relative_to(args.folder).as_posix()
                if (name, group) not in done:
                    line = {"model": name, "group": group, "estimates": list(estimates(model, group))}
                    print(json.dumps(line), file=file, flush=True)


def change(old: dict[str, Any], new: dict[str, Any]) -> float:
    """The largest relative change of a time. Any other difference counts as 100%."""
    times = {"latency_ms", "interval_ms"} if old.get("latency_ms") and new.get("latency_ms") else set()
    if any(old.get(name) != new.get(name) for name in (old.keys() | new.keys()) - times):
        return 1.0
    if not times:
        return 0.0
    pairs = zip([old["latency_ms"], *old["interval_ms"]], [new["latency_ms"], *new["interval_ms"]], strict=True)
    return float(max(abs(after / before - 1) for before, after in pairs))


def compare(args: argparse.Namespace) -> None:
    before, after = read(args.before), read(args.after)
    changes = []
    for key in sorted(before.keys() & after.keys()):
        for old, new in zip(before[key], after[key], strict=False):
            changes.append(change(old, new))
            if changes[-1] > args.tolerance:
                print(*key, old, new, sep="\n  ")
    print(f"{len(changes):,} estimates, {sum(map(bool, changes)):,} changed, by {max(changes):.3%} at most")
    sys.exit(max(changes) > args.tolerance)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    recording, comparing = commands.add_parser("record"), commands.add_parser("compare")
    recording.add_argument("out", type=Path)
    recording.add_argument("folder", type=Path)
    recording.add_argument("--groups", default=",".join(GROUPS))
    recording.add_argument("--every", type=int, default=1, help="take only every Nth model")
    recording.set_defaults(run=record)
    comparing.add_argument("before", type=Path)
    comparing.add_argument("after", type=Path)
    comparing.add_argument("--tolerance", type=float, default=0.0)
    comparing.set_defaults(run=compare)
    args = parser.parse_args()
    args.run(args)


if __name__ == "__main__":
    main()
