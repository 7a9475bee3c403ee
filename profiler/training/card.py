"""A predictor's card: what it was trained on, by which command, and how well it does."""

import hashlib
import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from cdmpp.e2e.pricing.interval import reach_of
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.ast.compact import PROGRAM_VERSION
from cdmpp.predictor.gradients import FEATURES, LEAST_FACTOR, MOST_FACTOR
from cdmpp.predictor.heads import GPU_LIBRARY, GPU_SCHEDULE
from cdmpp.predictor.inputs import FeatureNames, Selection
from cdmpp.predictor.settings import Settings
from cdmpp.predictor.trained import CARD_FILE, FORMAT_VERSION, spec_digest
from cdmpp.profiler.sources import source_named
from cdmpp.profiler.training.dataset import Dataset
from cdmpp.profiler.training.selection import grouped, workload_of


def make_card(
    network: bytes,
    weights: int,
    features: Mapping[str, FeatureNames],
    store: Path,
    out: Path,
    settings: Settings,
    only: str | None,
    runtimes: Mapping[str, Mapping[str, Any]],
    dropped: Counter[str],
) -> dict[str, Any]:
    """`only` is the runtime that the command named, if any."""
    flags = [f"--{name} {getattr(settings, name)}" for name in ("seed", "rows", "epochs", "members", "label")]
    flags += [f"--runtime {only}"] if only else []
    return {
        "format_version": FORMAT_VERSION,
        "program_version": PROGRAM_VERSION,
        "network_sha256": hashlib.sha256(network).hexdigest(),
        "command": f"cdmpp train --store {_shown(store)} --out {_shown(out)} {' '.join(flags)}",
        "settings": settings.to_card(),
        "weights": weights,
        "features": {head: {x: list(own) for x, own in names._asdict().items()} for head, names in features.items()},
        "runtimes": runtimes,
        "dropped": dict(dropped.most_common()),
    }


def with_kept_head(card: Mapping[str, Any], kept: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    return {
        **card,
        "command": f"{card['command']} --keep-tvm {_shown(folder)}",
        "kept_from": kept.get("kept_from", kept.get("command", "cdmpp calibrate")),
        "runtimes": {**card["runtimes"], GPU_SCHEDULE: kept["runtimes"][GPU_SCHEDULE]},
    } | ({"gradients": kept["gradients"]} if "gradients" in kept else {})


def with_gradients(
    card: Mapping[str, Any], entry: Mapping[str, Any], store: Path, out: Path, settings: Settings
) -> dict[str, Any]:
    flags = f"--seed {settings.seed} --rows {settings.rows} --gradients"
    command = f"cdmpp train --store {_shown(store)} --out {_shown(out)} {flags}"
    return {**card, "gradients": {"command": command, **entry}}


def _shown(path: Path) -> str:
    """Cards are shared, so they keep no absolute path."""
    return shlex.quote(path.name if path.is_absolute() else path.as_posix())


def card_files(card: Mapping[str, Any]) -> dict[str, bytes]:
    return {CARD_FILE: f"{json.dumps(card, indent=1)}\n".encode(), "CARD.md": card_text(card).encode()}


def runtime_entry(
    train: Dataset, unit: str, errors: Mapping[str, Mapping[str, float]], interval: Mapping[str, tuple[float, float]]
) -> dict[str, Any]:
    return {
        "split": unit,
        "errors": errors,
        "interval": interval,
        "sources": {
            name: asdict(source_named(name)) | {"rows": count}
            for name, count in sorted(Counter(row.source for row in train.rows).items())
        },
        "devices": {
            name: {"spec": spec_digest(rows[0].device), "rows": _coverage(train, train.devices == name)}
            for name, rows in sorted(grouped(train.rows, lambda row: row.device.name).items())
        },
    } | ({"reach": reach_of(map(workload_of, train.rows))} if train.head == GPU_LIBRARY else {})


def _coverage(data: Dataset, rows: Selection) -> dict[str, dict[str, int]]:
    kinds, dtypes = data.kinds[rows], data.dtypes[rows]
    return {str(kind): dict(sorted(Counter(dtypes[kinds == kind].tolist()).items())) for kind in sorted(set(kinds))}


def card_text(card: Mapping[str, Any]) -> str:
    runtimes = card["runtimes"].items()

    def rows(field: str, cells: Callable[[Any], list[str]]) -> list[list[str]]:
        return [[runtime, name, *cells(value)] for runtime, entry in runtimes for name, value in entry[field].items()]

    sources = rows("sources", lambda s: [s["project"], s["version"], s["licence"], f"{s['rows']:,}"])
    errors = rows("errors", lambda e: [f"{e['records']:,}", f"{e['mape']:.1%}", f"{e['median_ape']:.1%}"])
    devices = rows("devices", lambda d: ["; ".join(f"{kind} ({', '.join(of)})" for kind, of in d["rows"].items())])
    ranges = rows("interval", lambda factors: list(map(str, factors)))
    dropped = [[reason, f"{count:,}"] for reason, count in card["dropped"].items()]
    set_aside = "Rows that were set aside:\n\n" + _table(["Reason", "Rows"], dropped)
    splits = " and ".join(f"by {entry['split']} for `{runtime}`" for runtime, entry in runtimes)
    return f"""\
# Predictor card

This predictor prices kernels for {" and ".join(f"`{runtime}`" for runtime, _ in runtimes)}. It averages \
{card["settings"]["members"]} networks with {card["weights"]:,} weights in all,
which learned from measured kernels{"" if learned_from_models(card) else " only"}. {learning_text(card)}
After `cdmpp import` of the sources below, this command made it, and wrote this card:

    {" ".join(card["command"].splitlines())}
{_kept_text(card)}{"".join(_fit_text(*fit) for fit in card.get("whole_models", {}).items())}
## Sources

The measurements are the work of these projects. Rows are those in the training split.

{_table(["Runtime", "Source", "Project", "Version", "Licence", "Rows"], sources)}

{set_aside if dropped else "No row was set aside."}

## Error on single kernels

The split is {splits}.
A split by workload keeps each validation or test shape out of training on every device and in every dtype. Each
prediction includes the overhead learned for the row's timing harness. Where a chip is left out, a separate network was
trained, for a third of the epochs, without any part that has its compiler target, and rows dominated by launch overhead
are not scored.

{_table(["Runtime", "Kernels", "Records", "MAPE", "Median error"], errors)}

Where no whole models calibrate it, `interval_ms` is the estimate times these factors: the 10th and 90th percentiles of
measured over predicted time on validation kernels, with their chip left out if the store has more than one.

{_table(["Runtime", "Vendor", "Low", "High"], ranges)}

## What was measured on each device

Every other pair of kind and dtype, and every other device, follows from the physical base and from these. A 1x1
convolution counts as a matmul.

{_table(["Runtime", "Device", "Kinds of kernel"], devices)}
{_gradient_text(card["gradients"]) if "gradients" in card else ""}\
{_llm_kernels_text(card["llm_kernels"]) if "llm_kernels" in card else ""}"""


def learned_from_models(card: Mapping[str, Any]) -> bool:
    return bool(card.get("learning_from_models", {}).get("kept"))


def learning_text(card: Mapping[str, Any]) -> str:
    if not (trial := card.get("learning_from_models")):
        return ""
    return (
        f"With a {trial['left_out']} left out, learning from whole models took their MAPE from"
        f" {trial['mape_before']:.1%} to {trial['mape_after']:.1%}, so it was {'kept' if trial['kept'] else 'undone'}."
    )


def _llm_kernels_text(entry: Mapping[str, Any]) -> str:
    sources = [[name, x["project"], x["version"], x["licence"]] for name, x in entry["sources"].items()]
    errors = [
        [name, f"{x['rows']:,}", f"{x['mape']:.1%}", f"{x['left_out_mape']:.1%}"] for name, x in entry["errors"].items()
    ]
    return f"""
## Kernels of language models

Formulas price quantised products, expert layers, latent attention and collectives. Each weights times from the spec
sheet. They follow vLLM's kernels, but TensorRT-LLM's for latent attention and for weight-only products, which were
measured only on an A100. This command fitted the weights, and left the network as it was:

    {entry["command"]}

{_table(["Source", "Project", "Version", "Licence"], sources)}

The errors are on shapes that no fit saw. They leave out vLLM's fp8 experts with a scale for each tensor on Hopper,
which are slower than bf16. With an H100 left out the fit still has the H200, and the other way round.

{_table(["Formula", "Training rows", "MAPE", "With the chip left out"], errors)}
"""


def _gradient_text(entry: Mapping[str, Any]) -> str:
    fits = {f"{vendor}, {of}": fit for vendor, own in entry["weights"].items() for of, fit in own.items()}
    weights = [[name, *(f"{fit.get(name, 0):.2f}" for fit in fits.values()), text] for name, text in FEATURES.items()]
    sources = [
        [name, s["project"], s["version"], s["licence"], f"{s['rows']:,}"] for name, s in entry["sources"].items()
    ]
    figures = {
        "mape": "MAPE",
        "median_ape": "Median error",
        "bias": "Bias",
        "mape_as_forward": "MAPE of 1",
        "bias_as_forward": "Bias of 1",
        "mape_of_constant": "MAPE of a constant",
    }
    errors = [[name, f"{e['records']:,}", *(f"{e[x]:.1%}" for x in figures)] for name, e in entry["errors"].items()]
    return f"""
## Gradients of convolutions

The gradient of a convolution's input or weight takes the forward convolution's time, times a factor from \
{LEAST_FACTOR:g} to {MOST_FACTOR:g}.
The factor is a weighted sum of times from the spec sheet, over the forward convolution's. This command fitted the
weights, and left the network as it was:

    {" ".join(entry["command"].splitlines())}

{_table(["Feature", *fits, "The time that it weighs"], weights)}

They were fitted on gradients whose source also timed the forward convolution. Rows are those in the training split.

{_table(["Source", "Project", "Version", "Licence", "Rows"], sources)}

The devices were {", ".join(entry["devices"])}.
On any other, the factors are an extrapolation that no measurement has checked.

These are the errors of the factor alone, on workloads that were left out. The forward time's own error comes on top.
The baselines are a factor of 1, and one constant for each vendor and direction. Bias is the median signed error. MAPE
favours times that are too short, but a training step adds its kernels up, so the fit minimises the logarithm's error.

{_table(["Gradients", "Records", *figures.values()], errors)}
"""


def _kept_text(card: Mapping[str, Any]) -> str:
    if "kept_from" not in card:
        return ""
    command = " ".join(card["kept_from"].splitlines())
    return f"\nIt kept the transformer and the `tvm` head that this one had made:\n\n    {command}\n"


def _fit_text(runtime: str, fit: Mapping[str, Any]) -> str:
    constants = [
        [name, f"{fit['constants'][name]:.2f}", term.meaning, ", ".join(fit["support"][name])]
        for name, term in find_runtime(runtime).terms.items()
        if name in fit["constants"]
    ]
    errors = [[by, f"{e['mape']:.1%}", f"{e['median_ape']:.1%}"] for by, e in fit["errors"].items()]
    ranges = [[evidence, *map(str, factors)] for evidence, factors in fit["interval"].items()]
    classes = [[name, *map(str, factors)] for name, factors in fit.get("interval_by_class", {}).items()]
    by_class = f"""
Each estimate mixes these by the share of its time in each class. Weaker evidence widens them as it does those above.

{_table(["Time in", "Low", "High"], classes)}
"""
    return f"""
## `{runtime}` on whole models

These constants were fitted on whole-model times from
{", ".join(f"{name} ({count})" for name, count in fit["sources"].items())}.
The devices were {", ".join(fit["devices"])}.
In a model, a kernel takes its time alone plus each constant times its term.

{_table(["Term", "Constant", "The time that it multiplies", "Sources that bear on it"], constants)}

Each row's error is that of a fit without one of its groups:

{_table(["Left out", "MAPE", "Median error"], errors)}

`interval_ms` is the estimate times these factors, from the errors of such fits:

{_table(["Evidence", "Low", "High"], ranges)}
{by_class if classes else ""}"""


def _table(header: list[str], rows: list[list[str]]) -> str:
    def line(cells: list[str]) -> str:
        return "| " + " | ".join(re.sub(r"[\\`*_\[\]|<>&~]", r"\\\g<0>", " ".join(c.split())) for c in cells) + " |"

    return "\n".join([line(header), "|---" * len(header) + "|", *map(line, rows)])
