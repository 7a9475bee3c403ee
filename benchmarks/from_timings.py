"""Give `calibrate --from` five rows of one source and device, and score that source's other rows.

    python benchmarks/from_timings.py [FOLDER] [--validate]

The five are drawn at random, many times over. Jetson AGX Xavier is the test. `--validate` compares priors on the other
devices, with no Jetson among them. The engine's constants are fitted without the source that is scored.
The exit code is 1 if the target is missed.
"""

import argparse
import copy
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from published import add_folder, imported, vendor_fit
from support.printing import print_table, verdict

from cdmpp.e2e.case import Case
from cdmpp.e2e.estimator import Estimator
from cdmpp.e2e.pricing.in_model import GAP
from cdmpp.e2e.request import Request
from cdmpp.e2e.runtimes import find_runtime
from cdmpp.predictor.trained import shipped_predictor
from cdmpp.profiler.calibrating.correction import Prior, priced
from cdmpp.profiler.calibrating.from_timings import PRIOR, fit_to_times
from cdmpp.profiler.store import open_store
from cdmpp.profiler.training.selection import grouped
from cdmpp.profiler.whole_models.problem import PricedModel
from cdmpp.zoo.lookup import find_device

GIVEN, TARGET_MAPE, TESTED = 5, 0.15, "jetson-agx-xavier"
_FEWEST_ROWS, _MOST_ROWS = 12, 30

Groups = dict[tuple[str, str], list[PricedModel]]


def groups(folder: Path, wanted: Callable[[str], bool]) -> Groups:
    fit, found = vendor_fit(folder, shipped_predictor()), {}
    with imported(folder) as path, open_store(path) as store:
        for (source, name), times in grouped(store.model_times(), lambda x: (x.source, x.device.name)).items():
            if wanted(name) and len(times) >= _FEWEST_ROWS:
                kept = [times[i] for i in sorted(np.random.default_rng(0).permutation(len(times))[:_MOST_ROWS])]
                estimator = _with_constants(fit.constants(fit.groups["source"] != source))
                requests = (Request(store.network(x.graph), Case(**x.settings), x.device, estimator) for x in kept)
                found[source, name] = [
                    priced(request.run().timeline, estimator, time.latency_us)[0]
                    for request, time in zip(requests, kept, strict=True)
                ]
    return found


def _with_constants(constants: dict[str, float]) -> Estimator:
    predictor = copy.copy(shipped_predictor())
    fit = predictor.card["whole_models"]["vendor"] | {"constants": constants}
    predictor.card = predictor.card | {"whole_models": {"vendor": fit}}
    return Estimator(find_runtime("vendor"), predictor)


def errors(name: str, models: list[PricedModel], prior: Prior, draws: int) -> np.ndarray:
    """For each draw: the MAPE of the other rows before and after, and the one that the command reports."""
    device, random, scores = find_device(name), np.random.default_rng(1), []

    def mape(rows: list[PricedModel], constants: dict[str, float]) -> float:
        return float(np.mean([abs(row.total_us(constants) / row.measured_us - 1) for row in rows]))

    for _ in range(draws):
        shuffled = [models[i] for i in random.permutation(len(models))]
        given, others = shuffled[:GIVEN], shuffled[GIVEN:]
        fit = fit_to_times(given, device, Estimator(find_runtime("vendor"), shipped_predictor()), prior)
        reported = np.mean(np.abs(fit.left_out_us / [row.measured_us for row in given] - 1))
        scores.append([mape(others, {GAP: device.launch_gap_us}), mape(others, fit.constants), reported])
    return np.array(scores)


def validate(folder: Path) -> int:
    found = groups(folder, lambda name: "jetson" not in name)
    priors = {f"traits may move by {width}": PRIOR._replace(others=width) for width in (0, 0.12, 0.25, 0.5)}
    narrow = {name: x for name, x in PRIOR.spreads.items() if name not in ("light", "depthwise-conv", "short")}
    priors["no kind of kernel moves further"] = PRIOR._replace(spreads=narrow)
    priors["one factor alone"] = Prior(PRIOR.noise, {"all": 1}, 0)
    means = {x: np.mean([errors(key[1], rows, priors[x], 5) for key, rows in found.items()], (0, 1)) for x in priors}
    print_table(
        [f"Prior, on {len(found)} groups", "Before", "After"],
        ([x, f"{m[0]:.1%}", f"{m[1]:.1%}"] for x, m in means.items()),
    )
    return 0


def _within(scores: np.ndarray) -> float:
    return float(np.mean(scores[:, 1] <= TARGET_MAPE))


def score(folder: Path) -> int:
    found = groups(folder, lambda name: name == TESTED)
    scores = {source: errors(name, models, PRIOR, 100) for (source, name), models in found.items()}
    rows = (
        [source, *(f"{x:.1%}" for x in (*table.mean(0), *np.quantile(table[:, 1], [0.1, 0.9]), _within(table)))]
        for source, table in scores.items()
    )
    print_table(["Source", "Before", "After", "Reported", "After, p10", "After, p90", "Draws within target"], rows)
    return verdict({f"{TARGET_MAPE:.0%} on {x}": table[:, 1].mean() <= TARGET_MAPE for x, table in scores.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add_folder(parser)
    parser.add_argument("--validate", action="store_true")
    args = parser.parse_args()
    sys.exit((validate if args.validate else score)(args.folder))
