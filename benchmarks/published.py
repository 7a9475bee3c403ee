"""Published whole-model latencies, each with its kernels as the predictor prices them alone."""

import argparse
import csv
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cdmpp.commands.common import progress_bars
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.ir.graph import Graph
from cdmpp.e2e.loading.load import load
from cdmpp.e2e.loading.sizes import Sizes
from cdmpp.e2e.pricing.engine import kernels_of
from cdmpp.e2e.pricing.price import price
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.engine_fit import Kernels, Timed
from cdmpp.zoo.lookup import find_device

FOLDER = Path(__file__).parents[2] / "shared/data"
TABLES = {"models/latencies.csv": "models/graphs", "pytorch/more_vendor.csv": "pytorch"}  # and where their files are
ROOFLINE_LAUNCH_US = 2.5
# Networks that share their kinds of layer. Any other is of the family that its name starts with.
_FAMILIES = {
    "bert": "bert|minilm|gpt",
    "resnet": "resnet|darknet",
    "mobilenet": "mobilenet|mnasnet|lcnet",
    "vgg": "vgg|alexnet",
}


class Case(NamedTuple):
    row: dict[str, str]
    timed: Timed
    roofline_us: float


def add_folder(parser: argparse.ArgumentParser) -> None:
    def folder(text: str) -> Path:
        if missing := [table for table in TABLES if not Path(text, table).is_file()]:
            raise argparse.ArgumentTypeError(f"{text} has no {missing[0]}")
        return Path(text)

    parser.add_argument("folder", nargs="?", type=folder, default=str(FOLDER), help=f"with {' and '.join(TABLES)}")


def family(file: str) -> str:
    name = Path(file).name.removeprefix("trt_")
    return next((kin for kin, pattern in _FAMILIES.items() if re.search(pattern, name)), re.split("[^a-z]", name)[0])


def read_rows(folder: Path) -> list[dict[str, str]]:
    """Each row's `file` is a whole path."""
    rows = []
    for table, graphs in TABLES.items():
        with (folder / table).open(newline="") as file:
            rows += [row | {"file": str(folder / graphs / row["file"])} for row in csv.DictReader(file)]
    return rows


def sizes_of(row: dict[str, str]) -> Sizes:
    return Sizes(int(row["batch"]), {"seq": int(row["seq"])} if row["seq"] else {})


def cases_of(rows: Iterable[dict[str, str]], predictor: Predictor) -> list[Case]:
    by_graph = defaultdict(list)
    for row in rows:
        by_graph[row["file"], row["batch"], row["seq"]].append(row)
    cases: list[Case] = []
    with progress_bars() as progress:
        for done, members in enumerate(by_graph.values(), 1):
            graph = load(read_model(Path(members[0]["file"])).model, sizes_of(members[0])).graph
            cutter = Cutter(graph)
            cases += [_case(row, graph, cutter, Estimator(find_runtime("vendor"), predictor)) for row in members]
            progress("Estimating", done, len(by_graph))
    return cases


def _case(row: dict[str, str], graph: Graph, cutter: Cutter, estimator: Estimator) -> Case:
    device = find_device(row["device"])
    precision = estimator.runtime.precision(row["dtype"], device)
    pricer = estimator.pricer(device)
    flow = cutter.cut(precision.storage, estimator.runtime, 0).flow
    prices, unknown = price(flow, precision, pricer), replace(precision, device=replace(device, target=""))
    copies = (sum(graph.tensors[name].bytes for name in names) for names in (graph.inputs, graph.outputs))
    timed = Timed(
        source=row["source"],
        family=family(row["file"]),
        device=device,
        measured_us=float(row["latency_ms"]) * 1e3,
        kernels=Kernels.of(kernels_of(prices, precision, pricer)),
        # A spec sheet still names its target, which the engine's terms read.
        unknown=Kernels.of(kernels_of(price(flow, unknown, pricer), precision, pricer)),
        gaps_us=device.launch_gap_us * (len(prices) - 1),
        transfer_us=sum(map(device.transfer_us, copies)),
        includes_transfer=row["includes_transfer"] == "yes",
    )
    return Case(row, timed, sum(max(x.roof.compute, x.roof.memory) + ROOFLINE_LAUNCH_US for x in prices.values()))
