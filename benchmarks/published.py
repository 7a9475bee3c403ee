"""Published whole-model latencies, each with its kernels as the predictor prices them alone."""

import argparse
import csv
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from cdmpp.commands.common import progress_bars
from cdmpp.e2e.cut import Cutter
from cdmpp.e2e.engine import engine_view
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.formats.files import read_model
from cdmpp.e2e.load import load
from cdmpp.e2e.precision import choose_precision
from cdmpp.e2e.price import price
from cdmpp.e2e.sizes import Sizes
from cdmpp.predictor.trained import Predictor
from cdmpp.profiler.engine_fit import Timed
from cdmpp.zoo.finding import find_device

FOLDER = Path(__file__).parents[2] / "shared/data/models"
ROOFLINE_LAUNCH_US = 2.5
# Networks that share their kinds of layer. Any other is of the family that its name starts with.
_FAMILIES = {
    "bert": "bert|minilm|gpt",
    "resnet": "resnet|darknet",
    "mobilenet": "mobilenet|mnasnet|lcnet",
    "vgg": "vgg|alexnet",
}
# These times hold the copy of the fp32 input to the device.
_WITH_COPIES = ("PaddleClas",)


class Case(NamedTuple):
    row: dict[str, str]
    timed: Timed
    roofline_us: float


def add_folder(parser: argparse.ArgumentParser) -> None:
    def folder(text: str) -> Path:
        if not Path(text, "latencies.csv").is_file():
            raise argparse.ArgumentTypeError(f"{text} has no latencies.csv")
        return Path(text)

    parser.add_argument("folder", nargs="?", type=folder, default=str(FOLDER), help="with latencies.csv and graphs/")


def family(file: str) -> str:
    return next((name for name, start in _FAMILIES.items() if re.search(start, file)), re.split("[^a-z]", file)[0])


def read_cases(table: Path, graphs: Path, predictor: Predictor) -> list[Case]:
    with table.open(newline="") as file:
        rows = list(csv.DictReader(file))
    by_graph = defaultdict(list)
    for row in rows:
        by_graph[row["file"], int(row["batch"]), row["seq"]].append(row)
    cases: list[Case] = []
    with progress_bars() as progress:
        for (name, batch, seq), members in by_graph.items():
            graph = load(read_model(graphs / name).model, Sizes(batch, {"seq": int(seq)} if seq else {})).graph
            cutter, inputs = Cutter(graph), sum(graph.tensors[name].bytes for name in graph.inputs)
            cases += [_case(row, cutter, inputs, Estimator("vendor", predictor)) for row in members]
            progress("Estimating", len(cases), len(rows))
    return cases


def _case(row: dict[str, str], cutter: Cutter, input_bytes: int, estimator: Estimator) -> Case:
    device = find_device(row["device"])
    precision = choose_precision(row["dtype"], device, "vendor")
    flow = cutter.cut(precision.storage, "vendor", 0).flow
    prices, unknown = price(flow, precision, estimator), replace(precision, device=replace(device, target=""))
    rest = sum(cost.latency_us for cost in prices.values() if not cost.programs)
    timed = Timed(
        source=row["source"],
        family=family(row["file"]),
        device=device,
        measured_us=float(row["latency_ms"]) * 1e3,
        kernels=list(engine_view(prices, precision, estimator).values()),
        unknown=list(engine_view(price(flow, unknown, estimator), unknown, estimator).values()),
        rest_us=rest + device.launch_gap_us * (len(prices) - 1),
        copied_bytes=input_bytes * (row["source"] in _WITH_COPIES),
    )
    return Case(row, timed, sum(max(x.roof.compute, x.roof.memory) + ROOFLINE_LAUNCH_US for x in prices.values()))
