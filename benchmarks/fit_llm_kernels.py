"""Fit the formulas of language models' kernels, and score them on a chip that is left out.

    python benchmarks/fit_llm_kernels.py FOLDER [--write] [--validation] [--predictor DIR]

FOLDER has the measured tables of AIConfigurator and Vidur. Rows are split by their sizes into training, validation and
test rows. Choose terms with --validation, so that the test rows stay unused. --write stores the weights in the card.
"""

import argparse
import csv
import gzip
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support.printing import print_table, verdict

from cdmpp.predictor.llm_kernels.formulas import FORMULAS, FittedKernel, Terms, factor_name, fitted_times_us, formula_of
from cdmpp.predictor.llm_kernels.shapes import Collective, Experts
from cdmpp.predictor.roofline import Column
from cdmpp.predictor.trained import SHIPPED, Predictor
from cdmpp.predictor.workload import Attention, MatMul, Shape, Workload
from cdmpp.profiler.sources import source_named
from cdmpp.profiler.training.card import card_files
from cdmpp.zoo.dtypes import is_quantised, width_of
from cdmpp.zoo.lookup import find_device

ENGINE = "vllm-graph"
LATENT_ENGINE = "trtllm-graph"  # vLLM's latent attention was not measured.
PROFILED = "trtllm-profile"  # The only weight-only products. Their times include a profiler's cost, which is fitted.
ROUTINGS = ("balanced", "power_law_1.01")  # Tokens that choose at random lie between these two.
# On these, vLLM's fp8 experts with one scale for each tensor take 2 to 3 times as long as bf16. No fit reads those.
SLOW_WITH_TENSOR_SCALES = ("h100-sxm", "h200-sxm")
# Where GPUs are linked in pairs, a collective of more than two crosses PCIe. Vidur's small messages are noisy.
PAIRED_CARDS = {"a100-80gb": "a100-pcie-80gb", "h100": "h100-pcie"}
LEAST_VIDUR_BYTES = 2**24
VIDUR_STRIDE = 25  # It has far more sizes than the other source, and must not outweigh that.
BITS = {"bf16": 16, "fp16": 16, "fp8": 8, "int8": 8, "int4": 4.125, "mxfp4": 4.25, "nvfp4": 4.5}  # with the scales
SPLITS = ("train", "train", "train", "validation", "test")
MOST_ROWS = 1500  # of a formula, a chip and a split
TARGETS = {"product": 0.2, "experts": 0.2, "shared-latent": 0.2, "expanded-latent": 0.2}
TARGETS |= {"all-reduce": 0.15, "all-gather": 0.15}

FIRST_WEIGHT, PULL = 0.5, 0.01  # The pull towards the first weight decides what the rows leave open.
LEAST_FACTOR, MOST_FACTOR = 0.67, 1.5  # of a compiler target
LEAST_ERROR = 0.05  # Larger errors count by their size, and smaller ones by their square.
ROUNDS, NUDGE, LONGEST_MOVE = 60, 1e-4, 0.5


class MeasuredKernel(NamedTuple):
    chip: str
    kernel: FittedKernel
    latency_us: float
    profiled: bool = False


def table(path: Path, *wanted: str) -> Iterator[dict[str, str]]:
    """The rows whose line holds one of these texts."""
    with gzip.open(path, "rt") as file:
        header = next(file).strip().split(",")
        yield from csv.DictReader((line for line in file if any(text in line for text in wanted)), header)


def sizes(row: Mapping[str, str], names: str) -> list[int]:
    return [int(row[name]) for name in names.split()]


def packed(shape: Shape, row: Mapping[str, str], weights: int) -> Workload:
    dtype = row["dtype"].removeprefix("nv")
    packing = BITS[row["weight_dtype"]] / 8 / width_of(dtype)
    return Workload(shape, dtype, extra_traffic=int((packing - 1) * weights), packing=packing)


def read_kernels(folder: Path) -> Iterator[MeasuredKernel]:
    tables = folder / "aiconfigurator"
    for row in table(tables / "matmul.csv.gz", ENGINE, PROFILED):
        product, profiled = MatMul(*sizes(row, "batch m n k")), row["runtime"] == PROFILED
        work = packed(product, row, product.n * product.k)
        kernel = FittedKernel(work, is_quantised(work.dtype) and not profiled)
        yield MeasuredKernel(row["device"], kernel, float(row["latency_us"]), profiled)
    for row in table(tables / "moe.csv.gz", ENGINE):
        is_slow_path = row["scaling"] == "tensor" and row["device"] in SLOW_WITH_TENSOR_SCALES
        if row["ep"] == "1" and row["routing"] in ROUTINGS and not is_slow_path:
            inner = int(row["inter"]) // int(row["tp"])
            tokens, experts, chosen, hidden = sizes(row, "tokens experts topk hidden")
            layer = Experts(tokens, experts, chosen, hidden, 2 * inner, inner)
            kernel = FittedKernel(packed(layer, row, layer.weights_read))
            yield MeasuredKernel(row["device"], kernel, float(row["latency_us"]))
    for row in table(tables / "mla.csv.gz", LATENT_ENGINE):
        batch, heads, kv_heads, q_len, kv_len, qk, v = sizes(row, "batch heads kv_heads q_len kv_len qk_dim v_dim")
        shape = Attention(batch, heads, kv_heads, q_len, kv_len, qk, v, causal=q_len > 1)
        packing = BITS[row["kv_dtype"]] / BITS[row["dtype"]]
        kernel = FittedKernel(Workload(shape, row["dtype"], 0, int((packing - 1) * shape.cache_elements), packing))
        yield MeasuredKernel(row["device"], kernel, float(row["latency_us"]))
    yield from read_collectives(folder)


def read_collectives(folder: Path) -> Iterator[MeasuredKernel]:
    """An engine takes its own all-reduce where that is quicker than NCCL's."""
    rows = list(table(folder / "aiconfigurator/collective.csv.gz", ENGINE, "nccl"))
    paired = table(folder / "vidur/collective.csv.gz", "all_reduce,nvlink-pairs")
    large = [row for row in paired if int(row["gpus"]) > 2 and int(row["bytes"]) >= LEAST_VIDUR_BYTES]
    rows += [row | {"device": PAIRED_CARDS[row["device"]]} for row in large[::VIDUR_STRIDE]]
    times = defaultdict(list)
    for row in rows:
        if row["op"] in ("all_reduce", "all_gather"):
            shape = Collective(int(row["bytes"]) // 2, int(row["gpus"]), row["op"] == "all_reduce")
            times[row["device"], shape].append(float(row["latency_us"]))
    for (chip, shape), own in times.items():
        yield MeasuredKernel(chip, FittedKernel(Workload(shape, "fp16")), min(own))


def sampled(folder: Path) -> dict[tuple[str, str], dict[str, list[MeasuredKernel]]]:
    """By formula and split, and then by chip. A shape is in one split on all chips."""
    found: dict[tuple[str, str], dict[str, list[MeasuredKernel]]] = defaultdict(lambda: defaultdict(list))
    devices = {}
    for row in read_kernels(folder):
        if row.chip not in devices:
            devices[row.chip] = find_device(row.chip)
        split = SPLITS[zlib.crc32(repr(row.kernel.workload.shape).encode()) % len(SPLITS)]
        found[formula_of(row.kernel, devices[row.chip]), split][row.chip].append(row)
    draw = np.random.default_rng(0)
    for chips in found.values():
        for chip, rows in chips.items():
            chips[chip] = [rows[place] for place in draw.permutation(len(rows))[:MOST_ROWS]]
    return found


def terms_of(formula: str, chip: str, rows: Sequence[MeasuredKernel]) -> Terms:
    terms = FORMULAS[formula]([row.kernel for row in rows], find_device(chip))
    return terms._replace(serial=terms.serial | {PROFILED: np.array([row.profiled for row in rows], float)})


def fit(formula: str, chips: Mapping[str, tuple[Terms, Sequence[MeasuredKernel]]]) -> dict[str, float]:
    """The weights that all chips share, and then each target's factors."""
    terms, measured_us = joined(list(chips.values()))
    weights = best_weights([name for part in terms for name in part], FIRST_WEIGHT, terms.times_us, measured_us)
    if formula == "pcie":  # Those times describe a machine, and not its chips.
        return weights
    for target in sorted({find_device(chip).target for chip in chips}):
        own = joined([rows for chip, rows in chips.items() if find_device(chip).target == target])
        weights |= target_factors(weights, target, *own)
    return weights


def joined(chips: Sequence[tuple[Terms, Sequence[MeasuredKernel]]]) -> tuple[Terms, Column]:
    parts = zip(*(terms for terms, _ in chips), strict=True)
    terms = Terms(*({name: np.concatenate([x[name] for x in part]) for name in part[0]} for part in parts))
    return terms, np.array([row.latency_us for _, rows in chips for row in rows])


def target_factors(weights: dict[str, float], target: str, terms: Terms, measured_us: Column) -> dict[str, float]:
    names = [factor_name(target, part) for part, own in terms._asdict().items() if own]
    factors = best_weights(names, 1, lambda tried: terms.times_us(weights | tried, target), measured_us)
    return {name: min(max(factor, LEAST_FACTOR), MOST_FACTOR) for name, factor in factors.items()}


def best_weights(
    names: Sequence[str], first_weight: float, times_us: Callable[[dict[str, float]], Column], measured_us: Column
) -> dict[str, float]:
    """Gauss-Newton on the logarithms of the weights and of the times, reweighted so that outliers count little."""

    def errors(logs: Column) -> Column:
        return np.asarray(np.log(times_us(dict(zip(names, np.exp(logs), strict=True))) / measured_us))

    first = np.full(len(names), np.log(first_weight))
    logs, identity = first.copy(), np.eye(len(names))
    for _ in range(ROUNDS):
        error = errors(logs)
        slopes = np.array([errors(logs + NUDGE * unit) - error for unit in identity]) / NUDGE
        weighted = slopes / np.maximum(abs(error), LEAST_ERROR) / len(error)
        pull = PULL**2 * len(names)
        move = np.linalg.solve(weighted @ slopes.T + pull * identity, weighted @ error + pull * (logs - first))
        logs -= move * min(1, LONGEST_MOVE / max(abs(move).max(), NUDGE))
    return {name: float(f"{weight:.4g}") for name, weight in zip(names, np.exp(logs), strict=True)}


def relative_errors(formula: str, weights: Mapping[str, float], chip: str, rows: Sequence[MeasuredKernel]) -> Column:
    times = np.array(fitted_times_us({formula: weights}, [row.kernel for row in rows], find_device(chip)))
    times += [weights[PROFILED] if row.profiled else 0 for row in rows]
    return np.asarray(abs(times / [row.latency_us for row in rows] - 1))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--predictor", type=Path, default=SHIPPED)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--validation", action="store_true")
    args = parser.parse_args()
    if not (args.folder / "aiconfigurator/moe.csv.gz").is_file():
        parser.error(f"{args.folder} has no aiconfigurator/moe.csv.gz")
    data, scored = sampled(args.folder), "validation" if args.validation else "test"
    weights, errors, lines = {}, {}, []
    for formula in FORMULAS:
        train = {chip: (terms_of(formula, chip, rows), rows) for chip, rows in data[formula, "train"].items()}
        whole, seen, left_out = fit(formula, train), {}, {}
        for chip, rows in sorted(data[formula, scored].items()):
            seen[chip] = relative_errors(formula, whole, chip, rows)
            # No other chip has weight-only products, so nothing could stand in for that one.
            if (others := {name: own for name, own in train.items() if name != chip}) and not rows[0].profiled:
                left_out[chip] = relative_errors(formula, fit(formula, others), chip, rows)
        weights[formula] = {name: weight for name, weight in whole.items() if name != PROFILED}
        errors[formula] = {
            "rows": sum(len(rows) for _, rows in train.values()),
            "mape": round(float(np.concatenate(list(seen.values())).mean()), 4),
            "left_out_mape": round(float(np.concatenate(list(left_out.values())).mean()), 4) if left_out else None,
        }
        for chip, own in seen.items():
            apart = f"{left_out[chip].mean():.1%}" if chip in left_out else ""
            lines.append([formula, chip, str(len(own)), f"{own.mean():.1%}", apart])
    print(f"On {scored} rows. The engine is {ENGINE}, but {LATENT_ENGINE} for latent attention.")
    print("H100 and H200 share a compiler target, so with one left out the other still teaches its factors.\n")
    print_table(["Formula", "Chip", "Rows", "MAPE", "With the chip left out"], lines, labels=2)
    if args.write:
        entry = {
            "command": "python benchmarks/fit_llm_kernels.py FOLDER --write",
            "sources": {name: asdict(source_named(name)) for name in ("aiconfigurator", "vidur")},
            "devices": sorted(data["experts", "train"]),
            "errors": errors,
            "weights": weights,
        }
        for name, content in card_files(Predictor(args.predictor).card | {"llm_kernels": entry}).items():
            (args.predictor / name).write_bytes(content)
    reached = {formula: errors[formula]["left_out_mape"] or np.inf for formula in TARGETS}
    return verdict({f"{x} has {reached[x]:.1%}, against {most:.0%}": reached[x] <= most for x, most in TARGETS.items()})


if __name__ == "__main__":
    sys.exit(main())
