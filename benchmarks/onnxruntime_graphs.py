"""Hold the `onnxruntime` fusion rules against the optimised graph that ONNX Runtime writes out on this machine.

    python benchmarks/onnxruntime_graphs.py [development|test]

Kernels are matched by their class. Views and the arithmetic on shapes count on neither side.
"""

import argparse
import sys
from pathlib import Path

from support.cpu_networks import NETWORKS, dims_of, path_of
from support.printing import print_table

from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.profiler.measuring.backends.onnxruntime import OnnxRuntimeBackend
from cdmpp.profiler.measuring.host import Setup
from cdmpp.profiler.measuring.models import read_models

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from ort_kernels import expected_kernels, written_kernels  # type: ignore[import-not-found]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="?", choices=NETWORKS, default="test")
    names = NETWORKS[parser.parse_args().networks]
    setup, rows = Setup("onnxruntime", "cpu", 1), []
    block = OnnxRuntimeBackend(setup, OnnxRuntimeBackend.detect_host(setup, 1)).channel_block
    for name in names:
        (model,) = read_models([path := path_of(name)], Sizes(1, dims_of(path)), None, setup)
        ours, theirs = expected_kernels(model, block), written_kernels(model)
        gaps = ", ".join(f"{ours[x] - theirs[x]:+} {x}" for x in sorted(ours | theirs) if ours[x] != theirs[x])
        rows.append([name, gaps, *(str(count.total()) for count in (theirs, ours, ours & theirs))])
    rows.append(["all", "", *(str(sum(int(row[column]) for row in rows)) for column in (2, 3, 4))])
    print_table(["Network", "Differences", "ONNX Runtime's kernels", "Ours", "Matched"], rows, labels=2)


if __name__ == "__main__":
    main()
