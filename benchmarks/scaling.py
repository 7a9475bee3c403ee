"""How an estimate's time grows with the model's nodes, and its memory with the model's weights.

    python benchmarks/scaling.py

It writes a file of 1.3 GB to the temporary folder. The exit code is 1 if a target is missed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from math import prod
from pathlib import Path

import onnx

import cdmpp
from cdmpp.commands.common import without_torch
from cdmpp.zoo.language_models.decoder import from_config
from cdmpp.zoo.networks import cnns, transformers
from cdmpp.zoo.networks.builder import Builder

MOST_NODES = 50_000
TARGET_RATIO = 12
TARGET_MB = 600
REPEATS = 3
LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
    "vocab_size": 32000,
}


def dense_chain(layers: int) -> onnx.ModelProto:
    """Every layer reads the input too, and all of them meet in one concatenation."""
    b = Builder()
    first = x = b.input("x", [8, 64])
    parts = []
    for i in range(layers):
        x = b.op(f"{i}.relu", "Relu", b.op(f"{i}.skip", "Add", b.linear(f"{i}", x, 64, 64), first))
        parts.append(x)
    return b.model("chain", b.op("all", "Concat", *parts, axis=1))


FAMILIES: dict[str, Callable[[int], onnx.ModelProto]] = {
    "ResNet": lambda layers: cnns.resnet((layers,), bottleneck=True),
    "ViT": lambda layers: transformers.vit(transformers.Size(layers)),
    "Dense chain": dense_chain,
}


def seconds(model: onnx.ModelProto) -> float:
    start = time.process_time()
    cdmpp.estimate(model, "a100")
    return time.process_time() - start


def time_ratios() -> list[float]:
    print("| Layers of | Nodes | Seconds | Nodes | Seconds | Ratio |\n|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name, build in FAMILIES.items():
        each = len(build(3).graph.node) - len(build(2).graph.node)
        for nodes in (MOST_NODES // 10, MOST_NODES):
            layers = nodes // each // 10
            models = build(layers), build(10 * layers)
            times = [[seconds(model) for model in models] for _ in range(REPEATS)]
            small, large = map(min, zip(*times, strict=True))
            ratios.append(large / small)
            sizes = [len(model.graph.node) for model in models]
            print(f"| {name} | {sizes[0]:,} | {small:.3f} | {sizes[1]:,} | {large:.2f} | {ratios[-1]:.1f} |")
    return ratios


def write_models(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(LLAMA_7B))
    onnx.save(from_config(LLAMA_7B, "7B").model, folder / "llama.onnx")
    bert = transformers.bert(transformers.Size(24, 1024, 16))
    onnx.save(bert, folder / "bert-bare.onnx")
    for tensor in bert.graph.initializer:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            tensor.raw_data = bytes(4 * prod(tensor.dims))
    onnx.save(bert, folder / "bert.onnx")


def peak_mb(path: Path, flags: list[str], home: Path) -> float:
    command = [sys.executable, "-m", "cdmpp", "estimate", str(path), "--device", "a100", *flags]
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdout=quiet, stderr=quiet, env={**os.environ, "CDMPP_HOME": str(home)})
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def peaks(folder: Path) -> list[float]:
    # A child's peak starts at its parent's size, so this process never holds the weights.
    with ProcessPoolExecutor(1) as pool:
        pool.submit(write_models, folder).result()
    tokens = ["--prompt-tokens", "2048", "--output-tokens", "256"]
    cases = {
        "7B decoder, config.json": ("config.json", tokens),
        "7B decoder, ONNX": ("llama.onnx", tokens),
        "BERT-large, without weights": ("bert-bare.onnx", ["--dim", "seq=384"]),
        "BERT-large, weights inside": ("bert.onnx", ["--dim", "seq=384"]),
    }
    print("| Model | File, MB | Peak with an empty cache, MB | Peak with its shapes cached, MB |\n|---|--:|--:|--:|")
    found = []
    for name, (file, flags) in cases.items():
        cold, warm = (peak_mb(folder / file, flags, folder / f"{file}.home") for _ in range(2))
        print(f"| {name} | {(folder / file).stat().st_size / 1e6:,.1f} | {cold:.0f} | {warm:.0f} |")
        found.append(max(cold, warm))
    print()
    return found


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        small = max(peaks(Path(folder))) < TARGET_MB
    with without_torch():
        linear = max(time_ratios()) <= TARGET_RATIO
    print(f"\nThe target of under {TARGET_MB} MB is {'met' if small else 'missed'}.")
    print(f"The target of at most {TARGET_RATIO} times the time is {'met' if linear else 'missed'}.")
    return int(not (small and linear))


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    sys.exit(main())
