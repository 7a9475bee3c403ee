"""Score language models' estimates against published times, as `cdmpp evaluate` does, under every split at once.

    python benchmarks/language_models.py [FOLDER] [--write]

FOLDER holds llms/, with its tables and configs. `--write` also puts a fit to all the rows into the shipped card.
"""

import argparse
import csv
import json
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
from published import add_folder, imported
from support.printing import print_table

from cdmpp.commands.common import progress_bars
from cdmpp.e2e.pricing.in_model import Vector
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import SHIPPED, shipped_predictor
from cdmpp.profiler.store import ModelTime, open_store
from cdmpp.profiler.training.card import card_files
from cdmpp.profiler.whole_models.fit import LEFT_OUT, RuntimeFit
from cdmpp.profiler.whole_models.samples import samples_of

# These two checkpoints quantise their routed experts alone.
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}
CHECKPOINTS = {
    "gpt-oss-120b": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
    "kimi-k2.5": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    },
}


def read(path: Path) -> list[dict[str, str]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def family(config: str) -> str:
    """Code Llama is a Llama 2, and Llama 3.1 a Llama 3."""
    return "llama-2" if config.startswith("codellama") else re.sub(r"(\.\d)?(-[\dx]+b)?$", "", config)


def write_table(folder: Path, out: Path) -> None:
    """The table, with its families, and with the quantisation that only a config can state."""
    rows = read(folder / "latencies.csv")
    for name in {row["config"] for row in rows}:
        config = json.loads((folder / f"configs/{name}.json").read_text())
        config |= {"quantization_config": CHECKPOINTS[name]} if name in CHECKPOINTS else {}
        (out / f"{name}.json").write_text(json.dumps(config))
    with (out / "times.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, [*rows[0], "family"])
        writer.writeheader()
        for row in rows:
            own = {"weight_dtype": ""} if row["config"] in CHECKPOINTS else {}
            writer.writerow(row | own | {"family": family(row["config"])})


def breakdown(title: str, key: Callable[[ModelTime], object], fit: RuntimeFit) -> None:
    names = np.array([str(key(sample.time)) for sample in fit.samples])
    ratios, (low, high) = fit.ratios("whole-model"), fit.intervals()["whole-model"]
    shares = [*(np.abs(fit.left_out_us(by) / fit.measured - 1) for by in LEFT_OUT), (low <= ratios) & (ratios <= high)]
    parts = {name: names == name for name in np.unique(names).tolist()}
    rows = ([name, str(own.sum()), *(f"{x[own].mean():.1%}" for x in shares)] for name, own in parts.items())
    print_table([title, "Rows", *(f"Without its {by}" for by in LEFT_OUT), "In range"], rows)


def against_the_peer(folder: Path, fit: RuntimeFit) -> None:
    """Each of our estimates is from a fit without the row's model."""
    fit.groups["model"] = np.array([sample.time.model for sample in fit.samples])
    ours: Vector = fit.left_out_us("model") / fit.measured
    by_row = {
        (x.time.model, x.time.source, round(x.time.latency_us, 1)): r for x, r in zip(fit.samples, ours, strict=True)
    }
    rows = read(folder / "peers.csv")
    own = np.array([by_row[x["config"], x["source"], round(float(x["value"]) * 1e3, 1)] for x in rows])
    theirs = np.array([float(row["aiconfigurator"]) / float(row["value"]) for row in rows])
    print(f"On {len(rows)} rows: cdmpp {np.abs(own - 1).mean():.1%}, aiconfigurator {np.abs(theirs - 1).mean():.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        write_table(args.folder / "llms", Path(scratch))
        with imported(Path(scratch), ("times.csv",)) as path, open_store(path) as store, progress_bars() as bars:
            samples = samples_of(
                store, store.model_times(), None, bars, skipped := Counter[str](), as_new_chip=args.write
            )
    print(f"{len(samples)} rows were estimated, of which {sum(not x.fits for x in samples)} do not fit.", *skipped)
    fit = RuntimeFit(find_runtime("vllm"), samples)
    breakdown("Rows", lambda time: "all", fit)
    breakdown("Runtime", lambda time: time.runtime, fit)
    breakdown("Source", lambda time: time.source, fit)
    breakdown("Metric", lambda time: time.settings.get("metric", "latency_ms"), fit)
    breakdown("Several GPUs", lambda time: "gpus" in time.settings, fit)
    breakdown("Experts", lambda time: time.family in ("mixtral", "gpt-oss", "kimi-k2"), fit)
    against_the_peer(args.folder / "llms", fit)
    if args.write:
        card = shipped_predictor().card
        fits = card["whole_models"] | {fit.runtime.name: fit.card_entry()}
        for name, content in card_files(card | {"whole_models": fits}).items():
            (SHIPPED / name).write_bytes(content)


if __name__ == "__main__":
    main()
