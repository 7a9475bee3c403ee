"""Apply the top advice for some networks, and hold its gain against `cdmpp measure` on this machine.

    cdmpp calibrate box --minutes 2
    python benchmarks/advice.py box [--passes N]

The two sides take turns, and the median of the passes counts. The exit code is 1 if a gain is outside its range.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnx
from support.cpu_networks import path_of
from support.printing import print_table, verdict

NETWORKS = {"alexnet": (), "vgg11": (), "minilm_l6_h384": ("--dim=seq=16",), "resnet18": (), "mobilenet_v2": ()}
WIDTHS = {"conv0": 60, "conv1": 125, "conv2": 250, "conv3": 500}


def cdmpp(*arguments: str) -> Any:
    command = [sys.executable, "-m", "cdmpp", *arguments, "--format=json"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def write_network(path: Path, widths: Mapping[str, int]) -> str:
    """Four strided convolutions of these widths."""
    sizes = [3, *widths.values()]
    nodes = "".join(
        f'["{name}"] c{i} = Conv<strides = [2,2], pads = [1,1,1,1]>(x{i}, w{i})  x{i + 1} = Relu(c{i})\n'
        for i, name in enumerate(widths)
    )
    head = f'<ir_version: 10, opset_import: ["" : 21]> g (float[1,3,224,224] x0) => (float[1,{sizes[-1]},1,1] y)'
    model = onnx.parser.parse_model(f"{head} {{ {nodes} y = GlobalAveragePool(x4) }}")
    for i, (inputs, outputs) in enumerate(pairwise(sizes)):
        weight = np.random.default_rng(i).random((outputs, inputs, 3, 3), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, f"w{i}"))
    onnx.save(model, path)
    return str(path)


def item_ms(arguments: Sequence[str], device: str) -> float:
    result = cdmpp("measure", *arguments, "--device", device)
    return float(result["measured_ms"] / result["batch"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("--passes", type=int, default=3)
    args, rows, inside = parser.parse_args(), [], {}
    with tempfile.TemporaryDirectory() as scratch:
        cases = {"odd widths": [write_network(Path(scratch, "odd.onnx"), WIDTHS)]}
        cases |= {name: [path_of(name), *flags] for name, flags in NETWORKS.items()}
        for name, before in cases.items():
            top = cdmpp("advise", *before, "--device", args.device)["suggestions"][0]
            after = [*before, *(f"--{flag}={value}" for flag, value in top["settings"].items())]
            if wider := {x["layers"][0]: x["new"] for x in top["widths"]}:
                after = [write_network(Path(scratch, "even.onnx"), WIDTHS | wider)]
            gains = [1 - item_ms(after, args.device) / item_ms(before, args.device) for _ in range(args.passes)]
            low, high = top["gain_interval"]
            inside[f"{name} within its range"] = low <= median(gains) <= high
            stated = f"{top['gain']:.0%} ({low:.0%} to {high:.0%})"
            rows.append([name, top["kind"], stated, f"{median(gains):.0%} ({min(gains):.0%} to {max(gains):.0%})"])
    print_table(["Network", "Top advice", "Stated gain", "Measured gain"], rows, labels=2)
    return verdict(inside)


if __name__ == "__main__":
    sys.exit(main())
