"""A predictor's card: what it was trained on, by which command, and how well it does."""

import hashlib
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdmpp.predictor.compact_ast import PROGRAM_VERSION
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import FORMAT_VERSION, spec_digest
from cdmpp.profiler.selection import grouped, workload_of
from cdmpp.profiler.sources import source_named
from cdmpp.profiler.store import Measurement


def make_card(
    *,
    network: bytes,
    store: Path,
    out: Path,
    settings: Settings,
    rows: Sequence[Measurement],
    dropped: Counter[str],
    weights: int,
    errors: Mapping[str, Mapping[str, float]],
    interval: Mapping[str, tuple[float, float]],
) -> dict[str, Any]:
    # Cards are shared, so they keep no absolute path.
    paths = [path.name if path.is_absolute() else path.as_posix() for path in (store, out)]
    flags = [f"--{name} {getattr(settings, name)}" for name in ("seed", "rows", "epochs", "members")]
    return {
        "format_version": FORMAT_VERSION,
        "program_version": PROGRAM_VERSION,
        "network_sha256": hashlib.sha256(network).hexdigest(),
        "command": f"cdmpp train --store {shlex.quote(paths[0])} --out {shlex.quote(paths[1])} {' '.join(flags)}",
        "settings": asdict(settings),
        "weights": weights,
        "errors": errors,
        "interval": interval,
        "sources": {
            name: asdict(source_named(name)) | {"rows": len(members)}
            for name, members in sorted(grouped(rows, lambda row: row.source).items())
        },
        "devices": {
            name: {"spec": spec_digest(members[0].device), "rows": _coverage(members)}
            for name, members in sorted(grouped(rows, lambda row: row.device.name).items())
        },
        "dropped": dict(dropped.most_common()),
    }


def _coverage(rows: Sequence[Measurement]) -> dict[str, dict[str, int]]:
    kinds = sorted(grouped(rows, lambda row: workload_of(row).shape.kind).items())
    return {kind: dict(sorted(Counter(row.dtype for row in members).items())) for kind, members in kinds}


def card_text(card: Mapping[str, Any]) -> str:
    sources = [
        [name, s["project"], s["version"], s["licence"], f"{s['rows']:,}"] for name, s in card["sources"].items()
    ]
    errors = [
        [name, f"{e['records']:,}", f"{e['mape']:.1%}", f"{e['median_ape']:.1%}"] for name, e in card["errors"].items()
    ]
    devices = [
        [name, "; ".join(f"{kind} ({', '.join(dtypes)})" for kind, dtypes in device["rows"].items())]
        for name, device in card["devices"].items()
    ]
    ranges = [[vendor, str(low), str(high)] for vendor, (low, high) in card["interval"].items()]
    return f"""\
# Predictor card

This predictor prices kernels for the `vendor` runtime. It averages {card["settings"]["members"]} networks with \
{card["weights"]:,} weights in all,
and learned from measured kernels only: no whole-model latency went into it. After `cdmpp import` of the sources
below, this command made it, and wrote this card:

    {" ".join(card["command"].splitlines())}

## Sources

The measurements are the work of these projects. Rows are those in the training split.

{_table(["Source", "Project", "Version", "Licence", "Rows"], sources)}

Rows that were set aside before sampling:

{_table(["Reason", "Rows"], [[reason, f"{count:,}"] for reason, count in card["dropped"].items()])}

## Error on single kernels

The split is by shape, so no validation or test shape was trained on, on any device or in any dtype. Each prediction
includes the overhead learned for the row's timing harness. Where a chip is left out, a separate network was trained
without any part that has its compiler target, and rows dominated by launch overhead are not scored.

{_table(["Kernels", "Records", "MAPE", "Median error"], errors)}

`interval_ms` is the estimate times these factors: the 10th and 90th percentiles of measured over predicted time on
validation kernels, with their chip left out if the store has more than one.

{_table(["Vendor", "Low", "High"], ranges)}

## What was measured on each device

Every other pair of kind and dtype, and every other device, follows from the roofline and from these. A 1x1
convolution counts as a matmul.

{_table(["Device", "Kinds of kernel"], devices)}
"""


def _table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"[\\`*_\[\]|<>&~]", r"\\\g<0>", " ".join(c.split())) for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
