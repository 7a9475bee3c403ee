"""How long `estimate --runtime tvm` takes with an empty cache, beside `vendor` and `onnx-tool`.

    python benchmarks/tvm_speed.py [GRAPHS] [--device NAME] [--repeats N] [--cpu-time]

GRAPHS is as for speed.py.
"""

import argparse
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

# From the arguments of `python -m` and a CDMPP_HOME, to the seconds and megabytes of that process.
Run = Callable[[Sequence[str], Path], tuple[float, float]]


class ColdTvm(NamedTuple):
    seconds: float
    over_vendor: float
    over_tool: float
    megabytes: float

    def __str__(self) -> str:
        ratios = f"{self.over_vendor:.2f} times `vendor`, {self.over_tool:.2f} times `onnx-tool`"
        return f"{self.seconds:.2f} s, {ratios}, {self.megabytes:.0f} MB"


def cold_tvm(path: Path, run: Run, repeats: int, device: str = "a100") -> ColdTvm:
    """Print the medians and return them. The commands take turns, and the first round only compiles bytecode."""
    estimate = ["cdmpp", "estimate", str(path), "--device", device, "--runtime"]
    commands = [*estimate, "tvm"], [*estimate, "vendor"], ["onnx_tool", "-i", str(path)]

    def cold(arguments: Sequence[str]) -> tuple[float, float]:
        with tempfile.TemporaryDirectory(dir=path.parent) as home:
            return run(arguments, Path(home))

    rounds = [[cold(arguments) for arguments in commands] for _ in range(1 + repeats)][1:]
    tvm, vendor, tool = (median(seconds for seconds, _ in usages) for usages in zip(*rounds, strict=True))
    result = ColdTvm(tvm, tvm / vendor, tvm / tool, median(megabytes for (_, megabytes), *_ in rounds))
    print(f"{path.stem} on {device} under `tvm`, empty cache: {result}")
    return result


def main() -> None:
    from speed import MODELS, run, write_model  # here, so that speed.py can import this file

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("graphs", nargs="?", type=Path, default=Path(__file__).parents[2] / "shared/data/models/graphs")
    parser.add_argument("--device", default="a100")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each command, of which the median counts")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for name in MODELS:
            path = Path(folder, f"{name}.onnx")
            with ProcessPoolExecutor(1) as pool:  # A child's peak starts at its parent's size.
                pool.submit(write_model, name, options.graphs, path).result()
            cold_tvm(path, partial(run, cpu_time=options.cpu_time), max(options.repeats, 1), options.device)


if __name__ == "__main__":
    main()
